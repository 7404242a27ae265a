//! The scale of each quantity: the size against which its errors and its terms are measured.
//!
//! A scale is a variation, so no offset changes it. In time stepping it is the largest variation so far, unless the
//! [growth monitor](super::growth) has asked for the current one.

use crate::assembly::{PatchSystem, SystemState, complete_quantity_scales};
use crate::metrics::Moments;
use crate::solver::symbol::Symbol;
use raphson_dsl::{Domain, Interval, Var};

#[derive(Clone, Copy, Debug)]
pub(super) struct ScaleOptions {
    /// A variation below this fraction of the norm is taken for rounding errors in a constant.
    pub constant_ratio: f64,
    /// The rounding errors of a solve, relative to the norm. A scale is large enough for the target to allow them.
    pub rounding_level: f64,
    /// In time stepping, a scale is at least this fraction of the deviation on the boundary. A jump in the boundary data
    /// has at first changed the field only in a thin layer.
    pub boundary_fraction: f64,
    /// The current variation is extrapolated to at least this fraction of the time span, or short slabs would have none.
    pub min_duration_fraction: f64,
    /// In time stepping, a scale is at least this fraction of the response to the largest datum. Otherwise a field at rest
    /// would be resolved through hundreds of decades of a pulse's tail.
    pub data_fraction: f64,
}

impl Default for ScaleOptions {
    fn default() -> Self {
        Self {
            constant_ratio: 1e-11,
            rounding_level: 3e-14,
            boundary_fraction: 0.1,
            min_duration_fraction: 0.01,
            data_fraction: 1e-12,
        }
    }
}

/// What a pass has seen of one quantity.
#[derive(Clone, Copy, Default)]
struct QuantityHistory {
    /// Over the accepted slabs.
    moments: Moments,
    peak: f64,
    /// The peak at the last slab with a long time step.
    baseline: f64,
}

#[derive(Clone)]
pub(super) struct ScaleHistory {
    options: ScaleOptions,
    stepping_axis: Option<usize>,
    target: f64,
    component_count: usize,
    quantities: Vec<QuantityHistory>,
    /// For each quantity, the least scale that the data allow.
    min_sizes: Vec<f64>,
    /// For each quantity, whether its scale is its current variation. That outlasts a pass.
    pub is_relative: Vec<bool>,
}

impl ScaleHistory {
    pub fn new(options: ScaleOptions, domain: &Domain, stepping_axis: Option<usize>) -> Self {
        let program = domain.program;
        let quantity_count = program.components.len() + program.unknowns.len() + program.integral_count();
        let mut min_sizes = if stepping_axis.is_some() { bound_responses(domain) } else { Vec::new() };
        min_sizes
            .iter_mut()
            .for_each(|size| *size = if size.is_finite() { *size * options.data_fraction } else { 0.0 });
        min_sizes.resize(quantity_count, 0.0);
        let quantities = vec![QuantityHistory::default(); quantity_count];
        Self {
            options,
            stepping_axis,
            target: 1.0,
            component_count: program.components.len(),
            quantities,
            min_sizes,
            is_relative: vec![false; quantity_count],
        }
    }

    /// Starts a pass with this `target` for the error indicator.
    pub fn restart(&mut self, target: f64) {
        self.target = target;
        self.quantities.fill(QuantityHistory::default());
    }

    /// Makes the scale of `component` its current variation, and so those of the integrals, which may read it.
    pub fn measure_against_current_size(&mut self, component: usize) {
        self.is_relative[component] = true;
        self.is_relative[self.component_count..].fill(true);
    }

    /// The largest variation of `quantity` so far.
    pub fn get_peak(&self, quantity: usize) -> f64 {
        self.quantities[quantity].peak
    }

    pub fn is_constant(&self, moments: &Moments) -> bool {
        moments.variation() <= self.options.constant_ratio * moments.mean.abs()
    }

    /// The deviation of a slab from the mean of those before it.
    fn measure_deviation(&self, quantity: usize, moments: &Moments) -> f64 {
        let history = &self.quantities[quantity].moments;
        let deviation = moments.rms_about(if history.weight > 0.0 { history.mean } else { moments.mean });
        if deviation > self.options.constant_ratio * moments.mean.abs() { deviation } else { 0.0 }
    }

