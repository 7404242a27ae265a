//! One pass over the domain: slab after slab, each refined until its error indicator meets a target.

mod coarse;
mod options;

use std::sync::Arc;

use coarse::CoarseSolution;
pub(super) use options::AdaptiveOptions;

use tracing::{debug, trace};

use super::budget::WorkBudget;
use super::discretization::Discretization;
use super::estimate::{ErrorAccumulator, PassResult};
use super::growth::{GrowthMonitor, SlabGrowth};
use super::indicator::PatchErrors;
use super::initial_guess::{GuessSources, prolong_coefficients};
use super::recovery::Recovery;
use super::refinement::MeshRefiner;
use super::scale_history::ScaleHistory;
use super::slab::{SlabProblem, SlabSolution, SlabSolver};
use super::termination::{Limit, Termination};
use super::time_step::TimeStepController;
use crate::mesh::Mesh;
use crate::monitor::{Progress, Stage};
use crate::nonlinear::NewtonStatus;
use crate::space::{DiscreteFunction, TimeSlab};

/// An accepted slab at both levels.
struct SlabPair {
    coarse: TimeSlab,
    fine: TimeSlab,
}

/// Runs passes on one discretization. A steady pass continues on the mesh of the previous one.
pub(super) struct AdaptiveSolver<'a> {
    discretization: &'a Discretization<'a>,
    progress: Progress<'a>,
    coarse_solver: SlabSolver<'a>,
    fine_solver: SlabSolver<'a>,
    refiner: MeshRefiner<'a>,
    /// `None` if the whole domain is one slab.
    time_steps: Option<TimeStepController>,
    guesses: GuessSources<'a>,
    budget: WorkBudget,
    history: ScaleHistory,
    growth: GrowthMonitor<'a>,
    is_null_space_checked: bool,
    /// The meshes that may still be tried with a fit's unknowns held at their first guesses. On a mesh that is too coarse,
    /// they would move to wherever the truncation error is least.
    held_mesh_count: usize,
    /// The meshes in a row on which a smooth solution has missed the equations.
    imbalanced_mesh_count: usize,
    /// The current pass's target for the error indicator.
    target: f64,
}

impl<'a> AdaptiveSolver<'a> {
    /// `budget` holds the work that earlier discretizations have spent.
    pub fn new(
        discretization: &'a Discretization<'a>,
        guess: Option<&'a DiscreteFunction>,
        progress: Progress<'a>,
        budget: WorkBudget,
    ) -> Self {
        let cuts = discretization.find_fixed_cuts();
        let mesh = discretization.build_initial_mesh(&cuts);

        let program = discretization.domain.program;
        let is_fit = !program.unknowns.is_empty() && !program.observations.is_empty() && guess.is_none();
        let create_controller = |axis: usize| TimeStepController::new(discretization, axis, &cuts[axis]);
        Self {
            discretization,
            progress,
            coarse_solver: SlabSolver::new(discretization, &discretization.coarse),
            fine_solver: SlabSolver::new(discretization, &discretization.fine),
            refiner: MeshRefiner::new(discretization, mesh),
            time_steps: discretization.stepping_axis.map(create_controller),
            guesses: GuessSources { last_attempt: None, external: guess },
            budget,
            history: discretization.create_scale_history(),
            growth: GrowthMonitor::new(discretization),
            is_null_space_checked: false,
            held_mesh_count: if is_fit { discretization.options.adaptive.max_held_mesh_count } else { 0 },
            imbalanced_mesh_count: 0,
            target: 0.0,
        }
    }

    pub fn budget(&self) -> WorkBudget {
        self.budget
    }

    pub fn hit_memory_limit(&self) -> bool {
        self.refiner.hit_memory_limit()
    }

    /// The resource limit that makes a further pass useless, if there is one.
    pub fn check_limits(&self) -> Option<Termination> {
        let limit = if self.budget.is_exhausted() {
            Limit::Flops(self.budget.max_flops)
        } else if self.hit_memory_limit() {
            Limit::MemoryBytes(self.discretization.options.discretization.max_slab_bytes)
        } else {
            return None;
        };
        Some(self.describe_limit(limit))
    }

