//! Multilayer perceptrons with a linear output layer: their jets and their gradients.

use candle_core::{DType, Device, Result, Tensor};
use faer::Mat;
use raphson_dsl::{Activation, MultiIndex};

use super::encoding::EncodedPoints;
use super::layers::{ForwardPass, Layer};
use super::matrices::Matrices;
use crate::backend::{from_matrix, map, matmul, to_matrix};

/// One multilayer perceptron per task, all of the same shape, on a device.
pub(crate) struct MlpBatch {
    hidden: Vec<Layer>,
    output: Layer,
}

/// A forward pass of an [`MlpBatch`].
pub(crate) struct MlpPass<'a> {
    networks: &'a MlpBatch,
    points: &'a EncodedPoints,
    hidden_pass: ForwardPass<'a>,
    /// `[tasks, outputs × derivatives, points]`.
    pub jets: Tensor,
}

impl MlpBatch {
    /// Uploads each task's layers, with the precision and device of `points`.
    pub fn upload(task_layers: &[&Matrices], points: &EncodedPoints) -> Result<Self> {
        let upload_layer = |index: usize| {
            let matrices: Vec<_> = task_layers.iter().map(|layers| layers[index].as_ref()).collect();
            Layer::upload(&matrices, points.inputs.dtype(), points.inputs.device())
        };
        let output_index = task_layers[0].len() - 1;
        let hidden = (0..output_index).map(upload_layer).collect::<Result<_>>()?;
        Ok(Self { hidden, output: upload_layer(output_index)? })
    }

    pub fn forward<'a>(&'a self, activation: Activation, points: &'a EncodedPoints) -> Result<MlpPass<'a>> {
        let hidden_pass = ForwardPass::run(activation, &self.hidden, points)?;
        let sums = matmul(&self.output.weight, hidden_pass.input(self.hidden.len()))?;
        let sums = sums.reshape((sums.dim(0)?, (), points.point_count()))?;
        let jets = map([&sums, &self.output.bias], |[sums, biases]| {
            // The bias adds to each output's value, not to its derivatives.
            let derivative_count = sums.len() / biases.len();
            let mut jets = sums.to_vec();
            for (jet, &bias) in jets.chunks_mut(derivative_count).zip(biases) {
                jet[0] = bias + jet[0];
            }
            jets
        })?;
        Ok(MlpPass { networks: self, points, hidden_pass, jets })
    }
}

impl MlpPass<'_> {
    /// Returns each task's gradient with respect to its layers, given the `adjoint` of the jets.
    pub fn backward(&self, adjoint: &Tensor) -> Result<Vec<Matrices>> {
        let MlpBatch { hidden, output } = self.networks;
        let task_count = output.bias.dim(0)?;
        let adjoint = adjoint.reshape((task_count, output.bias.dim(1)?, ()))?;
        let seed =
            |index: usize| (index + 1 == hidden.len()).then(|| matmul(&output.weight.t()?, &adjoint)).transpose();
        let mut layer_gradients = self.hidden_pass.backward(seed)?;
        layer_gradients.push(Layer::compute_gradient(self.points, self.hidden_pass.input(hidden.len()), &adjoint)?);

        let mut task_gradients = vec![Matrices::new(); task_count];
        for layer_gradient in &layer_gradients {
            let stacked = layer_gradient.download()?;
            let unit_count = layer_gradient.bias.dim(1)?;
            for (task_index, gradient) in task_gradients.iter_mut().enumerate() {
                gradient.push(stacked.subrows(task_index * unit_count, unit_count).to_owned());
            }
        }
        Ok(task_gradients)
    }
}

/// Runs a hypernetwork on `embeddings`, and passes its outputs, one column per task, to `consume_outputs`.
///
/// If that returns the outputs' adjoint, the result is the gradient with respect to `layers`. Otherwise it is empty. A
/// few columns are too little work for a GPU, so this runs on the CPU.
pub(crate) fn run_hypernetwork(
    layers: &Matrices,
    embeddings: &[Vec<f64>],
    consume_outputs: impl FnOnce(Mat<f64>) -> crate::error::Result<Option<Mat<f64>>>,
) -> crate::error::Result<Matrices> {
    let task_count = embeddings.len();
    let mut values = Vec::new();
    for input in 0..embeddings[0].len() {
        values.extend(embeddings.iter().map(|embedding| embedding[input]));
    }
    let points = EncodedPoints::new(vec![MultiIndex::NONE], values, task_count, DType::F64, &Device::Cpu)?;
    let networks = MlpBatch::upload(&[layers], &points)?;
    let hidden_pass = ForwardPass::run(Activation::Tanh, &networks.hidden, &points)?;
    // There are thousands of outputs, so they form the map's first dimension rather than its channels.
    let sums = matmul(&networks.output.weight, hidden_pass.input(networks.hidden.len()))?;
    let operands = [&sums.reshape(((), 1, task_count))?, &networks.output.bias.reshape(((), 1, 1))?];
    let jets = map(operands, |[sum, bias]| vec![sum[0] + bias[0]])?;
    let Some(adjoint) = consume_outputs(to_matrix(&jets)?)? else { return Ok(Vec::new()) };
    let pass = MlpPass { networks: &networks, points: &points, hidden_pass, jets };
    Ok(pass.backward(&from_matrix(adjoint.as_ref(), DType::F64, &Device::Cpu)?)?.remove(0))
}
