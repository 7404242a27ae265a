//! The error estimate of a pass, accumulated slab by slab.
//!
//! The estimate is the largest of four terms: the relative difference between the levels, a floor from the fine
//! level's indicator, Newton error and [timing errors](super::timing_errors), a [leak](super::leak), and the residual of a violated constraint. A solve succeeds
//! if the estimate is within the tolerance, so the options of these terms decide the exit code.

use raphson_dsl::Point;

use super::consistency::ConstraintResiduals;
use super::discretization::Discretization;
use super::initial_guess::NonFiniteResidual;
use super::slab::SlabSolution;
use super::termination::Termination;
use super::timing_errors::TimingErrors;
use crate::assembly::mask_unjudged_scales;
use crate::metrics::{FieldErrors, Moments, SquaredNorms, VanishingFieldRule};
use crate::space::{DiscreteFunction, TimeSlab};

/// The time fractions of the slabs of a complete pass sum to 1, up to rounding.
const MIN_COMPLETE_COVERAGE: f64 = 1.0 - 1e-9;

#[derive(Clone, Copy, Debug)]
pub(super) struct EstimateOptions {
    /// The smallest estimate. The levels have similar rounding errors, so their difference cannot show less.
    pub min_estimate: f64,
    /// The estimate is at least this fraction of the fine indicator, which is about a hundred times the error. This
    /// floor covers an error that both levels share.
    pub indicator_fraction: f64,
    /// The level difference is about the coarse error. The fine error is taken to be that, times the ratio of the fine
    /// to the coarse indicator, times this factor.
    pub reduction_safety_factor: f64,
    /// The estimate is at least this fraction of the level difference, in case the indicators overstate the
    /// convergence.
    pub min_reduction: f64,
    /// The same where the difference is this multiple of the coarse indicator. It has then grown from one slab's error, which
    /// the indicators of the others say little about.
    pub min_amplified_reduction: f64,
    pub strong_amplification: f64,
    /// A level difference below this fraction of the norm is due to rounding...
    pub rounding_level: f64,
    /// ...and one above this multiple of the coarse indicator has grown from a smaller one.
    pub min_amplification: f64,
    /// An error from shocks above this ends the solve, since it comes from a shock that lasts.
    pub lasting_shock_error: f64,
    /// The relative error charged to a slab on which Newton's method failed.
    pub unconverged_error: f64,
    /// Which fields are measured against the largest field, and not against their own norm.
    pub vanishing_field: VanishingFieldRule,
}

impl Default for EstimateOptions {
    fn default() -> Self {
        Self {
            min_estimate: 1e-14,
            indicator_fraction: 0.055,
            reduction_safety_factor: 2.0,
            min_reduction: 0.06,
            min_amplified_reduction: 0.25,
            strong_amplification: 10.0,
            rounding_level: 2e-14,
            min_amplification: 2.0,
            lasting_shock_error: 0.03,
            unconverged_error: 1.0,

            vanishing_field: VanishingFieldRule::default(),
        }
    }
}

pub(super) struct PassResult {
    /// The fine solution, as far as the pass got.
    pub function: DiscreteFunction,
    pub coarse_function: DiscreteFunction,
    /// Whether `function` covers the whole domain and has an estimate.
    pub is_complete: bool,
    /// Infinite unless the pass is complete.
    pub estimate: f64,
    /// The part of the estimate that is due to a leak at a corner.
    pub leak_error: f64,
    /// The largest error indicator of any slab, in the units of the target.
    pub max_indicator: f64,
    /// Where the largest error arose, or where the pass ended.
    pub error_location: Point,
    pub termination: Option<Termination>,
    /// A violated constraint, which is reported as the cause if tighter passes do not remove it.
    pub inconsistency: Option<Termination>,
}

impl PassResult {
    /// Whether a resource limit ended the pass before the final time.
    pub fn is_truncated_by_limit(&self) -> bool {
        !self.is_complete && matches!(self.termination, Some(Termination::ResourceLimit { .. }))
    }
}

/// The running totals of a pass. Each sum weights a slab by its fraction of the time span.
pub(super) struct ErrorAccumulator<'a> {
    discretization: &'a Discretization<'a>,
    slabs: Vec<TimeSlab>,
    pub coarse_slabs: Vec<TimeSlab>,
    covered_fraction: f64,
    /// For each quantity, the moments of the fine solution.
    moments: Vec<Moments>,
    /// For each quantity, the mean square of the level difference.
    squared_differences: Vec<f64>,
    /// For each quantity, the sum of the slabs' leak steps, since each slab loses flux anew.
    leak_steps: Vec<f64>,
    squared_coarse_indicator: f64,
    squared_fine_indicator: f64,
    /// The square of the estimate's floor: the scaled fine indicator and the remaining Newton error.
    squared_local_error: f64,
    max_indicator: f64,
    /// Whether the levels differed only by rounding errors on some slab.
    was_at_rounding_level: bool,
    constraint_residuals: ConstraintResiduals<'a>,
    timing_errors: TimingErrors,
    /// The time integral of the slabs' [errors from shocks](super::shocks).
    shock_error: f64,
    /// The largest contribution of one slab to `squared_local_error`, and the centre of that slab's worst patch.
    max_slab_contribution: f64,
    max_slab_location: Point,
    /// Where the last attempt, accepted or not, had its largest error.
    last_attempt_location: Point,
}

