//! The outer loops: passes with tighter targets until the estimate meets the tolerance, and retries with other
//! discretizations.

use raphson_dsl::Program;
use tracing::debug;

use super::adaptive::AdaptiveSolver;
use super::budget::WorkBudget;
use super::discretization::{Discretization, DiscretizationOptions};
use super::estimate::PassResult;
use super::leak::may_have_singular_corner;
use super::options::LeastSquaresOptions;
use super::termination::Termination;
use crate::error::Result;
use crate::monitor::Progress;
use crate::problem::Task;
use crate::solver::fit::check_misfit;
use crate::space::DiscreteFunction;

#[derive(Clone, Copy, Debug)]
pub(super) struct DriverOptions {
    /// The smallest target of the error indicator. Rounding errors dominate below it.
    pub min_target: f64,
    /// The target of the fallback pass, which gives a result on the whole domain after the first pass ran out of work.
    pub fallback_target: f64,
    /// A further pass aims at this fraction of the tolerance, so that a near miss does not cost another pass.
    pub safety_factor: f64,
    /// The smallest factor on the target between steady passes. Each continues on the last mesh, so small steps are
    /// cheap.
    pub min_steady_target_factor: f64,
    /// The same between time-stepping passes, each of which restarts from the initial time.
    pub min_transient_target_factor: f64,
    /// The degrees added in each retry after the memory limit was hit.
    pub retry_extra_degrees: [usize; 2],
}

impl Default for DriverOptions {
    fn default() -> Self {
        Self {
            min_target: 3e-14,
            fallback_target: 1e-2,
            safety_factor: 0.3,
            min_steady_target_factor: 0.03,
            min_transient_target_factor: 1e-3,
            retry_extra_degrees: [3, 6],
        }
    }
}

/// The pass with the smallest estimate, and its discretization.
pub(super) struct DriverResult<'a> {
    pub discretization: Discretization<'a>,
    pub pass: PassResult,
    /// The total over all passes and retries.
    pub newton_iteration_count: usize,
}

/// Solves `task`, and retries with another discretization for as long as the memory limit prevents convergence.
pub(super) fn solve_with_retries<'a>(
    task: &'a Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    progress: Progress,
    options: LeastSquaresOptions,
) -> Result<DriverResult<'a>> {
    let program = task.program();
    let max_flops_before_retry = options.budget.max_fraction_before_retry * options.budget.max_flops;
    let mut budget = WorkBudget::default();
    let mut best: Option<(Discretization, PassResult)> = None;
    for candidate in list_discretizations(program, &options) {
        let discretization =
            Discretization::new(task, tol, LeastSquaresOptions { discretization: candidate, ..options })?;
        if let Some((_, best_pass)) = &best {
            let patch_count_after_bisection = 1 << program.space_axes().count();
            if !discretization.fits_in_memory(patch_count_after_bisection) {
                break;
            }
            debug!(estimate = best_pass.estimate, spent_flops = budget.spent_flops, "retrying after the memory limit");
        }
        debug!(
            tol,
            coarse_degree = discretization.coarse.basis.degree,
            fine_degree = discretization.fine.basis.degree,
            weight_by_patch_size = candidate.weight_by_patch_size,
            time_stepping = discretization.stepping_axis.is_some(),
            "discretization chosen"
        );

        let mut solver = AdaptiveSolver::new(&discretization, guess, progress, budget);
        let pass = run_passes(&mut solver, task, tol, &options);
        budget = solver.budget();
        let should_retry =
            pass.estimate > tol && solver.hit_memory_limit() && budget.spent_flops < max_flops_before_retry;
        let keeps_best = best.as_ref().is_some_and(|(_, best_pass)| best_pass.estimate <= pass.estimate);
        if !keeps_best {
            best = Some((discretization, pass));
        }
        if !should_retry {
            break;
        }
    }
    let (discretization, pass) = best.expect("the first discretization is always tried");
    debug!(
        converged = pass.estimate <= tol,
        estimate = pass.estimate,
        termination = pass.termination.map(tracing::field::debug),
        newton_iterations = budget.newton_iteration_count,
        spent_flops = budget.spent_flops,
        "solve finished"
    );
    Ok(DriverResult { discretization, pass, newton_iteration_count: budget.newton_iteration_count })
}

/// The first discretization, and those of the retries.
///
/// In a steady plane problem the memory limit indicates singular data, where weighting by patch size helps. At a
/// singular corner that weighting would hide a leak. With more axes few patches fit in memory, and a higher degree is more
/// efficient.
fn list_discretizations(program: &Program, options: &LeastSquaresOptions) -> Vec<DiscretizationOptions> {
    let first = options.discretization;
    let mut candidates = vec![first];
    if program.time.is_none() && program.axes.len() == 2 {
        if !may_have_singular_corner(program) {
            candidates.push(DiscretizationOptions { weight_by_patch_size: true, ..first });
        }
    } else {
        for extra_degree in options.driver.retry_extra_degrees {
            candidates.push(DiscretizationOptions { extra_degree, ..first });
        }
    }
    candidates
}

/// Runs passes with tighter targets until the estimate meets `tol` or a pass terminates. Returns the best pass.
fn run_passes(solver: &mut AdaptiveSolver, task: &Task, tol: f64, options: &LeastSquaresOptions) -> PassResult {
    let LeastSquaresOptions { driver, budget, leak, .. } = options;
    let mut target = tol.max(driver.min_target);
    let mut best = solver.run_pass(target, budget.first_pass_fraction * budget.max_flops);
    if best.is_truncated_by_limit() && target < driver.fallback_target {
        let fallback = solver.run_pass(driver.fallback_target, budget.max_flops);
        if !fallback.is_complete {
            return best;
        }
        return PassResult { termination: best.termination, error_location: best.error_location, ..fallback };
    }

    // More digits would not mend a poor fit.
    if check_misfit(task, &best.function).is_some() {
        return best;
    }
    let is_transient = best.function.time.is_some();
    let min_factor = if is_transient { driver.min_transient_target_factor } else { driver.min_steady_target_factor };
    let mut last_estimate = best.estimate;
    let mut last_indicator = best.max_indicator;
    let mut last_leak_error = best.leak_error;
    while matches!(best.termination, None | Some(Termination::LevelsDiverged { .. })) && best.estimate > tol {
        let limit = if target <= driver.min_target { Some(Termination::RoundingLimit) } else { solver.check_limits() };
        if limit.is_some() {
            best.termination = best.termination.or(best.inconsistency).or(limit);
            break;
        }
        // A leak is not proportional to the target, so a large step would only make its confirmation expensive.
        let min_factor = if last_leak_error >= last_estimate { driver.min_steady_target_factor } else { min_factor };
        let factor = (driver.safety_factor * tol / last_estimate).clamp(min_factor, driver.safety_factor);
        target = (target.min(last_indicator) * factor).max(driver.min_target);

        let pass = solver.run_pass(target, budget.max_flops);
        last_estimate = pass.estimate;
        last_indicator = pass.max_indicator;
        if pass.is_truncated_by_limit() && !best.is_complete {
            break;
        }
        let is_leak_persistent =
            last_leak_error > tol && pass.leak_error > leak.min_persistent_fraction * last_leak_error;
        last_leak_error = pass.leak_error;
        if is_leak_persistent && pass.leak_error >= pass.estimate {
            return PassResult { termination: Some(Termination::Leak), ..pass };
        }
        if pass.estimate <= best.estimate {
            best = pass;
        } else {
            best.termination = pass.termination.map(|termination| best.inconsistency.unwrap_or(termination));
        }
    }
    best
}
