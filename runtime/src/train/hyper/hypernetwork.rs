//! The hypernetwork stage: gradient steps on batches of training tasks.

use faer::Mat;

use super::batch::{Batch, BatchSelector};
use super::description::LossSource;
use super::label_loss::{compute_label_loss, compute_teacher_value_loss, upload_labelled_points};
use super::{HypernetState, StageStep, TrainingContext};
use crate::comm::Communicator;
use crate::error::Result;
use crate::model::{LossAndGradient, create_optimiser};
use crate::nn::{Matrices, Optimiser, flatten_matrices, normalize_gradient, run_hypernetwork, unflatten_matrices};
use crate::train::dataset::Dataset;
use crate::train::labels::LabelledPoints;
use crate::train::run::combine_losses;

pub(super) struct HypernetworkStage {
    loss_source: LossSource,
    batch_selector: BatchSelector,
    /// The hypernetwork's input for each training task.
    embeddings: Vec<Vec<f64>>,
    /// One per point set, if the loss compares values.
    labelled_points: Vec<LabelledPoints>,
}

impl HypernetworkStage {
    /// Returns `None` if the method has no hypernetwork.
    pub fn new(context: &TrainingContext, dataset: &Dataset) -> Result<Option<Self>> {
        let Some(hypernetwork) = &context.description.hypernetwork else { return Ok(None) };
        let loss_source = hypernetwork.loss_source;
        let embeddings = context.training_tasks.iter().map(|task| context.embedding.embed(task));
        Ok(Some(Self {
            loss_source,
            batch_selector: BatchSelector::new(context, loss_source),
            embeddings: embeddings.collect::<Result<_>>()?,
            labelled_points: upload_labelled_points(&context.layout, dataset, loss_source)?,
        }))
    }

    /// Takes one step, and returns the loss before it.
    pub fn take_step(
        &self,
        context: &TrainingContext,
        state: &mut HypernetState,
        step: StageStep,
        communicator: Communicator,
    ) -> Result<f64> {
        if step.is_first() {
            state.optimiser = self.create_optimiser(context, &state.layers, step.count);
        }
        let batch = self.batch_selector.select_batch(step);
        let result = self.compute_gradient(context, state, &batch, communicator)?;
        state.optimiser.update(&mut state.layers, &normalize_gradient(result.gradient), step.index);
        Ok(result.loss)
    }

    fn create_optimiser(&self, context: &TrainingContext, layers: &[Mat<f64>], step_count: usize) -> Optimiser {
        let options = context.options.hypernetwork;
        // The teachers' deltas are relative to a fixed base. Otherwise the base keeps training, at no extra cost.
        let frozen_layer_count = if self.loss_source.uses_teachers() { context.base_layer_count() } else { 0 };
        let has_sensors = context.embedding.scaling.len() > context.base_task.params.len() + 1;
        let matrices = layers.iter().enumerate().map(|(index, layer)| {
            let mut multiplier = if index == layers.len() - 1 {
                options.output_rate_multiplier
            } else if index < frozen_layer_count {
                0.0
            } else {
                context.base_init.rate_multiplier(index)
            };
            if has_sensors {
                multiplier = options.sensor_rate_multiplier * multiplier.min(1.0);
            }
            (layer.shape(), multiplier)
        });
        create_optimiser(context.settings(), context.description.default_optimiser, matrices, step_count)
    }

    /// Returns the loss of `batch`, and the gradient of its logarithm with respect to all of `state.layers`.
    pub fn compute_gradient(
        &self,
        context: &TrainingContext,
        state: &HypernetState,
        batch: &Batch,
        communicator: Communicator,
    ) -> Result<LossAndGradient> {
        let (base, hypernetwork) = state.layers.split_at(context.base_layer_count());
        let embeddings: Vec<_> = batch.task_indices.iter().map(|&index| self.embeddings[index].clone()).collect();
        let mut loss = 0.0;
        let mut gradient: Matrices = base.iter().map(|layer| Mat::zeros(layer.nrows(), layer.ncols())).collect();
        let hypernetwork_gradient = run_hypernetwork(&hypernetwork.to_vec(), &embeddings, |mut outputs| {
            loss = match self.loss_source {
                LossSource::TeacherWeights => differentiate_weight_loss(state, batch, &mut outputs),
                _ => {
                    self.differentiate_network_loss(context, state, batch, communicator, &mut outputs, &mut gradient)?
                }
            };
            Ok(Some(outputs))
        })?;
        gradient.extend(hypernetwork_gradient);
        Ok(LossAndGradient { loss, gradient })
    }

