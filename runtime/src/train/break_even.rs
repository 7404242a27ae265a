//! Measures from how many tasks on training has paid for itself.

use std::time::Instant;

use super::family::Family;
use crate::error::Result;
use crate::model::{BatchOptions, Method, Model};
use crate::problem::{Points, Task};
use crate::random::RandomStream;
use crate::solver::{SolveOptions, solve_all};

/// Each timing runs on more tasks until it has taken this long, or has used them all.
const TIMING_SECONDS: f64 = 0.3;
const TASK_COUNT: usize = 512;

/// The number of tasks from which `training_seconds` and solving with `model` take less time than solving alone, at
/// the model's tolerance and on all threads. `None` if the model is not faster.
pub(super) fn measure_break_even(
    model: &Model,
    family: &Family,
    seed: u64,
    training_seconds: f64,
) -> Result<Option<u64>> {
    let tasks = family.generate_tasks(RandomStream::Testing, TASK_COUNT, seed)?;
    let options = SolveOptions { tol: Some(model.tol()), ..SolveOptions::default() };
    let solve_seconds = measure_seconds_per_task(&tasks, 1, |tasks| {
        solve_all(tasks, options);
        Ok(())
    })?;
    let model_seconds = if model.method() == Method::Reduced && !family.base.params.is_empty() {
        let points = Points::grid(&tasks[0])
            .ok()
            .map(|grid| Points::new_unchecked(grid.points[..1].to_vec(), family.base.program().axes.len()));
        let mut solver =
            model.batch_solver(&tasks[0], BatchOptions { points: points.as_ref(), ..BatchOptions::default() })?;
        measure_seconds_per_task(&tasks, crate::backend::LANES, |tasks| {
            solver.solve(&tasks.iter().flat_map(|task| task.params.clone()).collect::<Vec<_>>()).map(drop)
        })?
    } else {
        measure_seconds_per_task(&tasks, 1, |tasks| model.solve_all(tasks, options).map(drop))?
    };
    tracing::debug!(solve_seconds, model_seconds, "timed a task with no model and with the model");
    Ok((model_seconds < solve_seconds).then(|| (training_seconds / (solve_seconds - model_seconds)).ceil() as u64))
}

/// Times `solve` on chunks that double in size from `tasks_per_thread` for each thread.
fn measure_seconds_per_task(
    tasks: &[Task],
    tasks_per_thread: usize,
    mut solve: impl FnMut(&[Task]) -> Result<()>,
) -> Result<f64> {
    let start_time = Instant::now();
    let mut solved_count = 0;
    while solved_count < tasks.len() && start_time.elapsed().as_secs_f64() < TIMING_SECONDS {
        let end = (2 * solved_count).max(tasks_per_thread * rayon::current_num_threads()).min(tasks.len());
        solve(&tasks[solved_count..end])?;
        solved_count = end;
    }
    Ok(start_time.elapsed().as_secs_f64() / solved_count as f64)
}
