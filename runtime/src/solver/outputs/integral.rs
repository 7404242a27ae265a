//! Adaptive integration over a support: two Gauss rules on each part, and bisection where they disagree.

use rayon::prelude::*;

use super::integrand::Integrand;
use super::support::{Part, SupportMesh};
use super::switches::Switches;
use super::{Rule, Samples};
use crate::mesh::QuadratureRule;

/// The rule that gives the value has this many more nodes per axis than the one that checks it.
const EXTRA_NODE_COUNT: usize = 3;
/// Sums round to about this share of the integral of the magnitude.
const MIN_TOLERANCE: f64 = 1e-14;
/// Refinement ends after this many rounds, or once it has added this many points. The remaining error is reported.
const MAX_ROUND_COUNT: usize = 44;
const MAX_ADDED_POINT_COUNT: usize = 1_000_000;
/// It also ends after this many rounds that do not halve the error, as at the level of the integrand's rounding.
const MAX_STALLED_ROUND_COUNT: usize = 4;
/// A round bisects the parts whose error is at least this share of the largest.
const MIN_REFINED_SHARE: f64 = 0.01;

struct PartIntegral {
    part: Part,
    samples: Vec<Samples>,
    value: f64,
    /// The integral of the magnitude.
    magnitude: f64,
    error: f64,
}

/// Aims at an error of `tol` times the integral.
pub(super) fn integrate(integrand: &Integrand, support: &SupportMesh, tol: f64) -> (f64, Rule) {
    let node_count = integrand.count_nodes();
    let rules = [node_count, node_count + EXTRA_NODE_COUNT].map(QuadratureRule::gauss);
    let switches = Switches::new(integrand);
    let integrate_parts = |parts: Vec<Part>| -> Vec<PartIntegral> {
        let integrate_checked = |part: Part| {
            let [check, mut integral] =
                rules.each_ref().map(|rule| integrate_part(integrand, support, switches.as_ref(), &part, rule));
            integral.error += (integral.value - check.value).abs();
            integral
        };
        parts.into_par_iter().with_min_len(4).map(integrate_checked).collect()
    };
    let mut integrals = integrate_parts(support.list_parts());
    let mut added_point_count = 0;
    let mut errors = Vec::new();
    loop {
        let sum = |get: fn(&PartIntegral) -> f64| integrals.iter().map(get).sum::<f64>();
        let value = sum(|integral| integral.value);
        let error = sum(|integral| integral.error);
        let allowed_error = (tol * value.abs()).max(MIN_TOLERANCE * sum(|integral| integral.magnitude));
        let is_stalled = errors.iter().rev().nth(MAX_STALLED_ROUND_COUNT - 1).is_some_and(|&old| error > 0.5 * old);
        let is_exhausted = errors.len() == MAX_ROUND_COUNT || added_point_count > MAX_ADDED_POINT_COUNT;
        if error <= allowed_error || !error.is_finite() || is_stalled || is_exhausted {
            let samples = integrals.into_iter().flat_map(|integral| integral.samples).collect();
            return (value, Rule { samples, error });
        }
        errors.push(error);
        let largest = integrals.iter().map(|integral| integral.error).fold(0.0, f64::max);
        let threshold = (MIN_REFINED_SHARE * largest).max(allowed_error / integrals.len() as f64);
        let inaccurate = integrals.extract_if(.., |integral| integral.error >= threshold);
        let refined = integrate_parts(inaccurate.flat_map(|integral| integral.part.bisect()).collect());
        let refined_samples = refined.iter().flat_map(|integral| &integral.samples);
        added_point_count += refined_samples.map(|samples| samples.points.len()).sum::<usize>();
        integrals.extend(refined);
    }
}

fn integrate_part(
    integrand: &Integrand,
    support: &SupportMesh,
    switches: Option<&Switches>,
    part: &Part,
    rule: &QuadratureRule,
) -> PartIntegral {
    let mut integral = PartIntegral { part: part.clone(), samples: Vec::new(), value: 0.0, magnitude: 0.0, error: 0.0 };
    for mut samples in support.sample(part, rule) {
        let has_unresolved_switch = switches.is_some_and(|switches| !switches.resolve(&mut samples, &part.cell, rule));
        let measure: f64 = samples.points.weights.iter().sum();
        let node_count = samples.points.len();
        samples.apply_filter(integrand.domain, &integrand.reduction.constraint);
        let values = integrand.evaluate(&samples);
        if has_unresolved_switch {
            // Two rules may agree on a jump by chance, so its whole range counts as error.
            let excluded = (values.len() < node_count).then_some(0.0);
            let range = values.iter().copied().chain(excluded);
            let spread = range.clone().fold(f64::MIN, f64::max) - range.fold(f64::MAX, f64::min);
            integral.error += spread * measure / rule.nodes(0).len() as f64;
        }
        integral.value += samples.sum(&values);
        integral.magnitude += samples.sum(&values.into_iter().map(f64::abs).collect::<Vec<_>>());
        integral.samples.push(samples);
    }
    integral
}
