//! `raphson solve` with a reduced model, where a task's result is a few numbers and never a `Solution`.

use std::time::Instant;

use raphson::{BatchOptions, BatchSolver, Method, Model, OutputRow, Points, Result, Stage, Task, TaskList};

use crate::arguments::SolveArguments;
use crate::console::{self, ProgressDisplay};
use crate::interrupt::InterruptGuard;
use crate::solve::{Writers, recover_best_solution};
use crate::sweep_report::{SweepReport, TaskSummary};

/// A batch has this many tasks per thread, unless their fields have more than `MAX_VALUE_COUNT` values.
const TASKS_PER_THREAD: usize = 128;
const MAX_VALUE_COUNT: usize = 1 << 22;

pub struct BatchSweep<'a> {
    solver: BatchSolver<'a>,
    /// Where the fields are written, if they are.
    points: Option<Points>,
    batch_size: usize,
}

impl<'a> BatchSweep<'a> {
    /// `None` unless `model` is reduced, and the arguments ask only for tables at points that all tasks share.
    pub fn new(
        model: &'a Model,
        arguments: &SolveArguments,
        tasks: &TaskList,
        points: Option<&Points>,
        exports_fields: bool,
    ) -> Result<Option<Self>> {
        let Some(first_task) = tasks.iter().next() else { return Ok(None) };
        let problem = first_task.problem();
        let needs_solutions = tasks.task_count() == 1
            || arguments.plot.is_some()
            || arguments.reference.is_some()
            || !arguments.also.is_empty()
            || problem.has_unknowns();
        let needs_grid = exports_fields && points.is_none();
        if model.method() != Method::Reduced || needs_solutions || needs_grid && problem.has_moving_geometry() {
            return Ok(None);
        }
        let points =
            if needs_grid { Some(Points::grid(&first_task)?) } else { points.filter(|_| exports_fields).cloned() };
        let options = BatchOptions { points: points.as_ref(), tol: arguments.tol, gradient: arguments.gradient };
        let values_per_task = points.as_ref().map_or(1, |points| points.iter().len() * problem.fields().len());
        let batch_size =
            (TASKS_PER_THREAD * rayon::current_num_threads()).min(MAX_VALUE_COUNT.div_ceil(values_per_task.max(1)));
        Ok(Some(Self { solver: model.batch_solver(&first_task, options)?, points, batch_size }))
    }

    pub fn run(mut self, tasks: &TaskList, writers: &InterruptGuard<Writers>, report: &mut SweepReport) -> Result<()> {
        let progress = ProgressDisplay::new();
        let tol = self.solver.tol();
        let mut fallback_count = 0;
        for first_index in (0..tasks.task_count()).step_by(self.batch_size) {
            progress.update(Stage::SolvingTasks, first_index as f64 / tasks.task_count() as f64);
            let batch_tasks: Vec<_> = tasks.iter_range(first_index..first_index + self.batch_size).collect();
            let params: Vec<_> = batch_tasks.iter().flat_map(Task::params).copied().collect();
            let start = Instant::now();
            let batch = self.solver.solve(&params)?;
            let seconds = start.elapsed().as_secs_f64();
            report.elapsed_seconds += seconds;
            fallback_count += batch.fallback_count;

            let to_row = |(index, task): (usize, &'_ Task)| OutputRow {
                task_index: first_index + index,
                params: &params[index * task.params().len()..][..task.params().len()],
                outputs: batch.get_outputs(index),
                gradients: batch.get_gradients(index),
                error_estimate: batch.error_estimates[index],
                is_converged: batch.converged[index],
            };
            writers.update(|writers| {
                if let (Some(export), Some(points)) = (&mut writers.export, &self.points) {
                    export.append_batch(batch_tasks[0].problem(), first_index, points, batch)?;
                }
                writers.append_rows(
                    batch_tasks.iter().enumerate().map(to_row),
                    (0..batch.task_count()).filter(|&index| batch.has_result(index)).count(),
                )
            })?;

            let mut failures = std::mem::take(&mut batch.failures).into_iter().peekable();
            for index in 0..batch.task_count() {
                if let Some((_, error)) = failures.next_if(|&(failed_index, _)| failed_index == index) {
                    report.add_outcome(first_index + index, recover_best_solution(Err(error)), None)?;
                    continue;
                }
                let summary = TaskSummary {
                    error_estimate: batch.error_estimates[index],
                    tol,
                    shortfall: None,
                    newton_steps: batch.newton_steps[index],
                    seconds: seconds / batch.task_count() as f64,
                    estimate_seconds: 0.0,
                    unknowns: &[],
                    rms_misfit: None,
                    outputs: batch.get_outputs(index),
                    gradients: batch.get_gradients(index),
                };
                report.add_summary(first_index + index, &summary)?;
            }
        }
        drop(progress);
        if fallback_count > 0 {
            console::print_message(&format!(
                "note: the model declined {fallback_count} of the tasks, which were solved in full"
            ));
        }
        Ok(())
    }
}
