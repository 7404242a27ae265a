//! Recovery from a failure of Newton's method.
//!
//! In time stepping the slab is shortened. A steady problem is retried on a finer mesh, and once by continuation: its
//! highest derivatives are multiplied by a large diffusion factor, which makes it nearly linear, and the factor is then
//! reduced to 1 while the mesh follows the layers that form.

use std::sync::Arc;

use tracing::debug;

use super::budget::WorkBudget;
use super::discretization::Discretization;
use super::indicator::PatchErrors;
use super::initial_guess::GuessSources;
use super::refinement::MeshRefiner;
use super::scale_history::ScaleHistory;
use super::slab::{SlabProblem, SlabSolver};
use super::time_step::TimeStepController;
use crate::monitor::{Progress, Stage};
use crate::nonlinear::{ContinuationOptions, ContinuationStep, run_continuation};
use crate::space::TimeSlab;

#[derive(Clone, Copy, Debug)]
pub(super) struct RecoveryOptions {
    /// The factor on the time step after a failure.
    pub step_factor: f64,
    /// After more than this many failures in one slab, `fast_step_factor` applies.
    pub failures_before_fast_reduction: usize,
    /// Reaches the time scale of a stiff transient in few attempts.
    pub fast_step_factor: f64,
    /// The failure of a steady problem at which continuation is tried. One refinement comes first, since it is cheaper.
    pub failures_before_continuation: usize,
    /// The failure at which a steady problem is abandoned.
    pub max_steady_failures: usize,
    /// The steps of the diffusion factor.
    pub continuation: ContinuationOptions,
    /// The indicator that intermediate solutions may have. It is loose, since they are only initial guesses.
    pub continuation_target: f64,
    /// The solves at one diffusion factor, each followed by a refinement if it misses `continuation_target`.
    pub max_continuation_refinements: usize,
}

impl Default for RecoveryOptions {
    fn default() -> Self {
        Self {
            step_factor: 0.4,
            failures_before_fast_reduction: 2,
            fast_step_factor: 0.125,
            failures_before_continuation: 2,
            max_steady_failures: 8,
            continuation: ContinuationOptions::default(),
            continuation_target: 1e-2,
            max_continuation_refinements: 4,
        }
    }
}

/// The state of the adaptive solver that a recovery reads or changes.
pub(super) struct Recovery<'r, 'a> {
    pub discretization: &'a Discretization<'a>,
    pub progress: Progress<'a>,
    pub history: &'r ScaleHistory,
    pub target: f64,
    pub coarse_solver: &'r mut SlabSolver<'a>,
    pub refiner: &'r mut MeshRefiner<'a>,
    pub time_steps: Option<&'r mut TimeStepController>,
    pub guesses: &'r mut GuessSources<'a>,
    pub budget: &'r mut WorkBudget,
}

impl Recovery<'_, '_> {
    /// Prepares another attempt at a slab that has failed `failure_count` times. Returns false if there is none.
    ///
    /// `errors` is of the failed iterate, and `coarse_iterate` is the last iterate of the coarse level.
    pub fn recover_from_newton_failure(
        &mut self,
        failure_count: usize,
        errors: &PatchErrors,
        coarse_iterate: &TimeSlab,
    ) -> bool {
        let options = &self.discretization.options.recovery;
        self.guesses.external = None;
        if let Some(time_steps) = &mut self.time_steps {
            self.guesses.last_attempt = None;
            let is_repeated = failure_count > options.failures_before_fast_reduction;
            let factor = if is_repeated { options.fast_step_factor } else { options.step_factor };
            return time_steps.shorten_step(factor, self.budget);
        }
        // A failed iterate may be near the solution or in a local minimum, so it alternates with the default guess.
        self.guesses.last_attempt = failure_count.is_multiple_of(2).then(|| coarse_iterate.clone());
        if failure_count == options.failures_before_continuation
            && let Some(solution) = self.solve_by_continuation()
        {
            self.guesses.last_attempt = Some(solution);
            return true;
        }
        failure_count < options.max_steady_failures && self.refiner.refine(errors, 0.0, self.budget)
    }

    /// Returns a coarse solution of the original problem, and leaves the mesh adapted to it. On failure the mesh is
    /// unchanged.
    fn solve_by_continuation(&mut self) -> Option<TimeSlab> {
        let discretization = self.discretization;
        // The diffusion factor acts on the leading entries of the Jacobian, so it needs at least one.
        discretization.domain.program.equations().leading_entries().next()?;
        let original_mesh = self.refiner.reset_mesh();
        let result = run_continuation(&discretization.options.recovery.continuation, |diffusion_factor, guess| {
            if guess.is_some() {
                (self.progress)(Stage::Continuation, diffusion_factor.recip());
            }
            match self.solve_with_diffusion(diffusion_factor, guess) {
                Some(solution) => ContinuationStep::Solved(solution),
                None if guess.is_some() && self.budget.is_exhausted() => ContinuationStep::Aborted,
                None => ContinuationStep::Failed,
            }
        });
        if let Err(error) = &result {
            debug!(?error, "continuation failed");
            self.refiner.set_mesh(original_mesh);
        }
        result.ok()
    }

    /// Solves at the coarse level and refines towards the continuation target. `None` if Newton's method fails.
    fn solve_with_diffusion(&mut self, diffusion_factor: f64, guess: Option<&TimeSlab>) -> Option<TimeSlab> {
        let discretization = self.discretization;
        let options = &discretization.options.recovery;
        let mut last_solution = None;
        for _ in 0..options.max_continuation_refinements {
            let mesh = Arc::new(self.refiner.mesh().clone());
            let coefficients = match last_solution.as_ref().or(guess) {
                Some(source) => discretization.transfer_slab(&mesh, source),
                None => discretization.compute_default_guess(&mesh),
            };
            let problem = SlabProblem {
                mesh: &mesh,
                previous_slab: None,
                history: self.history,
                diffusion_factor,
                holds_unknowns: false,
                target: self.target,
            };
            let solution = self.coarse_solver.solve(problem, coefficients, self.budget).ok()?;
            if !solution.is_converged() {
                return None;
            }
            last_solution = Some(solution.slab);
            if solution.errors.total() <= options.continuation_target
                || !self.refiner.refine(&solution.errors, options.continuation_target, self.budget)
            {
                break;
            }
        }
        self.refiner.reset_round_count();
        last_solution
    }
}
