//! The training, validation and test tasks of a family. Each kind is drawn from a separate random stream.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::f64::consts::PI;
use std::sync::Arc;

use rand::RngExt;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use raphson_dsl::{Domain, Input, ParamRange};

use crate::error::{Error, Result};
use crate::model::{Method, TrainedRange};
use crate::problem::{FourierSeries, InputValue, Pde, Task, sort_by_distance, spans_decades};
use crate::random::RandomStream;

const DEFAULT_TRAINING_TASK_COUNT: usize = 16;
/// A hypernetwork needs many more tasks, and they cost no labels when it is trained on the residual.
const DEFAULT_UNLABELLED_TASK_COUNT: usize = 1024;
const DEFAULT_VALIDATION_TASK_COUNT: usize = 8;
/// One in this many tasks with measurements is held out for validation.
const TASKS_PER_HELD_OUT_TASK: usize = 5;
/// Stratum `k` of `n` validation tasks lies at `(k + OFFSET) / (n - SHRINKAGE)`, between the training strata and
/// symmetric about the middle of the range.
const VALIDATION_STRATUM_OFFSET: f64 = 0.2;
const VALIDATION_STRATUM_SHRINKAGE: f64 = 0.6;
/// A validation task lies this fraction of the distance from a listed task to its nearest neighbour.
const INTERPOLATION_FRACTION: f64 = 0.382;

/// A set of tasks to learn or to score: those that a problem's ranges and samplers span, or a list.
// A checkpoint's identity hashes the `Debug` output, so that must include every field.
#[derive(Clone, Debug)]
pub struct Family {
    pub(crate) base: Task,
    /// The params and inputs that keep their values in `base`.
    fixed_names: Vec<String>,
    listed_tasks: Option<Vec<Task>>,
}

impl Family {
    /// Params with a range and inputs with a sampler vary. The rest keep their values in `pde`.
    pub fn new(pde: &impl Pde) -> Self {
        let base = pde.task();
        let listed_tasks = base.measurements.is_some().then(|| vec![base.clone()]);
        Self { base, fixed_names: Vec::new(), listed_tasks }
    }

    /// Keeps a param or an input at its value, though it has a range or a sampler.
    pub fn holding(mut self, name: &str) -> Self {
        self.fixed_names.push(raphson_dsl::normalise(name));
        self
    }

    /// Exactly these tasks, of one problem.
    pub fn of(tasks: impl IntoIterator<Item = impl Pde>) -> Result<Self> {
        let tasks: Vec<_> = tasks.into_iter().map(|pde| pde.task()).collect();
        let Some(base) = tasks.first().cloned() else {
            return Err(Error::Input("a family needs at least one task".to_owned()));
        };
        let has_same_problem = |task: &Task| {
            task.program().fingerprint == base.program().fingerprint && task.problem.params() == base.problem.params()
        };
        if !tasks.iter().all(has_same_problem) {
            return Err(Error::Input("the tasks of a family must be of one problem".to_owned()));
        }
        if tasks.iter().any(|task| task.measurements.is_some() != base.measurements.is_some()) {
            return Err(Error::Input("either all the tasks of a family have labels, or none".to_owned()));
        }
        Ok(Self { base, fixed_names: Vec::new(), listed_tasks: Some(tasks) })
    }

