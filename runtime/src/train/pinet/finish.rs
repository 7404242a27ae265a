//! Turns the best weights of a run into the final model, and measures its error.

use super::mixing::{MixingOptions, select_mixing};
use crate::error::Result;
use crate::model::{ModelParameters, NewtonSettings};
use crate::monitor::Progress;
use crate::train::examples::SolvedTask;
use crate::train::layout::ModelLayout;
use crate::train::run::ValidatedModel;
use crate::train::validation::ValidationSet;

#[derive(Clone, Debug)]
pub(super) struct FinishOptions {
    pub mixing: MixingOptions,
    /// Below this worst validation error, the ridge may be what limits a model.
    pub ridge_limited_error: f64,
    /// The final Newton settings are rejected if they raise the worst or the root-mean-square validation error by more
    /// than this ratio.
    pub max_error_ratio: f64,
}

impl Default for FinishOptions {
    fn default() -> Self {
        Self { mixing: MixingOptions::default(), ridge_limited_error: 1e-5, max_error_ratio: 1.5 }
    }
}

/// `initial` is the model before the first step, and `best` the one with the lowest validation error.
pub(super) fn finish_model(
    layout: &ModelLayout,
    validation_set: &ValidationSet,
    initial: ValidatedModel,
    best: ValidatedModel,
    options: &FinishOptions,
    progress: Progress,
) -> Result<ValidatedModel> {
    let mut model = select_features(layout, validation_set, initial, best, options)?;
    let finalize = |validation_set: &ValidationSet, model| {
        select_newton_settings(model, |parameters| validation_set.validate_model(layout, parameters), options)
    };
    if !validation_set.labels.is_empty() {
        return finalize(validation_set, model);
    }
    // The model's tolerance needs its true error, which the residual does not give. The weights are final, so these
    // reference solutions do not leak into training.
    match SolvedTask::solve_all(&validation_set.tasks, None, progress) {
        Ok(solved_tasks) => {
            let labelled_set = ValidationSet::from_solutions(layout, &solved_tasks)?;
            model.parameters.newton = NewtonSettings::for_error(model.parameters.worst_validation_error);
            finalize(&labelled_set, labelled_set.validate_model(layout, model.parameters)?)
        }
        Err(error) => {
            tracing::debug!(%error, "the validation tasks have no reference solutions, so the error is unknown");
            model.parameters.worst_validation_error = f64::MAX;
            model = finalize(validation_set, model)?;
            // That validation stored a residual norm, which is not an error.
            model.parameters.worst_validation_error = f64::MAX;
            Ok(model)
        }
    }
}

/// Validates `model` again with the Newton settings that suit its error, and returns it with those settings and
/// metrics. If they are clearly worse, returns `model` unchanged. Either way the metrics belong to the settings.
fn select_newton_settings(
    model: ValidatedModel,
    validate: impl FnOnce(ModelParameters) -> Result<ValidatedModel>,
    options: &FinishOptions,
) -> Result<ValidatedModel> {
    let previous_error = model.parameters.worst_validation_error;
    let newton = NewtonSettings::for_error(previous_error);
    let candidate = validate(ModelParameters { newton, ..model.parameters.clone() })?;
    let error = candidate.parameters.worst_validation_error;
    let max_ratio = options.max_error_ratio;
    let is_kept = error <= max_ratio * previous_error && candidate.mse <= max_ratio * max_ratio * model.mse;
    tracing::debug!(settings = ?newton, error, previous_error, is_kept, "validated the final Newton settings");
    Ok(if is_kept { candidate } else { model })
}

/// Selects among the trained and the initial features, each with or without mixing.
fn select_features(
    layout: &ModelLayout,
    validation_set: &ValidationSet,
    initial: ValidatedModel,
    best: ValidatedModel,
    options: &FinishOptions,
) -> Result<ValidatedModel> {
    let has_training_helped = best.mse < initial.mse;
    let trained = select_mixing(layout, validation_set, best, &options.mixing)?;
    // Where the ridge limits the error, training adapts the features to that ridge. The initial features may then gain
    // more from mixing.
    if has_training_helped && trained.parameters.worst_validation_error < options.ridge_limited_error {
        let untrained = select_mixing(layout, validation_set, initial, &options.mixing)?;
        if untrained.mse < trained.mse {
            tracing::debug!(initial_mse = untrained.mse, trained_mse = trained.mse, "kept the initial features");
            return Ok(untrained);
        }
    }
    Ok(trained)
}

