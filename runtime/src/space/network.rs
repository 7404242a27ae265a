//! A network's features as a basis.

use candle_core::{DType, Device};
use raphson_dsl::{MultiIndex, Point};

use super::basis::{Basis, SerializedBasis};
use crate::backend::{download, matmul, upload};
use crate::nn::Network;

impl Basis for Network {
    fn len(&self) -> usize {
        self.feature_count()
    }

    fn to_serialized(&self) -> SerializedBasis {
        SerializedBasis::Network(self.clone())
    }

    fn evaluate_combinations(&self, points: &[Point], orders: MultiIndex, coefficients: &[f64]) -> Vec<f64> {
        let evaluate = || {
            let encoded = self.encoding.encode(points, &[orders], DType::F64, &Device::Cpu)?;
            let shape = [1, coefficients.len() / self.len(), self.len()];
            let coefficients = upload(coefficients.to_vec(), shape, DType::F64, &Device::Cpu)?;
            // The jet is sorted, so `orders` comes after the lower derivatives that it is computed from.
            let offset = (encoded.jet.len() - 1) * points.len();
            let table = self.tabulate(&encoded)?.narrow(2, offset, points.len())?;
            download(&matmul(&coefficients, &table)?)
        };
        evaluate().expect("CPU tensor operations fail only on mismatched shapes, and a network's shapes are consistent")
    }
}
