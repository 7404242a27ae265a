//! One Newton step from fixed iterates, and the gradient of its loss with respect to all trainable parameters.
//!
//! The step is `w = argmin ‖Aw − b‖² + λ‖w‖²`, with the residual `e = Aw − b`. For a loss with gradient `g` in `w`, the
//! adjoint `z` solves `(AᵀA + λI)z = g`, with the step's factorization. Then `∂A = −e·zᵀ − (Az)·wᵀ` and `∂λ = −z·w`.
//! `∂A` has rank two, so it is stored as pairs of vectors and nothing is backpropagated through the Gram product.

use std::ops::Range;

use candle_core::{Result, Tensor};
use faer::Mat;
use raphson_dsl::pointwise::Value;

use crate::assembly::{BatchSystem, ConstraintKernels, RowWeights};
use crate::backend::{
    BatchedJacobian, Cholesky, JacobianPattern, JacobianTerm, add, dot, dot_per_point, download, map, matmul,
};
use crate::model::evaluate_coefficients;
use crate::nn::{EncodedPoints, ForwardPass, Layer, Network};
use crate::train::labels::LabelledPoints;

/// The parts of the loss that all minibatches share.
pub(super) struct LossDefinition {
    pub collocation_points: EncodedPoints,
    /// The weight of each component's mean squared error.
    pub component_weights: Vec<f64>,
    /// The weight of the squared held-out residual.
    pub physics_weight: f64,
    /// The ridge of [`Objective::fit_jets`].
    pub fit_ridge: f64,
}

/// The system of a minibatch's examples at held-out points.
pub(super) struct HeldOutSystem {
    pub system: BatchSystem,
    pub points: EncodedPoints,
    pub row_weights: Tensor,
}

impl HeldOutSystem {
    pub fn narrow(&self, examples: &Range<usize>) -> Result<Self> {
        Ok(Self {
            system: self.system.narrow(examples)?,
            points: self.points.clone(),
            row_weights: self.row_weights.clone(),
        })
    }
}

/// The parts of the loss that belong to one minibatch and one point set.
#[derive(Clone, Copy)]
pub(super) struct LossInputs<'a> {
    /// The system at the collocation points, which defines the Newton step.
    pub system: &'a BatchSystem,
    pub labels: Option<&'a LabelledPoints>,
    pub held_out: Option<&'a HeldOutSystem>,
}

/// The loss of one minibatch at given values of the trainable parameters.
pub(super) struct Objective<'a> {
    definition: &'a LossDefinition,
    inputs: LossInputs<'a>,
    network: &'a Network,
    device_layers: Vec<Layer>,
    row_weights: &'a RowWeights,
}

/// The features at a set of points, with the forward pass that backpropagation needs.
struct FeatureTable<'a> {
    forward_pass: ForwardPass<'a>,
    table: Tensor,
}

/// The intermediate values of the loss on the labels.
struct LabelTerm<'a> {
    labels: &'a LabelledPoints,
    features: FeatureTable<'a>,
    predictions: Tensor,
}

/// The intermediate values of the loss on the held-out residual.
struct ResidualTerm<'a> {
    features: FeatureTable<'a>,
    /// The gradient of the squared residual with respect to the jets.
    jet_gradient: Tensor,
}

pub(super) struct NewtonStep<'a> {
    objective: &'a Objective<'a>,
    /// The solution `w`, as `[tasks, 1, components × features]`.
    pub coefficients: Tensor,
    /// Its jets at the collocation points.
    pub jets: Tensor,
    /// Each task's loss, which is infinite if its step failed.
    pub losses: Vec<f64>,
    features: FeatureTable<'a>,
    label_term: Option<LabelTerm<'a>>,
    residual_term: Option<ResidualTerm<'a>>,
    /// For each constraint, `b` and the coefficients of its rows of `A`.
    linearizations: Vec<Tensor>,
    factorization: Cholesky,
}

/// A gradient with respect to all trainable parameters.
pub(super) struct Gradient {
    pub layers: Vec<Mat<f64>>,
    /// With respect to the logarithms, in the layout of [`RowWeights::gradient`].
    pub row_weights: Mat<f64>,
}

