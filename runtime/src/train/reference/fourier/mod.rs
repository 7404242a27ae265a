//! A Fourier pseudospectral solver with ETDRK4 steps (Cox and Matthews, 2002), built from the compiled equations. It
//! only computes reference solutions.
//!
//! It applies to periodic problems in one space dimension, of first order in time, whose stiff part is linear with
//! constant coefficients. Each component then obeys `û_t = L·û + N(u)`, where `L` comes from the constant Jacobian
//! entries and `N` from the residual with their variables set to zero.

mod splitting;
mod stepper;
mod trajectory;

use nalgebra::Complex;
use raphson_dsl::{Domain, quasi_random};
use splitting::Splitting;
use stepper::Stepper;
pub(crate) use trajectory::Trajectory;

use crate::problem::Task;

/// Fourier coefficients: `[components, modes]` in row-major order.
type Spectrum = Vec<Complex<f64>>;

pub(super) struct FourierOptions {
    /// The grid starts with this many points, and doubles whenever it does not resolve the solution.
    initial_point_count: usize,
    max_point_count: usize,
    /// A further limit on the points, per time step. Too large a step also makes high modes grow, which a finer grid
    /// would not prevent.
    max_points_per_step: usize,
    /// The first run takes this many steps, and each further run twice as many as the previous one.
    initial_step_count: usize,
    max_step_count: usize,
    /// The run with `max_step_count` steps is accepted at this error even if the tolerance is lower. A non-smooth initial
    /// condition converges slowly, and the adaptive solver would take minutes for it.
    final_run_tolerance: f64,
    /// Two runs agree if their relative difference is at most this multiple of the tolerance. At fourth order the finer
    /// run's error is 1/15 of the difference.
    difference_to_error_ratio: f64,
    /// The number of quasi-random points at which runs are compared.
    probe_count: usize,
    /// The tail of a spectrum is its highest `1/tail_divisor` of the modes.
    tail_divisor: usize,
    /// A grid resolves a spectrum if the tail's relative norm is at most this fraction of the tolerance.
    tail_tolerance_ratio: f64,
    /// The steps between stored snapshots.
    snapshot_interval: usize,
    /// The snapshots that one interpolation in time uses. The first run must store at least this many.
    stencil_size: usize,
}

impl Default for FourierOptions {
    fn default() -> Self {
        Self {
            initial_point_count: 64,
            max_point_count: 1 << 14,
            max_points_per_step: 8,
            initial_step_count: 64,
            max_step_count: 1 << 14,
            final_run_tolerance: 1e-5,
            difference_to_error_ratio: 10.0,
            probe_count: 1000,
            tail_divisor: 8,
            tail_tolerance_ratio: 1e-2,
            snapshot_interval: 8,
            stencil_size: 8,
        }
    }
}

/// Doubles the step count until two runs agree to `tolerance`, and returns the last with its error estimate. Returns
/// `None` if the method does not apply to the problem or does not converge.
pub(super) fn solve(
    task: &Task,
    domain: &Domain,
    tolerance: f64,
    options: &FourierOptions,
) -> Option<(Trajectory, f64)> {
    let splitting = Splitting::new(task, domain)?;
    let probes: Vec<_> = (0..options.probe_count).map(|index| domain.point_at(quasi_random(index))).collect();
    let mut previous_values: Option<Vec<f64>> = None;
    let mut step_count = options.initial_step_count;
    while step_count <= options.max_step_count {
        if let Some(trajectory) = integrate(&splitting, step_count, options.tail_tolerance_ratio * tolerance, options) {
            let values = trajectory.evaluate(&probes);
            let is_final_run = step_count == options.max_step_count;
            let run_tolerance = if is_final_run { tolerance.max(options.final_run_tolerance) } else { tolerance };
            if let Some(previous_values) = &previous_values {
                let difference = compute_relative_difference(&values, previous_values, splitting.component_count());
                let error_estimate = difference / options.difference_to_error_ratio;
                if error_estimate <= run_tolerance {
                    return Some((trajectory, error_estimate));
                }
            }
            previous_values = Some(values);
        }
        step_count *= 2;
    }
    tracing::debug!(tolerance, options.max_step_count, "the Fourier solver did not converge");
    None
}

/// The largest relative L2 difference of two runs' values in any component. Infinite if it is NaN.
fn compute_relative_difference(fine: &[f64], coarse: &[f64], component_count: usize) -> f64 {
    let mut max_difference: f64 = 0.0;
    for component in 0..component_count {
        let mut squared_difference = 0.0;
        let mut squared_norm = 0.0;
        for (fine, coarse) in fine.iter().zip(coarse).skip(component).step_by(component_count) {
            squared_difference += (fine - coarse).powi(2);
            squared_norm += fine * fine;
        }
        let difference = (squared_difference / squared_norm.max(f64::MIN_POSITIVE)).sqrt();
        max_difference = max_difference.max(if difference.is_nan() { f64::INFINITY } else { difference });
    }
    max_difference
}

/// Takes `step_count` equal steps, and doubles the grid whenever the spectrum's tail exceeds `tail_tolerance`. Returns
/// `None` if that needs more points than `options` allow.
fn integrate(
    splitting: &Splitting,
    step_count: usize,
    tail_tolerance: f64,
    options: &FourierOptions,
) -> Option<Trajectory> {
    let time_axis = splitting.time;
    let time_step = time_axis.length / step_count as f64;
    let max_point_count = options.max_point_count.min(options.max_points_per_step * step_count);
    let refine = |stepper: &Stepper| {
        let point_count = stepper.point_count();
        (point_count < max_point_count).then(|| Stepper::new(splitting, 2 * point_count, time_step))
    };
    let is_resolved = |state: &Spectrum| {
        let mut components = state.chunks(state.len() / splitting.component_count());
        components.all(|modes| has_small_tail(modes, options.tail_divisor, tail_tolerance))
    };

    let mut stepper = Stepper::new(splitting, options.initial_point_count, time_step);
    let mut state = stepper.compute_initial_state();
    while !is_resolved(&state) {
        stepper = refine(&stepper)?;
        state = stepper.compute_initial_state();
    }
    let mut snapshots = vec![state.clone()];
    for step_index in 0..step_count {
        let time = time_axis.start + step_index as f64 * time_step;
        let mut next_state = stepper.advance(&state, time);
        while !is_resolved(&next_state) {
            stepper = refine(&stepper)?;
            state = stepper.pad_spectrum(&state);
            next_state = stepper.advance(&state, time);
        }
        state = next_state;
        if (step_index + 1) % options.snapshot_interval == 0 {
            snapshots.push(state.clone());
        }
    }
    Some(Trajectory::new(splitting, snapshots, options.stencil_size))
}

/// Whether `modes` are finite, and the highest `1/tail_divisor` of them have a relative norm within `tolerance`.
fn has_small_tail(modes: &[Complex<f64>], tail_divisor: usize, tolerance: f64) -> bool {
    let compute_energy = |modes: &[Complex<f64>]| modes.iter().map(Complex::norm_sqr).sum::<f64>();
    let energy = compute_energy(modes);
    let tail = &modes[modes.len() - modes.len() / tail_divisor..];
    energy.is_finite() && compute_energy(tail) <= tolerance * tolerance * energy
}
