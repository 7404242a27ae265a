//! The public interface of a solve: its options and its result.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rayon::prelude::*;

use super::checked::solve_checked;
use super::levels::Levels;
use super::outputs::OutputValues;
use super::quantities::Quantities;
use crate::error::{Error, Result};
use crate::monitor::{Progress, Stage};
use crate::problem::{Pde, Points, Task};
use crate::space::DiscreteFunction;

/// The tolerance when neither the problem nor the caller sets one.
const DEFAULT_TOL: f64 = 1e-6;

/// The options of [`solve_with`] and [`solve_all`].
#[derive(Clone, Copy, Default)]
pub struct SolveOptions<'a> {
    /// The requested relative L2 error. It overrides the problem's `method { tol = ... }`.
    pub tol: Option<f64>,
    /// Receives progress events, possibly from several threads.
    pub progress: Option<Progress<'a>>,
    /// Whether to compute the derivative of each output in each param.
    pub gradient: bool,
    /// Expressions that must meet the tolerance too, each relative to its own size.
    pub quantities: Option<&'a Quantities>,
    /// Where the `quantities` must meet it. `None` selects each task's regular grid.
    pub points: Option<&'a Points>,
}

impl SolveOptions<'_> {
    /// Fails if no task of this problem can be solved with these options. Every solve calls it.
    pub fn check(&self, task: &Task) -> Result<()> {
        let program = task.program();
        if self.gradient && (program.outputs.is_empty() || program.params.is_empty()) {
            let missing = if program.outputs.is_empty() { "output" } else { "param" };
            return Err(Error::Input(format!(
                "a gradient is of outputs in params, but the problem has no `{missing}`"
            )));
        }
        self.requested_tol(task).map(drop)
    }

    /// Maps `items` in parallel. A single item reports its own progress; several report the completed fraction.
    pub(crate) fn map_tasks<T: Send, R: Send>(
        self,
        items: Vec<T>,
        stage: Stage,
        process: impl Fn(T, Self) -> R + Sync,
    ) -> Vec<R> {
        let item_count = items.len();
        let completed_count = AtomicUsize::new(0);
        let process_item = |item| {
            let result = process(item, Self { progress: self.progress.filter(|_| item_count == 1), ..self });
            if let Some(progress) = self.progress {
                let completed = 1 + completed_count.fetch_add(1, Ordering::Relaxed);
                progress(stage, completed as f64 / item_count as f64);
            }
            result
        };
        items.into_par_iter().with_max_len(1).map(process_item).collect()
    }

    /// The tolerance that the caller or the problem sets. Fails unless it lies in (0, 1).
    pub(crate) fn requested_tol(&self, task: &Task) -> Result<Option<f64>> {
        match self.tol.or(task.program().settings.tol) {
            Some(tol) if !(tol > 0.0 && tol < 1.0) => {
                Err(Error::Input(format!("the tolerance must lie between 0 and 1, not {tol}")))
            }
            tol => Ok(tol),
        }
    }
}

/// Solves one task with no training, to the problem's tolerance.
///
/// # Errors
/// [`Error::NotConverged`] if the tolerance is not reached. It holds the best result so far.
pub fn solve(pde: &impl Pde) -> Result<Solution> {
    solve_with(pde, SolveOptions::default())
}

/// [`solve`], with options.
pub fn solve_with(pde: &impl Pde, options: SolveOptions) -> Result<Solution> {
    let task = pde.task();
    let start = Instant::now();
    let tol = options.requested_tol(&task)?.unwrap_or(DEFAULT_TOL);
    let mut solution = solve_checked(&task, tol, None, options)?;
    solution.seconds = start.elapsed().as_secs_f64();
    solution.into_result()
}

/// [`solve_with`] for many tasks, which share the threads. A task's failure does not affect the other results.
pub fn solve_all(tasks: &[impl Pde], options: SolveOptions) -> Vec<Result<Solution>> {
    options.map_tasks(tasks.iter().map(Pde::task).collect(), Stage::SolvingTasks, |task, options| {
        solve_with(&task, options)
    })
}

