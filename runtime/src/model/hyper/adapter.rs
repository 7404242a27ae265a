//! What a model needs to give each task a separate network.

use std::sync::Arc;

use candle_core::DType;
use faer::Mat;
use raphson_dsl::Features;
use serde::{Deserialize, Serialize};

use super::adaptation::Adaptation;
use super::delta::DeltaForm;
use super::embedding::Embedding;
use super::loss::{POINT_SET_COUNT, PhysicsLoss, get_training_dtype};
use crate::assembly::BatchAssembler;
use crate::backend::{Stored, upload};
use crate::error::Result;
use crate::model::method::Method;
use crate::model::output_layer::{BatchSolution, OutputLayerSolver};
use crate::model::parameters::ModelParameters;
use crate::nn::{Matrices, Network, run_hypernetwork, unflatten_matrices};
use crate::problem::Task;
use crate::space::Basis;

/// The optimiser steps in which `finetune` and `lora` adapt to a task, unless the problem states `adapt_steps`.
pub(crate) const DEFAULT_ADAPT_STEP_COUNT: usize = 300;

/// Adapts a base network to a task. The base's hidden layers are [`ModelParameters::network`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Adapter {
    pub method: Method,
    pub rank: usize,
    /// The base network's output layer.
    #[serde(with = "Stored")]
    pub output: Mat<f64>,
    /// Empty if the method has none.
    #[serde(with = "serde_with::As::<Vec<Stored>>")]
    pub hypernetwork: Matrices,
    pub embedding: Embedding,
    /// Whether Newton steps on the output layer had a lower validation error than the prediction alone.
    pub applies_newton_correction: bool,
    /// The worst validation error of the prediction alone.
    pub bare_error: f64,
}

impl Adapter {
    pub(crate) fn delta_form(&self) -> DeltaForm {
        DeltaForm::for_method(self.method, self.rank)
    }

    fn collect_base_layers(&self, network: &Network) -> Matrices {
        network.layers.iter().chain([&self.output]).cloned().collect()
    }

    /// The size of one task's change in the weights, which is the hypernetwork's number of outputs.
    pub(in crate::model) fn count_delta_entries(&self, network: &Network) -> usize {
        let shapes = self.delta_form().compute_shapes(&self.collect_base_layers(network));
        shapes.iter().map(|(row_count, column_count)| row_count * column_count).sum()
    }

    /// Each task's layers: predicted by the hypernetwork if there is one, and otherwise trained on the task.
    pub fn compute_task_layers(
        &self,
        parameters: &ModelParameters,
        assembler: &BatchAssembler,
        tasks: &[Task],
    ) -> Result<Vec<Matrices>> {
        if self.method.has_hypernetwork() {
            self.predict_layers(&parameters.network, tasks)
        } else {
            self.train_layers(&parameters.network, assembler, tasks)
        }
    }

    fn predict_layers(&self, network: &Network, tasks: &[Task]) -> Result<Vec<Matrices>> {
        let base = self.collect_base_layers(network);
        let form = self.delta_form();
        let shapes = form.compute_shapes(&base);
        let embeddings = tasks.iter().map(|task| self.embedding.embed(task)).collect::<Result<Vec<_>>>()?;
        let mut layers = Vec::new();
        run_hypernetwork(&self.hypernetwork, &embeddings, |deltas| {
            for task_index in 0..tasks.len() {
                layers.push(form.apply(&base, &unflatten_matrices(deltas.col_as_slice(task_index), &shapes)));
            }
            Ok(None)
        })?;
        Ok(layers)
    }

    fn train_layers(&self, network: &Network, assembler: &BatchAssembler, tasks: &[Task]) -> Result<Vec<Matrices>> {
        let base = self.collect_base_layers(network);
        let form = self.delta_form();
        let settings = &assembler.problem.program().settings;
        let step_count =
            if self.method == Method::Pinn { 0 } else { settings.adapt_steps.unwrap_or(DEFAULT_ADAPT_STEP_COUNT) };
        let dtype = get_training_dtype(assembler);
        let mut losses = Vec::new();
        for shift in 0..POINT_SET_COUNT.min(step_count) {
            losses.push(PhysicsLoss::new(assembler, &tasks[0], (&network.encoding, network.activation), shift, dtype)?);
        }
        let mut adaptations = vec![Adaptation::new(settings, self.method, form, &base, step_count); tasks.len()];
        for step_index in 0..step_count {
            Adaptation::take_step(&mut adaptations, tasks, (form, &base), &losses, step_index)?;
        }
        Ok(adaptations.iter().map(|adaptation| form.apply(&base, &adaptation.delta)).collect())
    }
}

/// A task's network and its output layer. With `applies_correction`, Newton steps solve for an output layer over all
/// hidden units, starting from the one in `layers`.
///
/// With `uses_all_threads` the rounding depends on the number of threads, so training must not set it.
pub(crate) fn solve_with_layers(
    parameters: &ModelParameters,
    assembler: &Arc<BatchAssembler>,
    task: &Task,
    layers: Matrices,
    applies_correction: bool,
    uses_all_threads: bool,
) -> Result<(Network, BatchSolution)> {
    let features = if applies_correction { Features::AllLayers } else { Features::LastLayer };
    let (network, coefficients) = split_output_layer(&parameters.network, layers, features);
    if !applies_correction {
        let shape = [1, parameters.scales.len(), network.len()];
        let mut solution = BatchSolution::new(1);
        solution.coefficients.push(upload(coefficients, shape, DType::F64, &assembler.device)?);
        return Ok((network, solution));
    }
    let mut task_parameters = ModelParameters {
        network: network.clone(),
        adapter: None,
        mixing: None,
        row_weights: parameters.row_weights.clone(),
        scales: parameters.scales.clone(),
        mesh_preorder: Vec::new(),
        warm_start_params: vec![task.params.clone()],
        warm_start_coefficients: Vec::new(),
        calibrations: Vec::new(),
        input_hash: None,
        ..*parameters
    };
    task_parameters.warm_start_coefficients = vec![task_parameters.denormalize_coefficients(coefficients)];
    let solver = OutputLayerSolver::new(assembler.clone(), Arc::new(task_parameters))?;
    Ok((network, solver.solve(std::slice::from_ref(task), uses_all_threads)?))
}

/// Converts `layers` to a network of features, and the coefficients of those features for each component.
fn split_output_layer(base: &Network, mut layers: Matrices, features: Features) -> (Network, Vec<f64>) {
    let output = layers.pop().expect("a network has an output layer");
    // An extra unit with a constant value takes the role of the output layer's bias.
    let last_hidden = layers.last_mut().expect("a network has a hidden layer");
    let constant_unit = last_hidden.nrows();
    let bias_column = last_hidden.ncols() - 1;
    last_hidden.resize_with(constant_unit + 1, bias_column + 1, |_, _| 0.0);
    last_hidden[(constant_unit, bias_column)] = 1.0;
    let network = Network { layers, features, encoding: base.encoding.clone(), ..*base };

    let earlier_feature_count = network.len() - output.ncols();
    let mut coefficients = Vec::new();
    for component in 0..output.nrows() {
        coefficients.extend(std::iter::repeat_n(0.0, earlier_feature_count));
        coefficients.extend((0..constant_unit).map(|unit| output[(component, unit)]));
        coefficients.push(output[(component, constant_unit)] / network.activation.at(1.0));
    }
    (network, coefficients)
}
