//! A Galerkin system as a [`NewtonSystem`] of one task.
//!
//! The system is square, so progress is measured by the size of the next step from the same factors. Unlike a norm of the
//! residual, that does not depend on the units of the equations.

use std::convert::Infallible;

use crate::assembly::{GalerkinSpace, GalerkinSystem, Linearization};
use crate::linalg::add_scaled;
use crate::metrics::Moments;
use crate::nonlinear::{NewtonOptions, NewtonResult, NewtonSystem, NewtonTaskState, StepKind, Trial, run_gauss_newton};
use crate::solver::poles::{PoleGuard, retract_from_poles};

#[derive(Clone, Copy, Debug)]
pub(super) struct GalerkinNewtonOptions {
    pub limits: NewtonOptions,
    /// The factors are reused while each step is at most this share of the one before.
    pub max_chord_contraction: f64,
    /// A component's scale is at least this share of the size at which its terms would match those coupled to it. The
    /// rounding errors in a component that vanishes then count for nothing.
    pub min_coupled_scale: f64,
    /// The rounding errors of a step, relative to the norm. A scale is large enough for the tolerance to allow them.
    pub rounding_level: f64,
}

impl Default for GalerkinNewtonOptions {
    fn default() -> Self {
        Self {
            limits: NewtonOptions { max_iterations: 50, min_step_length: 1e-3, ..NewtonOptions::default() },
            max_chord_contraction: 0.2,
            min_coupled_scale: 1e-4,
            rounding_level: 1e-12,
        }
    }
}

/// When the iteration has converged: at the larger of a relative error, and a share of the first step.
#[derive(Clone, Copy)]
pub(super) struct NewtonTolerance {
    pub absolute: f64,
    pub share_of_first_step: f64,
}

/// A converged iteration.
pub(super) struct NewtonSolution<'a> {
    pub state: Vec<f64>,
    pub initial_residual: Vec<f64>,
    pub linearization: Linearization<'a>,
    /// The variation of each component, which is positive unless all that is coupled to it vanishes.
    pub scales: Vec<f64>,
    pub remaining_error: f64,
}

/// Iterates from `state`, and adds the operations of the factorizations to `flop_count`.
pub(super) fn solve_newton<'a>(
    system: GalerkinSystem<'a>,
    state: Vec<f64>,
    tolerance: NewtonTolerance,
    options: &GalerkinNewtonOptions,
    pole_guard: &PoleGuard,
    flop_count: &mut f64,
) -> (NewtonResult, Option<NewtonSolution<'a>>) {
    let space = system.space;
    let contract = |state: &Vec<f64>, fraction: f64| {
        let means: Vec<_> = space.compute_moments(state).iter().map(|moments| fraction * moments.mean).collect();
        let mut contracted = space.build_constant_state(&means);
        add_scaled(&mut contracted, 1.0 - fraction, state);
        contracted
    };
    let state = retract_from_poles(state, contract, |state| pole_guard.is_straddled(&read_values(space, state)));
    let mut iteration = GalerkinIteration {
        system,
        options,
        pole_guard,
        tolerance,
        state,
        initial_residual: Vec::new(),
        linearization: None,
        scales: Vec::new(),
        step: None,
        trial: None,
        chord_step: None,
        flop_count,
    };
    let Ok(results) = run_gauss_newton(&mut iteration, &options.limits);
    let result = results[0];
    let GalerkinIteration { state, initial_residual, linearization, scales, .. } = iteration;

    let linearization = linearization.filter(|_| result.status.is_success());
    let remaining_error = if options.limits.stops_after_full_step { 0.0 } else { result.remaining_error };
    (
        result,
        linearization.map(|linearization| NewtonSolution {
            state,
            initial_residual,
            linearization,
            scales,
            remaining_error,
        }),
    )
}

struct GalerkinIteration<'a, 'o> {
    system: GalerkinSystem<'a>,
    options: &'o GalerkinNewtonOptions,
    pole_guard: &'o PoleGuard<'o>,
    tolerance: NewtonTolerance,
    state: Vec<f64>,
    initial_residual: Vec<f64>,
    linearization: Option<Linearization<'a>>,
    scales: Vec<f64>,
    /// The negative of the Newton step. `None` if the Jacobian is singular.
    step: Option<Vec<f64>>,
    trial: Option<TrialIterate>,
    chord_step: Option<Vec<f64>>,
    flop_count: &'o mut f64,
}

struct TrialIterate {
    state: Vec<f64>,
    /// The step from it by the current factors, and the size of that over the current step's.
    next_step: Option<(Vec<f64>, f64)>,
}

impl NewtonSystem for GalerkinIteration<'_, '_> {
    type Error = Infallible;

    fn task_count(&self) -> usize {
        1
    }

