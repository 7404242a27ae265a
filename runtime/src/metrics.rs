//! The relative L2 error norms.
//!
//! The promise of exit 0 divides a field's error by its *variation*: the norm of the field less its mean, which no offset
//! changes. Scores divide by the plain norm, as papers do. A field that is constant is held to its norm, and one that
//! vanishes to the largest field's. An exact reference shows directly whether it is either. For an approximate one,
//! [`VanishingFieldRule`] decides.

use std::ops::Range;

use raphson_dsl::{Field, Program};

/// A field of an exact reference vanishes if its squared norm is at most this fraction of the largest field's.
const VANISHING_SQUARED_NORM_RATIO: f64 = 1e-20;
/// A field is constant to rounding if its variation is at most this fraction of its norm.
pub(crate) const CONSTANT_FIELD_RATIO: f64 = 1e-13;

/// The weighted mean of some samples and their spread, accumulated so that a large offset cancels no digits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moments {
    pub weight: f64,
    pub mean: f64,
    /// The weighted sum of the squared deviations from the mean.
    pub squared_deviations: f64,
}

impl Moments {
    pub fn add_sample(&mut self, weight: f64, value: f64) {
        self.add_group(weight, value, 0.0);
    }

    /// Adds samples of total `weight`, with their own `mean` and `variance`.
    pub fn add_group(&mut self, weight: f64, mean: f64, variance: f64) {
        if weight == 0.0 {
            return;
        }
        let shift = mean - self.mean;
        let fraction = weight / (self.weight + weight);
        self.squared_deviations += weight * variance + self.weight * fraction * shift * shift;
        self.mean += fraction * shift;
        self.weight += weight;
    }

    pub fn variance(&self) -> f64 {
        if self.weight == 0.0 { 0.0 } else { self.squared_deviations / self.weight }
    }

    /// The root mean square of the samples' differences from `offset`.
    pub fn rms_about(&self, offset: f64) -> f64 {
        self.variance().sqrt().hypot(self.mean - offset)
    }

    /// The root mean square of the samples' differences from their mean.
    pub fn variation(&self) -> f64 {
        self.variance().sqrt()
    }
}

/// The squared L2 norms of an error, of its reference, and of the reference less its mean.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SquaredNorms {
    pub error: f64,
    pub reference: f64,
    pub variation: f64,
}

impl SquaredNorms {
    /// From the mean square of the error, and the samples of the reference.
    pub fn new(error: f64, reference: &Moments) -> Self {
        Self { error, reference: reference.rms_about(0.0).powi(2), variation: reference.variance() }
    }
}

/// When a field of an approximate reference cannot be distinguished from zero, or from a constant.
#[derive(Clone, Copy, Debug)]
pub(crate) struct VanishingFieldRule {
    /// Discretization noise: the field's norm or variation is below the tolerance times the largest field's, and below
    /// this multiple of its error. A small field that has a correct digit is still measured against itself.
    pub max_signal_to_error: f64,
    /// Rounding noise: the field's norm is below this fraction of the largest field's...
    pub rounding_level: f64,
    /// ...and below this multiple of its error. It is larger, since two solutions share much of their rounding error.
    pub max_rounding_signal_to_error: f64,
    /// A solve amplifies rounding errors, so a variation with no correct digit is noise up to this fraction of the norm.
    pub amplified_rounding_level: f64,
}

impl Default for VanishingFieldRule {
    fn default() -> Self {
        Self {
            max_signal_to_error: 10.0,
            rounding_level: 1e-13,
            max_rounding_signal_to_error: 1e3,
            amplified_rounding_level: 1e-11,
        }
    }
}

impl VanishingFieldRule {
    fn is_vanishing(&self, norm: f64, error: f64, largest: FieldSizes, tol: f64) -> bool {
        let is_discretization_noise = norm < self.max_signal_to_error * error && norm < tol * largest.variation;
        let is_rounding_noise =
            norm < self.rounding_level * largest.norm && norm < self.max_rounding_signal_to_error * error;
        is_discretization_noise || is_rounding_noise
    }

    fn is_constant(&self, field: FieldSizes, error: f64, largest: FieldSizes, tol: f64) -> bool {
        // Only another field's discretization error can disturb a constant, which every basis holds.
        let noise_level = (tol * largest.variation.min(field.norm)).max(self.amplified_rounding_level * field.norm);
        field.variation <= CONSTANT_FIELD_RATIO * field.norm
            || field.variation < noise_level.min(self.max_signal_to_error * error)
    }
}