    /// What keeps a reduced model from learning this family, if anything.
    pub(super) fn find_reduced_obstacle(&self) -> Option<&'static str> {
        let program = self.base.program();
        let is_sampled = |(input, value): (&Input, &Option<_>)| {
            input.sampler.is_some() && value.is_none() && !self.fixed_names.contains(&input.name)
        };
        let listed_tasks = self.listed_tasks.as_deref().unwrap_or_default();
        let input_hash = self.base.compute_input_hash();
        if self.base.measurements.is_some() {
            Some("labels")
        } else if program.inputs.iter().zip(&self.base.inputs).any(is_sampled) {
            Some("a sampled input")
        } else if listed_tasks.iter().any(|task| task.compute_input_hash() != input_hash) {
            Some("inputs that differ from task to task")
        } else {
            (!program.observations.is_empty()).then_some("observations")
        }
    }

    /// The values that each param takes. For a list of tasks, that is the interval that they span.
    pub(super) fn get_trained_ranges(&self) -> Vec<TrainedRange> {
        let mut ranges = Vec::new();
        for (index, param) in self.base.program().params.iter().enumerate() {
            let declared = param.range.as_ref().filter(|_| !self.fixed_names.contains(&param.name));
            let mut values = match (&self.listed_tasks, declared) {
                (Some(tasks), _) => tasks.iter().map(|task| task.params[index]).collect(),
                (None, Some(ParamRange::Set(values))) => values.clone(),
                (None, Some(&(ParamRange::Linear(low, high) | ParamRange::Log(low, high)))) => vec![low, high],
                (None, None) => vec![self.base.params[index]],
            };
            values.sort_by(f64::total_cmp);
            values.dedup();
            let low = values[0];
            let high = values[values.len() - 1];
            let is_logarithmic = spans_decades(low, high) || low > 0.0 && matches!(declared, Some(ParamRange::Log(..)));
            let members = if matches!(declared, Some(ParamRange::Set(_))) { values } else { Vec::new() };
            ranges.push(TrainedRange { low, high, is_logarithmic, members });
        }
        ranges
    }

    /// The validation tasks, and for each param those of `trained_params` with its least and its greatest value.
    pub(super) fn list_calibration_tasks(&self, seed: u64, trained_params: &[Vec<f64>]) -> Result<Vec<Task>> {
        let mut tasks = match trained_params {
            [params] => vec![Task { params: params.clone(), ..self.base.clone() }],
            _ => self.split_tasks(seed, Method::Newton)?.1,
        };
        for index in 0..self.base.params.len() {
            let compare = |first: &&Vec<f64>, second: &&Vec<f64>| first[index].total_cmp(&second[index]);
            for params in
                [trained_params.iter().min_by(compare), trained_params.iter().max_by(compare)].into_iter().flatten()
            {
                if tasks.iter().all(|task| task.params != *params) {
                    tasks.push(Task { params: params.clone(), ..self.base.clone() });
                }
            }
        }
        Ok(tasks)
    }

    /// The task with the default values, if it belongs to the family. Otherwise the one of `tasks` whose params are
    /// nearest to their mean.
    pub(crate) fn select_typical_task(&self, tasks: &[Task]) -> Task {
        if self.listed_tasks.is_none() && self.base.domain().is_ok() {
            return self.base.clone();
        }
        let all_params: Vec<_> = tasks.iter().map(|task| task.params.clone()).collect();
        let mean_params: Vec<_> = (0..all_params[0].len())
            .map(|index| all_params.iter().map(|params| params[index]).sum::<f64>() / tasks.len() as f64)
            .collect();
        tasks[sort_by_distance(&all_params, &mean_params)[0]].clone()
    }

    /// Returns the training tasks and the validation tasks.
    pub(crate) fn split_tasks(&self, seed: u64, method: Method) -> Result<(Vec<Task>, Vec<Task>)> {
        let settings = &self.base.program().settings;
        let default_count =
            if method.needs_only_residuals() { DEFAULT_UNLABELLED_TASK_COUNT } else { DEFAULT_TRAINING_TASK_COUNT };
        let tasks = self.generate_tasks(RandomStream::Training, settings.train_tasks.unwrap_or(default_count), seed)?;
        if self.base.measurements.is_some() {
            return Ok(hold_out_tasks(tasks, settings.validation_tasks));
        }
        let validation_count = settings.validation_tasks.unwrap_or(DEFAULT_VALIDATION_TASK_COUNT);
        Ok((tasks, self.generate_tasks(RandomStream::Validation, validation_count, seed)?))
    }

    /// Draws up to `task_count` distinct tasks. For training and testing, a list of tasks is returned in full.
    pub(super) fn generate_tasks(&self, stream: RandomStream, task_count: usize, seed: u64) -> Result<Vec<Task>> {
        let mut rng = stream.create_rng(seed);
        let mut tasks = match &self.listed_tasks {
            Some(listed) if stream == RandomStream::Validation => interpolate_tasks(listed, task_count),
            Some(listed) => listed.clone(),
            None => self.draw_params(stream, task_count, &mut rng),
        };
        let mut has_random_inputs = false;
        for task in &mut tasks {
            has_random_inputs |= self.draw_inputs(task, &mut rng)?;
        }
        if !has_random_inputs && self.listed_tasks.is_none() {
            let mut seen_params = HashSet::new();
            tasks
                .retain(|task| seen_params.insert(task.params.iter().map(|value| value.to_bits()).collect::<Vec<_>>()));
        }
        Ok(tasks)
    }

    /// Draws each unset input of `task` that has a sampler. Returns whether there was any.
    fn draw_inputs(&self, task: &mut Task, rng: &mut ChaCha8Rng) -> Result<bool> {
        let mut has_drawn = false;
        for (index, input) in self.base.program().inputs.iter().enumerate() {
            if self.fixed_names.contains(&input.name) || task.inputs[index].is_some() || task.measurements.is_some() {
                continue;
            }
            let Some(sampler) = &input.sampler else { continue };
            let (_, Some(axis)) = input.formals[0] else { continue };
            let domain = Domain::new(task.program(), &task.params, task)
                .map_err(|diagnostic| task.problem.render_diagnostics(&[diagnostic]))?;
            let series = FourierSeries::draw(sampler, [domain.low[axis], domain.high[axis]], rng);
            task.inputs[index] = Some(Arc::new(InputValue::Series(series)));
            has_drawn = true;
        }
        Ok(has_drawn)
    }

    /// Test tasks are uniform. The others form a Latin hypercube that is densest at the ends of each range, where a
    /// model would otherwise have to extrapolate and where the hardest tasks tend to be.
    fn draw_params(&self, stream: RandomStream, task_count: usize, rng: &mut ChaCha8Rng) -> Vec<Task> {
        let mut tasks = vec![self.base.clone(); task_count];
        for (index, param) in self.base.program().params.iter().enumerate() {
            let Some(range) = &param.range else { continue };
            if self.fixed_names.contains(&param.name) {
                continue;
            }
            let mut strata: Vec<_> = (0..task_count).collect();
            strata.shuffle(rng);
            for (task, stratum) in tasks.iter_mut().zip(strata) {
                let stratum = stratum as f64;
                task.params[index] = match (stream, range) {
                    (RandomStream::Testing, _) => range.at(rng.random()),
                    (_, ParamRange::Set(_)) => range.at((stratum + 0.5) / task_count as f64),
                    (RandomStream::Training, _) if task_count > 1 => {
                        map_to_chebyshev_spacing(range, stratum / (task_count - 1) as f64)
                    }
                    _ => {
                        let span = task_count as f64 - VALIDATION_STRATUM_SHRINKAGE;
                        map_to_chebyshev_spacing(range, (stratum + VALIDATION_STRATUM_OFFSET) / span)
                    }
                };
            }
        }
        tasks
    }
}

