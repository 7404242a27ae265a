//! Weight deltas: the difference between a task's network and the base network.

use faer::Mat;
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

use crate::model::method::Method;
use crate::nn::Matrices;
use crate::random::RandomStream;

/// The initial standard deviation of the left low-rank factors. The right factors start at zero.
const LEFT_FACTOR_DEVIATION: f64 = 0.1;
/// The initial standard deviation of the biases in [`random_layers`].
const BIAS_DEVIATION: f64 = 0.1;

/// The parametrisation of a weight delta.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DeltaForm {
    /// One matrix per layer.
    Full,
    /// A left and a right factor of this rank per layer.
    LowRank(usize),
    /// One column, added to the first layer's bias. A linear map from the task to it is equivalent to extra inputs.
    FirstBias,
}

impl DeltaForm {
    pub fn for_method(method: Method, rank: usize) -> Self {
        match method {
            Method::Pinn | Method::Finetune | Method::Hyperpinn => Self::Full,
            Method::Dnn => Self::FirstBias,
            _ => Self::LowRank(rank),
        }
    }

    /// The shapes of the matrices of a delta of `base`.
    pub fn compute_shapes(self, base: &[Mat<f64>]) -> Vec<(usize, usize)> {
        match self {
            Self::Full => base.iter().map(Mat::shape).collect(),
            Self::LowRank(rank) => {
                base.iter().flat_map(|layer| [(layer.nrows(), rank), (rank, layer.ncols())]).collect()
            }
            Self::FirstBias => vec![(base[0].nrows(), 1)],
        }
    }

    /// A delta that leaves `base` unchanged but has a nonzero gradient.
    ///
    /// The seed is fixed: all tasks start from the same delta, so that similar tasks reach similar deltas.
    pub fn create_initial_delta(self, base: &[Mat<f64>]) -> Matrices {
        let mut rng = RandomStream::Weights.create_rng(0);
        let mut delta = Matrices::new();
        for (index, (row_count, column_count)) in self.compute_shapes(base).into_iter().enumerate() {
            let is_left_factor = matches!(self, Self::LowRank(_)) && index % 2 == 0;
            delta.push(Mat::from_fn(row_count, column_count, |_, _| {
                if is_left_factor { LEFT_FACTOR_DEVIATION * rng.sample::<f64, _>(StandardNormal) } else { 0.0 }
            }));
        }
        delta
    }

    /// Returns a task's layers. A layer is applied to thousands of points, so multiplying its factors once is far cheaper
    /// than applying them to each point.
    pub fn apply(self, base: &[Mat<f64>], delta: &[Mat<f64>]) -> Matrices {
        match self {
            Self::Full => base.iter().zip(delta).map(|(layer, layer_delta)| layer + layer_delta).collect(),
            Self::LowRank(_) => {
                let (factors, _) = delta.as_chunks();
                base.iter().zip(factors).map(|(layer, [left, right])| layer + left * right).collect()
            }
            Self::FirstBias => {
                let mut layers = base.to_vec();
                let mut bias = layers[0].col_mut(base[0].ncols() - 1);
                bias += delta[0].col(0);
                layers
            }
        }
    }

    /// The gradient with respect to `delta`, from the `gradient` with respect to the task's layers.
    pub fn pull_back(self, delta: &[Mat<f64>], gradient: &[Mat<f64>]) -> Matrices {
        match self {
            Self::Full => gradient.to_vec(),
            Self::LowRank(_) => {
                let (factors, _) = delta.as_chunks();
                let mut factor_gradients = Matrices::new();
                for (layer_gradient, [left, right]) in gradient.iter().zip(factors) {
                    factor_gradients.push(layer_gradient * right.transpose());
                    factor_gradients.push(left.transpose() * layer_gradient);
                }
                factor_gradients
            }
            Self::FirstBias => vec![gradient[0].subcols(gradient[0].ncols() - 1, 1).to_owned()],
        }
    }
}

/// Draws a layer between each two consecutive `widths`, by LeCun initialisation: the weights' variance is `1/fan_in`.
pub(crate) fn draw_random_layers(widths: &[usize], rng: &mut impl Rng) -> Matrices {
    let mut layers = Matrices::new();
    for (&input_count, &unit_count) in widths.iter().zip(widths.iter().skip(1)) {
        let weight_deviation = (input_count as f64).sqrt().recip();
        layers.push(Mat::from_fn(unit_count, input_count + 1, |_, column| {
            let deviation = if column < input_count { weight_deviation } else { BIAS_DEVIATION };
            deviation * rng.sample::<f64, _>(StandardNormal)
        }));
    }
    layers
}
