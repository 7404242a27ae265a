//! What the tests share: reference solutions that do not come from the product, and error norms.

pub mod files;

use std::f64::consts::PI;

use raphson::{Pde, Points, Solution};

/// How far a true error may exceed its estimate. The two are measured at different points.
const MAX_ERROR_OVER_ESTIMATE: f64 = 3.0;
/// Errors below this are rounding errors, which the estimate does not cover.
pub const ROUNDING_ERROR: f64 = 1e-14;

/// A system so tightly coupled that a model's Newton steps reuse one factorization.
pub const COUPLED: &str = "domain t in [0, 1]; field a, b, c; param k = 1.5 in [1, 2]
    exact [a, b, c] = [sin(3*k*t), exp(-k*t), cos(k*t)]
    a_t + a*b*c = exact; b_t + a*b - c^2 = exact; c_t - a*b + c^3 = exact; [a, b, c] = exact at t = 0
    method { depth = 1, width = 48, train_tasks = 3, validation_tasks = 3, test_tasks = 4 }";

/// The solution of viscous Burgers from `-sin(pi*x)`, by the Cole-Hopf integral.
pub fn cole_hopf(viscosity: f64, x: f64, t: f64) -> f64 {
    // The weights span hundreds of decades, so they are computed as logarithms and divided by the largest.
    let mut values = Vec::new();
    let mut log_weights = Vec::new();
    for index in -1500..=1500 {
        let z = f64::from(index) * 0.02;
        let y = x - (4.0 * viscosity * t).sqrt() * z;
        values.push(-(PI * y).sin());
        log_weights.push(-(PI * y).cos() / (2.0 * PI * viscosity) - z * z);
    }
    let max_log_weight = log_weights.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let mut weighted_sum = 0.0;
    let mut total_weight = 0.0;
    for (value, log_weight) in values.iter().zip(log_weights) {
        let weight = (log_weight - max_log_weight).exp();
        weighted_sum += value * weight;
        total_weight += weight;
    }
    weighted_sum / total_weight
}

/// Those of `count` low-discrepancy points of the box `bounds` that lie in the domain.
pub fn sample_points(pde: &impl Pde, bounds: &[[f64; 2]], count: usize) -> Points {
    let generate_point = |index: usize| -> Vec<f64> {
        let fractions = [2.0_f64, 3.0, 5.0, 7.0].map(|prime| (prime.cbrt() * (index + 1) as f64).fract());
        bounds.iter().zip(fractions).map(|([low, high], fraction)| low + (high - low) * fraction).collect()
    };
    let inside = (0..count).map(generate_point).filter(|point| Points::new(pde, [point]).is_ok());
    Points::new(pde, inside).expect("some points are in the domain")
}

/// The sums over points of one component's squared error and of its squared true value.
#[derive(Clone, Copy, Default)]
struct SquaredSums {
    error: f64,
    reference: f64,
}

/// One entry per component. `values` holds every component at each point, and `reference` must return as many.
fn sum_squares(values: &[f64], points: &Points, reference: impl Fn(&[f64]) -> Vec<f64>) -> Vec<SquaredSums> {
    let component_count = values.len() / points.iter().len();
    let mut sums = vec![SquaredSums::default(); component_count];
    for (actual, point) in values.chunks(component_count).zip(points.iter()) {
        let expected = reference(point);
        assert_eq!(expected.len(), component_count, "the reference must give every component");
        for (component, sum) in sums.iter_mut().enumerate() {
            sum.error += (actual[component] - expected[component]).powi(2);
            sum.reference += expected[component].powi(2);
        }
    }
    sums
}

/// The largest relative L2 error of any component, so that a large component cannot hide a small one's error. One that
/// vanishes is measured against the largest norm. A NaN counts as an infinite error.
pub fn relative_error(values: &[f64], points: &Points, reference: impl Fn(&[f64]) -> Vec<f64>) -> f64 {
    let sums = sum_squares(values, points, reference);
    let max_reference = sums.iter().map(|sum| sum.reference).fold(0.0, f64::max);
    let errors =
        sums.iter().map(|sum| (sum.error / if sum.reference > 0.0 { sum.reference } else { max_reference }).sqrt());
    errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
}

/// Asserts that the estimate is within the tolerance, and that it bounds the true error. Returns the true error.
#[track_caller]
pub fn assert_error_within_estimate(
    solution: &Solution,
    bounds: &[[f64; 2]],
    reference: impl Fn(&[f64]) -> Vec<f64>,
) -> f64 {
    let points = sample_points(solution.task(), bounds, 1500);
    let error = relative_error(&solution.values(&points).unwrap(), &points, reference);
    let estimate = solution.error_estimate();
    assert!(estimate <= solution.tol() && solution.tol() < 1.0, "{solution:?}");
    assert!(
        error <= MAX_ERROR_OVER_ESTIMATE * estimate.max(ROUNDING_ERROR),
        "the true error {error:e} exceeds the estimate of {solution:?}"
    );
    error
}

/// The Rust examples of the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/rust.md")]
    struct Rust;
}