impl Gradient {
    /// The layers' gradients, and then that of the row weights.
    pub fn into_matrices(mut self) -> Vec<Mat<f64>> {
        self.layers.push(self.row_weights);
        self.layers
    }
}

fn zero_non_finite(tensor: &Tensor) -> Result<Tensor> {
    map([tensor], |[values]| values.iter().map(|value| value.finite_or_zero()).collect())
}

impl<'a> Objective<'a> {
    pub fn new(
        definition: &'a LossDefinition,
        inputs: LossInputs<'a>,
        network: &'a Network,
        row_weights: &'a RowWeights,
    ) -> crate::error::Result<Self> {
        let device_layers = network.upload(&inputs.system.assembler.device)?;
        Ok(Self { definition, inputs, network, device_layers, row_weights })
    }

    fn compute_features<'b>(&'b self, points: &'b EncodedPoints) -> Result<FeatureTable<'b>> {
        let forward_pass = ForwardPass::run(self.network.activation, &self.device_layers, points)?;
        Ok(FeatureTable { table: self.network.collect_features(&forward_pass)?, forward_pass })
    }

    /// Fits the features to `targets` by weighted least squares, and returns the fit's jets at the collocation points.
    pub fn fit_jets(&self, targets: &LabelledPoints) -> Result<Tensor> {
        let system = self.inputs.system;
        let task_count = system.task_count();
        let component_count = self.definition.component_weights.len();
        let table = self.network.tabulate(&targets.points)?;
        let terms = (0..component_count)
            .map(|component| vec![JacobianTerm { component, channel: component_count + component, offset: 0 }]);
        let pattern = JacobianPattern::new(targets.points.point_count(), terms.collect());
        // The right-hand sides, and then the factor of each row.
        let rows = map([&targets.labels], |[labels]| {
            let (values, weights) = labels.split_at(labels.len() / 2);
            let row_factors = weights.iter().map(|weight| weight.sqrt());
            values.iter().zip(row_factors.clone()).map(|(&value, factor)| value * factor).chain(row_factors).collect()
        })?;
        let jacobian = BatchedJacobian { table: &table, component_count, blocks: vec![(&pattern, &rows)] };
        let ridges = system.assembler.upload_per_task(task_count, vec![self.definition.fit_ridge; task_count])?;
        let (factorization, right_hand_side) = Cholesky::factor_normal_equations(&jacobian, &ridges, false)?;
        let features = self.compute_features(&self.definition.collocation_points)?;
        system.jets(&features.table, &zero_non_finite(&factorization.solve(&right_hand_side)?)?)
    }

    /// Linearizes every constraint at `jets`, such that the least-squares solution is the next iterate itself.
    fn linearize_constraints(&self, jets: &Tensor) -> Result<Vec<Tensor>> {
        let system = self.inputs.system;
        let point_weights = self.row_weights.upload_per_point(&system.assembler)?;
        let from_zero = system.assembler.upload_per_task(1, vec![1.0])?;
        let mut linearizations = Vec::new();
        for constraint in &system.assembler.constraints {
            let residuals = constraint.evaluate(system, jets)?;
            let scaled_rows = constraint.scale_rows(system, &residuals, &point_weights)?;
            linearizations.push(constraint.linearize(system, jets, [&residuals, &scaled_rows, &from_zero])?);
        }
        Ok(linearizations)
    }

    /// Takes one Newton step from `jets`, which may come from earlier weights, and evaluates each task's loss.
    pub fn take_newton_step(&self, jets: &Tensor) -> Result<NewtonStep<'_>> {
        let system = self.inputs.system;
        let task_count = system.task_count();
        let features = self.compute_features(&self.definition.collocation_points)?;
        let linearizations = self.linearize_constraints(jets)?;
        let (factorization, right_hand_side) = Cholesky::factor_normal_equations(
            &system.assembler.jacobian(&features.table, &linearizations),
            &system.assembler.upload_per_task(task_count, vec![self.row_weights.ridge; task_count])?,
            false,
        )?;
        let solution = factorization.solve(&right_hand_side)?;
        let coefficients = zero_non_finite(&solution)?;
        let jets = system.jets(&features.table, &coefficients)?;

