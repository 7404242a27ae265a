//! The interface of a basis: the functions that a field is a linear combination of.

use std::sync::Arc;

use raphson_dsl::{MultiIndex, Point};

use super::legendre::LegendreBasis;
use crate::nn::Network;

/// Functions on the reference cell, which runs from -1 to 1 along each axis.
pub(crate) trait Basis: Send + Sync {
    /// The number of functions.
    fn len(&self) -> usize;

    fn to_serialized(&self) -> SerializedBasis;

    /// The derivative `orders` of several linear combinations. `coefficients` is `[combinations, functions]`, and the
    /// result is `[combinations, points]`.
    fn evaluate_combinations(&self, points: &[Point], orders: MultiIndex, coefficients: &[f64]) -> Vec<f64>;
}

/// A basis as plain data, for sending to another process.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) enum SerializedBasis {
    Polynomials { axes: Vec<usize>, degree: usize },
    Network(Network),
}

impl SerializedBasis {
    pub fn into_basis(self) -> Arc<dyn Basis> {
        match self {
            Self::Polynomials { axes, degree } => Arc::new(LegendreBasis::new(axes, degree)),
            Self::Network(network) => Arc::new(network),
        }
    }
}
