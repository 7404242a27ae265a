//! The trainable state, and the optimiser step that updates it.

use candle_core::{DType, Tensor};
use faer::Mat;
use serde::{Deserialize, Serialize};

use super::data::TrainingData;
use super::gradient::{Gradient, LossInputs, Objective};
use crate::assembly::{BatchAssembler, RowWeights};
use crate::backend::{SerializableTensor, download, upload};
use crate::comm::Communicator;
use crate::error::Result;
use crate::model::{ModelParameters, select_per_task};
use crate::nn::{
    MAX_PRECONDITIONED_DIMENSION, Network, Optimiser, flatten_matrices, normalize_gradient, unflatten_matrices,
};
use crate::train::initial_weights::InitialWeights;
use crate::train::layout::ModelLayout;
use crate::train::run::combine_losses;

#[derive(Clone, Debug)]
pub(super) struct OptimiserOptions {
    /// The number of optimiser steps.
    pub step_count: usize,
    /// The learning rate of the layers after the first.
    pub learning_rate: f64,
    /// The factor on the learning rate of the first layer, whose weights are frequencies.
    pub first_layer_rate_factor: f64,
    /// The factor on the learning rate of the row weights and the ridge, which are trained as logarithms.
    pub row_weight_rate_factor: f64,
    /// An example keeps its previous iterate unless the loss after its Newton step is below this value.
    pub max_accepted_loss: f64,
    /// The number of steps between validations.
    pub validation_interval: usize,
    /// A validation solves every time slab, so the interval is repeated once for every this many slabs.
    pub slabs_per_validation_interval: usize,
}