    /// Returns the combined loss of the networks that the hypernetwork's `outputs` define. Overwrites `outputs` with the
    /// gradient of its logarithm, and adds the gradient with respect to the base network to `base_gradient`.
    fn differentiate_network_loss(
        &self,
        context: &TrainingContext,
        state: &HypernetState,
        batch: &Batch,
        communicator: Communicator,
        outputs: &mut Mat<f64>,
        base_gradient: &mut Matrices,
    ) -> Result<f64> {
        let form = context.description.delta_form;
        let base = &state.layers[..context.base_layer_count()];
        let shapes = form.compute_shapes(base);
        let task_count = batch.task_indices.len();
        let deltas: Vec<_> =
            (0..task_count).map(|column| unflatten_matrices(outputs.col_as_slice(column), &shapes)).collect();
        let task_layers: Vec<_> = deltas.iter().map(|delta| form.apply(base, delta)).collect();

        let local_range = communicator.local_range(task_count);
        let local_batch = Batch { task_indices: batch.task_indices[local_range.clone()].to_vec(), ..*batch };
        let local_results = self.evaluate_networks(context, state, &local_batch, &task_layers[local_range])?;
        let results = gather_results(communicator, local_results, task_count, base);

        let (loss, task_weights) = combine_losses(&results.iter().map(|result| result.loss).collect::<Vec<_>>());
        for (column, (result, task_weight)) in results.iter().zip(task_weights).enumerate() {
            let delta_gradient = flatten_matrices(&form.pull_back(&deltas[column], &result.gradient));
            for (output, entry) in outputs.col_as_slice_mut(column).iter_mut().zip(delta_gradient) {
                *output = task_weight * entry;
            }
            for (sum, layer_gradient) in base_gradient.iter_mut().zip(&result.gradient) {
                *sum += layer_gradient * task_weight;
            }
        }
        Ok(loss)
    }

    /// Returns the loss of each task of `batch`, and its gradient with respect to that task's layers.
    fn evaluate_networks(
        &self,
        context: &TrainingContext,
        state: &HypernetState,
        batch: &Batch,
        task_layers: &[Matrices],
    ) -> Result<Vec<LossAndGradient>> {
        if task_layers.is_empty() {
            return Ok(Vec::new());
        }
        let task_indices = batch.task_indices.iter().copied();
        match self.loss_source {
            LossSource::Physics => {
                let networks: Vec<_> =
                    task_indices.map(|index| &context.training_tasks[index]).zip(task_layers).collect();
                context.physics_losses[batch.point_set_index].evaluate(&networks)
            }
            LossSource::Labels => {
                let networks: Vec<_> = task_indices.zip(task_layers).collect();
                compute_label_loss(context, &self.labelled_points[batch.point_set_index], &networks)
            }
            LossSource::TeacherValues => {
                let form = context.description.delta_form;
                let base = &state.layers[..context.base_layer_count()];
                let teacher_layers: Vec<_> =
                    task_indices.map(|index| form.apply(base, &state.teachers[index].delta)).collect();
                let points = &self.labelled_points[batch.point_set_index];
                compute_teacher_value_loss(context, points, &teacher_layers, task_layers)
            }
            LossSource::TeacherWeights => unreachable!("the loss on the teachers' weights evaluates no network"),
        }
    }
}

/// Returns the squared distance of the hypernetwork's `outputs` from the teachers' deltas. Overwrites `outputs` with the
/// gradient of its logarithm.
fn differentiate_weight_loss(state: &HypernetState, batch: &Batch, outputs: &mut Mat<f64>) -> f64 {
    for (column, &task_index) in batch.task_indices.iter().enumerate() {
        let targets = flatten_matrices(&state.teachers[task_index].delta);
        for (output, target) in outputs.col_as_slice_mut(column).iter_mut().zip(targets) {
            *output -= target;
        }
    }
    let loss = outputs.squared_norm_l2();
    *outputs *= 2.0 / loss;
    loss
}

/// Gives every rank the results of all `task_count` tasks. Each gradient has the shapes of `base`.
fn gather_results(
    communicator: Communicator,
    local_results: Vec<LossAndGradient>,
    task_count: usize,
    base: &[Mat<f64>],
) -> Vec<LossAndGradient> {
    if communicator.0.is_none() {
        return local_results;
    }
    let shapes: Vec<_> = base.iter().map(Mat::shape).collect();
    let record_length = 1 + base.iter().map(|layer| layer.nrows() * layer.ncols()).sum::<usize>();
    let mut local_records = Vec::new();
    for result in &local_results {
        local_records.push(result.loss);
        local_records.extend(flatten_matrices(&result.gradient));
    }
    let records = communicator.all_gather(task_count, record_length, local_records);
    let decode =
        |record: &[f64]| LossAndGradient { loss: record[0], gradient: unflatten_matrices(&record[1..], &shapes) };
    records.chunks(record_length).map(decode).collect()
}
