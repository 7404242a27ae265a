//! The input encoding of a point: its coordinates, each coordinate warped, its side of each split, and its position
//! relative to each singularity.
//!
//! A sine network needs many layers and much training to resolve a front whose width is a thousandth of the domain. In
//! a coordinate that is stretched there, the front is wide.

use candle_core::{DType, Device, Result, Tensor};
use raphson_dsl::{MultiIndex, Point, jets};
use serde::{Deserialize, Serialize};

use super::singularity::Singularity;
use super::warp::Warp;
use crate::backend::upload;

/// A network's inputs, in order: the coordinates, the `warps`, and the inputs of the `singularities`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Encoding {
    pub axis_count: usize,
    /// One for each axis, followed by a [jump](Warp::jump) for each split.
    pub warps: Vec<Warp>,
    pub singularities: Vec<Singularity>,
}

/// A network's inputs and their derivatives at some points, on a device.
#[derive(Clone)]
pub(crate) struct EncodedPoints {
    /// The derivatives that are propagated, sorted.
    pub jet: Vec<MultiIndex>,
    /// `[1, inputs, derivatives × points]`.
    pub inputs: Tensor,
    /// `[1, 1, points]`.
    pub ones: Tensor,
}

impl EncodedPoints {
    /// `values` is `[inputs, derivatives, points]` in row-major order.
    pub fn new(
        jet: Vec<MultiIndex>,
        values: Vec<f64>,
        point_count: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let values_per_input = jet.len() * point_count;
        let shape = [1, values.len() / values_per_input, values_per_input];
        let ones = upload(vec![1.0; point_count], [1, 1, point_count], dtype, device)?;
        Ok(Self { jet, inputs: upload(values, shape, dtype, device)?, ones })
    }

    pub fn point_count(&self) -> usize {
        self.ones.dims()[2]
    }
}

impl Encoding {
    pub fn input_count(&self) -> usize {
        self.axis_count + self.warps.len() + self.singularities.iter().map(Singularity::input_count).sum::<usize>()
    }

    /// Encodes `points` with the requested `derivatives` and all those of lower order.
    pub fn encode(
        &self,
        points: &[Point],
        derivatives: &[MultiIndex],
        dtype: DType,
        device: &Device,
    ) -> Result<EncodedPoints> {
        let jet = jets::closure(derivatives);
        let coordinates: Vec<Vec<f64>> =
            (0..self.axis_count).map(|axis| points.iter().map(|point| point[axis]).collect()).collect();
        let mut values = Vec::new();
        for (axis, positions) in coordinates.iter().enumerate() {
            for orders in &jet {
                match get_order_along(orders, axis) {
                    Some(0) => values.extend(positions),
                    Some(1) => values.resize(values.len() + points.len(), 1.0),
                    _ => values.resize(values.len() + points.len(), 0.0),
                }
            }
        }
        for warp in &self.warps {
            for orders in &jet {
                match get_order_along(orders, warp.axis) {
                    Some(order) => values.extend(warp.evaluate_derivative(order, &coordinates[warp.axis])),
                    None => values.resize(values.len() + points.len(), 0.0),
                }
            }
        }
        for singularity in &self.singularities {
            values.extend(singularity.evaluate_inputs(&coordinates, &jet));
        }
        EncodedPoints::new(jet, values, points.len(), dtype, device)
    }
}

/// The order of a derivative along `axis`, or `None` if it also differentiates along another axis.
fn get_order_along(orders: &MultiIndex, axis: usize) -> Option<u8> {
    let order = orders.0[axis];
    if orders.total() > order.into() { None } else { Some(order) }
}
