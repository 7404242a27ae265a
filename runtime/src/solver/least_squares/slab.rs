//! The solve of one slab on a fixed mesh, at one level.

use std::sync::Arc;

use tracing::debug;

use super::budget::WorkBudget;
use super::discretization::{Discretization, Level};
use super::indicator::PatchErrors;
use super::initial_guess::{NonFiniteResidual, find_finite_state};
use super::linear_solver::{CachedFactorization, PatchLinearSolver};
use super::newton::solve_newton;
use super::scale_history::ScaleHistory;
use crate::assembly::{PatchSystem, SystemState};
use crate::mesh::Mesh;
use crate::nonlinear::NewtonResult;
use crate::space::TimeSlab;

/// The nonlinear problem on one slab. A steady problem is a single slab.
#[derive(Clone, Copy)]
pub(super) struct SlabProblem<'s> {
    pub mesh: &'s Arc<Mesh>,
    /// The solution of the previous slab at the same level, which gives the initial data.
    pub previous_slab: Option<&'s TimeSlab>,
    pub history: &'s ScaleHistory,
    /// Multiplies the highest derivatives. It is 1 except during continuation.
    pub diffusion_factor: f64,
    /// Whether the unknowns keep the values of the guess.
    pub holds_unknowns: bool,
    /// The pass's target for the error indicator.
    pub target: f64,
}

/// The last Newton iterate on a slab, converged or not.
pub(super) struct SlabSolution<'s> {
    pub slab: TimeSlab,
    pub system: PatchSystem<'s>,
    pub state: SystemState,
    pub linear_solver: PatchLinearSolver<'s>,
    pub newton: NewtonResult,
    pub errors: PatchErrors,
    /// For each quantity, the norm of the step that shows a [leak](super::leak). Empty where that is not tested.
    pub leak_step: Vec<f64>,
}

impl SlabSolution<'_> {
    pub fn is_converged(&self) -> bool {
        self.newton.status.is_success()
    }

    /// The scale of each quantity.
    pub fn scales(&self) -> &[f64] {
        &self.linear_solver.scales
    }
}

/// Solves slabs at one level, and passes an expensive factorization from each slab to the next.
pub(super) struct SlabSolver<'a> {
    discretization: &'a Discretization<'a>,
    level: &'a Level,
    cached_factorization: Option<CachedFactorization>,
}

impl<'a> SlabSolver<'a> {
    pub fn new(discretization: &'a Discretization<'a>, level: &'a Level) -> Self {
        Self { discretization, level, cached_factorization: None }
    }

    pub fn has_cached_factorization(&self) -> bool {
        self.cached_factorization.is_some()
    }

    /// Runs Newton's method from the coefficients `guess`, and charges the work to `budget`.
    ///
    /// Fails if the residual is not finite at `guess`, nor at any shift of it.
    pub fn solve<'s>(
        &mut self,
        problem: SlabProblem<'s>,
        guess: Vec<f64>,
        budget: &mut WorkBudget,
    ) -> Result<SlabSolution<'s>, NonFiniteResidual>
    where
        'a: 's,
    {
        let Self { discretization, level, .. } = *self;
        let options = &discretization.options;
        let mesh = problem.mesh;
        let mut system = discretization.assemble_system(level, mesh, problem.previous_slab, problem.target);
        system.context.diffusion_factor = problem.diffusion_factor;
        // A guess from another solution may lie on the wrong side of a jump, and a short step would not correct that.
        let guess = problem
            .previous_slab
            .filter(|_| discretization.has_events())
            .map_or(guess, |previous| discretization.continue_slab(mesh, previous));
        let mut state =
            discretization.retract_guess(&system, find_finite_state(&system, guess, &options.initial_guess)?);

        let mut linear_solver = PatchLinearSolver::new(mesh, level, problem.history, options.linear_solver);
        linear_solver.holds_unknowns = problem.holds_unknowns;
        if let Some(cached) = self.cached_factorization.take() {
            linear_solver.reuse_factorization(&system, &state, cached);
        }
        let can_shorten_step = discretization.stepping_axis.is_some() || problem.diffusion_factor != 1.0;
        let mut stopping = options.newton.stopping_criteria(problem.target, can_shorten_step);
        if discretization.has_events() {
            stopping.tolerance = stopping.tolerance.max(options.newton.min_event_tolerance);
        }
        let newton = solve_newton(&system, &mut state, &mut linear_solver, &stopping, &discretization.pole_guard);
        let tests_leak = level.tests_leak && newton.status.is_success() && linear_solver.is_factored();
        let leak_step = if tests_leak { linear_solver.measure_leak_step(&system, &state) } else { Vec::new() };
        if !newton.status.is_success() {
            debug!(
                status = ?newton.status,
                iterations = newton.iteration_count,
                degree = level.basis.degree,
                patch_count = mesh.cells.len(),
                "Newton's method failed"
            );
        } else if problem.previous_slab.is_some() {
            self.cached_factorization = linear_solver.take_factorization(&system);
        }
        let assembly_flops = options.budget.flops_per_patch * (1 + mesh.cells.len()) as f64;
        budget.record_solve(linear_solver.flop_count() + assembly_flops, newton.iteration_count);

        linear_solver.update_scales(&system, &state);

        let slab = TimeSlab {
            mesh: mesh.clone(),
            basis: level.basis.clone(),
            layout: system.context.layout,
            coefficients: state.coefficients.clone(),
        };
        let errors = discretization.compute_patch_errors(level, &slab, &system, &state, &linear_solver);
        Ok(SlabSolution { slab, system, state, linear_solver, newton, errors, leak_step })
    }
}
