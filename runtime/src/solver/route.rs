//! Chooses the method for a task: Galerkin where it has a weak form, and else least squares.

use tracing::debug;

use super::galerkin::{Termination, solve_galerkin};
use super::least_squares::solve_least_squares;
use super::solution::Solution;
use crate::error::Result;
use crate::monitor::Progress;
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// Solves `task` to the tolerance `tol`. Newton's method starts from `guess`, if there is one.
///
/// A solve that misses the tolerance is `Ok`, with a `shortfall`.
pub(crate) fn solve_task(
    task: &Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    progress: Progress,
) -> Result<Solution> {
    let solve_by_least_squares = || Ok(solve_least_squares(task, tol, guess, progress)?.0);
    if let Err(reason) = task.program().check_weak_form_candidate() {
        debug!(%reason, "solving by least squares");
        return solve_by_least_squares();
    }
    debug!("solving the weak form by the Galerkin method");
    let domain = task.checked_domain()?;
    // On a worker thread, the many short parallel loops start without waking another thread.
    match rayon::scope(|_| solve_galerkin(task, domain, tol, guess, progress)) {
        // Near the level of rounding errors, least squares by QR may reach a smaller error.
        Ok((galerkin, Termination::Stagnated)) => {
            debug!(estimate = galerkin.error_estimate, "the Galerkin solve stagnated; solving by least squares");
            let (other, is_ill_posed) = solve_least_squares(task, tol, guess, progress)?;
            Ok(if galerkin.error_estimate < other.error_estimate && !is_ill_posed { galerkin } else { other })
        }
        Ok((solution, _)) => Ok(solution),
        Err(reason) => {
            debug!(%reason, "solving by least squares");
            solve_by_least_squares()
        }
    }
}