    /// The limit that the current mesh exceeds before any work is spent on it.
    fn check_size(&self) -> Option<Termination> {
        let discretization = self.discretization;
        let options = &discretization.options;
        let patch_count = self.refiner.mesh().cells.len();
        let min_flops =
            options.budget.min_factorization_count * patch_count as f64 * discretization.estimate_patch_flops();
        let limit = if !discretization.fits_in_memory(patch_count) {
            Limit::MemoryBytes(options.discretization.max_slab_bytes)
        } else if min_flops > options.budget.max_flops {
            Limit::Flops(options.budget.max_flops)
        } else {
            return None;
        };
        Some(Termination::TooLarge { limit, patch_count })
    }

    fn describe_limit(&self, limit: Limit) -> Termination {
        let patch_count = self.refiner.mesh().cells.len();
        let time_step = self.time_steps.as_ref().map(TimeStepController::step);
        Termination::ResourceLimit { limit, patch_count, time_step }
    }

    /// Solves the whole domain with each slab's indicator within `target`, unless the total work exceeds `max_flops`.
    pub fn run_pass(&mut self, target: f64, max_flops: f64) -> PassResult {
        debug!(indicator_target = target, max_flops, "pass started");
        self.target = target;
        self.budget.max_flops = max_flops;
        let pass = loop {
            self.history.restart(target);
            let mut accumulator = ErrorAccumulator::new(self.discretization);
            let result = if let Some(limit) = self.check_size().filter(|_| self.budget.spent_flops == 0.0) {
                Err(limit)
            } else if self.time_steps.is_some() {
                self.step_through_time(&mut accumulator)
            } else {
                self.solve_slab(None, &mut accumulator).map(drop)
            };
            match result {
                Err(Termination::ScalesChanged) => debug!("a small field grows, so the pass starts again"),
                result => break accumulator.finish(result.err(), self.growth.amplified_rounding_error),
            }
        };
        debug!(
            indicator_target = target,
            estimate = pass.estimate,
            leak_error = pass.leak_error,
            slab_count = pass.function.slabs.len(),
            patch_count = self.refiner.mesh().cells.len(),
            spent_flops = self.budget.spent_flops,
            termination = pass.termination.map(tracing::field::debug),
            "pass finished"
        );
        pass
    }

    fn step_through_time(&mut self, accumulator: &mut ErrorAccumulator) -> Result<(), Termination> {
        if let Some(time_steps) = &mut self.time_steps {
            time_steps.restart();
        }
        self.refiner.reset_mesh();
        self.growth = GrowthMonitor::new(self.discretization);
        let mut previous = None;
        while let Some(time_steps) = &self.time_steps
            && !time_steps.is_finished()
        {
            (self.progress)(Stage::TimeStepping, time_steps.completed_fraction());
            self.guesses.last_attempt = None;
            self.refiner.reset_round_count();
            previous = Some(self.solve_slab(previous.as_ref(), accumulator)?);
        }
        Ok(())
    }

    /// Repeats attempts at the next slab until one is accepted.
    fn solve_slab(
        &mut self,
        previous: Option<&SlabPair>,
        accumulator: &mut ErrorAccumulator,
    ) -> Result<SlabPair, Termination> {
        let mut failure_count = 0;
        loop {
            if let Some(slabs) = self.attempt_slab(previous, &mut failure_count, accumulator)? {
                return Ok(slabs);
            }
        }
    }

