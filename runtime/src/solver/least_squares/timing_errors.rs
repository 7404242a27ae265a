//! Errors in when something happens. Both levels share them, and they persist after the short slab that makes them.

use raphson_dsl::MultiIndex;

use super::discretization::Discretization;
use super::slab::SlabSolution;
use crate::space::TimeSlab;

#[derive(Clone, Copy, Debug)]
pub(super) struct TimingOptions {
    /// A slab in which the solution passes a jump is charged this multiple of its indicator, however short it is.
    pub jump_factor: f64,
    /// That error is a delay, so it grows as the solution speeds up later, by at most this factor.
    pub max_speed_ratio: f64,
    /// A slab whose indicator exceeds this fraction of its change has met a jump, even if its last iterate passes none.
    pub max_smooth_fraction: f64,
}

impl Default for TimingOptions {
    fn default() -> Self {
        Self { jump_factor: 30.0, max_speed_ratio: 1e5, max_smooth_fraction: 1e-4 }
    }
}

impl Discretization<'_> {
    /// The error that a slab of a problem with events leaves, if it passes a jump or stops short of one that it should pass.
    pub fn estimate_jump_error(
        &self,
        slab: &TimeSlab,
        scales: &[f64],
        indicator: f64,
        crosses_jump: bool,
    ) -> Option<f64> {
        let cell = &slab.mesh.cells[0];
        let change = measure_speed(self, slab, scales, 0) * cell.width(0);
        let is_unresolved = indicator
            > (self.options.timing.max_smooth_fraction * change).max(self.options.adaptive.min_jump_indicator);
        // An error in a derivative is proportional to the step, but the indicator sees only its integral over the step.
        let has_derivative_state = self.domain.program.components.iter().any(|component| component.orders.total() > 1);
        let derivative_error =
            if has_derivative_state && crosses_jump { cell.volume_fraction(&self.domain) } else { 0.0 };
        (crosses_jump || is_unresolved).then_some(indicator.max(derivative_error))
    }
}

/// The timing errors of a pass so far.
#[derive(Default)]
pub(super) struct TimingErrors {
    /// The sum of the indicators of the slabs with a jump, and the part of it whose delay is not known yet.
    jump_error: f64,
    pending_error: f64,
    delay: f64,
}

impl TimingErrors {
    /// Adds an accepted slab that covers the fraction `weight` of the time span. Returns its squared relative error.
    pub fn add_slab(&mut self, discretization: &Discretization, fine: &SlabSolution, weight: f64) -> f64 {
        let options = &discretization.options.timing;
        let Some(time) = discretization.stepping_axis else { return 0.0 };
        let speed = measure_speed(discretization, &fine.slab, fine.scales(), time);
        // What the fields change within the rounding error of the time, as during a very short pulse.
        let rounding_error = 0.5 * f64::EPSILON * fine.slab.mesh.cells[0].centre()[time].abs() * speed;
        if let Some(indicator) = fine.errors.jump_error {
            self.jump_error += indicator;
            self.pending_error += indicator;
            return (options.jump_factor * indicator).hypot(rounding_error).powi(2);
        }
        self.delay += std::mem::take(&mut self.pending_error) / speed.max(f64::MIN_POSITIVE);
        let delay_error = options.jump_factor * (self.delay * speed).min(options.max_speed_ratio * self.jump_error);
        rounding_error.powi(2) + weight * delay_error.powi(2)
    }
}

/// The mean rate of change of the fields, relative to their scales.
fn measure_speed(discretization: &Discretization, slab: &TimeSlab, scales: &[f64], time: usize) -> f64 {
    let mut degrees = discretization.fine.basis.axis_degrees().iter();
    let function = degrees.position(|&degrees| degrees == MultiIndex::along(time, 1).0).expect("the degree exceeds 1");
    let layout = &slab.layout;
    let mut squared_change = 0.0;
    for (patch, cell) in slab.mesh.cells.iter().enumerate() {
        let volume_fraction = cell.flattened(time, 0.0).volume_fraction(&discretization.domain);
        for (component, scale) in scales[..layout.component_count].iter().enumerate() {
            let coefficient = slab.coefficients[layout.component_offset(patch, component) + function];
            // The orthonormal linear function changes by √12 across its interval.
            squared_change += 12.0 * volume_fraction * (coefficient / scale).powi(2);
        }
    }
    squared_change.sqrt() / slab.mesh.cells[0].width(time)
}
