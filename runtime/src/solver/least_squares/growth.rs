//! Watches fields that have become too small to show in the error indicator, but that the equations make grow.
//!
//! A long slab damps such a field at both levels alike, so their difference would not show that it is lost. The growth
//! rate of the linearized equations therefore limits the time step, and a field that grows from so low is solved again
//! with its errors measured against its current size.

use std::collections::BTreeMap;

use raphson_dsl::{Point, StateVariable, Varies, with_coordinate};

use super::discretization::Discretization;
use super::scale_history::ScaleHistory;
use super::slab::SlabSolution;
use super::termination::Termination;
use crate::metrics::Moments;
use crate::solver::symbol::{Symbol, SymbolTerm};

#[derive(Clone, Copy, Debug)]
pub(super) struct GrowthOptions {
    /// A field is dormant where it varies by less than this multiple of the allowed error...
    pub dormant_factor: f64,
    /// ...and by less than this fraction of its largest scale.
    pub max_dormant_fraction: f64,
    /// The growth rate times the step that a slab aims at, and at which it is rejected. Both levels resolve that growth.
    pub step_exponent: f64,
    pub max_step_exponent: f64,
    /// A dormant field's errors are measured against its current size once it has grown by `e` to this power.
    pub min_total_exponent: f64,
    /// The points of each patch at which the growth rate is computed.
    pub points_per_patch: usize,
    /// The ratio of consecutive wavenumbers, which is small since an unstable band may be narrow, and their most.
    pub wavenumber_ratio: f64,
    pub max_wavenumber_count: usize,
    /// A growth rate is reused until a term has changed by this fraction of the time derivative in its equation.
    pub max_symbol_change: f64,
    /// The change, relative to its size, from which a feedback through a condition or an integral may have turned into growth.
    pub max_feedback_change: f64,
    /// Squares of values below this fraction of the peak may underflow.
    pub underflow_fraction: f64,
}

impl Default for GrowthOptions {
    fn default() -> Self {
        Self {
            dormant_factor: 100.0,
            max_dormant_fraction: 0.01,
            step_exponent: 6.0,
            max_step_exponent: 9.0,
            min_total_exponent: 2.0,
            points_per_patch: 5,
            wavenumber_ratio: 1.3,
            max_wavenumber_count: 32,
            max_symbol_change: 0.05,
            max_feedback_change: 0.2,
            underflow_fraction: 1e-140,
        }
    }
}

/// The dormant fields of one slab.
#[derive(Default)]
pub(super) struct SlabGrowth {
    /// The largest growth rate wherever a field is dormant.
    pub rate: f64,
    /// The components that are dormant in every patch.
    dormant_components: Vec<usize>,
    /// If there are any, the result of [`measure_feedback`].
    feedback: Vec<f64>,
}

/// A growth rate, with what it was computed from.
#[derive(Default)]
struct CachedRate {
    symbol: Symbol,
    components: Vec<usize>,
    rate: f64,
}

pub(super) struct GrowthMonitor<'a> {
    discretization: &'a Discretization<'a>,
    cached: CachedRate,
    /// For each component, the integral of the growth rate while it was dormant, and while it was lost to rounding.
    dormant_exponents: Vec<f64>,
    lost_exponents: Vec<f64>,
    /// The feedback at the first slab in which a field was dormant .
    first_feedback: Vec<f64>,
    /// For each component, the largest rounding error that it had while it grew, relative to its distance from equilibrium.
    rounding_errors: Vec<f64>,
    /// The largest relative error that those have grown to.
    pub amplified_rounding_error: f64,
}

impl<'a> GrowthMonitor<'a> {
    pub fn new(discretization: &'a Discretization<'a>) -> Self {
        let zeros = vec![0.0; discretization.domain.program.components.len()];
        Self {
            discretization,
            cached: CachedRate::default(),
            dormant_exponents: zeros.clone(),
            first_feedback: Vec::new(),
            rounding_errors: zeros.clone(),
            amplified_rounding_error: 0.0,
            lost_exponents: zeros,
        }
    }