/// The norm and the variation of a field, or the largest of each over several fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FieldSizes {
    pub norm: f64,
    pub variation: f64,
}

/// The errors of some fields against a reference.
pub(crate) struct FieldErrors {
    fields: Vec<SquaredNorms>,
}

impl FieldErrors {
    /// The errors of the judged fields. Both slices hold every component, point by point. The weights sum to one.
    pub fn from_values(program: &Program, values: &[f64], reference: &[f64], weight: impl Fn(usize) -> f64) -> Self {
        let component_count = program.components.len();
        let judged_fields = program.fields.iter().filter(|field| field.judged);
        Self::from_component_ranges(judged_fields.map(|field| field.components.clone()), |component| {
            let mut norms = SquaredNorms::default();
            let mut moments = Moments::default();
            let pairs = values.iter().zip(reference).skip(component).step_by(component_count);
            for (point, (value, &expected)) in pairs.enumerate() {
                norms.error += weight(point) * (value - expected).powi(2);
                norms.reference += weight(point) * expected * expected;
                moments.add_sample(weight(point), expected);
            }
            SquaredNorms { variation: moments.squared_deviations, ..norms }
        })
    }

    /// The errors of `fields`, with no offset. `squared_norms` returns a component's `[error, reference]`.
    pub fn from_fields<'a>(fields: impl Iterator<Item = &'a Field>, squared_norms: impl Fn(usize) -> [f64; 2]) -> Self {
        Self::from_component_ranges(fields.map(|field| field.components.clone()), |component| {
            let [error, reference] = squared_norms(component);
            SquaredNorms { error, reference, variation: reference }
        })
    }

    /// Treats each range of components as one field.
    pub fn from_component_ranges(
        ranges: impl Iterator<Item = Range<usize>>,
        squared_norms: impl Fn(usize) -> SquaredNorms,
    ) -> Self {
        let mut fields = Vec::new();
        for range in ranges {
            let mut total = SquaredNorms::default();
            for norms in range.map(&squared_norms) {
                total.error += norms.error;
                total.reference += norms.reference;
                total.variation += norms.variation;
            }
            fields.push(total);
        }
        Self { fields }
    }

    /// The squared absolute error, averaged over the fields. Infinite if it is NaN.
    pub fn mean_squared_error(&self) -> f64 {
        let total: f64 = self.fields.iter().map(|field| field.error).sum();
        nan_to_infinity(total / self.fields.len() as f64)
    }

    /// The relative error of each field against an exact reference. Infinite where it is NaN.
    pub fn relative_errors(&self) -> impl Iterator<Item = f64> {
        let largest = self.fields.iter().map(|field| field.reference).fold(f64::MIN_POSITIVE, f64::max);
        self.fields.iter().map(move |field| {
            let is_nonzero = field.reference > VANISHING_SQUARED_NORM_RATIO * largest;
            let denominator = if is_nonzero { field.reference } else { largest };
            nan_to_infinity((field.error / denominator).sqrt())
        })
    }

    /// The largest relative error of any field against an exact reference.
    pub fn max_relative_error(&self) -> f64 {
        self.relative_errors().fold(0.0, f64::max)
    }

    /// The largest error of any field relative to its variation, against an exact reference.
    pub fn max_error_over_variation(&self) -> f64 {
        let pairs = self.fields.iter().zip(self.relative_errors());
        let largest = self.largest_sizes().norm.powi(2);
        let rescale = |(field, relative_error): (&SquaredNorms, f64)| {
            let varies = field.reference > VANISHING_SQUARED_NORM_RATIO * largest
                && field.variation > CONSTANT_FIELD_RATIO.powi(2) * field.reference;
            if varies { nan_to_infinity((field.error / field.variation).sqrt()) } else { relative_error }
        };
        pairs.map(rescale).fold(0.0, f64::max)
    }

    pub fn largest_sizes(&self) -> FieldSizes {
        let find_largest = |get: fn(&SquaredNorms) -> f64| self.fields.iter().map(get).fold(0.0, f64::max).sqrt();
        FieldSizes { norm: find_largest(|field| field.reference), variation: find_largest(|field| field.variation) }
    }

    /// The largest error of any field relative to its variation, against a reference that was itself solved to the
    /// tolerance `tol`. It is at least what the rounding of the field's offset leaves.
    ///
    /// Where `rule` takes a field for zero or for a constant, all that differs from that counts as error.
    pub fn max_relative_difference(&self, rule: &VanishingFieldRule, largest: FieldSizes, tol: f64) -> f64 {
        let mut maximum: f64 = 0.0;
        for field in &self.fields {
            let sizes = FieldSizes { norm: field.reference.sqrt(), variation: field.variation.sqrt() };
            let error = field.error.sqrt();
            let relative = if error == 0.0 && sizes.variation == 0.0 {
                0.0
            } else if rule.is_vanishing(sizes.norm, error, largest, tol) {
                error.max(sizes.norm) / largest.norm
            } else if rule.is_constant(sizes, error, largest, tol) {
                error.max(sizes.variation) / sizes.norm
            } else {
                (error + f64::EPSILON * sizes.norm) / sizes.variation
            };
            maximum = maximum.max(nan_to_infinity(relative));
        }
        maximum
    }
}

