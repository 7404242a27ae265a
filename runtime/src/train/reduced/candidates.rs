//! Builds the models of one round, and picks the smallest that reaches the tolerance.

use std::sync::Arc;

use faer::Mat;
use rayon::prelude::*;

use super::projection::{Decomposition, Projection};
use super::regression::{PolynomialFit, Regression};
use super::row_selection::{RowSelector, list_candidates};
use super::sampling::select_distant_tasks;
use super::snapshots::Snapshot;
use super::validation::{ValidationTask, calibrate_estimate, measure_errors, solve_tasks};
use super::{Context, create_failure};
use crate::error::Result;
use crate::linalg::PANEL;
use crate::model::{Calibration, Expansion, LaneStatus, ReducedBasis, ReducedModel, ReducedParameters, TrainedRange};

/// The smallest error of the first iterate that is assumed, relative to a task's size.
const MIN_GUESS_ERROR: f64 = 1e-12;

/// A model with its validation results.
pub(super) struct Candidate {
    pub model: ReducedModel,
    pub mse: f64,
    /// The larger of the worst validation error and the estimate that nearly all tasks stay below.
    pub score: f64,
    mean_iteration_count: f64,
}

/// What the models of one round are built from.
pub(super) struct Round<'a> {
    snapshots: &'a [Snapshot],
    decomposition: Decomposition,
    pub guess: PolynomialFit,
    scales: &'a [f64],
}

/// A task's params, with its weight and the values to fit. `None` if the task is left out.
type Sample<'a> = Option<(&'a [f64], (f64, Vec<f64>))>;

/// `None` if half the samples are left out.
fn fit_rows(samples: Vec<Sample>, ranges: &[TrainedRange], target_error: f64) -> Option<Expansion> {
    let total_count = samples.len();
    let (samples, (weights, rows)): (Vec<_>, (Vec<_>, Vec<_>)) = samples.into_iter().flatten().unzip();
    let values = Mat::from_fn(rows.len(), rows.first()?.len(), |row, column| rows[row][column]);
    let regression =
        Regression { samples: &samples, values: values.as_ref(), weights: &weights, features: None, target_error };
    (2 * rows.len() > total_count).then(|| regression.fit(ranges).expansion)
}

