//! Fits the outputs and gradients of a finished reduced model to those of full solves, and validates them.

use faer::Mat;
use rayon::prelude::*;

use super::regression::{PolynomialFit, Regression};
use super::validation::solve_tasks;
use crate::backend::LANES;
use crate::model::{ErrorBound, Expansion, OutputBuffers, OutputModel, OutputRequest, ReducedModel};
use crate::problem::Task;

/// Below this fraction of its root mean square, the error of an entry that changes sign is taken not to shrink with it.
const MIN_SIZE_FRACTION: f64 = 0.1;
/// The fits aim at this fraction of the tolerance.
const TARGET_FRACTION: f64 = 0.003;
/// An output's own expression has a better gradient than a fit, so it is kept up to this multiple of the fit's error.
const DIRECT_PREFERENCE: f64 = 3.0;
/// A linear form is tried if there are this many samples per mode.
const MIN_SAMPLES_PER_MODE: f64 = 1.3;
/// The validation tasks crowd at the ends of the ranges, so the estimate takes this fraction of their worst error.
const BOUND_FRACTION: f64 = 0.5;

/// The true outputs and gradients of one task, in the order of an [`OutputModel`]'s entries.
pub(super) struct OutputSample {
    pub params: Vec<f64>,
    pub entries: Vec<f64>,
    pub error_estimate: f64,
}

pub(super) struct OutputFitter<'a> {
    pub model: &'a ReducedModel,
    pub base: &'a Task,
}