        // The first term has zero weight. It makes the loss NaN if the solution is not finite.
        let mut terms = vec![dot(&solution, &solution)?];
        let mut term_weights = vec![0.0];
        let mut residual_term = None;
        if let Some(held_out) = self.inputs.held_out {
            let features = self.compute_features(&held_out.points)?;
            let jets = held_out.system.jets(&features.table, &coefficients)?;
            let (squared_norms, jet_gradient) =
                held_out.system.loss_and_gradient(&jets, &held_out.row_weights, &mut Vec::new())?;
            terms.push(squared_norms);
            term_weights.push(self.definition.physics_weight);
            residual_term = Some(ResidualTerm { features, jet_gradient });
        }
        let mut label_term = None;
        if let Some(labels) = self.inputs.labels {
            let features = self.compute_features(&labels.points)?;
            let predictions = evaluate_coefficients(&coefficients, task_count, &features.table)?;
            // The mean squared labels at the end have no weights, and are ignored.
            terms.push(labels.compute_squared_errors(&predictions)?);
            term_weights.extend(&self.definition.component_weights);
            label_term = Some(LabelTerm { labels, features, predictions });
        }
        let terms = Tensor::cat(&terms, 1)?;
        let mut losses = Vec::with_capacity(task_count);
        for task_terms in download(&terms)?.chunks(terms.dims()[1]) {
            let loss: f64 = task_terms.iter().zip(&term_weights).map(|(term, weight)| term * weight).sum();
            losses.push(if loss.is_nan() { f64::INFINITY } else { loss });
        }
        Ok(NewtonStep {
            objective: self,
            coefficients,
            jets,
            losses,
            features,
            label_term,
            residual_term,
            linearizations,
            factorization,
        })
    }
}