/// The fields of one task, as functions that can be evaluated anywhere in its domain.
#[derive(Clone)]
pub struct Solution {
    pub(crate) task: Task,
    pub(crate) function: DiscreteFunction,
    pub(crate) tol: f64,
    pub(crate) error_estimate: f64,
    pub(crate) shortfall: Option<String>,
    pub(crate) newton_steps: usize,
    pub(crate) seconds: f64,
    pub(crate) estimate_seconds: f64,
    /// `None` if `function` has no second approximation, and once the outputs have been checked.
    pub(crate) levels: Option<Levels>,
    pub(crate) outputs: OutputValues,
}

impl Solution {
    pub(crate) fn into_result(self) -> Result<Self> {
        if self.shortfall.is_none() { Ok(self) } else { Err(Error::NotConverged(Box::new(self))) }
    }

    pub fn task(&self) -> &Task {
        &self.task
    }

    /// One field at one point, whose coordinates are in the domain's order.
    pub fn value(&self, field: &str, point: &[f64]) -> Result<f64> {
        let component = find_name("field", field, &self.task.problem.fields())?;
        Ok(self.values(&Points::new(&self.task, [point])?)?[component])
    }

    /// Every field at each point: a row per point, in the order of [`Problem::fields`](crate::Problem::fields).
    pub fn values(&self, points: &Points) -> Result<Vec<f64>> {
        points.check(&self.task)?;
        Ok(self.function.values(&points.points))
    }

    /// The name and value of each `unknown`.
    pub fn unknowns(&self) -> Vec<(&str, f64)> {
        let unknowns = self.task.program().unknowns.iter().enumerate();
        unknowns.map(|(index, unknown)| (unknown.name.as_str(), self.function.unknown_value(index))).collect()
    }

    /// The name and value of each `output`. A value is NaN if the solve did not get as far as its time.
    pub fn outputs(&self) -> Vec<(&str, f64)> {
        self.task.problem.outputs().into_iter().zip(self.outputs.values.iter().copied()).collect()
    }

    /// The values of [`Solution::outputs`].
    pub fn output_values(&self) -> &[f64] {
        &self.outputs.values
    }

    /// The value of one `output`.
    pub fn output(&self, name: &str) -> Result<f64> {
        let index = find_name("output", name, &self.task.problem.outputs())?;
        Ok(self.outputs.values.get(index).copied().unwrap_or(f64::NAN))
    }

    /// The derivative of each output in each param: a row per output, in the orders of
    /// [`Problem::outputs`](crate::Problem::outputs) and [`Problem::params`](crate::Problem::params).
    /// Empty unless [`SolveOptions::gradient`] was set.
    pub fn gradients(&self) -> &[f64] {
        &self.outputs.gradients
    }

    /// The derivative of one output in one param. Fails unless [`SolveOptions::gradient`] was set.
    pub fn gradient(&self, output: &str, param: &str) -> Result<f64> {
        let row = find_name("output", output, &self.task.problem.outputs())?;
        let column = find_name("param", param, &self.task.problem.params())?;
        let derivative = self.outputs.gradients.get(row * self.task.params.len() + column).copied();
        derivative.ok_or_else(|| Error::Input("no gradient was computed; set `SolveOptions::gradient`".to_owned()))
    }

    /// The estimated L2 error of the worst judged field, relative to its variation, or that of an output, a derivative
    /// or a requested quantity if that is larger. Infinite if no estimate exists.
    pub fn error_estimate(&self) -> f64 {
        self.error_estimate
    }

    /// The tolerance that the estimate was compared with.
    pub fn tol(&self) -> f64 {
        self.tol
    }

    /// Where and why the tolerance was missed, and what to try. `None` if the result can be trusted.
    pub fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    /// The number of Newton iterations, including those of rejected slabs and meshes.
    pub fn newton_steps(&self) -> usize {
        self.newton_steps
    }

    /// The time spent solving.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// With a model, the further time spent on the error estimate. Without one it is part of the solve.
    pub fn estimate_seconds(&self) -> f64 {
        self.estimate_seconds
    }
}

/// The index of `name` among `names`, which are the problem's names of one `kind`.
fn find_name(kind: &str, name: &str, names: &[&str]) -> Result<usize> {
    let normalised = raphson_dsl::normalise(name);
    let missing = || Error::Input(format!("there is no {kind} `{name}`; the {kind}s are {}", names.join(", ")));
    names.iter().position(|&candidate| candidate == normalised).ok_or_else(missing)
}

impl std::fmt::Debug for Solution {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Solution");
        fields.field("error_estimate", &self.error_estimate).field("shortfall", &self.shortfall).finish_non_exhaustive()
    }
}