#[cfg(test)]
mod tests {
    use candle_core::Tensor;

    use super::*;
    use crate::backend::Device;
    use crate::model::{Method, ModelKind};
    use crate::monitor::NO_PROGRESS;
    use crate::problem::Problem;
    use crate::train::pinet::PinetTrainer;
    use crate::train::run::Trainer;
    use crate::train::{Family, TrainOptions, train_with};

    const KINK: &str = "domain x in [-1, 1]; field u; param k = 2 in [1, 4]; exact u = tanh(k*x)
        u_xx = 2*k^2*u*(u^2 - 1); u = exact on boundary; method { train_tasks = 4, validation_tasks = 3 }";

    fn create_options() -> TrainOptions<'static> {
        TrainOptions { device: Device::Cpu, method: Method::Newton, steps: Some(2), ..TrainOptions::default() }
    }

    #[test]
    fn reported_validation_error_is_that_of_the_returned_model() -> Result<()> {
        for settings in ["width = 6, depth = 2", "width = 16, depth = 2", "width = 12, depth = 2, labels = none"] {
            let family = Family::new(&Problem::parse(KINK)?.with_method(settings)?);
            let training = train_with(&family, create_options())?;

            // Preparation is deterministic, so this is the layout that training used.
            let layout = PinetTrainer::prepare(&family, &create_options())?.layout;
            let (_, tasks) = family.split_tasks(0, Method::Newton)?;
            let validation_set =
                ValidationSet::from_solutions(&layout, &SolvedTask::solve_all(&tasks, None, NO_PROGRESS)?)?;
            let points = &validation_set.labels[0].points;
            let ModelKind::Network(model) = &training.model.kind else { panic!("`steps` selects a network") };
            let batches = model.solve_batches(&tasks, 0, |_, network, solution| {
                Ok(vec![solution.evaluate_slab(0, &network.tabulate(points)?)?])
            })?;
            let (mse, worst_error) = validation_set.compute_errors(&layout, |_, _| Tensor::cat(&batches, 0))?;

            for (reported, expected) in [(training.validation_mse, mse), (training.worst_validation_error, worst_error)]
            {
                assert!(
                    (reported / expected - 1.0).abs() < 1e-9,
                    "{settings}: reported {reported:e}, expected {expected:e}"
                );
            }
        }
        Ok(())
    }

    #[test]
    fn final_newton_settings_are_kept_unless_clearly_worse() -> Result<()> {
        let family = Family::new(&Problem::parse(KINK)?.with_method("width = 6, depth = 2")?);
        let trainer = PinetTrainer::prepare(&family, &create_options())?;
        let mut model = trainer.validate(&mut trainer.create_state()?)?;
        model.parameters.worst_validation_error = 1e-3;
        model.mse = 1e-6;
        for (error, mse, is_kept) in [
            (1.1e-3, 1.2e-6, true),
            (2e-3, 1.2e-6, false),
            (1.1e-3, 4e-6, false),
            (f64::INFINITY, f64::INFINITY, false),
        ] {
            let validate = |parameters| {
                Ok(ValidatedModel { parameters: ModelParameters { worst_validation_error: error, ..parameters }, mse })
            };
            let selected = select_newton_settings(model.clone(), validate, &FinishOptions::default())?;
            let actual = (selected.parameters.newton, selected.parameters.worst_validation_error, selected.mse);
            let expected = if is_kept {
                (NewtonSettings::for_error(1e-3), error, mse)
            } else {
                (model.parameters.newton, 1e-3, 1e-6)
            };
            assert_eq!(actual, expected);
        }
        Ok(())
    }
}