    /// Solves the next slab at both levels and adds it to `accumulator`. Returns `None` if the slab was rejected, after
    /// changing the mesh, the time step or the guess.
    fn attempt_slab(
        &mut self,
        previous: Option<&SlabPair>,
        failure_count: &mut usize,
        accumulator: &mut ErrorAccumulator,
    ) -> Result<Option<SlabPair>, Termination> {
        let discretization = self.discretization;
        let fine_factor = discretization.options.adaptive.fine_indicator_factor;
        if self.time_steps.is_none() {
            (self.progress)(Stage::Refining, self.budget.spent_fraction());
        }
        let mesh = self.build_slab_mesh();
        let allowed_indicator = self.allowed_indicator();
        // A copy, so that both levels use the scales from before this attempt.
        let history = self.history.clone();
        let coarse_problem = SlabProblem {
            mesh: &mesh,
            previous_slab: previous.map(|slabs| &slabs.coarse),
            history: &history,
            diffusion_factor: 1.0,
            holds_unknowns: self.held_mesh_count > 0,
            target: self.target,
        };
        let Some(coarse) = self.solve_coarse(coarse_problem, failure_count, accumulator)? else {
            return Ok(None);
        };
        if coarse.errors.total() > allowed_indicator && self.refine_slab(&coarse.errors)
            || self.shorten_for_growth(&coarse.growth)
        {
            return Ok(None);
        }

        let fine_problem = SlabProblem { previous_slab: previous.map(|slabs| &slabs.fine), ..coarse_problem };
        let prolonged = prolong_coefficients(&coarse.slab, &discretization.dof_layout(&discretization.fine, &mesh));
        let fine = self
            .fine_solver
            .solve(fine_problem, prolonged.clone(), &mut self.budget)
            .map_err(|residual| accumulator.record_non_finite(residual))?;
        if !fine.is_converged() {
            *failure_count += 1;
            if self.recovery().recover_from_newton_failure(*failure_count, &fine.errors, &coarse.slab) {
                return Ok(None);
            }
        }
        if fine.errors.total() > fine_factor * allowed_indicator && self.refine_slab(&fine.errors) {
            return Ok(None);
        }

        if fine.errors.jump_error.is_some_and(|error| self.shorten_for_jump(error)) {
            return Ok(None);
        }
        if let Some(coarse_value) = coarse.smallest_singular_value
            && let Some(errors) = discretization
                .check_smallest_mode(&fine, coarse_value)
                .inspect_err(|_| accumulator.keep_failed_iterate(fine.slab.clone()))?
        {
            if self.refiner.refine(&errors, 0.0, &self.budget) {
                return Ok(None);
            }
            accumulator.keep_failed_iterate(fine.slab);
            return Err(Termination::MayBeSingular);
        }

        // Above 1 only if a limit has prevented refinement.
        let indicator_ratio = coarse.errors.total().max(fine.errors.total() / fine_factor) / allowed_indicator;
        let level_difference =
            accumulator.add_slab(&fine, prolonged, coarse.errors.total(), indicator_ratio * self.target);
        accumulator.coarse_slabs.push(coarse.slab.clone());
        self.check_termination(&fine, indicator_ratio, level_difference)?;
        trace!(
            time = self.time_steps.as_ref().map(TimeStepController::time),
            time_step = self.time_steps.as_ref().map(TimeStepController::step),
            patch_count = mesh.cells.len(),
            indicator_ratio,
            level_difference,
            "slab accepted"
        );
        self.prepare_next_slab(&coarse, fine.scales())?;
        Ok(Some(SlabPair { coarse: coarse.slab, fine: fine.slab }))
    }

    /// Recovery stops at the end of the budget, and the failure then says nothing about the problem.
    fn describe_newton_failure(&self, status: NewtonStatus) -> Termination {
        if self.budget.is_exhausted() && self.time_steps.is_some() {
            self.describe_limit(Limit::Flops(self.budget.max_flops))
        } else {
            Termination::NewtonFailed(status)
        }
    }

    /// Both levels place a jump about equally badly, and the error persists. Returns false once it is negligible.
    fn shorten_for_jump(&mut self, indicator: f64) -> bool {
        let options = &self.discretization.options.adaptive;
        let excess = indicator / (options.jump_target_fraction * self.target).max(options.min_jump_indicator);
        self.time_steps.as_mut().is_some_and(|time_steps| {
            excess > 1.0 && time_steps.shorten_step((0.5 / excess).max(options.min_jump_step_factor), &self.budget)
        })
    }

    /// Returns false unless the step was too long for `growth`.
    fn shorten_for_growth(&mut self, growth: &SlabGrowth) -> bool {
        let options = &self.discretization.options.growth;
        self.time_steps.as_mut().is_some_and(|time_steps| {
            let exponent = growth.rate * time_steps.step();
            exponent > options.max_step_exponent
                && time_steps.shorten_step(options.step_exponent / exponent, &self.budget)
        })
    }

    fn build_slab_mesh(&mut self) -> Arc<Mesh> {
        let mesh = self.refiner.mesh();
        Arc::new(match &mut self.time_steps {
            Some(time_steps) => mesh.with_interval(time_steps.axis, time_steps.choose_interval()),
            None => mesh.clone(),
        })
    }

