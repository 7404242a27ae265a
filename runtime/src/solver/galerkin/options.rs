//! The tuning of the Galerkin solver.

use super::checks::CheckOptions;
use super::newton::GalerkinNewtonOptions;
use super::refinement::RefinementOptions;
use crate::metrics::VanishingFieldRule;
use crate::nonlinear::ContinuationOptions;

#[derive(Clone, Copy, Debug)]
pub(super) struct GalerkinOptions {
    pub newton: GalerkinNewtonOptions,
    pub refinement: RefinementOptions,
    pub continuation: ContinuationOptions,
    pub estimate: EstimateOptions,
    pub checks: CheckOptions,
    /// In one to three dimensions: the first degree at no accuracy, and what each digit of the tolerance adds.
    pub initial_degrees: [(f64, f64); 3],
    /// The coarse space's degree is lower by this, in one to three dimensions. With 1, a symmetric solution would be the
    /// same in both. In one dimension a degree is one coefficient, and two in a row may be small by chance.
    pub degree_drops: [usize; 3],
    /// Newton's tolerance as a share of the solve's, and in early rounds as a share of the last estimate.
    pub newton_share_of_tol: f64,
    pub newton_share_of_estimate: f64,
    /// Below this Newton tolerance, a linear solve is refined by its residual.
    pub min_unrefined_tolerance: f64,
    /// The tolerance and the most rounds of refinement of each solve on the way of a continuation.
    pub continuation_tol: f64,
    pub continuation_round_count: usize,
    /// The most pieces of the tables of one coordinate, in one to three dimensions. Each piece is an element.
    pub max_knot_counts: [usize; 3],
    pub limits: GalerkinLimits,
}

/// These decide the exit code.
#[derive(Clone, Copy, Debug)]
pub(super) struct EstimateOptions {
    /// The fine solution's error as a multiple of the difference between the degrees, where the solution is smooth, in one
    /// to three dimensions.
    pub smooth_factors: [f64; 3],
    /// Where the coefficients decay very fast, it is this multiple of the factor that they predict, down to a minimum.
    pub smooth_safety_factor: f64,
    pub min_smooth_factor: f64,
    /// The factor where the solution is not smooth, or a region cuts the element.
    pub rough_factors: [f64; 3],
    /// A rough element's factor is at least this multiple of the one that its coefficients' decay predicts, up to
    /// `max_rough_factor`.
    pub decay_safety_factor: f64,
    pub max_rough_factor: f64,
    /// At a singular corner the error falls at least as fast as the degree to this negative power, which is a crack's.
    pub corner_exponent: f64,
    /// Both degrees miss a corner in an element of a higher aspect ratio, so its factor grows in proportion.
    pub max_corner_aspect_ratio: f64,
    /// A large relative difference means that convergence has not set in. The factor is at least the difference over
    /// `unresolved_difference`, up to `max_unresolved_factor`.
    pub unresolved_difference: f64,
    pub max_unresolved_factor: f64,
    /// A difference up to this may be rounding errors, which are no smaller in the fine solution.
    pub max_rounding_difference: f64,
    /// Both degrees round alike, so their difference cannot show a smaller error.
    pub min_estimate: f64,
    pub vanishing: VanishingFieldRule,
    /// A primary, or a multiplier, is not determined if a load of unit size gives it a larger response. Rounding gives a
    /// free primary over 1e12, and its ridge gives a free multiplier 1e6.
    pub max_amplifications: [f64; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct GalerkinLimits {
    /// Counting operations, not time, gives the same answer on every machine.
    pub max_flop_count: f64,
    pub max_bytes: f64,
    /// The solve has stagnated after this many rounds that do not lower the estimate to this share.
    pub stagnation_round_count: usize,
    pub stagnation_share: f64,
    /// If the mesh for the tolerance would exceed a limit, those that aim at these shares of the estimate are tried.
    pub modest_targets: [f64; 2],
}

impl Default for GalerkinOptions {
    fn default() -> Self {
        Self {
            newton: GalerkinNewtonOptions::default(),
            refinement: RefinementOptions::default(),
            continuation: ContinuationOptions::default(),
            checks: CheckOptions::default(),
            estimate: EstimateOptions {
                smooth_factors: [0.15, 0.3, 0.2],
                smooth_safety_factor: 20.0,
                min_smooth_factor: 0.05,
                rough_factors: [0.4, 0.6, 0.6],
                decay_safety_factor: 2.0,
                max_rough_factor: 4.0,
                corner_exponent: 2.0,
                max_corner_aspect_ratio: 3.0,
                unresolved_difference: 0.08,
                max_unresolved_factor: 2.0,
                max_rounding_difference: 3e-11,
                min_estimate: 1e-14,
                vanishing: VanishingFieldRule::default(),
                max_amplifications: [1e9, 1e5],
            },
            initial_degrees: [(8.0, 1.0), (3.4, 0.55), (4.0, 0.5)],
            degree_drops: [4, 2, 2],
            newton_share_of_tol: 0.03,
            newton_share_of_estimate: 1e-3,
            min_unrefined_tolerance: 1e-8,
            continuation_tol: 3e-2,
            continuation_round_count: 4,
            max_knot_counts: [4000, 64, 16],
            limits: GalerkinLimits {
                max_flop_count: 1e12,
                max_bytes: 2.6e9,
                stagnation_round_count: 8,
                stagnation_share: 0.7,
                modest_targets: [0.15, 0.9],
            },
        }
    }
}

impl GalerkinOptions {
    pub fn choose_initial_degree(&self, axis_count: usize, tol: f64) -> usize {
        let (base, per_digit) = self.initial_degrees[axis_count - 1];
        let degree = (base - per_digit * tol.log10()).round() as usize;
        // The decay of the coefficients is read from the four highest degrees.
        degree.clamp(4, self.refinement.max_cut_degrees[axis_count - 1])
    }
}
