//! Checked answers for many tasks at once, as plain arrays.

use raphson_dsl::Point;

use super::interface::{Model, ModelKind};
use super::reduced::{OutputRequest, PointFrame, ReducedEvaluator, Worker};
use crate::error::{Error, Result};
use crate::mesh::Cell;
use crate::problem::{MAX_BOUNDARY_TOLERANCE, Pde, Points, Task};
use crate::solver::{Solution, SolveOptions};

/// The number of full solutions that are in memory at once, per thread.
const SOLUTIONS_PER_THREAD: usize = 16;

/// What a [`BatchSolver`] computes for each task.
#[derive(Clone, Copy, Default)]
pub struct BatchOptions<'a> {
    /// Where to evaluate the fields.
    pub points: Option<&'a Points>,
    /// The tolerance. It overrides the problem's, which overrides the model's.
    pub tol: Option<f64>,
    /// Whether to compute the derivative of each output in each param.
    pub gradient: bool,
}

/// The results of some tasks, in their order. All values of a task with no result are NaN.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    /// `[tasks, points, fields]`, with NaN at a point outside the task's domain.
    pub values: Vec<f64>,
    /// `[tasks, outputs]`.
    pub outputs: Vec<f64>,
    /// `[tasks, outputs, params]`, or empty.
    pub gradients: Vec<f64>,
    /// Each covers the fields, the outputs and the gradients.
    pub error_estimates: Vec<f64>,
    pub newton_steps: Vec<usize>,
    /// Whether each task's estimate is within the tolerance.
    pub converged: Vec<bool>,
    /// The index of each task that did not converge, in order, with its error.
    pub failures: Vec<(usize, Error)>,
    /// The number of tasks that took the slower way of [`Model::solve_all`].
    pub fallback_count: usize,
}

/// Some consecutive tasks of a [`Batch`].
pub(super) struct BatchPart<'a> {
    pub params: &'a [f64],
    pub values: &'a mut [f64],
    pub outputs: &'a mut [f64],
    pub gradients: &'a mut [f64],
    pub error_estimates: &'a mut [f64],
    pub newton_steps: &'a mut [usize],
    pub converged: &'a mut [bool],
}

impl Batch {
    pub fn task_count(&self) -> usize {
        self.converged.len()
    }

    /// One task's fields, as `[points, fields]`.
    pub fn get_values(&self, task_index: usize) -> &[f64] {
        &self.values[self.locate_row(self.values.len(), task_index)]
    }

    pub fn get_outputs(&self, task_index: usize) -> &[f64] {
        &self.outputs[self.locate_row(self.outputs.len(), task_index)]
    }

    /// One task's derivatives, as `[outputs, params]`.
    pub fn get_gradients(&self, task_index: usize) -> &[f64] {
        &self.gradients[self.locate_row(self.gradients.len(), task_index)]
    }

    /// Whether a task has values, though they may miss the tolerance.
    pub fn has_result(&self, task_index: usize) -> bool {
        let failure = self.failures.binary_search_by_key(&task_index, |&(index, _)| index);
        failure.ok().is_none_or(|position| matches!(self.failures[position], (_, Error::NotConverged(_))))
    }

    /// One task's part of an array of `length` values.
    fn locate_row(&self, length: usize, task_index: usize) -> std::ops::Range<usize> {
        let row_length = length / self.task_count();
        task_index * row_length..(task_index + 1) * row_length
    }

    fn reset(&mut self, request: BatchRequest, point_count: usize) {
        let task_count = request.task_count;
        let program = request.base.program();
        let output_count = if request.outputs == OutputRequest::None { 0 } else { program.outputs.len() };
        let param_count = if request.outputs == OutputRequest::Gradients { program.params.len() } else { 0 };
        self.values.resize(task_count * point_count * program.components.len(), f64::NAN);
        self.outputs.resize(task_count * output_count, f64::NAN);
        self.gradients.resize(task_count * output_count * param_count, f64::NAN);
        self.error_estimates.resize(task_count, f64::INFINITY);
        self.newton_steps.resize(task_count, 0);
        self.converged.clear();
        self.converged.resize(task_count, false);
        self.failures.clear();
    }