impl<'a> ErrorAccumulator<'a> {
    pub fn new(discretization: &'a Discretization<'a>) -> Self {
        Self {
            discretization,
            slabs: Vec::new(),
            coarse_slabs: Vec::new(),
            covered_fraction: 0.0,
            moments: Vec::new(),
            squared_differences: Vec::new(),
            leak_steps: Vec::new(),
            squared_coarse_indicator: 0.0,
            squared_fine_indicator: 0.0,
            squared_local_error: 0.0,
            max_indicator: 0.0,
            was_at_rounding_level: false,
            constraint_residuals: ConstraintResiduals::new(discretization),
            timing_errors: TimingErrors::default(),
            shock_error: 0.0,
            max_slab_contribution: 0.0,
            max_slab_location: Point::default(),
            last_attempt_location: discretization.domain.low,
        }
    }

    /// Records the location to report if the pass ends at this attempt.
    pub fn record_attempt(&mut self, solution: &SlabSolution) {
        self.last_attempt_location = locate_worst_patch(solution);
    }

    /// Records the location of `residual`, and returns the termination that it causes.
    pub fn record_non_finite(&mut self, residual: NonFiniteResidual) -> Termination {
        self.last_attempt_location = residual.point;
        Termination::NonFiniteResidual(residual.span)
    }

    /// Makes the last iterate of a failed steady solve the result of the pass.
    pub fn keep_failed_iterate(&mut self, slab: TimeSlab) {
        if self.discretization.stepping_axis.is_none() {
            self.slabs = vec![slab];
        }
    }

    /// Adds an accepted slab. Returns the largest difference between the levels, relative to a judged field's scale.
    ///
    /// `coarse_coefficients` is the coarse solution in the fine basis. `indicator` is in the units of the target.
    pub fn add_slab(
        &mut self,
        fine: &SlabSolution,
        coarse_coefficients: Vec<f64>,
        coarse_indicator: f64,
        indicator: f64,
    ) -> f64 {
        let Discretization { domain, options, stepping_axis, .. } = self.discretization;
        let weight = stepping_axis.map_or(1.0, |time| fine.slab.mesh.cells[0].width(time) / domain.extent(time));
        self.covered_fraction += weight;

        let moments = fine.system.compute_moments(&fine.state);
        let differences = fine.system.rms_norms(&fine.state, Some(&fine.system.evaluate(coarse_coefficients)));
        self.moments.resize(moments.len(), Moments::default());
        self.squared_differences.resize(moments.len(), 0.0);
        for (quantity, slab_moments) in moments.iter().enumerate() {
            self.moments[quantity].add_group(weight, slab_moments.mean, slab_moments.variance());
            self.squared_differences[quantity] += weight * differences[quantity].powi(2);
        }

        self.leak_steps.resize(moments.len(), 0.0);
        self.leak_steps.iter_mut().zip(&fine.leak_step).for_each(|(sum, step)| *sum += step);

        let fine_indicator = fine.errors.total();
        self.squared_coarse_indicator += weight * coarse_indicator.powi(2);
        self.squared_fine_indicator += weight * fine_indicator.powi(2);
        self.max_indicator = self.max_indicator.max(indicator);

        let indicator_error = options.estimate.indicator_fraction * fine_indicator;
        let newton_error =
            if fine.is_converged() { fine.newton.remaining_error } else { options.estimate.unconverged_error };
        let contribution = weight * (indicator_error.powi(2) + newton_error.powi(2))
            + fine.errors.missed_error.powi(2)
            + self.timing_errors.add_slab(self.discretization, fine, weight);
        self.squared_local_error += contribution;
        self.shock_error += weight * fine.errors.shock_error;
        if contribution >= self.max_slab_contribution {
            self.max_slab_contribution = contribution;
            self.max_slab_location = locate_worst_patch(fine);
        }

        self.slabs.push(fine.slab.clone());
        self.constraint_residuals.add_slab(fine, &moments);
        let scales = mask_unjudged_scales(domain.program, fine.scales());
        let divide_by_scales =
            |sizes: &[f64]| sizes.iter().zip(&scales).map(|(size, scale)| size / scale).fold(0.0, f64::max);
        let level_difference = divide_by_scales(&differences);
        let norms: Vec<_> = moments.iter().map(|moments| moments.rms_about(0.0)).collect();
        self.was_at_rounding_level |= level_difference < options.estimate.rounding_level * divide_by_scales(&norms);
        level_difference
    }

