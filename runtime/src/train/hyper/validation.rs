//! Validation during training: builds a model from the current layers and scores its uncorrected predictions.

use candle_core::{DType, Tensor};
use faer::Mat;
use raphson_dsl::Features;

use super::TrainingContext;
use crate::assembly::RowWeights;
use crate::error::Result;
use crate::model::{Adapter, DeltaForm, ModelParameters, POINT_SET_COUNT, PhysicsLoss, solve_with_layers};
use crate::nn::{Matrices, Network};
use crate::train::dataset::Dataset;
use crate::train::layout::ModelLayout;
use crate::train::run::ValidatedModel;
use crate::train::validation::ValidationSet;

/// Errors over the validation tasks. Without labels they are those of the scaled residual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ValidationMetrics {
    pub mse: f64,
    /// The largest relative error of any task.
    pub worst_error: f64,
}

pub(super) struct Validator {
    validation_set: ValidationSet,
    /// On points that no training step uses, in double precision.
    held_out_loss: PhysicsLoss,
}

impl Validator {
    pub fn new(context: &TrainingContext, dataset: &Dataset) -> Result<Self> {
        Ok(Self {
            held_out_loss: context.create_physics_loss(POINT_SET_COUNT, DType::F64)?,
            validation_set: dataset.build_validation_set(&context.layout)?,
        })
    }

    pub fn validation_set(&self) -> &ValidationSet {
        &self.validation_set
    }

    /// `layers` holds the base network's layers, followed by the hypernetwork's.
    pub fn validate(&self, context: &TrainingContext, layers: &[Mat<f64>]) -> Result<ValidatedModel> {
        let (base, hypernetwork) = layers.split_at(context.base_layer_count());
        let (output_layer, hidden_layers) = base.split_last().expect("the base network has an output layer");
        let mut parameters = create_parameters(context, hidden_layers);
        let adapter = create_adapter(context, output_layer, hypernetwork);

        // Adapting to each task is too slow for every validation, so a base network alone is scored on the base task.
        let (tasks, task_layers) = if context.description.hypernetwork.is_some() {
            let tasks = &self.validation_set.tasks[..];
            (tasks, adapter.compute_task_layers(&parameters, &context.layout.assembler, tasks)?)
        } else {
            (std::slice::from_ref(&context.base_task), vec![base.to_vec()])
        };
        let metrics = if self.validation_set.labels.is_empty() {
            let results = self.held_out_loss.evaluate(&tasks.iter().zip(&task_layers).collect::<Vec<_>>())?;
            let losses: Vec<_> = results.iter().map(|result| result.loss).collect();
            let (mse, worst_error) = ValidationSet::summarize_residuals(&losses);
            ValidationMetrics { mse, worst_error }
        } else {
            let scorer = LabelScorer {
                layout: &context.layout,
                validation_set: &self.validation_set,
                task_layers: &task_layers,
            };
            scorer.score_uncorrected(&parameters)?
        };
        parameters.adapter = Some(adapter);
        parameters.worst_validation_error = metrics.worst_error;
        Ok(ValidatedModel { parameters, mse: metrics.mse })
    }
}

/// The model's parameters, except for the adapter.
fn create_parameters(context: &TrainingContext, hidden_layers: &[Mat<f64>]) -> ModelParameters {
    let network = Network {
        encoding: context.layout.encoding.clone(),
        layers: hidden_layers.to_vec(),
        activation: context.options.network.activation,
        features: Features::AllLayers,
    };
    let trained_tasks = if context.description.is_single_task {
        std::slice::from_ref(&context.base_task)
    } else {
        &context.training_tasks
    };
    let mut parameters = context.layout.build_parameters(network, RowWeights::uniform(RowWeights::MIN_RIDGE));
    parameters.warm_start_params = trained_tasks.iter().map(|task| task.params.clone()).collect();
    parameters.warm_start_coefficients = vec![Vec::new(); trained_tasks.len()];
    parameters
}

/// An adapter with no Newton correction, which is selected after training.
fn create_adapter(context: &TrainingContext, output_layer: &Mat<f64>, hypernetwork: &[Mat<f64>]) -> Adapter {
    let description = &context.description;
    Adapter {
        method: description.method,
        rank: if let DeltaForm::LowRank(rank) = description.delta_form { rank } else { 0 },
        output: output_layer.clone(),
        hypernetwork: hypernetwork.to_vec(),
        embedding: context.embedding.clone(),
        applies_newton_correction: false,
        bare_error: f64::MAX,
    }
}

/// Scores the networks of the validation tasks against their labels.
pub(super) struct LabelScorer<'a> {
    pub layout: &'a ModelLayout,
    /// Must have labels.
    pub validation_set: &'a ValidationSet,
    /// One network per validation task.
    pub task_layers: &'a [Matrices],
}

impl LabelScorer<'_> {
    pub fn score_uncorrected(&self, parameters: &ModelParameters) -> Result<ValidationMetrics> {
        self.score(parameters, false)
    }

    /// Scores after Newton steps on each output layer, with the row weights and Newton settings of `parameters`.
    pub fn score_corrected(&self, parameters: &ModelParameters) -> Result<ValidationMetrics> {
        self.score(parameters, true)
    }

    fn score(&self, parameters: &ModelParameters, applies_correction: bool) -> Result<ValidationMetrics> {
        // Per-task models have one time slab.
        let points = &self.validation_set.labels[0].points;
        let mut task_values = Vec::new();
        for (task, layers) in self.validation_set.tasks.iter().zip(self.task_layers) {
            let (network, solution) =
                solve_with_layers(parameters, &self.layout.assembler, task, layers.clone(), applies_correction, false)?;
            task_values.push(solution.evaluate_slab(0, &network.tabulate(points)?)?);
        }
        let values = Tensor::cat(&task_values, 0)?;
        let (mse, worst_error) = self.validation_set.compute_errors(self.layout, |_, _| Ok(values.clone()))?;
        Ok(ValidationMetrics { mse, worst_error })
    }
}