    fn compute_steps(&mut self, _tasks: &[NewtonTaskState]) -> Result<StepKind, Infallible> {
        self.step = self.chord_step.take();
        if self.step.is_some() {
            return Ok(StepKind::Chord);
        }
        // The old factors are freed first, which halves the peak memory.
        self.linearization = None;
        let (linearization, residual) = Linearization::new(self.system, &self.state);
        *self.flop_count += linearization.flop_count();
        if self.initial_residual.is_empty() {
            self.initial_residual.clone_from(&residual);
        }
        self.step = self.linearization.insert(linearization).solve(residual);
        Ok(StepKind::Newton)
    }

    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>, Infallible> {
        Ok(vec![self.evaluate_trial(tasks[0].step_length)])
    }

    fn accept_trials(&mut self, tasks: &[NewtonTaskState], _trials: &[Trial]) {
        let Some(trial) = self.trial.take() else { return };
        self.state = trial.state;
        let is_contracting = |&(_, contraction): &(Vec<f64>, f64)| contraction < self.options.max_chord_contraction;
        self.chord_step =
            trial.next_step.filter(is_contracting).filter(|_| tasks[0].step_length == 1.0).map(|(step, _)| step);
    }
}

impl GalerkinIteration<'_, '_> {
    fn evaluate_trial(&mut self, step_length: f64) -> Trial {
        let rejected = Trial { step_size: f64::INFINITY, ..Trial::default() };
        self.trial = None;
        let (Some(step), Some(linearization)) = (&self.step, &self.linearization) else {
            return Trial { is_singular: true, ..rejected };
        };
        if step_length == 0.0 {
            return rejected;
        }
        let space = self.system.space;
        let mut state = self.state.clone();
        add_scaled(&mut state, -step_length, step);
        if self.pole_guard.is_crossed(&read_values(space, &self.state), &read_values(space, &state)) {
            return rejected;
        }
        let min_fraction = (self.options.rounding_level / self.tolerance.absolute).min(1.0);
        let measure = |moments: &Moments| moments.variation().max(min_fraction * moments.rms_about(0.0));
        let pairs = space.compute_moments(&state).into_iter().zip(space.compute_moments(&self.state));
        let sizes: Vec<_> = pairs.map(|(after, before)| measure(&after).max(measure(&before))).collect();
        self.scales = raise_to_coupled_scales(&sizes, linearization, self.options.min_coupled_scale);

        let step_size = step_length * self.measure_step(step, true);
        let share = std::mem::take(&mut self.tolerance.share_of_first_step);
        self.tolerance.absolute = self.tolerance.absolute.max(share * step_size);
        let mut trial =
            Trial { is_singular: false, lowers_objective: false, step_size, tolerance: self.tolerance.absolute };
        let mut next_step = None;
        if self.options.limits.stops_after_full_step {
            trial.lowers_objective = true;
        } else if step_size > trial.tolerance {
            let Some(next) = linearization.solve(linearization.compute_residual(&state)) else { return rejected };
            let contraction = self.measure_step(&next, false) / self.measure_step(step, false);
            // A step that only moves a multiplier leaves nothing to contract.
            let is_settled = self.measure_step(&next, true) <= trial.tolerance;
            trial.lowers_objective = contraction < 1.0 - step_length / 8.0 || is_settled;
            next_step = Some((next, if is_settled { 0.0 } else { contraction }));
        }
        self.trial = Some(TrialIterate { state, next_step });
        trial
    }

    /// The largest relative change in a primary, or in a judged multiplier. A multiplier reacts to a step's error in
    /// proportion to its own size, so it is no measure of progress.
    fn measure_step(&self, step: &[f64], with_multipliers: bool) -> f64 {
        let problem = self.system.space.problem;
        let program = problem.domain().program;
        let is_judged = |component: usize| program.fields[program.components[component].field].judged;
        let changes = self.system.space.compute_norms(step).into_iter().enumerate();
        let counted = changes.filter(|&(component, _)| {
            problem.components[component].is_primary || with_multipliers && is_judged(component)
        });
        counted.map(|(component, change)| change / self.scales[component]).fold(0.0, f64::max)
    }
}

fn read_values<'a>(space: &'a GalerkinSpace, state: &'a [f64]) -> impl Fn(usize, usize) -> Vec<f64> + 'a {
    move |constraint, component| space.evaluate_on_support(state, constraint, component)
}

fn raise_to_coupled_scales(norms: &[f64], linearization: &Linearization, share: f64) -> Vec<f64> {
    let mut equation_sizes = vec![0.0; norms.len()];
    for (&(equation, component), size) in &linearization.coupling_sizes {
        equation_sizes[equation] += size * norms[component];
    }
    let mut coupled = vec![0.0; norms.len()];
    for (&(equation, component), size) in linearization.coupling_sizes.iter().filter(|(_, size)| **size > 0.0) {
        let matching = equation_sizes[equation] / size;
        // The equation that a component has most say in is its own. A multiplier has none, and takes any.
        if equation == component || !linearization.coupling_sizes.contains_key(&(component, component)) {
            coupled[component] = f64::max(coupled[component], matching);
        }
    }
    norms.iter().zip(coupled).map(|(norm, coupled)| norm.max(share * coupled)).collect()
}