impl OutputFitter<'_> {
    /// Each sample's entries, as `outputs` predicts them.
    fn predict(&self, outputs: &OutputModel, samples: &[OutputSample]) -> Vec<Vec<f64>> {
        let predict_group = |workspace: &mut _, group: &[OutputSample]| -> Vec<Vec<f64>> {
            let mut buffers = OutputBuffers::default();
            self.model.load_tasks(group.iter().map(|sample| sample.params.as_slice()), workspace);
            self.model.solve_lanes(self.base, workspace);
            self.model.compute_outputs(outputs, OutputRequest::Gradients, self.base, workspace, &mut buffers);
            (0..group.len())
                .map(|lane| buffers.entries[..outputs.bounds.len()].iter().map(|entry| entry.0[lane]).collect())
                .collect()
        };
        samples.par_chunks(LANES).map_init(|| self.model.create_workspace(), predict_group).flatten_iter().collect()
    }

    /// Leaves out the samples that the model declines, since their coefficients may not be finite.
    pub fn retain_answered(&self, samples: &mut Vec<OutputSample>) {
        let params: Vec<_> = samples.iter().map(|sample| sample.params.as_slice()).collect();
        let parameters = &self.model.parameters;
        let flags = solve_tasks(self.model, self.base, &params, |_, status, _| {
            parameters.calibration.estimate_error(status.indicators) <= 2.0 * parameters.tol
        });
        let mut flags = flags.into_iter();
        samples.retain(|_| flags.next() == Some(true));
    }

    /// The fit to `training`, with the bounds that it keeps on `validation`. Also returns the estimate, with gradients,
    /// that nearly all validation tasks stay below.
    pub fn fit_outputs(&self, training: &[OutputSample], validation: &[OutputSample]) -> (OutputModel, f64) {
        let parameters = &self.model.parameters;
        let output_count = self.model.program.outputs.len();
        let param_count = parameters.ranges.len();
        let mode_count = parameters.basis.mode_count();
        let params: Vec<_> = training.iter().map(|sample| sample.params.as_slice()).collect();
        let rows = solve_tasks(self.model, self.base, &params, |_, _, coefficients| coefficients.to_vec());
        let coefficients = Mat::from_fn(rows.len(), mode_count, |row, mode| rows[row][mode]);
        let compute_min_size = |entry: usize| {
            let mean_square =
                training.iter().map(|sample| sample.entries[entry].powi(2)).sum::<f64>() / training.len() as f64;
            let values = training.iter().map(|sample| sample.entries[entry]);
            let changes_sign = values.clone().any(|value| value * training[0].entries[entry] <= 0.0);
            let smallest = values.map(f64::abs).fold(f64::INFINITY, f64::min);
            (if changes_sign { MIN_SIZE_FRACTION * mean_square.sqrt() } else { smallest }).max(f64::MIN_POSITIVE.sqrt())
        };
        let min_sizes: Vec<_> = (0..training[0].entries.len()).map(compute_min_size).collect();
        let fit_entry = |entry: usize, known: &[Vec<f64>], features: Option<&Mat<f64>>| {
            let values = Mat::from_fn(training.len(), 1, |row, _| {
                training[row].entries[entry] - known.get(row).map_or(0.0, |known| known[entry])
            });
            let weights: Vec<_> =
                training.iter().map(|sample| sample.entries[entry].abs().max(min_sizes[entry]).recip()).collect();
            let target_error = TARGET_FRACTION
                * parameters.tol
                * if entry < output_count { 1.0 } else { crate::model::GRADIENT_TOL_FACTOR };
            Regression {
                samples: &params,
                values: values.as_ref(),
                weights: &weights,
                features: features.map(Mat::as_ref),
                target_error,
            }
            .fit(&parameters.guess.ranges)
        };

        let mut bounds: Vec<_> = min_sizes.iter().map(|&min_size| ErrorBound { relative: 0.0, min_size }).collect();
        let hash = self.base.problem.compute_output_hash();
        let no_polynomials = Expansion::zero(&parameters.ranges, bounds.len());
        let all_direct = OutputModel::new(
            hash.clone(),
            Mat::zeros(output_count, mode_count),
            vec![true; output_count],
            no_polynomials,
            bounds.clone(),
        );
        let direct_values = self.predict(&all_direct, training);
        // Returns whether the output's own expression is evaluated.
        let fit_output = |output: usize| {
            let mut fits = vec![(fit_entry(output, &[], None), false)];
            if training.len() as f64 >= MIN_SAMPLES_PER_MODE * mode_count as f64 {
                fits.push((fit_entry(output, &[], Some(&coefficients)), false));
            }
            if direct_values.iter().all(|entries| entries[output].is_finite()) {
                fits.push((fit_entry(output, &direct_values, None), true));
            }
            let measure = |(fit, is_direct): &(PolynomialFit, bool)| {
                fit.errors[0] / if *is_direct { DIRECT_PREFERENCE } else { 1.0 }
            };
            fits.into_iter().min_by(|first, second| measure(first).total_cmp(&measure(second))).expect("there is a fit")
        };
        let (mut fits, is_direct): (Vec<_>, Vec<_>) = (0..output_count).into_par_iter().map(fit_output).unzip();
        let forms = Mat::from_fn(output_count, mode_count, |output, mode| {
            fits[output].feature_coefficients.get(mode).copied().unwrap_or(0.0)
        });
        let build_model = |fits: &[PolynomialFit], bounds: Vec<ErrorBound>| {
            let polynomials = merge_polynomials(fits, bounds.len());
            OutputModel::new(hash.clone(), forms.clone(), is_direct.clone(), polynomials, bounds)
        };
        let tangent_parts = self.predict(&build_model(&fits, bounds.clone()), training);
        fits.par_extend(
            (0..output_count * param_count)
                .into_par_iter()
                .map(|index| fit_entry(output_count + index, &tangent_parts, None)),
        );

        let predictions = self.predict(&build_model(&fits, bounds.clone()), validation);
        for (sample, prediction) in validation.iter().zip(&predictions) {
            for (index, (bound, actual)) in bounds.iter_mut().zip(prediction).enumerate() {
                let size = self.model.measure_entry(output_count, sample.entries.iter().copied(), index);
                let error = (actual - sample.entries[index]).abs() / size.max(bound.min_size);
                bound.relative = bound.relative.max(if error.is_nan() {
                    f64::MAX
                } else {
                    BOUND_FRACTION * error.max(sample.error_estimate)
                });
            }
        }
        let outputs = build_model(&fits, bounds);
        let mut estimates: Vec<_> = predictions
            .iter()
            .map(|entries| self.model.estimate_output_error(&outputs, entries.iter().copied()))
            .collect();
        estimates.sort_by(|first, second| second.total_cmp(first));
        // An entry that passes through zero is declined there, however good the fit.
        let score = estimates[estimates.len() / 100];
        tracing::debug!(sample_count = training.len(), bounds = ?outputs.bounds.iter().map(|bound| bound.relative as f32).collect::<Vec<_>>(), score, "fitted the outputs");
        (outputs, score)
    }
}

/// One expansion of `length` polynomials, of which `fits` give the first. The others are zero.
fn merge_polynomials(fits: &[PolynomialFit], length: usize) -> Expansion {
    let mut degrees: Vec<_> = fits.iter().flat_map(|fit| fit.expansion.degrees.clone()).collect();
    degrees.sort();
    degrees.dedup();
    let mut coefficients = Mat::zeros(length, degrees.len());
    for (row, PolynomialFit { expansion, .. }) in fits.iter().enumerate() {
        for (index, term) in expansion.degrees.iter().enumerate() {
            coefficients[(row, degrees.partition_point(|other| other < term))] = expansion.coefficients[(0, index)];
        }
    }
    Expansion::new(fits[0].expansion.ranges.clone(), degrees, coefficients)
}
