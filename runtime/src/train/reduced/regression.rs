//! Fits sparse polynomials in the params by orthogonal matching pursuit, and stops at the least leave-one-out error.

use std::collections::{BTreeMap, BTreeSet};

use faer::linalg::solvers::SolveLstsq;
use faer::{Col, ColRef, Mat, MatRef};

use crate::model::{Expansion, TrainedRange};

/// The terms are at most this fraction of the samples.
const MAX_TERMS_PER_SAMPLE: f64 = 0.75;
const MAX_TERM_COUNT: usize = 500;
/// Each pass adds this fraction of the number of terms so far.
const GROWTH_FRACTION: f64 = 0.1;
/// A term is dependent on the earlier ones if orthogonalization leaves less than this fraction of it.
const MIN_INDEPENDENT_FRACTION: f64 = 1e-3;
/// A candidate exceeds a term's degree in one param by up to this, so that even and odd functions do not stall.
const MAX_DEGREE_STEP: u8 = 2;
/// The fit ends once it has this multiple of the best number of terms, and `MAX_EXTRA_TERMS` more.
const MAX_OVERSHOOT: f64 = 2.0;
const MAX_EXTRA_TERMS: f64 = 40.0;
/// Rounding leaves a leave-one-out error of about this fraction of the values.
const ROUNDING_LEVEL: f64 = 2e-15;
/// A logarithmic scale is tried for a positive range whose ends differ by this factor.
const MIN_LOGARITHMIC_RATIO: f64 = 1.5;

pub(super) struct Regression<'a> {
    /// The params of each sample.
    pub samples: &'a [&'a [f64]],
    /// `[samples, outputs]`.
    pub values: MatRef<'a, f64>,
    /// The factor on each sample's error.
    pub weights: &'a [f64],
    /// `[samples, features]`: further terms, which are always used.
    pub features: Option<MatRef<'a, f64>>,
    /// The fit ends at this root mean square of the weighted leave-one-out errors.
    pub target_error: f64,
}

pub(super) struct PolynomialFit {
    pub expansion: Expansion,
    /// For each output, the largest weighted leave-one-out error of any sample.
    pub errors: Vec<f64>,
    /// The coefficient of each feature in the first output.
    pub feature_coefficients: Vec<f64>,
}

/// The least-squares fit with the terms so far.
struct Pursuit {
    /// An orthonormal basis of the weighted terms, as `[samples, terms]`.
    basis: Mat<f64>,
    residuals: Mat<f64>,
    /// The diagonal of the hat matrix.
    leverages: Vec<f64>,
}

impl Pursuit {
    /// Returns whether `term` was independent of the earlier ones, and so was added.
    fn add_term(&mut self, mut term: Col<f64>) -> bool {
        let initial_norm = term.norm_l2();
        // The second pass removes the rounding errors of the first.
        for _ in 0..2 {
            term -= &self.basis * (self.basis.transpose() * &term);
        }
        if term.norm_l2() <= MIN_INDEPENDENT_FRACTION * initial_norm {
            return false;
        }
        term /= term.norm_l2();
        self.residuals -= &term * (term.transpose() * &self.residuals);
        for (leverage, entry) in self.leverages.iter_mut().zip(term.iter()) {
            *leverage += entry * entry;
        }
        self.basis.push_col(term.as_ref());
        true
    }

    /// `[samples, outputs]`: each sample's error if it is left out of the fit.
    fn compute_held_out_errors(&self) -> Mat<f64> {
        let (sample_count, output_count) = self.residuals.shape();
        Mat::from_fn(sample_count, output_count, |row, column| {
            self.residuals[(row, column)] / (1.0 - self.leverages[row]).max(1e-9)
        })
    }
}

