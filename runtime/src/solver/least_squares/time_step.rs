//! Time-step control: the interval of each slab.

use tracing::debug;

use super::budget::WorkBudget;
use super::discretization::Discretization;

#[derive(Clone, Copy, Debug)]
pub(super) struct TimeStepOptions {
    /// The first step, as a fraction of the time span. It is long, so that a rejected slab still shows the fields'
    /// scales.
    pub initial_fraction: f64,
    /// A step may be stretched by this fraction of itself, so that no very short slab remains before a breakpoint.
    pub max_stretch: f64,
    /// A step below this fraction of the time span may have a larger indicator: singular initial data need such steps.
    pub short_step_fraction: f64,
    /// That allowance is the step's shortness to this power. It is below the 0.5 that the slab's share of the L2 norm
    /// suggests, since the error propagates to later slabs.
    pub short_step_exponent: f64,
    /// The next step aims at this fraction of the allowed indicator, so that few slabs are rejected.
    pub safety_factor: f64,
    /// The order of the error in time, as a fraction of the degree. Full order is reached only asymptotically.
    pub order_per_degree: f64,
    /// The bounds of the factor on the step after a rejected slab.
    pub rejected_factor_bounds: [f64; 2],
    /// The bounds of the factor on the step after an accepted slab.
    pub accepted_factor_bounds: [f64; 2],
    /// While a factorization is cached, a smaller factor leaves the step unchanged, so that it can be reused.
    pub min_factor_with_cached_factorization: f64,
    /// The resolution of time as a fraction of the elapsed time, and its least value as a fraction of the time span. A
    /// stiff start may need steps far below the span's rounding error.
    pub resolution_fraction: f64,
    pub min_resolution_fraction: f64,
    /// The smallest step, in resolutions.
    pub min_step: f64,
    /// A slab that misses its target with a step below this many resolutions is at a singularity.
    pub singular_step: f64,
    /// A step below this many resolutions indicates blow-up, if the fields have also grown.
    pub blow_up_step: f64,
    /// That growth is measured since the last step of this many resolutions.
    pub long_step: f64,
}

impl Default for TimeStepOptions {
    fn default() -> Self {
        Self {
            initial_fraction: 0.25,
            max_stretch: 0.1,
            short_step_fraction: 1.0 / 16.0,
            short_step_exponent: 0.25,
            safety_factor: 0.6,
            order_per_degree: 0.7,
            rejected_factor_bounds: [0.25, 0.8],
            accepted_factor_bounds: [0.9, 2.5],
            min_factor_with_cached_factorization: 1.3,
            resolution_fraction: 1e-12,
            min_resolution_fraction: 1e-19,
            min_step: 0.1,
            singular_step: 10.0,
            blow_up_step: 1e5,
            long_step: 1e9,
        }
    }
}

/// Chooses consecutive intervals along the time axis, forwards or backwards.
pub(super) struct TimeStepController {
    options: TimeStepOptions,
    pub axis: usize,
    time_span: f64,
    degree: usize,
    /// The times at which a slab must end, in the order of stepping. The first is the initial time.
    breakpoints: Vec<f64>,
    /// The index of the first breakpoint that has not been reached.
    next_breakpoint: usize,
    slab_start: f64,
    slab_end: f64,
    step: f64,
}

impl TimeStepController {
    /// `cuts` holds the sorted interior times at which a slab must end.
    pub fn new(discretization: &Discretization, axis: usize, cuts: &[f64]) -> Self {
        let domain = &discretization.domain;
        let mut breakpoints = [&[domain.low[axis]], cuts, &[domain.high[axis]]].concat();
        if domain.program.backwards {
            breakpoints.reverse();
        }
        let mut controller = Self {
            options: discretization.options.time_step,
            axis,
            time_span: domain.extent(axis),

            degree: discretization.coarse.basis.degree,
            breakpoints,
            next_breakpoint: 0,
            slab_start: 0.0,
            slab_end: 0.0,
            step: 0.0,
        };
        controller.restart();
        controller
    }

    /// Returns to the initial time and the initial step.
    pub fn restart(&mut self) {
        self.step = self.options.initial_fraction * self.time_span;
        self.slab_end = self.breakpoints[0];
        self.next_breakpoint = 0;
        self.advance();
    }