impl Default for OptimiserOptions {
    fn default() -> Self {
        Self {
            step_count: 600,
            learning_rate: 2e-2,
            first_layer_rate_factor: 5.0,
            row_weight_rate_factor: 3.0,
            max_accepted_loss: 0.25,
            validation_interval: 25,
            slabs_per_validation_interval: 4,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PinetState {
    network: Network,
    pub(super) row_weights: RowWeights,
    /// The Newton iterates of each minibatch, as jets at the collocation points.
    iterates: Vec<SerializableTensor>,
    layer_optimiser: Optimiser,
    row_weight_optimiser: Optimiser,
}

impl PinetState {
    pub(super) fn new(
        layout: &ModelLayout,
        data: &TrainingData,
        initial_weights: &InitialWeights,
        seed: u64,
        options: &OptimiserOptions,
    ) -> Result<Self> {
        let network = initial_weights.build_network(layout, seed);
        let row_weights = initial_weights.build_row_weights(layout);
        let mut iterates = Vec::with_capacity(data.minibatches.len());
        for minibatch in &data.minibatches {
            let objective = Objective::new(&data.loss, minibatch.select_inputs(0), &network, &row_weights)?;
            iterates.push(objective.fit_jets(&minibatch.initial_values)?.into());
        }

        let first_layer_factor = options.first_layer_rate_factor * initial_weights.first_layer_rate_factor();
        let layer_rates = network.layers.iter().enumerate().map(|(index, layer)| {
            let factor = if index == 0 { first_layer_factor } else { 1.0 };
            (layer.shape(), options.learning_rate * factor)
        });
        let layer_optimiser = Optimiser::new(layer_rates, MAX_PRECONDITIONED_DIMENSION, options.step_count);
        let row_weight_rate = options.learning_rate * options.row_weight_rate_factor;
        let row_weight_rates = std::iter::once((get_gradient_shape(&row_weights), row_weight_rate));
        let row_weight_optimiser = Optimiser::new(row_weight_rates, 0, options.step_count);
        Ok(Self { network, row_weights, iterates, layer_optimiser, row_weight_optimiser })
    }

    /// Advances the iterates of this step's minibatch by one Newton step. Returns the loss and the gradient of its
    /// logarithm. Each rank processes a range of the examples, and all ranks get the same results.
    pub(super) fn compute_gradient(
        &mut self,
        data: &TrainingData,
        step_index: usize,
        communicator: Communicator,
        options: &OptimiserOptions,
    ) -> Result<(f64, Gradient)> {
        let minibatch_index = step_index % data.minibatches.len();
        let inputs = data.minibatches[minibatch_index].select_inputs(step_index / data.minibatches.len());
        let assembler = &inputs.system.assembler;
        let example_count = inputs.system.task_count();

        let range = communicator.local_range(example_count);
        let system = inputs.system.narrow(&range)?;
        let labels = inputs.labels.map(|labels| labels.narrow(range.start, range.len())).transpose()?;
        let held_out = inputs.held_out.map(|held_out| held_out.narrow(&range)).transpose()?;
        let local_inputs = LossInputs { system: &system, labels: labels.as_ref(), held_out: held_out.as_ref() };
        let objective = Objective::new(&data.loss, local_inputs, &self.network, &self.row_weights)?;
        let local_step = if range.is_empty() {
            None
        } else {
            let jets = self.iterates[minibatch_index].to_device(&assembler.device)?;
            Some(objective.take_newton_step(&jets.narrow(0, range.start, range.len())?)?)
        };

        let local_losses = local_step.as_ref().map_or(Vec::new(), |step| step.losses.clone());
        let losses = communicator.all_gather(example_count, 1, local_losses);
        let (loss, loss_weights) = combine_losses(&losses);
        let local_result = match local_step {
            Some(step) => Some(StepResult { gradient: step.compute_gradient(&loss_weights[range])?, jets: step.jets }),
            None => None,
        };
        let result = match local_result {
            Some(result) if communicator.0.is_none() => result,
            _ => self.reduce_across_ranks(local_result, assembler, example_count, communicator)?,
        };
        update_iterates(&mut self.iterates[minibatch_index], &result.jets, &losses, assembler, options)?;
        Ok((loss, result.gradient))
    }

    /// Sums the gradients and gathers the jets of all ranks. `local_result` is `None` on a rank with no examples.
    fn reduce_across_ranks(
        &self,
        local_result: Option<StepResult>,
        assembler: &BatchAssembler,
        example_count: usize,
        communicator: Communicator,
    ) -> Result<StepResult> {
        let mut shapes: Vec<_> = self.network.layers.iter().map(Mat::shape).collect();
        shapes.push(get_gradient_shape(&self.row_weights));
        let mut local_gradient = vec![0.0; shapes.iter().map(|(rows, columns)| rows * columns).sum()];
        let mut local_jets = Vec::new();
        if let Some(StepResult { gradient, jets }) = local_result {
            local_gradient = flatten_matrices(&gradient.into_matrices());
            local_jets = download(&jets)?;
        }
        let mut layers = unflatten_matrices(&communicator.sum(local_gradient), &shapes);
        let row_weights = layers.pop().expect("the last shape is that of the row weights");

        let jet_shape @ [_, channel_count, point_count] = assembler.jet_shape(example_count);
        let jets = communicator.all_gather(example_count, channel_count * point_count, local_jets);
        Ok(StepResult {
            gradient: Gradient { layers, row_weights },
            jets: upload(jets, jet_shape, DType::F64, &assembler.device)?,
        })
    }

    /// Updates the network, except for `frozen_columns` of its first layer, and the row weights.
    pub(super) fn apply_gradient(&mut self, mut gradient: Gradient, frozen_columns: &[usize], step_index: usize) {
        let previous_first_layer = self.network.layers[0].clone();
        for &column in frozen_columns {
            gradient.layers[0].col_mut(column).fill(0.0);
        }
        self.layer_optimiser.update(&mut self.network.layers, &normalize_gradient(gradient.layers), step_index);
        // The preconditioner mixes columns, so a zero gradient alone does not freeze them.
        for &column in frozen_columns {
            self.network.layers[0].col_mut(column).copy_from(previous_first_layer.col(column));
        }

        let mut log_update = [Mat::zeros(gradient.row_weights.nrows(), gradient.row_weights.ncols())];
        self.row_weight_optimiser.update(&mut log_update, &[gradient.row_weights], step_index);
        self.row_weights.apply_log_update(&log_update[0]);
    }

    /// Builds model parameters from the current weights. The warm-start coefficients come from one more Newton step,
    /// which also advances the iterates of the minibatches that have warm starts.
    pub(super) fn export_parameters(
        &mut self,
        layout: &ModelLayout,
        data: &TrainingData,
        options: &OptimiserOptions,
    ) -> Result<ModelParameters> {
        let mut parameters = layout.build_parameters(self.network.clone(), self.row_weights.clone());
        parameters.warm_start_params.clear();
        parameters.warm_start_coefficients.clear();
        for (minibatch, iterates) in data.minibatches.iter().zip(&mut self.iterates) {
            if minibatch.warm_starts.is_empty() {
                continue;
            }
            let objective = Objective::new(&data.loss, minibatch.select_inputs(0), &self.network, &self.row_weights)?;
            let step = objective.take_newton_step(&iterates.to_device(&layout.assembler.device)?)?;
            update_iterates(iterates, &step.jets, &step.losses, &layout.assembler, options)?;
            let coefficients = parameters.denormalize_coefficients(download(&step.coefficients)?);
            for warm_start in &minibatch.warm_starts {
                parameters.warm_start_params.push(warm_start.params.clone());
                parameters.warm_start_coefficients.push(vec![coefficients[warm_start.index].clone()]);
            }
        }
        Ok(parameters)
    }
}

struct StepResult {
    gradient: Gradient,
    /// The iterates after the Newton step.
    jets: Tensor,
}

/// The shape of [`RowWeights::gradient`]: one row for the global weights and the ridge, and one per cell.
fn get_gradient_shape(row_weights: &RowWeights) -> (usize, usize) {
    (1 + row_weights.cells.len(), 3)
}

/// Replaces the iterate of each example whose loss is below `max_accepted_loss` by its entry in `jets`.
fn update_iterates(
    iterates: &mut SerializableTensor,
    jets: &Tensor,
    losses: &[f64],
    assembler: &BatchAssembler,
    options: &OptimiserOptions,
) -> Result<()> {
    let mask = losses.iter().map(|&loss| f64::from(loss < options.max_accepted_loss)).collect();
    let mask = assembler.upload_per_task(losses.len(), mask)?;
    *iterates = select_per_task(&mask, jets, &iterates.to_device(&assembler.device)?)?.into();
    Ok(())
}