/// `f64::max` ignores NaN, which would hide a failed field.
fn nan_to_infinity(value: f64) -> f64 {
    if value.is_nan() { f64::INFINITY } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One field per entry of `[error norm, reference norm]`.
    fn build_errors(norms: &[[f64; 2]]) -> FieldErrors {
        FieldErrors::from_component_ranges((0..norms.len()).map(|index| index..index + 1), |index| {
            let [error, reference] = norms[index];
            SquaredNorms { error: error * error, reference: reference * reference, variation: reference * reference }
        })
    }

    fn compute_difference(error: f64, norm: f64, tol: f64) -> f64 {
        let largest = FieldSizes { norm: 1.0, variation: 1.0 };
        let difference =
            build_errors(&[[error, norm]]).max_relative_difference(&VanishingFieldRule::default(), largest, tol);
        // Without the term for rounding.
        f64::from(difference as f32)
    }

    #[test]
    fn zero_field_is_measured_against_the_largest() {
        let errors = build_errors(&[[1.0, 4.0], [0.5, 0.0]]);
        assert_eq!(errors.relative_errors().collect::<Vec<_>>(), [0.25, 0.125]);
        assert_eq!(errors.max_relative_error(), 0.25);
    }

    #[test]
    fn only_noise_counts_as_a_vanishing_field() {
        let small = 0.5f64.powi(30);
        assert_eq!(compute_difference(small / 2.0, small, 1e-6), small);
        assert_eq!(compute_difference(small / 64.0, small, 1e-6), 1.0 / 64.0, "the field has a correct digit");
        assert_eq!(compute_difference(small / 2.0, small, 1e-12), 0.5, "the field is above the tolerance");
        let rounding = 0.5f64.powi(50);
        assert_eq!(compute_difference(rounding / 64.0, rounding, 1e-6), rounding);
        assert_eq!(compute_difference(0.0, 0.0, 1e-6), 0.0);
    }

    #[test]
    fn an_offset_changes_no_error_and_a_constant_is_held_to_its_norm() {
        let measure = |offset: f64, amplitude: f64| {
            let mut moments = Moments::default();
            (0..100).for_each(|index| moments.add_sample(0.01, offset + amplitude * f64::from(index % 2 * 2 - 1)));
            let errors = FieldErrors { fields: vec![SquaredNorms::new(1e-6, &moments)] };
            let difference = errors.max_relative_difference(&Default::default(), errors.largest_sizes(), 1e-6);
            [errors.max_error_over_variation(), difference]
        };
        for (offset, amplitude, expected) in [(0.0, 0.5, 2e-3), (1e8, 0.5, 2e-3), (1e8, 0.0, 1e-11)] {
            for actual in measure(offset, amplitude) {
                assert!((actual / expected - 1.0).abs() < 1e-4, "{offset} ± {amplitude}: {actual}");
            }
        }
    }

    #[test]
    fn nan_gives_an_infinite_error() {
        let errors = build_errors(&[[f64::NAN, 1.0], [0.5, 1.0]]);
        assert_eq!(errors.max_relative_error(), f64::INFINITY);
        assert_eq!(errors.mean_squared_error(), f64::INFINITY);
        assert_eq!(compute_difference(f64::NAN, 1.0, 1e-6), f64::INFINITY);
    }
}