impl Regression<'_> {
    /// [`Self::fit`], with each param on a linear or a logarithmic scale, whichever fits better.
    pub fn fit_best_scales(&self, ranges: &[TrainedRange]) -> PolynomialFit {
        let mut best = self.fit(ranges);
        let measure = |fit: &PolynomialFit| fit.errors.iter().copied().fold(0.0, f64::hypot);
        for (param, range) in ranges.iter().enumerate() {
            if range.low > 0.0 && range.high >= MIN_LOGARITHMIC_RATIO * range.low {
                let mut toggled = best.expansion.ranges.clone();
                toggled[param].is_logarithmic = !range.is_logarithmic;
                let fit = self.fit(&toggled);
                if measure(&fit) < measure(&best) {
                    best = fit;
                }
            }
        }
        best
    }

    pub fn fit(&self, ranges: &[TrainedRange]) -> PolynomialFit {
        let Self { samples, values, weights, .. } = *self;
        let sample_count = samples.len();
        let apply_weights = |matrix: MatRef<f64>| ColRef::from_slice(weights).as_diagonal() * matrix;
        let mut chebyshev_table = ChebyshevTable { ranges, samples, columns: BTreeMap::new() };
        let targets = apply_weights(values);
        let mut pursuit = Pursuit {
            basis: Mat::zeros(sample_count, 0),
            residuals: targets.clone(),
            leverages: vec![0.0; sample_count],
        };
        let features = self.features.map_or(Mat::zeros(sample_count, 0), apply_weights);
        let used_features: Vec<_> =
            (0..features.ncols()).filter(|&index| pursuit.add_term(features.col(index).to_owned())).collect();
        let max_term_count =
            ((MAX_TERMS_PER_SAMPLE * (sample_count - used_features.len()) as f64) as usize).clamp(1, MAX_TERM_COUNT);
        let converged_error =
            (ROUNDING_LEVEL * targets.norm_l2()).max(self.target_error * (sample_count as f64).sqrt());

        let mut terms: Vec<Vec<u8>> = Vec::new();
        let mut candidates = vec![vec![0; ranges.len()]];
        let mut seen = BTreeSet::new();
        let mut best_errors = Mat::full(1, values.ncols(), f64::MAX.sqrt());
        let mut best_count = 0;
        while terms.len() < max_term_count && !candidates.is_empty() && best_errors.norm_l2() > converged_error {
            if terms.len() as f64 > MAX_OVERSHOOT * best_count as f64 + MAX_EXTRA_TERMS {
                break;
            }
            let table = chebyshev_table.tabulate(&candidates, weights);
            let correlations = pursuit.residuals.transpose() * &table;
            let scores: Vec<_> = (0..candidates.len())
                .map(|index| correlations.col(index).norm_l2() / table.col(index).norm_l2().max(f64::MIN_POSITIVE))
                .collect();
            let mut order: Vec<_> = (0..candidates.len()).collect();
            order.sort_by(|&first, &second| scores[second].total_cmp(&scores[first]));
            let pass_size = ((GROWTH_FRACTION * terms.len() as f64) as usize).clamp(1, max_term_count - terms.len());
            let (chosen, others) = order.split_at(pass_size.min(order.len()));
            let mut next_candidates: Vec<_> = others.iter().map(|&index| candidates[index].clone()).collect();
            for &index in chosen {
                if pursuit.add_term(table.col(index).to_owned()) {
                    terms.push(candidates[index].clone());
                } else if self.features.is_none() || seen.len() > MAX_TERM_COUNT {
                    continue;
                }
                next_candidates
                    .extend(list_neighbours(ranges, &candidates[index]).filter(|term| seen.insert(term.clone())));
            }
            candidates = next_candidates;
            let errors = pursuit.compute_held_out_errors();
            if errors.norm_l2() < best_errors.norm_l2() {
                best_errors = errors;
                best_count = terms.len();
            }
        }
        terms.truncate(best_count);
        let mut table = chebyshev_table.tabulate(&terms, weights);
        used_features.iter().for_each(|&index| table.push_col(features.col(index)));
        let solution = table.qr().solve_lstsq(&targets);
        let mut feature_coefficients = vec![0.0; features.ncols()];
        for (row, &index) in (terms.len()..).zip(&used_features) {
            feature_coefficients[index] = solution[(row, 0)];
        }
        let mut coefficients = solution.subrows(0, terms.len()).transpose().to_owned();
        // If the features span the constant, no term was added.
        if terms.is_empty() {
            terms.push(vec![0; ranges.len()]);
            coefficients = Mat::zeros(values.ncols(), 1);
        }
        let errors = best_errors.col_iter().map(|column| column.norm_max()).collect();
        PolynomialFit { expansion: Expansion::new(ranges.to_vec(), terms, coefficients), errors, feature_coefficients }
    }
}

/// The Chebyshev polynomials of each param at the samples, computed on first use.
struct ChebyshevTable<'a> {
    ranges: &'a [TrainedRange],
    samples: &'a [&'a [f64]],
    /// By param and degree.
    columns: BTreeMap<(usize, u8), Vec<f64>>,
}

impl ChebyshevTable<'_> {
    /// `[samples, terms]`, with each row times its weight.
    fn tabulate(&mut self, terms: &[Vec<u8>], weights: &[f64]) -> Mat<f64> {
        let mut table = Mat::from_fn(weights.len(), terms.len(), |row, _| weights[row]);
        for (index, term) in terms.iter().enumerate() {
            for (param, &degree) in term.iter().enumerate().filter(|&(_, &degree)| degree > 0) {
                let evaluate = |params: &&[f64]| {
                    (f64::from(degree) * self.ranges[param].to_unit(params[param]).clamp(-1.0, 1.0).acos()).cos()
                };
                let column =
                    self.columns.entry((param, degree)).or_insert_with(|| self.samples.iter().map(evaluate).collect());
                table.col_as_slice_mut(index).iter_mut().zip(column).for_each(|(entry, factor)| *entry *= *factor);
            }
        }
        table
    }
}

/// The terms that differ from `term` by a small step in the degree of one param, but for the constant.
fn list_neighbours(ranges: &[TrainedRange], term: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let varying_params = (0..ranges.len()).filter(|&param| ranges[param].varies());
    let neighbours = varying_params.flat_map(move |param| {
        let degrees = term[param].saturating_sub(1)..=term[param].saturating_add(MAX_DEGREE_STEP);
        degrees.map(move |degree| [&term[..param], &[degree], &term[param + 1..]].concat())
    });
    neighbours.filter(|neighbour| neighbour.iter().any(|&degree| degree > 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::RandomStream;
    use crate::train::reduced::sampling::ParamSampler;

    #[test]
    fn fits_a_function_of_few_of_its_params_and_knows_its_error() {
        let ranges = vec![TrainedRange { low: 1.0, high: 2.0, is_logarithmic: false, members: Vec::new() }; 5];
        let function = |params: &[f64]| (params[0] * params[3]).sin() + params[4];
        let mut sampler = ParamSampler::new(&ranges, RandomStream::Training, 0);
        let samples = sampler.draw_tasks(200);
        let values = Mat::from_fn(samples.len(), 1, |row, _| function(&samples[row]));
        let slices: Vec<_> = samples.iter().map(Vec::as_slice).collect();
        let fit = Regression {
            samples: &slices,
            values: values.as_ref(),
            weights: &[1.0; 200],
            features: None,
            target_error: 0.0,
        }
        .fit(&ranges);
        assert!(fit.errors[0] < 1e-8, "{:?}", fit.errors);
        for params in sampler.draw_tasks(50) {
            let error = (fit.expansion.evaluate_task(&params)[0] - function(&params)).abs();
            assert!(error < 30.0 * fit.errors[0].max(1e-14), "{error:e}");
        }
    }
}