/// Splits tasks with measurements, which cannot be drawn, into training tasks and evenly spaced validation tasks.
/// A single task serves as both.
fn hold_out_tasks(tasks: Vec<Task>, requested_count: Option<usize>) -> (Vec<Task>, Vec<Task>) {
    let task_count = tasks.len();
    if task_count == 1 {
        return (tasks.clone(), tasks);
    }
    let default_count = task_count.div_ceil(TASKS_PER_HELD_OUT_TASK).min(DEFAULT_VALIDATION_TASK_COUNT);
    let held_out_count = requested_count.unwrap_or(default_count).min(task_count / 2);
    let held_out_indices: Vec<_> =
        (0..held_out_count).map(|k| (2 * k + 1) * task_count / (2 * held_out_count)).collect();
    let mut training_tasks = Vec::new();
    let mut validation_tasks = Vec::new();
    for (index, task) in tasks.into_iter().enumerate() {
        if held_out_indices.contains(&index) {
            validation_tasks.push(task);
        } else {
            training_tasks.push(task);
        }
    }
    (training_tasks, validation_tasks)
}

/// Maps `position` in [0, 1] to `range`, with values densest at both ends. A linear range that spans decades is also
/// skewed towards its low end.
fn map_to_chebyshev_spacing(range: &ParamRange, position: f64) -> f64 {
    let fraction = 0.5 - 0.5 * (PI * position).cos();
    match *range {
        ParamRange::Linear(low, high) if spans_decades(low, high) => {
            let skew = (high.sqrt() - low.sqrt()) / (high.sqrt() + low.sqrt());
            range.at(fraction - skew * fraction * (1.0 - fraction))
        }
        _ => range.at(fraction),
    }
}

/// Picks up to `task_count` tasks evenly from the sorted list, and moves the continuous params of each towards those of
/// its nearest neighbour.
fn interpolate_tasks(listed: &[Task], task_count: usize) -> Vec<Task> {
    let mut sorted_params: Vec<_> = listed.iter().map(|task| task.params.clone()).collect();
    sorted_params.sort_by(|a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal));
    let task_count = task_count.min(listed.len());
    let mut tasks = Vec::with_capacity(task_count);
    for task_index in 0..task_count {
        let params = &sorted_params[task_index * (listed.len() - 1) / (task_count - 1).max(1)];
        let source = listed.iter().find(|task| task.params == *params).unwrap_or(&listed[0]);
        let mut task = source.clone();
        let mut neighbours = sort_by_distance(&sorted_params, params).into_iter().map(|index| &sorted_params[index]);
        if let Some(neighbour) = neighbours.find(|&neighbour| neighbour != params) {
            for (index, param) in source.program().params.iter().enumerate() {
                if !matches!(param.range, Some(ParamRange::Set(_))) {
                    task.params[index] += INTERPOLATION_FRACTION * (neighbour[index] - params[index]);
                }
            }
        }
        tasks.push(task);
    }
    tasks
}
