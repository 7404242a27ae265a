//! The basis of a model: a network whose hidden units are the features.

use candle_core::{DType, Device, Result, Tensor};
use faer::Mat;
use raphson_dsl::{Activation, Features};
use serde::{Deserialize, Serialize};

use super::encoding::{EncodedPoints, Encoding};
use super::layers::{ForwardPass, Layer};
use crate::backend::Stored;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Network {
    pub encoding: Encoding,
    /// The hidden layers. Each is units by inputs, with the bias as the last column.
    #[serde(with = "serde_with::As::<Vec<Stored>>")]
    pub layers: Vec<Mat<f64>>,
    pub activation: Activation,
    pub features: Features,
}

impl Network {
    pub fn feature_count(&self) -> usize {
        self.get_feature_offset(self.layers.len()).unwrap_or(0)
    }

    pub fn upload(&self, device: &Device) -> Result<Vec<Layer>> {
        self.layers.iter().map(|layer| Layer::upload(&[layer.as_ref()], DType::F64, device)).collect()
    }

    /// The index of the first layer whose units are features.
    fn first_feature_layer(&self) -> usize {
        match self.features {
            Features::AllLayers => 0,
            Features::LastLayer => self.layers.len() - 1,
        }
    }

    /// The feature index of a layer's first unit, or `None` if its units are not features.
    pub fn get_feature_offset(&self, layer_index: usize) -> Option<usize> {
        let preceding_layers = self.layers.get(self.first_feature_layer()..layer_index)?;
        Some(preceding_layers.iter().map(Mat::nrows).sum())
    }

    /// The features that `pass` computed: `[1, features, derivatives × points]`.
    pub fn collect_features(&self, pass: &ForwardPass) -> Result<Tensor> {
        Tensor::cat(&pass.outputs[self.first_feature_layer()..], 1)
    }

    /// Evaluates the features at `points`: `[1, features, derivatives × points]`.
    pub fn tabulate(&self, points: &EncodedPoints) -> Result<Tensor> {
        let layers = self.upload(points.inputs.device())?;
        self.collect_features(&ForwardPass::run(self.activation, &layers, points)?)
    }
}
