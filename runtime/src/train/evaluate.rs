//! Scores a model on test tasks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rand::RngExt;
use raphson_dsl::{Labels, Point};
use rayon::prelude::*;

use super::family::Family;
use super::reference::ReferenceSolution;
use super::run::DEFAULT_MAX_ERROR;
use crate::backend::compiles_kernels;
use crate::error::{Error, Result};
use crate::mesh::{Cell, sample_domain};
use crate::metrics::FieldErrors;
use crate::model::{Model, ModelKind, Predictor};
use crate::monitor::{Progress, Stage};
use crate::problem::{Points, Task};
use crate::random::RandomStream;

const DEFAULT_TEST_TASK_COUNT: usize = 32;
const RANDOM_POINT_COUNT: usize = 8192;
/// The rejection sampler draws at most this many candidates per random point.
const MAX_CANDIDATES_PER_POINT: usize = 100;
/// The number of tasks whose predictions are in memory at once.
const BATCH_SIZE: usize = 64;
/// The number of tasks on which the error estimate is timed.
const ESTIMATE_TASK_COUNT: usize = 5;
/// A slow model is timed on fewer tasks, so that each timing takes about this long.
const TIMING_BUDGET_SECONDS: f64 = 1.0;

/// A model's errors, as means over test tasks, and its speed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scores {
    pub tasks: usize,
    /// The number of tasks that training also used, as may happen with a list or with a range that is a set.
    pub seen_in_training: usize,
    /// The mean squared error of the judged fields, on the test grid.
    pub mse: f64,
    /// The relative L2 error of the worst judged field, on the test grid.
    pub rel_l2: f64,
    /// The square of that, as a mean over tasks.
    pub rel_mse: f64,
    /// The largest relative L2 error of any task.
    pub worst_rel_l2: f64,
    /// The largest estimated relative L2 error of the true values. A model's error below it is not resolved.
    pub label_error_estimate: f64,
    /// The bound on `worst_rel_l2`: the problem's `tol`, or else 1e-2.
    pub tol: f64,
    /// The mean squared error at random points.
    pub mse_off_grid: f64,
    /// The relative L2 error at random points, and its square.
    pub rel_l2_off_grid: f64,
    pub rel_mse_off_grid: f64,
    /// The median time from one task's params to its values on the test grid.
    pub solve_one_s: f64,
    /// The time for all tasks together, per task.
    pub solve_batched_s_per_task: f64,
    /// The median time of an error estimate.
    pub estimate_s: f64,
    /// The Newton steps of one solve, and the floating-point operations of their Gram products and factorizations.
    pub newton_steps: f64,
    pub operations: f64,
}

/// The points at which errors are measured, in reference coordinates of the domain's bounding box.
struct TestPoints {
    grid: Vec<Point>,
    random: Vec<Point>,
}

impl TestPoints {
    fn new(task: &Task, seed: u64) -> Result<Self> {
        let domain = task.checked_domain()?;
        let bounding_box = Cell::bounding_box(&domain);
        let mut rng = RandomStream::Points.create_rng(seed);
        let candidates = (0..MAX_CANDIDATES_PER_POINT * RANDOM_POINT_COUNT).map(|_| rng.random());
        let random = sample_domain(&domain, candidates).take(RANDOM_POINT_COUNT);
        Ok(Self {
            grid: Points::grid(task)?.points.iter().map(|&point| bounding_box.to_reference(point)).collect(),
            random: random.map(|point| bounding_box.to_reference(point)).collect(),
        })
    }
}

struct TaskErrors {
    on_grid: FieldErrors,
    off_grid: FieldErrors,
    label_error_estimate: f64,
}

/// Scores a model against true values, on the family's listed tasks or on test tasks drawn with `seed`.
pub fn evaluate(model: &Model, family: &Family, seed: u64, progress: Progress) -> Result<Scores> {
    let requested_count = family.base.program().settings.test_tasks.unwrap_or(DEFAULT_TEST_TASK_COUNT);
    let tasks = family.generate_tasks(RandomStream::Testing, requested_count, seed)?;
    let label_source = family.base.program().settings.labels.filter(|&source| source != Labels::None);
    let points = TestPoints::new(&tasks[0], seed)?;
    let mut scores = measure_speed(model, &tasks, &points.grid)?;
    scores.tasks = tasks.len();
    scores.tol = family.base.program().settings.tol.unwrap_or(DEFAULT_MAX_ERROR);
    scores.seen_in_training = tasks.iter().filter(|task| is_training_task(model, task)).count();

    let predictor = Predictor::new(model, &[points.grid.as_slice(), &points.random].concat())?;
    let task_count = tasks.len() as f64;
    let completed_count = AtomicUsize::new(0);
    let score_task = |(task, prediction): (&Task, Vec<f64>)| {
        let errors = compute_errors(task, &prediction, &points, label_source)?;
        progress(Stage::Scoring, completed_count.fetch_add(1, Ordering::Relaxed) as f64 / task_count);
        Ok(errors)
    };
    for batch in tasks.chunks(BATCH_SIZE) {
        let predictions = predictor.predict_unchecked(batch)?.values;
        let errors = batch.par_iter().zip(predictions).with_max_len(1).map(score_task).collect::<Result<Vec<_>>>()?;
        for TaskErrors { on_grid, off_grid, label_error_estimate } in errors {
            scores.label_error_estimate = scores.label_error_estimate.max(label_error_estimate);
            scores.mse += on_grid.mean_squared_error() / task_count;
            scores.mse_off_grid += off_grid.mean_squared_error() / task_count;
            scores.rel_l2 += on_grid.max_relative_error() / task_count;
            scores.rel_mse += on_grid.max_relative_error().powi(2) / task_count;
            scores.rel_l2_off_grid += off_grid.max_relative_error() / task_count;
            scores.rel_mse_off_grid += off_grid.max_relative_error().powi(2) / task_count;
            scores.worst_rel_l2 = scores.worst_rel_l2.max(on_grid.max_relative_error());
        }
    }
    Ok(scores)
}