    /// Moves to the end of the current slab.
    pub fn advance(&mut self) {
        self.slab_start = self.slab_end;
        while self.breakpoints.get(self.next_breakpoint) == Some(&self.slab_start) {
            self.next_breakpoint += 1;
        }
    }

    pub fn is_finished(&self) -> bool {
        self.next_breakpoint == self.breakpoints.len()
    }

    pub fn completed_fraction(&self) -> f64 {
        (self.slab_start - self.breakpoints[0]).abs() / self.time_span
    }

    pub fn time(&self) -> f64 {
        self.slab_start
    }

    pub fn step(&self) -> f64 {
        self.step
    }

    /// Rounds the step so that it divides the distance to the next breakpoint. Returns the slab's `[low, high]`.
    pub fn choose_interval(&mut self) -> [f64; 2] {
        let start = self.slab_start;
        let breakpoint = self.breakpoints[self.next_breakpoint];
        let slab_count = ((breakpoint - start).abs() / self.step - self.options.max_stretch).ceil();
        let end = if slab_count <= 1.0 { breakpoint } else { start + (breakpoint - start) / slab_count };
        self.slab_end = end;
        self.step = (end - start).abs();
        [start.min(end), start.max(end)]
    }

    /// The indicator that the current slab may have, in a pass with the given `target`.
    pub fn allowed_indicator(&self, target: f64) -> f64 {
        let shortness = (self.step / self.time_span / self.options.short_step_fraction).min(1.0);
        target / shortness.powf(self.options.short_step_exponent)
    }

    /// Multiplies the step by `factor`. Returns false, and keeps the step, at the minimum step or the end of the
    /// budget.
    pub fn shorten_step(&mut self, factor: f64, budget: &WorkBudget) -> bool {
        let is_allowed = !budget.is_exhausted() && factor * self.step > self.options.min_step * self.get_resolution();
        if is_allowed {
            self.step *= factor;
            debug!(time = self.slab_start, time_step = self.step, factor, "slab shortened");
        }
        is_allowed
    }

    /// [`Self::shorten_step`], by the factor that brings `time_indicator` within the target.
    pub fn shorten_rejected_step(&mut self, time_indicator: f64, target: f64, budget: &WorkBudget) -> bool {
        let [min_factor, max_factor] = self.options.rejected_factor_bounds;
        let factor = self.optimal_factor(time_indicator, target).clamp(min_factor, max_factor);
        self.shorten_step(factor, budget)
    }

    /// Sets the step that follows an accepted slab.
    pub fn adapt_accepted_step(&mut self, time_indicator: f64, target: f64, has_cached_factorization: bool) {
        let [min_factor, max_factor] = self.options.accepted_factor_bounds;
        let factor = self.optimal_factor(time_indicator, target).clamp(min_factor, max_factor);
        let keeps_step = has_cached_factorization && factor < self.options.min_factor_with_cached_factorization;
        if !keeps_step {
            self.step *= factor;
        }
    }

    /// The elementary controller: the indicator scales as the step to the power of the order.
    fn optimal_factor(&self, time_indicator: f64, target: f64) -> f64 {
        let order = self.options.order_per_degree * self.degree as f64;
        (self.options.safety_factor * self.allowed_indicator(target) / time_indicator).powf(1.0 / order)
    }

    pub fn is_below_singular_step(&self) -> bool {
        self.step < self.options.singular_step * self.get_resolution()
    }

    /// Steps that are short only because a breakpoint is near do not count.
    pub fn is_below_blow_up_step(&self) -> bool {
        let threshold = self.options.blow_up_step * self.get_resolution();
        self.step < threshold
            && (self.breakpoints[self.next_breakpoint] - self.slab_start).abs()
                > self.options.long_step * self.get_resolution()
    }

    pub fn is_long_step(&self) -> bool {
        self.step > self.options.long_step * self.get_resolution()
    }

    fn get_resolution(&self) -> f64 {
        let fraction = self.options.resolution_fraction * self.completed_fraction();
        fraction.max(self.options.min_resolution_fraction) * self.time_span
            + 40.0 * f64::EPSILON * self.slab_start.abs()
    }

    pub fn limit_step(&mut self, max_step: f64) {
        self.step = self.step.min(max_step);
    }
}