impl Context<'_> {
    /// `guess_ranges` has the scales of the params that the previous round chose.
    pub fn prepare_round<'r>(
        &self,
        projection: &'r Projection,
        snapshots: &'r [Snapshot],
        guess_ranges: &[TrainedRange],
    ) -> Result<Round<'r>> {
        let options = &self.options.rounds;
        let max_mode_count =
            ((options.max_modes_per_task * snapshots.len() as f64) as usize).clamp(1, options.max_mode_count);
        let decomposition = projection
            .decompose(max_mode_count, &self.options)
            .ok_or_else(|| create_failure("a solution is not finite"))?;
        let params: Vec<_> = snapshots.iter().map(|snapshot| snapshot.task.params()).collect();
        let regression = Regression {
            samples: &params,
            values: decomposition.coefficients.as_ref(),
            weights: &decomposition.weights,
            features: None,
            target_error: 0.0,
        };
        let guess = if snapshots.len() <= options.max_scale_search_task_count {
            regression.fit_best_scales(guess_ranges)
        } else {
            regression.fit(guess_ranges)
        };
        tracing::debug!(
            task_count = snapshots.len(),
            patch_count = decomposition.basis.mesh.cells.len(),
            is_logarithmic = ?guess.expansion.ranges.iter().map(|range| range.is_logarithmic).collect::<Vec<_>>(),
            term_count = guess.expansion.degrees.len(),
            guess_error = guess.errors.iter().copied().fold(0.0, f64::hypot),
            "decomposed the training solutions"
        );
        Ok(Round { snapshots, decomposition, guess, scales: &projection.scales })
    }

    pub fn select_initial_mode_count(&self, round: &Round) -> usize {
        let max_error = self.options.rounds.projection_error_fraction * self.tol;
        let mode_count = round.decomposition.truncation_errors.partition_point(|&error| error > max_error);
        // The kernels work on whole panels, so the modes that fill the last one are free.
        mode_count.max(1).next_multiple_of(PANEL).min(round.decomposition.basis.mode_count())
    }

    /// The model with the first `mode_count` modes, which is not calibrated yet.
    pub fn build_model(&self, round: &Round, mode_count: usize) -> ReducedModel {
        let Round { decomposition, guess, .. } = round;
        let basis = ReducedBasis {
            modes: decomposition.basis.modes.subcols(0, mode_count).to_owned(),
            mesh: decomposition.basis.mesh.clone(),
            polynomials: decomposition.basis.polynomials.clone(),
            channel_count: decomposition.basis.channel_count,
        };
        // An input that reads a param cannot differ from one SIMD lane to the next.
        let candidates = if self.base.do_inputs_read_params() {
            Vec::new()
        } else {
            list_candidates(&self.get_reference_domain(), &basis.mesh, &self.options.rows)
        };
        let mut parameters = ReducedParameters {
            ranges: self.ranges.clone(),
            input_hash: self.base.compute_input_hash(),
            map: self.geometry.map.clone(),
            geometry: self.geometry.expansion.clone(),
            basis: Arc::new(basis),
            guess: Expansion::new(
                guess.expansion.ranges.clone(),
                guess.expansion.degrees.clone(),
                guess.expansion.coefficients.subrows(0, mode_count).to_owned(),
            ),
            guess_errors: guess.errors[..mode_count].iter().map(|error| error.max(MIN_GUESS_ERROR)).collect(),
            variation_grams: decomposition
                .variation_grams
                .iter()
                .map(|gram| gram.get(..mode_count, ..mode_count).to_owned())
                .collect(),
            correction: Expansion::zero(&self.ranges, mode_count),
            rows: candidates,
            calibration: Calibration::default(),
            outputs: None,
            tol: self.tol,
            worst_validation_error: f64::INFINITY,
        };
        let create_model = |parameters| ReducedModel::new(&self.base.problem, self.program.clone(), parameters);
        let selector = RowSelector {
            model: create_model(parameters.clone()),
            snapshots: round.snapshots,
            decomposition,
            scales: round.scales,
            options: &self.options.rows,
        };
        parameters.rows = selector.select_rows();
        let mut model = create_model(parameters);
        if let Some(correction) = self.fit_correction(&model, round) {
            model.parameters.correction = correction;
        }
        model
    }

    /// Polynomials for the errors that `model` makes on the training tasks. `None` if it solves too few of them.
    fn fit_correction(&self, model: &ReducedModel, round: &Round) -> Option<Expansion> {
        let Decomposition { coefficients: expected, weights, .. } = &round.decomposition;
        let tasks: Vec<_> = round.snapshots.iter().map(|snapshot| snapshot.task.params()).collect();
        let results = solve_tasks(model, self.base, &tasks, |index, status, actual| {
            let errors: Vec<_> =
                actual.iter().enumerate().map(|(mode, actual)| expected[(index, mode)] - actual).collect();
            status.indicators.residual.is_finite().then_some((tasks[index], (weights[index], errors)))
        });
        fit_rows(results, &model.parameters.guess.ranges, self.options.rounds.guess_tol_fraction * self.tol)
    }

    /// Tasks of the pool that have large indicators, and lie far from the training tasks and from each other.
    pub fn select_hardest_tasks(&self, model: &ReducedModel, snapshots: &[Snapshot], count: usize) -> Vec<Vec<f64>> {
        let pool: Vec<_> = self.pool.iter().map(Vec::as_slice).collect();
        let scores = solve_tasks(model, self.base, &pool, |_, status, _| {
            let indicator =
                if model.blocks.is_empty() { status.indicators.truncation } else { status.indicators.residual };
            if status.size < self.options.min_relative_size { 0.0 } else { indicator.min(f64::MAX.sqrt()) }
        });
        let known: Vec<_> = snapshots.iter().map(|snapshot| snapshot.task.params()).collect();
        select_distant_tasks(&self.ranges, &known, &self.pool, &scores, count)
    }

    /// Validates `model`, and then models with more modes until one reaches the tolerance or they stop helping.
    pub fn select_model(&self, round: &Round, model: ReducedModel, validation: &[Snapshot]) -> Candidate {
        let tasks: Vec<_> = validation
            .par_iter()
            .map(|snapshot| ValidationTask::new(snapshot, &self.geometry.map, &self.program))
            .collect();
        let mut best = self.validate_model(model, &tasks);
        let mut mode_count = best.model.parameters.basis.mode_count();
        let max_mode_count = round.decomposition.basis.mode_count();
        let mut failed_attempt_count = 0;
        while best.score > self.tol && mode_count < max_mode_count && failed_attempt_count < 2 {
            mode_count = ((self.options.rounds.mode_growth * mode_count as f64).ceil() as usize)
                .next_multiple_of(PANEL)
                .min(max_mode_count);
            let candidate = self.validate_model(self.build_model(round, mode_count), &tasks);
            if candidate.score < best.score {
                best = candidate;
            } else {
                failed_attempt_count += 1;
            }
        }
        if best.score <= self.tol && best.mean_iteration_count > self.options.rounds.max_mean_iteration_count {
            let refitted = self.validate_model(self.refit_guess(&best.model), &tasks);
            let is_accurate = refitted.model.parameters.worst_validation_error <= self.tol
                && refitted.score <= self.options.rounds.max_refit_score_ratio * self.tol;
            if is_accurate && refitted.mean_iteration_count < best.mean_iteration_count {
                return Candidate { score: best.score, ..refitted };
            }
        }
        best
    }

    /// The same model with a better first iterate, fitted to its own solutions of the pool's tasks.
    fn refit_guess(&self, model: &ReducedModel) -> ReducedModel {
        let pool: Vec<_> = self.pool.iter().map(Vec::as_slice).collect();
        let parameters = &model.parameters;
        let solutions = solve_tasks(model, self.base, &pool, |index, status, coefficients| {
            let is_answered = parameters.calibration.estimate_error(status.indicators) <= self.tol;
            is_answered.then(|| (pool[index], (status.size.recip(), coefficients.to_vec())))
        });
        let target_error = self.options.rounds.guess_tol_fraction * self.tol;
        let guess =
            fit_rows(solutions, &parameters.guess.ranges, target_error).unwrap_or_else(|| parameters.guess.clone());
        ReducedModel::new(&model.problem, self.program.clone(), ReducedParameters { guess, ..parameters.clone() })
    }

    fn validate_model(&self, mut model: ReducedModel, tasks: &[ValidationTask]) -> Candidate {
        let mut measurements = measure_errors(&model, tasks);
        measurements.retain(|measurement| {
            measurement.status.size >= self.options.min_relative_size || measurement.status.size.is_nan()
        });
        let calibration = calibrate_estimate(&measurements, &self.options);
        let worst_error =
            measurements.iter().map(|measurement| measurement.error).reduce(f64::max).unwrap_or(f64::INFINITY);
        model.parameters.calibration = calibration;
        model.parameters.worst_validation_error = worst_error;

        let mut score = worst_error;
        if worst_error <= self.tol {
            let read_estimate = |_, status: LaneStatus, _: &[f64]| {
                let is_small = status.size < self.options.min_relative_size;
                if is_small { 0.0 } else { calibration.estimate_error(status.indicators) }
            };
            let options = &self.options.rounds;
            for (pool, declined_fraction) in [
                (&self.pool, options.max_declined_fraction),
                (&self.uniform_pool, options.max_uniform_declined_fraction),
            ] {
                let pool: Vec<_> = pool.iter().map(Vec::as_slice).collect();
                let mut estimates = solve_tasks(&model, self.base, &pool, read_estimate);
                estimates.sort_by(|first, second| second.total_cmp(first));
                let estimate = estimates.get((declined_fraction * pool.len() as f64) as usize).copied().unwrap_or(0.0);
                // An infinite estimate must not rank the model below one that misses the tolerance by far.
                score = score.max(estimate.min(10.0 * self.tol));
            }
        }
        let task_count = measurements.len() as f64;
        let mean_iteration_count =
            measurements.iter().map(|entry| entry.status.iteration_count).sum::<usize>() as f64 / task_count;
        let mse = measurements.iter().map(|measurement| measurement.mse).sum::<f64>() / task_count;
        let mean_error = measurements.iter().map(|measurement| measurement.error).sum::<f64>() / task_count;
        tracing::debug!(
            mode_count = model.parameters.basis.mode_count(),
            row_count = model.blocks.iter().map(|block| block.row_count()).sum::<usize>(),
            mean_iteration_count,
            mean_error,
            worst_error,
            score,
            "validated a reduced model"
        );
        Candidate { model, mse, score, mean_iteration_count }
    }
}