impl NewtonStep<'_> {
    /// The gradient of the sum of the tasks' losses, weighted by `loss_weights`.
    pub fn compute_gradient(&self, loss_weights: &[f64]) -> Result<Gradient> {
        let system = self.objective.inputs.system;
        let assembler = &system.assembler;
        let task_count = system.task_count();

        // The loss depends on the network directly, through the features at its points, and through `w`.
        let mut direct_gradients = Vec::new();
        let mut g = map([&self.coefficients], |_| vec![0.0.into()])?;
        for (features, output_gradient) in self.compute_output_gradients(loss_weights)? {
            direct_gradients.push(self.backpropagate(features, &self.coefficients, &output_gradient)?);
            let output_gradient = output_gradient.reshape((1, (), features.table.dims()[2]))?;
            let contribution = matmul(&output_gradient, &features.table.t()?)?;
            g = add(&g, &contribution.reshape(g.shape())?)?;
        }

        let z = zero_non_finite(&self.factorization.solve(&g)?)?;
        let z_jets = system.jets(&self.features.table, &z)?;
        let [_, channel_count, _] = assembler.jet_shape(1);
        // `z·w` for the ridge, and then `e·Az` at each point for the row weights.
        let mut dot_products = vec![dot(&z, &self.coefficients)?];
        let mut table_factors = Vec::new();
        for (constraint, linearization) in assembler.constraints.iter().zip(&self.linearizations) {
            let a_w = constraint.multiply(linearization, &self.jets)?;
            let a_z = constraint.multiply(linearization, &z_jets)?;
            let e = map([&a_w, linearization], |[a_w, b]| a_w.iter().zip(b).map(|(&a_w, &b)| a_w - b).collect())?;
            dot_products.push(dot_per_point(&e, &a_z)?);
            table_factors.extend(compute_table_factors(constraint, linearization, &e, &a_z, channel_count)?);
        }
        let table_factors = Tensor::cat(&table_factors, 2)?;
        let z_and_w = Tensor::cat(&[&z, &self.coefficients], 1)?;
        let mut layers = self.backpropagate(&self.features, &z_and_w, &table_factors)?;
        for direct_gradient in &direct_gradients {
            for (layer, direct) in layers.iter_mut().zip(direct_gradient) {
                *layer += direct;
            }
        }

        let dot_products = Tensor::cat(&dot_products, 2)?.reshape((1, task_count, ()))?;
        let ones = assembler.upload_per_task(1, vec![1.0; task_count])?;
        let sums_over_tasks = download(&matmul(&ones.t()?, &dot_products)?)?;
        let row_weights = self.objective.row_weights;
        let ridge_gradient = -row_weights.ridge * sums_over_tasks[0];
        let point_gradients = sums_over_tasks[1..].iter().map(|product| -2.0 * product);
        Ok(Gradient {
            layers,
            row_weights: row_weights.gradient(&assembler.collocation, ridge_gradient, point_gradients),
        })
    }

    /// For each term of the loss, its features and its gradient with respect to the model's outputs at its points.
    fn compute_output_gradients(&self, loss_weights: &[f64]) -> Result<Vec<(&FeatureTable<'_>, Tensor)>> {
        let Objective { definition, inputs, .. } = self.objective;
        let upload_weights = |term_weights: &[f64]| {
            let mut products = Vec::new();
            for loss_weight in loss_weights {
                products.extend(term_weights.iter().map(|term_weight| term_weight * loss_weight));
            }
            inputs.system.assembler.upload_per_task(inputs.system.task_count(), products)
        };
        let mut gradients = Vec::new();
        if let Some(LabelTerm { labels, features, predictions }) = &self.label_term {
            let weights = upload_weights(&definition.component_weights)?;
            gradients.push((features, labels.compute_error_gradient(predictions, &weights)?));
        }
        if let Some(ResidualTerm { features, jet_gradient }) = &self.residual_term {
            let weights = upload_weights(&[definition.physics_weight])?;
            let scale = |[gradient, weight]: [&[Value]; 2]| gradient.iter().map(|&entry| entry * weight[0]).collect();
            gradients.push((features, map([jet_gradient, &weights], scale)?));
        }
        Ok(gradients)
    }

    /// Backpropagates the gradient `leftᵀ·right` of a feature table to the layers. `left` is reshaped to rows of one
    /// entry per feature, and `right` to rows of one entry per table column.
    fn backpropagate(&self, features: &FeatureTable, left: &Tensor, right: &Tensor) -> Result<Vec<Mat<f64>>> {
        let network = self.objective.network;
        let (_, feature_count, column_count) = features.table.dims3()?;
        let left = left.reshape((1, (), feature_count))?;
        let right = right.reshape((1, (), column_count))?;
        let compute_layer_seed = |layer_index: usize| {
            let Some(first_feature) = network.get_feature_offset(layer_index) else { return Ok(None) };
            let layer_left = left.narrow(2, first_feature, network.layers[layer_index].nrows())?;
            matmul(&layer_left.t()?, &right).map(Some)
        };
        features.forward_pass.backward(compute_layer_seed)?.iter().map(Layer::download).collect()
    }
}

/// Maps `∂A = −e·zᵀ − (Az)·wᵀ` from a constraint's rows to the feature table. Returns one tensor per view of the
/// constraint, with `channel_count` channels that multiply `z` and then as many that multiply `w`.
fn compute_table_factors(
    constraint: &ConstraintKernels,
    linearization: &Tensor,
    e: &Tensor,
    a_z: &Tensor,
    channel_count: usize,
) -> Result<Vec<Tensor>> {
    let factors = constraint.maps.map([linearization, e, a_z], |[linearization, e, a_z]| {
        let row_coefficients = &linearization[constraint.residual_count()..];
        let row_factors = [e, a_z].map(|values| values.iter().map(|&value| -value).collect::<Vec<_>>());
        let mut factors = Vec::new();
        for view in 0..constraint.group.view_offsets.len() {
            for row_factor in &row_factors {
                factors.extend(constraint.multiply_transposed_at_point(
                    row_coefficients,
                    row_factor,
                    view,
                    channel_count,
                ));
            }
        }
        factors
    })?;
    constraint.split_views(&factors)
}
