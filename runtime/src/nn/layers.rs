//! Propagates a jet forward through a network's layers, and a gradient back to their weights.
//!
//! Derivatives with respect to the coordinates propagate forward in the jet, so backpropagation runs only once. In each
//! direction the activation processes the whole jet in one pass, by a tape that the compiler derives.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Tensor};
use faer::{Mat, MatMut, MatRef};
use raphson_dsl::{Activation, MultiIndex, StateVariable, Var, jets};

use super::encoding::EncodedPoints;
use crate::backend::{Kernel, Map, add, matmul, to_matrix, upload};

/// A layer's weights, or a gradient with respect to them: either shared by all tasks, or one set per task.
#[derive(Clone)]
pub(crate) struct Layer {
    /// `[tasks, units, inputs]`.
    pub weight: Tensor,
    /// `[tasks, units, 1]`, contiguous.
    pub bias: Tensor,
}

impl Layer {
    /// Uploads one matrix per task. Each is units by inputs, with the bias as the last column.
    pub fn upload(task_matrices: &[MatRef<f64>], dtype: DType, device: &Device) -> Result<Self> {
        let task_count = task_matrices.len();
        let unit_count = task_matrices[0].nrows();
        let input_count = task_matrices[0].ncols() - 1;
        let upload_columns = |first_column: usize, column_count: usize| {
            let mut values = vec![0.0; task_count * unit_count * column_count];
            for (chunk, matrix) in values.chunks_mut(unit_count * column_count).zip(task_matrices) {
                let mut destination = MatMut::from_row_major_slice_mut(chunk, unit_count, column_count);
                destination.copy_from(matrix.subcols(first_column, column_count));
            }
            upload(values, [task_count, unit_count, column_count], dtype, device)
        };
        Ok(Self { weight: upload_columns(0, input_count)?, bias: upload_columns(input_count, 1)? })
    }

    /// Downloads the tasks' matrices, stacked vertically.
    pub fn download(&self) -> Result<Mat<f64>> {
        Ok(faer::concat![[to_matrix(&self.weight)?, to_matrix(&self.bias)?]])
    }

    /// The gradient with respect to a layer that read `input`, given the `adjoint` of its pre-activations.
    pub(super) fn compute_gradient(points: &EncodedPoints, input: &Tensor, adjoint: &Tensor) -> Result<Self> {
        // The bias enters only the value, which is the first derivative slot of the jet.
        let value_adjoint = adjoint.narrow(2, 0, points.point_count())?;
        let bias = matmul(&value_adjoint, &points.ones.t()?)?;
        Ok(Self { weight: matmul(adjoint, &input.t()?)?, bias })
    }
}

/// The pointwise maps that apply an activation to a jet.
struct ActivationMaps {
    /// Operands: the weighted sums and the bias.
    forward: Map,
    /// Operands: the weighted sums, the bias, the adjoint of the outputs, and the outputs.
    backward: Map,
}

impl ActivationMaps {
    fn derive(activation: Activation, jet: &[MultiIndex]) -> Self {
        let locate_operand = |var| match var {
            Var::State(StateVariable::Jet { component, orders, .. }) => {
                (component, jet.binary_search(&orders).unwrap_or_default())
            }
            _ => unreachable!("an activation's tape reads only jet variables"),
        };
        let tapes = jets::activation(activation, jet);
        let [forward, backward] = tapes.map(|tape| Map::new(Kernel::interpreted(&tape), locate_operand));
        Self { forward, backward }
    }

    /// Deriving the maps costs more than running them, and a problem needs only a few.
    fn get_cached(activation: Activation, jet: &[MultiIndex]) -> Arc<Self> {
        type Cache = HashMap<(Activation, Vec<MultiIndex>), Arc<ActivationMaps>>;
        static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Default::default);
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        cache.entry((activation, jet.to_vec())).or_insert_with(|| Arc::new(Self::derive(activation, jet))).clone()
    }
}

/// A forward pass through hidden layers, with the intermediate values that backpropagation needs.
///
/// Its tensors are `[tasks, units, derivatives × points]`.
pub(crate) struct ForwardPass<'a> {
    points: &'a EncodedPoints,
    maps: Arc<ActivationMaps>,
    layers: &'a [Layer],
    /// Each layer's weighted sums, without the bias.
    sums: Vec<Tensor>,
    /// Each layer's activations.
    pub outputs: Vec<Tensor>,
}

impl<'a> ForwardPass<'a> {
    pub fn run(activation: Activation, layers: &'a [Layer], points: &'a EncodedPoints) -> Result<Self> {
        let maps = ActivationMaps::get_cached(activation, &points.jet);
        let mut pass = Self { points, maps, layers, sums: Vec::new(), outputs: Vec::new() };
        for (index, layer) in layers.iter().enumerate() {
            pass.sums.push(matmul(&layer.weight, pass.input(index))?);
            pass.outputs.push(pass.apply_activation(index)?);
        }
        Ok(pass)
    }

    /// The input of layer `index`. For the index after the last layer, that is the last layer's output.
    pub(super) fn input(&self, index: usize) -> &Tensor {
        if index == 0 { &self.points.inputs } else { &self.outputs[index - 1] }
    }

    /// Returns the gradient with respect to each layer.
    ///
    /// `seed` maps a layer's index to the partial derivative of the loss with respect to that layer's outputs. It must
    /// return one for the last layer.
    pub fn backward(&self, seed: impl Fn(usize) -> Result<Option<Tensor>>) -> Result<Vec<Layer>> {
        let mut gradients = Vec::new();
        let mut propagated = None;
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let output_adjoint = match (seed(index)?, propagated.take()) {
                (Some(direct), Some(propagated)) => add(&direct, &propagated)?,
                (direct, propagated) => direct.or(propagated).expect("`seed` returns an adjoint for the last layer"),
            };
            let sum_adjoint = self.backpropagate_activation(index, &output_adjoint)?;
            gradients.push(Layer::compute_gradient(self.points, self.input(index), &sum_adjoint)?);
            if index > 0 {
                propagated = Some(matmul(&layer.weight.t()?, &sum_adjoint)?);
            }
        }
        gradients.reverse();
        Ok(gradients)
    }

    fn apply_activation(&self, index: usize) -> Result<Tensor> {
        let sums = self.split_derivatives(&self.sums[index])?;
        let bias = self.layers[index].bias.reshape(((), 1, 1))?;
        self.maps.forward.run(&[&sums, &bias], None)?.reshape(self.sums[index].shape())
    }

    fn backpropagate_activation(&self, index: usize, output_adjoint: &Tensor) -> Result<Tensor> {
        let sums = self.split_derivatives(&self.sums[index])?;
        let bias = self.layers[index].bias.reshape(((), 1, 1))?;
        let adjoint = self.split_derivatives(output_adjoint)?;
        let outputs = self.split_derivatives(&self.outputs[index])?;
        self.maps.backward.run(&[&sums, &bias, &adjoint, &outputs], None)?.reshape(self.sums[index].shape())
    }

    /// Reshapes to `[tasks × units, derivatives, points]`, the layout of a map's operands.
    fn split_derivatives(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.reshape(((), self.points.jet.len(), self.points.point_count()))
    }
}