    pub(super) fn as_part<'a>(&'a mut self, params: &'a [f64]) -> BatchPart<'a> {
        let Self { values, outputs, gradients, error_estimates, newton_steps, converged, .. } = self;
        BatchPart { params, values, outputs, gradients, error_estimates, newton_steps, converged }
    }
}

impl BatchPart<'_> {
    /// Removes and returns the first `max_count` tasks, or all if there are fewer. `None` if there are none.
    pub fn split_off_front(&mut self, max_count: usize) -> Option<Self> {
        let task_count = self.converged.len();
        let count = max_count.min(task_count);
        Some(Self {
            params: self.params.split_off(..self.params.len().checked_div(task_count)? * count)?,
            values: self.values.split_off_mut(..self.values.len() / task_count * count)?,
            outputs: self.outputs.split_off_mut(..self.outputs.len() / task_count * count)?,
            gradients: self.gradients.split_off_mut(..self.gradients.len() / task_count * count)?,
            error_estimates: self.error_estimates.split_off_mut(..count)?,
            newton_steps: self.newton_steps.split_off_mut(..count)?,
            converged: self.converged.split_off_mut(..count)?,
        })
    }
}

/// Solves many tasks that differ only in their params, and keeps its buffers from one call to the next.
///
/// A reduced model answers each task in microseconds. A task that it declines, and every task of another kind of model,
/// goes to [`Model::solve_all`].
pub struct BatchSolver<'a> {
    plan: BatchPlan<'a>,
    base: Task,
    tol: Option<f64>,
    outputs: OutputRequest,
    workers: Vec<Worker>,
    batch: Batch,
}

/// The tables that all batches at the same points share.
pub(super) struct BatchPlan<'a> {
    pub model: &'a Model,
    points: Vec<Point>,
    frame: PointFrame,
    evaluator: Option<ReducedEvaluator<'a>>,
}

impl Model {
    /// Prepares a [`BatchSolver`] for tasks that have the inputs of `pde`.
    pub fn batch_solver(&self, pde: &impl Pde, options: BatchOptions) -> Result<BatchSolver<'_>> {
        let base = pde.task();
        self.check_problem(&base)?;
        base.problem.check_data()?;
        let solve_options = SolveOptions { tol: options.tol, gradient: options.gradient, ..SolveOptions::default() };
        solve_options.check(&base)?;
        let tol = solve_options.requested_tol(&base)?;
        let outputs = match options.gradient {
            true => OutputRequest::Gradients,
            false if base.program().outputs.is_empty() => OutputRequest::None,
            false => OutputRequest::Values,
        };
        let points = options.points.map_or(&[][..], |points| &points.points);
        // If the domain moves, each task gets NaN at the points outside it.
        if let (Some(points), ModelKind::Reduced(model)) = (options.points, &self.kind)
            && model.parameters.map.is_identity()
        {
            points.check(&Task { params: model.parameters.map.reference_params.clone(), ..base.clone() })?;
        }
        let plan = BatchPlan::new(self, points, PointFrame::Physical);
        Ok(BatchSolver { plan, base, tol, outputs, workers: Vec::new(), batch: Batch::default() })
    }
}

impl BatchSolver<'_> {
    /// The tolerance that the estimates are compared with.
    pub fn tol(&self) -> f64 {
        self.tol.unwrap_or(self.plan.model.tol())
    }

    /// Solves one task per row of `params`, which is `[tasks, params]` in the order of
    /// [`Problem::params`](crate::Problem::params). Uses all threads. A task's failure does not affect the others.
    pub fn solve(&mut self, params: &[f64]) -> Result<&mut Batch> {
        let param_count = self.base.params.len();
        if param_count == 0 || !params.len().is_multiple_of(param_count) {
            return Err(Error::Input(format!(
                "a batch needs a row of the problem's {param_count} params for each task, but `params` has {} values",
                params.len()
            )));
        }
        let request = BatchRequest {
            base: &self.base,
            params,
            task_count: params.len() / param_count,
            tol: self.tol,
            outputs: self.outputs,
            max_estimate: self.tol(),
        };
        self.plan.solve(request, &mut self.workers, &mut self.batch)?;
        Ok(&mut self.batch)
    }
}