    /// `moments` are those of `solution`, which was solved with the indicator's `target`.
    pub fn measure_growth(
        &mut self,
        solution: &SlabSolution,
        moments: &[Moments],
        history: &ScaleHistory,
        target: f64,
    ) -> SlabGrowth {
        let options = &self.discretization.options.growth;
        let Some(time) = self.discretization.stepping_axis else { return SlabGrowth::default() };
        let layout = &solution.slab.layout;
        let dormant_fraction = (options.dormant_factor * target).min(options.max_dormant_fraction);
        // A field that has never left a constant is at an exact equilibrium, stable or not.
        let has_varied =
            |&component: &usize| history.get_peak(component) > 0.0 || !history.is_constant(&moments[component]);
        let mut growth = SlabGrowth {
            dormant_components: (0..layout.component_count).filter(has_varied).collect(),
            ..SlabGrowth::default()
        };
        let candidates = growth.dormant_components.clone();
        for (block, evaluation) in solution.system.zip_blocks(&solution.state) {
            if !block.constraint.is_equations() {
                continue;
            }
            let is_dormant = |&component: &usize| {
                let values = evaluation.jet(block.value_access(component));
                let threshold = dormant_fraction * solution.scales()[component].max(history.get_peak(component));
                values.iter().all(|value| (value - values[0]).abs() < threshold)
            };
            let components: Vec<_> = candidates.iter().copied().filter(is_dormant).collect();
            growth.dormant_components.retain(|component| components.binary_search(component).is_ok());
            if components.is_empty() {
                continue;
            }
            for sample in 0..options.points_per_patch {
                let point = sample * (block.point_count() - 1) / (options.points_per_patch - 1);
                let symbol = Symbol::new(block.constraint, |entry| block.jacobian_entry(evaluation, entry)[point]);
                let widths = block.points.cell.widths();
                if components != self.cached.components || !self.is_cached(&symbol, widths, solution.scales(), time) {
                    let rate =
                        self.compute_rate(symbol.restrict(&components, time).as_ref().unwrap_or(&symbol), widths, time);
                    self.cached = CachedRate { symbol, components: components.clone(), rate };
                }
                growth.rate = growth.rate.max(self.cached.rate);
            }
        }
        if !growth.dormant_components.is_empty() {
            growth.feedback = measure_feedback(solution);
        }
        growth
    }

    fn is_cached(&self, symbol: &Symbol, widths: Point, scales: &[f64], time: usize) -> bool {
        let get_variable_size =
            |term: &SymbolTerm| term.orders.steps().fold(scales[term.component], |size, axis| size / widths[axis]);
        let mut time_term_sizes = vec![0.0; self.discretization.domain.program.equations().residuals.len()];
        for term in symbol.terms.iter().filter(|term| term.orders.0[time] > 0) {
            time_term_sizes[term.residual] += term.coefficient.abs() * get_variable_size(term);
        }
        let max_change = self.discretization.options.growth.max_symbol_change;
        symbol.terms.iter().zip(&self.cached.symbol.terms).all(|(term, cached)| {
            let change = (term.coefficient - cached.coefficient).abs();
            change * get_variable_size(term) <= max_change * time_term_sizes[term.residual]
        })
    }