    pub fn compute_scales(&self, system: &PatchSystem, state: &SystemState) -> Vec<f64> {
        let options = &self.options;
        let moments = system.compute_moments(state);
        let mut sizes = Vec::with_capacity(moments.len());
        for (quantity, moments) in moments.iter().enumerate() {
            let mut size = self.measure_deviation(quantity, moments).max(self.get_peak(quantity));
            if size > 0.0 {
                size = size.max(self.min_sizes[quantity]);
            }
            if let Some(time) = self.stepping_axis.filter(|_| self.is_relative[quantity]) {
                let duration_fraction = system.blocks[0].points.cell.width(time) / system.context.domain.extent(time);
                let extrapolated = moments.variation() * (options.min_duration_fraction / duration_fraction).max(1.0);
                size = size.min(moments.rms_about(0.0)).min(extrapolated);
            }
            sizes.push(size);
        }
        if self.stepping_axis.is_some() {
            for ((size, boundary), moments) in
                sizes.iter_mut().zip(system.compute_boundary_moments(state)).zip(&moments)
            {
                let deviation = if boundary.weight > 0.0 { boundary.rms_about(moments.mean) } else { 0.0 };
                if deviation > options.constant_ratio * moments.mean.abs() {
                    *size = size.max(options.boundary_fraction * deviation);
                }
            }
        }
        let mut scales = complete_quantity_scales(system, state, &sizes, &self.is_relative);
        for (quantity, scale) in scales.iter_mut().enumerate() {
            let norm = moments[quantity].rms_about(0.0);
            if *scale > 0.0 && !self.is_relative[quantity] {
                *scale = scale.max(self.min_sizes[quantity]);
            }
            let known_scale = [*scale, norm, 1.0].into_iter().find(|candidate| candidate.is_normal());
            *scale = known_scale.unwrap_or(1.0).max(norm * (options.rounding_level / self.target).min(1.0));
        }
        scales
    }

    /// Raises the peaks to those of an attempt at a slab.
    pub fn update_peaks(&mut self, moments: &[Moments]) {
        for (quantity, moments) in moments.iter().enumerate() {
            self.quantities[quantity].peak = self.get_peak(quantity).max(self.measure_deviation(quantity, moments));
        }
    }

    /// Adds an accepted slab. If its step `is_long`, it becomes the baseline of [`Self::exceeds_growth_limit`].
    pub fn add_slab(&mut self, moments: &[Moments], duration: f64, is_long: bool) {
        for (history, moments) in self.quantities.iter_mut().zip(moments) {
            history.moments.add_group(duration, moments.mean, moments.variance());
            if is_long {
                history.baseline = history.peak;
            }
        }
    }

    pub fn exceeds_growth_limit(&self, max_growth: f64) -> bool {
        self.quantities.iter().any(|history| history.baseline > 0.0 && history.peak > max_growth * history.baseline)
    }
}

/// For each component, the least size at which its terms balance the largest datum of some statement, anywhere in the
/// domain, while all fields vanish. Infinite if no statement has such a datum.
fn bound_responses(domain: &Domain) -> Vec<f64> {
    let mut responses = vec![f64::INFINITY; domain.program.components.len()];
    for constraint in domain.program.constraints.iter().filter(|constraint| constraint.is_user_defined()) {
        let get_bounds = |var| match var {
            Var::State(_) => Interval::hull([0.0]),
            Var::Normal(_) => Interval::hull([-1.0, 1.0]),
            _ => domain.bound_known_value(var, domain.low, domain.high),
        };
        let bounds = constraint.tape.compute_bounds(get_bounds, domain.inputs);
        let symbol = Symbol::new(constraint, |entry| bounds[constraint.residuals.len() + entry].abs().high);
        for term in &symbol.terms {
            let sensitivity = term.orders.steps().fold(term.coefficient, |size, axis| size / domain.extent(axis));
            let response = bounds[term.residual].abs().high / sensitivity;
            if response.is_normal() {
                responses[term.component] = responses[term.component].min(response);
            }
        }
    }
    responses
}
