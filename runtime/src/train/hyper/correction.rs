//! The final step of training: decides whether Newton steps on the output layer improve the model's predictions.

use super::TrainingContext;
use super::options::CorrectionOptions;
use super::validation::{LabelScorer, ValidationMetrics};
use crate::assembly::RowWeights;
use crate::error::Result;
use crate::model::{ModelParameters, NewtonSettings};
use crate::monitor::{Progress, Stage};
use crate::train::examples::SolvedTask;
use crate::train::run::ValidatedModel;
use crate::train::validation::ValidationSet;

/// Returns `model` with the best correction, or with none, and with its metrics against labels. The metrics
/// are those of exactly the returned parameters.
///
/// If `validation_set` has no labels, reference solutions are computed. If that fails, the model has no correction and
/// its worst error is unknown.
pub(super) fn select_correction(
    context: &TrainingContext,
    validation_set: &ValidationSet,
    model: ValidatedModel,
    progress: Progress,
) -> Result<ValidatedModel> {
    let layout = &context.layout;
    let mut parameters = model.parameters;
    let validation_set = if validation_set.labels.is_empty() {
        match SolvedTask::solve_all(&validation_set.tasks, None, progress) {
            Ok(solved_tasks) => &ValidationSet::from_solutions(layout, &solved_tasks)?,
            Err(error) => {
                tracing::debug!(%error, "applying no Newton correction: a validation task has no reference solution");
                parameters.worst_validation_error = f64::MAX;
                parameters.newton = NewtonSettings::for_error(parameters.worst_validation_error);
                return Ok(ValidatedModel { parameters, mse: model.mse });
            }
        }
    } else {
        validation_set
    };

    progress(Stage::SelectingCorrection, 1.0);
    let mut adapter = parameters.adapter.take().expect("a per-task model has an adapter");
    let task_layers = adapter.compute_task_layers(&parameters, &layout.assembler, &validation_set.tasks)?;
    let scorer = LabelScorer { layout, validation_set, task_layers: &task_layers };
    let options = &context.options.correction;
    let uncorrected = scorer.score_uncorrected(&parameters)?;
    let corrected = select_row_weights(&scorer, options, &mut parameters, uncorrected)?;
    let metrics = match corrected {
        Some(corrected) => select_newton_settings(&scorer, options, &mut parameters, corrected)?,
        None => {
            parameters.newton = NewtonSettings::for_error(uncorrected.worst_error);
            uncorrected
        }
    };

    adapter.bare_error = uncorrected.worst_error;
    adapter.applies_newton_correction = corrected.is_some();
    parameters.adapter = Some(adapter);
    parameters.worst_validation_error = metrics.worst_error;
    Ok(ValidatedModel { parameters, mse: metrics.mse })
}

/// Validates each candidate. If one has a lower mean squared error than `uncorrected`, sets `parameters.row_weights` to
/// the best and returns its metrics. Sets `parameters.newton` to the settings that the candidates were solved with.
fn select_row_weights(
    scorer: &LabelScorer,
    options: &CorrectionOptions,
    parameters: &mut ModelParameters,
    uncorrected: ValidationMetrics,
) -> Result<Option<ValidationMetrics>> {
    parameters.newton = NewtonSettings::for_error(options.expected_error_ratio * uncorrected.worst_error);
    let mut best_row_weights = parameters.row_weights.clone();
    let mut best_candidate = None;
    let mut best_metrics = uncorrected;
    for candidate in &options.candidates {
        parameters.row_weights =
            RowWeights { equations: candidate.equation_weight, ..RowWeights::uniform(candidate.ridge) };
        let metrics = scorer.score_corrected(parameters)?;
        tracing::debug!(?candidate, ?metrics, "validated a Newton correction");
        if metrics.mse < best_metrics.mse {
            best_row_weights = parameters.row_weights.clone();
            best_candidate = Some(candidate);
            best_metrics = metrics;
        }
    }
    parameters.row_weights = best_row_weights;
    match best_candidate {
        Some(candidate) => tracing::debug!(?candidate, ?uncorrected, "selected a Newton correction"),
        None => tracing::debug!(?uncorrected, "applying no Newton correction: no candidate lowers the error"),
    }
    Ok(best_candidate.map(|_| best_metrics))
}

/// Changes `parameters.newton` to the settings that suit the error of the selected correction, unless they validate
/// clearly worse than the `previous` metrics. Returns the metrics of the settings that remain.
fn select_newton_settings(
    scorer: &LabelScorer,
    options: &CorrectionOptions,
    parameters: &mut ModelParameters,
    previous: ValidationMetrics,
) -> Result<ValidationMetrics> {
    let previous_settings = parameters.newton;
    let settings = NewtonSettings::for_error(previous.worst_error);
    if settings == previous_settings {
        return Ok(previous);
    }
    parameters.newton = settings;
    let metrics = scorer.score_corrected(parameters)?;
    // A NaN metric fails these comparisons.
    let is_accepted = metrics.worst_error <= options.max_error_growth * previous.worst_error
        && metrics.mse <= options.max_error_growth.powi(2) * previous.mse;
    tracing::debug!(?settings, ?metrics, ?previous, is_accepted, "validated the Newton settings for inference");
    if is_accepted {
        return Ok(metrics);
    }
    parameters.newton = previous_settings;
    Ok(previous)
}
