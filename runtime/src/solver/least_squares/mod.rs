//! Adaptive least-squares collocation on polynomial patches, in adaptive time slabs.
//!
//! The problem is solved at two levels, with different degrees and row weights. Each level carries its own state from
//! slab to slab, so their difference includes the growth of the error in time. The fine level is returned.
//!
//! From the outermost loop inwards:
//!
//! - [`driver`] runs passes with tighter targets, and retries with other discretizations.
//! - [`adaptive`] runs one pass, using [`time_step`], [`refinement`], [`recovery`] and [`budget`].
//! - [`slab`] solves one slab at one level, using [`newton`], [`linear_solver`] and [`indicator`].
//!
//! [`estimate`] decides whether the result can be trusted. [`probes`], [`growth`], [`conditioning`], [`inflow`],
//! [`consistency`], [`leak`], [`shocks`] and [`guards`] find the errors that both levels share.

mod adaptive;
mod boundary_dynamics;
mod budget;
mod conditioning;
mod consistency;
mod discretization;
mod driver;
mod estimate;
mod growth;
mod guards;
mod indicator;
mod inflow;
mod initial_guess;
mod initial_mesh;
mod leak;
mod linear_solver;
mod newton;
mod options;
mod probes;
mod recovery;
mod refinement;
mod scale_history;
mod shocks;
mod slab;
mod tangent;
mod termination;
#[cfg(test)]
mod tests;
mod time_step;
mod timing_errors;

use options::LeastSquaresOptions;
use termination::Termination;

use super::levels::Levels;
use super::solution::Solution;
use crate::error::Result;
use crate::monitor::Progress;
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// Solves `task` to the tolerance `tol`. Newton's method starts from `guess`, if there is one.
///
/// A solve that misses the tolerance is `Ok`, with a `shortfall`. The flag tells whether that says the problem is ill posed.
pub(crate) fn solve_least_squares(
    task: &Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    progress: Progress,
) -> Result<(Solution, bool)> {
    solve_with_options(task, tol, guess, progress, LeastSquaresOptions::default())
}

fn solve_with_options(
    task: &Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    progress: Progress,
    options: LeastSquaresOptions,
) -> Result<(Solution, bool)> {
    // On a worker thread, the many short parallel loops start without waking another thread.
    let result = rayon::scope(|_| driver::solve_with_retries(task, tol, guess, progress, options))?;
    let pass = result.pass;
    if let Some(Termination::OutsideTable { input, argument }) = pass.termination {
        return Err(termination::outside_table_error(task, input, argument));
    }
    let tangents = tangent::LeastSquaresTangents { tol, options: result.discretization.options };
    let is_ill_posed = pass.termination.is_some_and(Termination::is_ill_posed);
    let solution = Solution {
        task: task.clone(),
        shortfall: termination::format_shortfall(&result.discretization, &pass),
        function: pass.function,
        tol,
        error_estimate: pass.estimate,
        newton_steps: result.newton_iteration_count,
        seconds: 0.0,
        estimate_seconds: 0.0,
        levels: Some(Levels::new(pass.coarse_function.into(), tangents)),
        outputs: Default::default(),
    };
    Ok((solution, is_ill_posed))
}