#[derive(Clone, Copy)]
pub(super) struct BatchRequest<'a> {
    pub base: &'a Task,
    pub params: &'a [f64],
    pub task_count: usize,
    /// The stated tolerance.
    pub tol: Option<f64>,
    pub outputs: OutputRequest,
    /// A reduced model declines a task with a larger estimate.
    pub max_estimate: f64,
}

impl<'a> BatchPlan<'a> {
    pub fn new(model: &'a Model, points: &[Point], frame: PointFrame) -> Self {
        let evaluator = match &model.kind {
            ModelKind::Reduced(reduced) => Some(ReducedEvaluator::new(reduced, points, frame)),
            ModelKind::Network(_) => None,
        };
        Self { model, points: points.to_vec(), frame, evaluator }
    }

    pub fn solve(&self, request: BatchRequest, workers: &mut Vec<Worker>, batch: &mut Batch) -> Result<()> {
        let BatchRequest { base, params, task_count, tol, .. } = request;
        batch.reset(request, self.points.len());
        if let Some(evaluator) = &self.evaluator {
            evaluator.solve(request, workers, batch);
        }

        let options =
            SolveOptions { tol, gradient: request.outputs == OutputRequest::Gradients, ..SolveOptions::default() };
        let declined: Vec<_> = (0..task_count).filter(|&index| !batch.converged[index]).collect();
        batch.fallback_count = declined.len();
        let param_count = base.params.len();
        let build_task =
            |&index: &usize| Task { params: params[index * param_count..][..param_count].to_vec(), ..base.clone() };
        for indices in declined.chunks(SOLUTIONS_PER_THREAD * rayon::current_num_threads()) {
            let tasks: Vec<_> = indices.iter().map(build_task).collect();
            for (&index, result) in indices.iter().zip(self.model.solve_all(&tasks, options)?) {
                self.store_result(index, result, batch);
            }
        }
        Ok(())
    }

    fn store_result(&self, index: usize, result: Result<Solution>, batch: &mut Batch) {
        let solution = match &result {
            Ok(solution) => Some(solution),
            Err(Error::NotConverged(best)) => Some(&**best),
            Err(_) => None,
        };
        batch.converged[index] = result.is_ok();
        batch.error_estimates[index] = solution.map_or(f64::INFINITY, Solution::error_estimate);
        batch.newton_steps[index] = solution.map_or(0, Solution::newton_steps);
        let values = solution.map(|solution| self.evaluate_solution(solution)).unwrap_or_default();
        let task_count = batch.task_count();
        for (array, source) in [
            (&mut batch.values, values.as_slice()),
            (&mut batch.outputs, solution.map_or(&[][..], Solution::output_values)),
            (&mut batch.gradients, solution.map_or(&[][..], Solution::gradients)),
        ] {
            let row_length = array.len() / task_count;
            for (offset, value) in array[index * row_length..][..row_length].iter_mut().enumerate() {
                *value = source.get(offset).copied().unwrap_or(f64::NAN);
            }
        }
        batch.failures.extend(result.err().map(|error| (index, error)));
    }

    /// `[points, fields]`, with NaN outside the domain.
    fn evaluate_solution(&self, solution: &Solution) -> Vec<f64> {
        let Ok(domain) = solution.task.domain() else { return Vec::new() };
        let points: Vec<_> =
            self.points.iter().map(|&point| self.frame.to_physical(&Cell::bounding_box(&domain), point)).collect();
        let mut values = solution.function.values(&points);
        for (point_values, point) in values.chunks_mut(solution.function.component_count).zip(points) {
            if !domain.contains(point, MAX_BOUNDARY_TOLERANCE) {
                point_values.fill(f64::NAN);
            }
        }
        values
    }
}
