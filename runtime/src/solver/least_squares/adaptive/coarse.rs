//! An attempt at the coarse level, with the checks that need its factorization.

use super::AdaptiveSolver;
use crate::metrics::Moments;
use crate::solver::least_squares::consistency::find_gauge;
use crate::solver::least_squares::estimate::ErrorAccumulator;
use crate::solver::least_squares::growth::SlabGrowth;
use crate::solver::least_squares::indicator::PatchErrors;
use crate::solver::least_squares::slab::SlabProblem;
use crate::solver::least_squares::termination::Termination;
use crate::space::TimeSlab;

/// What remains of an attempt at the coarse level once its system is dropped.
pub(super) struct CoarseSolution {
    pub slab: TimeSlab,
    pub errors: PatchErrors,
    pub moments: Vec<Moments>,
    pub growth: SlabGrowth,
    /// Of an accurate solution without time stepping.
    pub smallest_singular_value: Option<f64>,
}

impl AdaptiveSolver<'_> {
    /// Returns the coarse solution, or `None` after a recovery from a Newton failure. The system and its
    /// factorization are dropped, which frees their memory for the fine level.
    pub(super) fn solve_coarse(
        &mut self,
        problem: SlabProblem,
        failure_count: &mut usize,
        accumulator: &mut ErrorAccumulator,
    ) -> Result<Option<CoarseSolution>, Termination> {
        let discretization = self.discretization;
        let guess = self.guesses.compute_guess(discretization, problem.mesh, problem.previous_slab);
        let coarse = self
            .coarse_solver
            .solve(problem, guess, &mut self.budget)
            .map_err(|residual| accumulator.record_non_finite(residual))?;
        accumulator.record_attempt(&coarse);
        if problem.holds_unknowns {
            // The first guess need not give a solution, and then the fit starts as it would have.
            let refines = coarse.is_converged()
                && coarse.errors.total() > self.target.sqrt() * discretization.options.adaptive.held_target_factor
                && self.refine_slab(&coarse.errors);
            self.held_mesh_count = if refines { self.held_mesh_count - 1 } else { 0 };
            return Ok(None);
        }
        if !coarse.is_converged() {
            *failure_count += 1;
            if self.recovery().recover_from_newton_failure(*failure_count, &coarse.errors, &coarse.slab) {
                return Ok(None);
            }
            accumulator.keep_failed_iterate(coarse.slab.clone());
            // On a linear problem, only the ridge on a nearly singular mode can slow Newton's method.
            if coarse.system.is_linear() && self.time_steps.is_none() {
                discretization.check_null_space(&coarse)?;
            }
            return Err(self.describe_newton_failure(coarse.newton.status));
        }

        // A structural null space shows on any mesh, whereas a steeply graded mesh can show a spurious one.
        if !self.is_null_space_checked
            && let Err(termination) = discretization.check_null_space(&coarse)
        {
            if self.shorten_for_null_space() {
                return Ok(None);
            }
            accumulator.keep_failed_iterate(coarse.slab);
            return Err(termination);
        }
        self.is_null_space_checked = true;
        self.check_balance(&coarse.errors).inspect_err(|_| accumulator.keep_failed_iterate(coarse.slab.clone()))?;

        let max_indicator = match problem.previous_slab {
            None => discretization.options.adaptive.max_first_slab_indicator,
            Some(_) => self.allowed_indicator(),
        };
        let moments = coarse.system.compute_moments(&coarse.state);
        if self.time_steps.is_some() && coarse.errors.total() < max_indicator {
            self.history.update_peaks(&moments);
        }
        let is_accurate = coarse.errors.total() <= self.allowed_indicator();
        let growth = is_accurate.then(|| self.growth.measure_growth(&coarse, &moments, &self.history, self.target));
        // The levels weight observations differently, and so have different singular values.
        let tests_conditioning =
            is_accurate && self.time_steps.is_none() && discretization.domain.program.observations.is_empty();
        let smallest_mode = tests_conditioning.then(|| coarse.find_smallest_mode()).flatten();
        self.guesses.last_attempt = Some(coarse.slab.clone());
        Ok(Some(CoarseSolution {
            slab: coarse.slab,
            errors: coarse.errors,
            moments,
            growth: growth.unwrap_or_default(),
            smallest_singular_value: smallest_mode.map(|mode| mode.singular_value),
        }))
    }

    /// Fails if the sources of a problem with a gauge do not balance. Smaller patches would hide that, since their rows are
    /// divided by larger derivatives.
    fn check_balance(&mut self, errors: &PatchErrors) -> Result<(), Termination> {
        let options = &self.discretization.options.consistency;
        let Some(gauge) = find_gauge(&self.discretization.domain) else { return Ok(()) };
        let is_accepted = errors.total() <= self.target;
        let is_imbalanced = errors.residual_to_tail > options.min_residual_to_tail
            && errors.total() > options.min_condition_residual
            && (!is_accepted || self.imbalanced_mesh_count > 0);
        self.imbalanced_mesh_count = if is_imbalanced { self.imbalanced_mesh_count + 1 } else { 0 };
        let is_conclusive =
            is_imbalanced && (is_accepted || self.imbalanced_mesh_count == options.max_imbalanced_mesh_count);
        if is_conclusive { Err(Termination::Imbalanced { gauge }) } else { Ok(()) }
    }

    /// Fast growth over a long slab looks like a null space. Returns false if the slab is too short for that.
    fn shorten_for_null_space(&mut self) -> bool {
        let options = &self.discretization.options.adaptive;
        self.time_steps.as_mut().is_some_and(|time_steps| {
            time_steps.step() > options.null_space_step_fraction * self.discretization.domain.extent(time_steps.axis)
                && time_steps.shorten_step(options.null_space_step_fraction.sqrt(), &self.budget)
        })
    }
}