    /// The largest growth rate of the waves along each axis that a patch of these `widths` resolves.
    fn compute_rate(&self, symbol: &Symbol, widths: Point, time: usize) -> f64 {
        let Discretization { domain, options, coarse, .. } = self.discretization;
        let mut wave_vectors = vec![Point::default()];
        for axis in domain.program.space_axes() {
            let first = std::f64::consts::PI / domain.extent(axis);
            let wavenumbers = std::iter::successors(Some(first), |last| Some(last * options.growth.wavenumber_ratio));
            let resolved =
                wavenumbers.take_while(|wavenumber| wavenumber * widths[axis] < 2.0 * coarse.basis.degree as f64);
            let along_axis = resolved.map(|wavenumber| with_coordinate(Point::default(), axis, wavenumber));
            wave_vectors.extend(along_axis.take(options.growth.max_wavenumber_count));
        }
        let direction = if domain.program.backwards { -1.0 } else { 1.0 };
        let roots = wave_vectors.into_iter().flat_map(|vector| symbol.find_roots(time, vector, widths[time].recip()));
        roots.map(|root| direction * root.re).fold(0.0, f64::max)
    }

    /// Adds an accepted slab. Fails if the pass must restart with other scales, or if rounding has lost a growing field.
    pub fn add_slab(
        &mut self,
        growth: &SlabGrowth,
        duration: f64,
        moments: &[Moments],
        history: &mut ScaleHistory,
    ) -> Result<(), Termination> {
        let options = &self.discretization.options.growth;
        if self.first_feedback.is_empty() {
            self.first_feedback.clone_from(&growth.feedback);
        }
        let mut pairs = self.first_feedback.iter().zip(&growth.feedback);
        let has_feedback_changed =
            pairs.any(|(first, last)| (last - first).abs() > options.max_feedback_change * first.abs());
        let exponent = growth.rate * duration;
        let mut result = Ok(());
        for &component in &growth.dormant_components {
            self.dormant_exponents[component] += exponent;
            let rounding = f64::EPSILON * moments[component].mean.abs();
            if !history.is_relative[component] {
                if self.dormant_exponents[component] > options.min_total_exponent || has_feedback_changed {
                    history.measure_against_current_size(component);
                    result = Err(Termination::ScalesChanged);
                }
            } else if history.is_constant(&moments[component]) {
                self.lost_exponents[component] += exponent;
                let peak = history.get_peak(component);
                let lost_error = rounding.max(options.underflow_fraction * peak) * self.lost_exponents[component].exp();
                if lost_error > self.discretization.tol * peak {
                    return Err(Termination::LostToRounding { component });
                }
            } else if exponent > 1.0 {
                // The variation is that of the slab's end, and the field was nearest to equilibrium at its start.
                let distance = moments[component].variation() * (1.0 - exponent).exp();
                self.rounding_errors[component] = self.rounding_errors[component].max(rounding / distance);
            }
        }
        for (component, rounding_error) in self.rounding_errors.iter().enumerate().filter(|(_, error)| **error > 0.0) {
            let regrown_fraction = (moments[component].variation() / history.get_peak(component)).min(1.0);
            self.amplified_rounding_error = self.amplified_rounding_error.max(rounding_error * regrown_fraction);
        }
        result
    }
}

/// The mean of each Jacobian entry through which a field can feed itself unseen by the local growth rate: those of the
/// integrals and their integrands, and those of the boundary conditions.
fn measure_feedback(solution: &SlabSolution) -> Vec<f64> {
    let domain = &solution.system.context.domain;
    let mut entries = BTreeMap::<_, Moments>::new();
    for (block, evaluation) in solution.system.zip_blocks(&solution.state) {
        let constraint = block.constraint;
        let is_initial = domain.program.time.is_some_and(|time| constraint.pin(time).is_some());
        let volume_fraction = block.points.cell.volume_fraction(domain);
        for (index, entry) in constraint.jacobian.iter().enumerate() {
            let is_local = constraint.is_equations()
                && !matches!(constraint.variables[entry.variable], StateVariable::Integral(_));
            if entry.varies == Varies::Never || is_local || is_initial {
                continue;
            }
            let moments = entries.entry((block.points.constraint, index)).or_default();
            for (&value, weight) in block.jacobian_entry(evaluation, index).iter().zip(&block.points.quadrature.weights)
            {
                moments.add_sample(volume_fraction * weight, value);
            }
        }
    }
    entries.into_values().map(|moments| moments.mean).collect()
}