fn is_training_task(model: &Model, task: &Task) -> bool {
    let ModelKind::Network(model) = &model.kind else { return false };
    task.inputs.iter().all(Option::is_none) && model.parameters.warm_start_params.contains(&task.params)
}

/// Compares `prediction`, which covers the grid and then the random points, with the task's reference solution.
fn compute_errors(
    task: &Task,
    prediction: &[f64],
    points: &TestPoints,
    label_source: Option<Labels>,
) -> Result<TaskErrors> {
    let program = task.program();
    let reference = ReferenceSolution::compute(task, label_source)?;
    let domain = task.domain()?;
    let bounding_box = Cell::bounding_box(&domain);
    let compare = |values: &[f64], reference_points: &[Point]| {
        let physical_points = reference_points.iter().map(|&point| bounding_box.to_physical(point));
        // A region that moves may cover some of the points.
        let pairs = physical_points.zip(values.chunks(program.components.len()));
        let (points, values): (Vec<_>, Vec<_>) = pairs.filter(|&(point, _)| domain.contains(point, 1e-12)).unzip();
        FieldErrors::from_values(program, &values.concat(), &reference.evaluate(&points), |_| 1.0 / points.len() as f64)
    };
    let (grid_values, random_values) = prediction.split_at(points.grid.len() * program.components.len());
    Ok(TaskErrors {
        on_grid: compare(grid_values, &points.grid),
        off_grid: compare(random_values, &points.random),
        label_error_estimate: reference.get_error_estimate(),
    })
}

/// Returns scores in which only the times and the operation counts are set.
fn measure_speed(model: &Model, tasks: &[Task], grid: &[Point]) -> Result<Scores> {
    let predictor = Predictor::new(model, grid)?;
    let time_prediction = |tasks: &[Task]| {
        let start_time = Instant::now();
        predictor.predict_unchecked(tasks)?;
        Ok(start_time.elapsed().as_secs_f64())
    };
    // A GPU compiles its kernels on the first run of each batch size. That one-time cost is excluded.
    let needs_warm_up = match &model.kind {
        ModelKind::Network(model) => compiles_kernels(&model.device_model()?.assembler.device),
        ModelKind::Reduced(_) => false,
    };

    if needs_warm_up {
        time_prediction(&tasks[..1])?;
    }
    let solve_one_s = measure_median_seconds(tasks, |task| time_prediction(std::slice::from_ref(task)))?;

    let tasks_in_budget = (TIMING_BUDGET_SECONDS / solve_one_s) as usize;
    let batch_size = tasks_in_budget.max(rayon::current_num_threads()).min(BATCH_SIZE).min(tasks.len());
    let batch = &tasks[..batch_size];
    if needs_warm_up {
        time_prediction(batch)?;
    }
    let start_time = Instant::now();
    let work = predictor.predict_unchecked(batch)?;
    let solve_batched_s_per_task = start_time.elapsed().as_secs_f64() / batch_size as f64;

    let estimate_tasks = &tasks[..ESTIMATE_TASK_COUNT.min(tasks.len())];
    Ok(Scores {
        solve_one_s,
        solve_batched_s_per_task,
        estimate_s: measure_median_seconds(estimate_tasks, |task| time_error_estimate(model, task))?,
        newton_steps: work.newton_step_count as f64 / batch_size as f64,
        operations: work.flop_count / batch_size as f64,
        ..Scores::default()
    })
}

fn time_error_estimate(model: &Model, task: &Task) -> Result<f64> {
    let solution = match model.solve(task) {
        Ok(solution) => solution,
        Err(Error::NotConverged(solution)) => *solution,
        Err(error) => return Err(error),
    };
    // If the model cannot meet `tol`, the checking solve becomes the result, and its time is reported as solve time.
    Ok(if solution.estimate_seconds() > 0.0 { solution.estimate_seconds() } else { solution.seconds() })
}

/// The median of `time_task` over as many tasks as fit into [`TIMING_BUDGET_SECONDS`].
fn measure_median_seconds(tasks: &[Task], time_task: impl Fn(&Task) -> Result<f64>) -> Result<f64> {
    let start_time = Instant::now();
    let mut durations = Vec::new();
    for task in tasks.iter().take(BATCH_SIZE) {
        durations.push(time_task(task)?);
        if start_time.elapsed().as_secs_f64() > TIMING_BUDGET_SECONDS {
            break;
        }
    }
    durations.sort_by(f64::total_cmp);
    Ok(durations[durations.len() / 2])
}
