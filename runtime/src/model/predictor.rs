//! A model's values at fixed points, for many tasks.

use raphson_dsl::Point;

use super::batch::{Batch, BatchPlan, BatchRequest};
use super::interface::{Model, ModelKind};
use super::network_predictor::NetworkPredictor;
use super::reduced::{OutputRequest, PointFrame};
use crate::error::{Error, Result};
use crate::mesh::Cell;
use crate::problem::{Pde, Points, Task};

/// Many tasks' values at the same points. With a network it checks that Newton's method converged, but estimates no
/// error: far from the training tasks, a converged prediction may still be inaccurate. A reduced model's values are
/// checked, as those of a [`BatchSolver`](crate::BatchSolver) are.
pub struct Predictor<'a> {
    model: &'a Model,
    kind: PredictorKind<'a>,
}

enum PredictorKind<'a> {
    Network(NetworkPredictor<'a>),
    Reduced(BatchPlan<'a>),
}

/// Values that were not checked, so that they can be scored.
pub(crate) struct UncheckedValues {
    /// For each task, `[points, components]`.
    pub values: Vec<Vec<f64>>,
    pub newton_step_count: usize,
    /// The floating-point operations of a network's Gram matrices and factorizations.
    pub flop_count: f64,
}

impl Model {
    /// Prepares a [`Predictor`] at points of `pde`'s domain.
    ///
    /// If the bounding box changes from task to task, the points keep their position relative to it.
    pub fn predictor(&self, pde: &impl Pde, points: &Points) -> Result<Predictor<'_>> {
        let task = pde.task();
        points.check(&task)?;
        let bounding_box = Cell::bounding_box(&task.domain()?);
        let reference_points: Vec<_> = points.points.iter().map(|&point| bounding_box.to_reference(point)).collect();
        Predictor::new(self, &reference_points)
    }
}

impl<'a> Predictor<'a> {
    /// The coordinates of `reference_points` run from -1 to 1 across the domain's bounding box.
    pub(crate) fn new(model: &'a Model, reference_points: &[Point]) -> Result<Self> {
        let kind = match &model.kind {
            ModelKind::Network(network) => PredictorKind::Network(NetworkPredictor::new(network, reference_points)?),
            ModelKind::Reduced(_) => {
                PredictorKind::Reduced(BatchPlan::new(model, reference_points, PointFrame::BoundingBox))
            }
        };
        Ok(Self { model, kind })
    }

    /// Every field at each point, as [`Solution::values`](crate::solver::Solution::values) gives them. Uses all threads.
    ///
    /// # Errors
    /// [`Error::Failed`] if the model's Newton iteration did not converge, or a value is not finite.
    pub fn predict(&self, pde: &impl Pde) -> Result<Vec<f64>> {
        Ok(self.predict_all(&[pde.task()])?.remove(0))
    }

    /// [`Predictor::predict`] for many tasks, in batches. The error is that of the first task that failed.
    pub fn predict_all(&self, tasks: &[impl Pde]) -> Result<Vec<Vec<f64>>> {
        let tasks: Vec<_> = tasks.iter().map(Pde::task).collect();
        tasks.iter().try_for_each(|task| self.model.check_problem(task))?;
        match &self.kind {
            PredictorKind::Network(predictor) => predictor.predict_all(&tasks),
            PredictorKind::Reduced(plan) => Ok(solve_tasks(plan, &tasks, self.model.tol())?.values),
        }
    }

    /// Like [`Predictor::predict_all`], but returns the model's answer however inaccurate it is.
    pub(crate) fn predict_unchecked(&self, tasks: &[Task]) -> Result<UncheckedValues> {
        tasks.iter().try_for_each(|task| self.model.check_problem(task))?;
        match &self.kind {
            PredictorKind::Network(predictor) => predictor.predict_unchecked(tasks),
            PredictorKind::Reduced(plan) => solve_tasks(plan, tasks, f64::MAX),
        }
    }
}

/// Solves each run of tasks that share their inputs as one batch.
fn solve_tasks(plan: &BatchPlan, tasks: &[Task], max_estimate: f64) -> Result<UncheckedValues> {
    let mut result = UncheckedValues { values: Vec::with_capacity(tasks.len()), newton_step_count: 0, flop_count: 0.0 };
    let mut workers = Vec::new();
    let mut batch = Batch::default();
    for run in tasks.chunk_by(Task::has_same_inputs) {
        let params: Vec<_> = run.iter().flat_map(|task| task.params.iter().copied()).collect();
        let request = BatchRequest {
            base: &run[0],
            params: &params,
            task_count: run.len(),
            tol: None,
            outputs: OutputRequest::None,
            max_estimate,
        };
        plan.solve(request, &mut workers, &mut batch)?;
        if let Some((index, reason)) = batch.failures.first() {
            let task_index = result.values.len() + index;
            let params = run[*index].format_params();
            return Err(Error::Failed(format!(
                "the prediction for the task at index {task_index} ({params}) failed: {reason}"
            )));
        }
        let value_count = batch.values.len() / run.len();
        result.values.extend((0..run.len()).map(|index| batch.values[index * value_count..][..value_count].to_vec()));
        result.newton_step_count += batch.newton_steps.iter().sum::<usize>();
    }
    Ok(result)
}