    fn allowed_indicator(&self) -> f64 {
        self.time_steps.as_ref().map_or(self.target, |time_steps| time_steps.allowed_indicator(self.target))
    }

    fn recovery(&mut self) -> Recovery<'_, 'a> {
        Recovery {
            discretization: self.discretization,
            progress: self.progress,
            history: &self.history,
            target: self.target,
            coarse_solver: &mut self.coarse_solver,
            refiner: &mut self.refiner,
            time_steps: self.time_steps.as_mut(),
            guesses: &mut self.guesses,
            budget: &mut self.budget,
        }
    }

    /// Bisects patches, shortens the time step, or both. Returns false if neither has changed.
    fn refine_slab(&mut self, errors: &PatchErrors) -> bool {
        let options = &self.discretization.options.adaptive;
        let allowed_indicator = self.allowed_indicator();
        let time_indicator = errors.total_along(self.discretization.stepping_axis.into_iter());
        let space_indicator = errors.total_along(self.discretization.mesh_axes());
        let needs_refinement = |indicator: f64, other: f64| {
            indicator > options.min_fraction_of_allowed * allowed_indicator
                && indicator > options.min_fraction_of_other * other
        };
        let mut has_changed = false;
        if needs_refinement(space_indicator, time_indicator) {
            has_changed |= self.refiner.refine(errors, allowed_indicator, &self.budget);
        }
        if needs_refinement(time_indicator, space_indicator)
            && let Some(time_steps) = &mut self.time_steps
        {
            has_changed |= time_steps.shorten_rejected_step(time_indicator, self.target, &self.budget);
        }
        has_changed
    }

    /// Fails if the pass must end with this slab. `indicator_ratio` is its indicator over the allowed one.
    fn check_termination(
        &self,
        fine: &SlabSolution,
        indicator_ratio: f64,
        level_difference: f64,
    ) -> Result<(), Termination> {
        let options = &self.discretization.options.adaptive;
        self.discretization.check_table_ranges(fine)?;
        self.discretization.check_inflow_conditions(fine)?;
        if fine.scales().iter().any(|&scale| scale > options.max_scale) {
            return Err(Termination::Singularity);
        }
        if !fine.is_converged() {
            return Err(self.describe_newton_failure(fine.newton.status));
        }
        let misses_target = indicator_ratio > 1.0;
        let Some(time_steps) = &self.time_steps else {
            if misses_target {
                return Err(self.describe_limit(self.refiner.last_limit().unwrap_or(Limit::PatchWidth)));
            }
            return Ok(());
        };
        let is_unresolved = misses_target && time_steps.is_below_singular_step();
        // With time alone it is cheap to go on, and a violent ignition then passes.
        let blows_up = self.discretization.mesh_axes().next().is_some()
            && time_steps.is_below_blow_up_step()
            && self.history.exceeds_growth_limit(options.max_growth);
        if is_unresolved || blows_up {
            return Err(Termination::Singularity);
        }
        if level_difference > options.max_level_difference {
            return Err(Termination::LevelsDiverged { difference: level_difference });
        }
        if self.budget.is_exhausted() {
            return Err(self.describe_limit(Limit::Flops(self.budget.max_flops)));
        }
        Ok(())
    }

    /// Advances the time past an accepted slab, adapts the time step, and coarsens the mesh.
    fn prepare_next_slab(&mut self, coarse: &CoarseSolution, scales: &[f64]) -> Result<(), Termination> {
        let Some(time_steps) = &mut self.time_steps else { return Ok(()) };
        self.growth.add_slab(&coarse.growth, time_steps.step(), &coarse.moments, &mut self.history)?;
        self.history.add_slab(&coarse.moments, time_steps.step(), time_steps.is_long_step());
        self.refiner.coarsen(&coarse.slab, time_steps.axis, scales, time_steps.allowed_indicator(self.target));
        let time_indicator = coarse.errors.total_along(std::iter::once(time_steps.axis));
        time_steps.adapt_accepted_step(time_indicator, self.target, self.fine_solver.has_cached_factorization());
        time_steps.limit_step(self.discretization.options.growth.step_exponent / coarse.growth.rate);
        time_steps.advance();
        Ok(())
    }
}
