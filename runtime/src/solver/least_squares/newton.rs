//! A slab's least-squares system as a [`NewtonSystem`] of one task.

use std::convert::Infallible;

use super::guards::read_values;
use super::linear_solver::PatchLinearSolver;
use crate::assembly::{PatchSystem, SystemState};
use crate::nonlinear::{NewtonOptions, NewtonResult, NewtonSystem, NewtonTaskState, StepKind, Trial, run_gauss_newton};
use crate::solver::poles::PoleGuard;

#[derive(Clone, Copy, Debug)]
pub(super) struct SlabNewtonOptions {
    /// The limits for a steady problem. They are generous, since recovery from a failure is expensive.
    pub steady: NewtonOptions,
    /// The limits for a step in time or in continuation. They are tight, since a shorter step is a cheap recovery.
    pub stepping: NewtonOptions,
    /// The Newton tolerance as a fraction of the pass's target, so that the iteration error is negligible.
    pub target_fraction: f64,
    /// The smallest Newton tolerance, which is set by rounding errors.
    pub min_tolerance: f64,
    /// The same where the solution may pass a jump, across which the iterates alternate even in the shortest slab.
    pub min_event_tolerance: f64,
    /// The tolerance is at least this fraction of the discretization error, which further steps cannot reduce.
    pub discretization_error_fraction: f64,
}

impl Default for SlabNewtonOptions {
    fn default() -> Self {
        Self {
            steady: NewtonOptions { max_iterations: 60, min_step_length: 1e-4, ..NewtonOptions::default() },
            stepping: NewtonOptions { max_iterations: 24, min_step_length: 0.1, ..NewtonOptions::default() },
            target_fraction: 0.03,
            min_tolerance: 1e-14,
            min_event_tolerance: 1e-11,

            discretization_error_fraction: 0.1,
        }
    }
}

impl SlabNewtonOptions {
    pub fn stopping_criteria(&self, target: f64, can_shorten_step: bool) -> StoppingCriteria {
        StoppingCriteria {
            limits: if can_shorten_step { self.stepping } else { self.steady },
            tolerance: (self.target_fraction * target).max(self.min_tolerance),
            discretization_error_fraction: self.discretization_error_fraction,
        }
    }
}

/// When one Newton solve ends.
pub(super) struct StoppingCriteria {
    pub limits: NewtonOptions,
    /// The distance to the limit at which the iterate has converged, relative to each quantity's scale.
    pub tolerance: f64,
    /// See [`SlabNewtonOptions::discretization_error_fraction`].
    pub discretization_error_fraction: f64,
}

/// Iterates from `state`, which holds the last iterate afterwards. If `linear_solver` has a factorization already, the
/// first step is a chord step.
pub(super) fn solve_newton(
    system: &PatchSystem,
    state: &mut SystemState,
    linear_solver: &mut PatchLinearSolver,
    stopping: &StoppingCriteria,
    pole_guard: &PoleGuard,
) -> NewtonResult {
    let chord_step = linear_solver.is_factored().then(|| linear_solver.compute_step(system, state));
    let mut iteration = SlabIteration {
        system,
        state,
        linear_solver,
        stopping,
        pole_guard,
        chord_step,
        step: None,
        residual_norm: 0.0,
        trial: None,
    };
    let Ok(results) = run_gauss_newton(&mut iteration, &stopping.limits);
    results[0]
}

struct SlabIteration<'i, 's, 'l> {
    system: &'i PatchSystem<'s>,
    state: &'i mut SystemState,
    linear_solver: &'i mut PatchLinearSolver<'l>,
    stopping: &'i StoppingCriteria,
    pole_guard: &'i PoleGuard<'i>,
    /// The next step, if the current factorization is to be reused.
    chord_step: Option<Vec<f64>>,
    /// The current step. `None` if the factorization failed.
    step: Option<Vec<f64>>,
    /// At `state`, with the row scales of the current factorization.
    residual_norm: f64,
    /// The last trial iterate. `None` if its residual is not finite.
    trial: Option<TrialIterate>,
}

struct TrialIterate {
    state: SystemState,
    /// The step from `state` by the current factorization, once it has been computed.
    next_step: Option<Vec<f64>>,
}

impl NewtonSystem for SlabIteration<'_, '_, '_> {
    type Error = Infallible;

    fn task_count(&self) -> usize {
        1
    }

    fn compute_steps(&mut self, _tasks: &[NewtonTaskState]) -> Result<StepKind, Infallible> {
        self.step = self.chord_step.take();
        let kind = if self.step.is_some() { StepKind::Chord } else { StepKind::Newton };
        if kind == StepKind::Newton && self.linear_solver.factor(self.system, self.state) {
            self.step = Some(self.linear_solver.compute_step(self.system, self.state));
        }
        self.residual_norm = self.linear_solver.residual_norm(self.system, self.state);
        Ok(kind)
    }

    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>, Infallible> {
        Ok(vec![self.evaluate_trial(tasks[0].step_length)])
    }

    fn estimate_contraction(&mut self, _task: usize) -> Option<f64> {
        let step = self.step.as_ref()?;
        let TrialIterate { state, next_step } = self.trial.as_mut()?;
        let solver = &mut *self.linear_solver;
        let next_step = next_step.get_or_insert_with(|| solver.compute_step(self.system, state));
        Some(solver.step_norm(self.system, next_step) / solver.step_norm(self.system, step))
    }

    fn accept_trials(&mut self, tasks: &[NewtonTaskState], trials: &[Trial]) {
        let task = &tasks[0];
        let (Some(step), Some(trial)) = (self.step.take(), self.trial.take()) else { return };
        *self.state = trial.state;
        if task.is_active() && task.step_length == 1.0 {
            let step_size = trials[0].step_size;
            self.chord_step =
                self.linear_solver.propose_chord_step(self.system, self.state, &step, step_size, trial.next_step);
        }
    }
}

impl SlabIteration<'_, '_, '_> {
    fn evaluate_trial(&mut self, step_length: f64) -> Trial {
        let rejected = Trial { step_size: f64::INFINITY, ..Trial::default() };
        self.trial = None;
        let Some(step) = &self.step else { return Trial { is_singular: true, ..rejected } };
        if step_length == 0.0 {
            return rejected;
        }
        let system = self.system;
        let pairs = self.state.coefficients.iter().zip(step);
        let mut coefficients: Vec<_> = pairs.map(|(coefficient, change)| coefficient + step_length * change).collect();
        self.linear_solver.clear_rounding_errors(system, &self.state.coefficients, &mut coefficients);
        let state = system.evaluate(coefficients);
        let residual_norm = self.linear_solver.residual_norm(system, &state);
        if !residual_norm.is_finite()
            || self.pole_guard.is_crossed(&read_values(system, self.state), &read_values(system, &state))
        {
            return rejected;
        }

        let changes = system.rms_norms(&state, Some(self.state));
        let relative_changes = changes.iter().zip(&self.linear_solver.scales).map(|(change, scale)| change / scale);
        let step_size = relative_changes.fold(0.0, f64::max);
        let lowers_objective = residual_norm < self.residual_norm;
        let better_state = if lowers_objective { &state } else { &*self.state };
        let discretization_error = self.linear_solver.estimate_discretization_error(system, better_state);
        let tolerance = self.stopping.tolerance.max(self.stopping.discretization_error_fraction * discretization_error);
        self.trial = Some(TrialIterate { state, next_step: None });
        Trial { is_singular: false, lowers_objective, step_size, tolerance }
    }
}