    /// Ends the pass, which `termination` may have cut short. `min_estimate` is an error that both levels share.
    pub fn finish(mut self, mut termination: Option<Termination>, min_estimate: f64) -> PassResult {
        let discretization = self.discretization;
        let program = discretization.domain.program;
        let is_complete = self.covered_fraction > MIN_COMPLETE_COVERAGE
            && matches!(termination, None | Some(Termination::ResourceLimit { .. }));
        let leak_error = if is_complete { self.estimate_leak_error() } else { 0.0 };
        let mut estimate = if is_complete {
            self.estimate_error().max(leak_error).max(self.shock_error).max(min_estimate)
        } else {
            f64::INFINITY
        };
        let mut error_location = if is_complete { self.max_slab_location } else { self.last_attempt_location };
        // A jump that spreads into a fan is soon resolved, and a tighter pass shortens that time.
        if is_complete && self.shock_error > discretization.tol.max(discretization.options.estimate.lasting_shock_error)
        {
            termination = Some(Termination::Shock);
        }
        let mut inconsistency = None;
        if is_complete && let Some(violation) = self.constraint_residuals.find_worst_violation() {
            let relative_residual = violation.relative_residual;
            error_location = violation.location;
            let limit =
                if let Some(Termination::ResourceLimit { limit, .. }) = termination { Some(limit) } else { None };
            inconsistency = Some(Termination::Inconsistent { span: violation.span, relative_residual, limit });
            // While refinement is possible, a small violation may be discretization error.
            let is_conclusive = estimate <= discretization.tol
                && relative_residual > discretization.options.consistency.conclusive_residual;
            if termination.is_some() || is_conclusive {
                termination = inconsistency;
            }
            estimate = estimate.max(relative_residual);
        }
        if program.backwards {
            self.slabs.reverse();
            self.coarse_slabs.reverse();
        }
        let function = DiscreteFunction {
            component_count: program.components.len(),
            time: discretization.stepping_axis,
            slabs: self.slabs,
        };
        let max_indicator = self.max_indicator;
        PassResult {
            coarse_function: DiscreteFunction { slabs: self.coarse_slabs, ..function },
            function,
            is_complete,
            estimate,
            leak_error,
            max_indicator,
            error_location,
            termination,
            inconsistency,
        }
    }

    /// The relative error of the fine solution.
    fn estimate_error(&self) -> f64 {
        let options = &self.discretization.options.estimate;
        let indicator_ratio = (self.squared_fine_indicator / self.squared_coarse_indicator).sqrt();
        let level_difference = self.compute_relative_error(|quantity| self.squared_differences[quantity]);
        let amplification = level_difference / self.squared_coarse_indicator.sqrt();
        let is_amplified = amplification > options.min_amplification;
        let min_reduction = if amplification > options.strong_amplification {
            options.min_amplified_reduction
        } else {
            options.min_reduction
        };
        // Rounding errors that have grown are no smaller at the fine level.
        let reduction = if indicator_ratio.is_nan() || is_amplified && self.was_at_rounding_level {
            1.0
        } else {
            (options.reduction_safety_factor * indicator_ratio).clamp(min_reduction, 1.0)
        };
        (reduction * level_difference).max(self.squared_local_error.sqrt()).max(options.min_estimate)
    }

    fn estimate_leak_error(&self) -> f64 {
        if !self.discretization.fine.tests_leak {
            return 0.0;
        }
        let relative_step = self.compute_relative_error(|quantity| self.leak_steps[quantity].powi(2));
        self.discretization.options.leak.safety_factor * relative_step
    }

    /// The largest relative error of a judged field or an unknown, given each quantity's squared error.
    fn compute_relative_error(&self, get_squared_error: impl Fn(usize) -> f64) -> f64 {
        let get_norms = |quantity: usize| SquaredNorms::new(get_squared_error(quantity), &self.moments[quantity]);
        let Discretization { domain, options, tol, .. } = self.discretization;
        let program = domain.program;
        let all_fields = program.fields.iter().map(|field| field.components.clone());
        let largest = FieldErrors::from_component_ranges(all_fields, get_norms).largest_sizes();

        let judged_fields = program.fields.iter().filter(|field| field.judged).map(|field| field.components.clone());
        let unknowns = (program.components.len()..).take(program.unknowns.len()).map(|quantity| quantity..quantity + 1);
        let errors = FieldErrors::from_component_ranges(judged_fields.chain(unknowns), get_norms);
        errors.max_relative_difference(&options.estimate.vanishing_field, largest, *tol)
    }
}

fn locate_worst_patch(solution: &SlabSolution) -> Point {
    solution.slab.mesh.bounding_boxes[solution.errors.worst_patch()].centre()
}
