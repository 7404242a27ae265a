//! The weights of a model's rows. Training learns their logarithms.

use candle_core::{DType, Result, Tensor};
use faer::Mat;
use serde::{Deserialize, Serialize};

use super::assembler::BatchAssembler;
use super::collocation::{Collocation, ConstraintRole};
use crate::backend::upload;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RowWeights {
    pub equations: f64,
    /// The weight of the initial conditions, and of the join to the previous slab.
    pub initial_condition: f64,
    pub ridge: f64,
    /// For each cell, further factors on its equations, its initial conditions and its other conditions. Where the
    /// features cannot resolve a singular corner, a small factor keeps that residual from polluting the rest. The
    /// factors of cells past the end are 1.
    pub cells: Vec<[f64; 3]>,
}

/// A point that has rows, with the indices of its factor in [`RowWeights::cells`].
struct WeightedPoint {
    index: usize,
    cell: usize,
    category: usize,
}

fn list_weighted_points(collocation: &Collocation) -> impl Iterator<Item = WeightedPoint> {
    collocation.groups.iter().flat_map(move |group| {
        let category = match group.role {
            ConstraintRole::Equations => 0,
            ConstraintRole::InitialCondition | ConstraintRole::SlabJoin => 1,
            ConstraintRole::Other => 2,
        };
        group.point_indices().map(move |index| WeightedPoint { index, cell: collocation.cell_indices[index], category })
    })
}

impl RowWeights {
    /// Below this ridge the normal equations are not positive definite in floating point.
    pub const MIN_RIDGE: f64 = 1e-14;

    pub fn uniform(ridge: f64) -> Self {
        Self { equations: 1.0, initial_condition: 1.0, ridge, cells: Vec::new() }
    }

    /// The weight of each point's rows: `[1, 1, points]`.
    pub fn upload_per_point(&self, assembler: &BatchAssembler) -> Result<Tensor> {
        let point_count = assembler.collocation.points.len();
        let category_weights = [self.equations, self.initial_condition, 1.0];
        let mut weights = vec![0.0; point_count];
        for point in list_weighted_points(&assembler.collocation) {
            let cell_factor = self.cells.get(point.cell).map_or(1.0, |factors| factors[point.category]);
            weights[point.index] = category_weights[point.category] * cell_factor;
        }
        upload(weights, [1, 1, point_count], DType::F64, &assembler.device)
    }

    /// The gradient with respect to the logarithms of these weights, from those for the ridge and for each point's
    /// weight.
    ///
    /// Row 0 is `[equations, initial_condition, ridge]`, and row `1 + cell` is that cell's.
    pub fn gradient(
        &self,
        collocation: &Collocation,
        ridge_gradient: f64,
        point_gradients: impl Iterator<Item = f64>,
    ) -> Mat<f64> {
        let mut gradient = Mat::zeros(1 + self.cells.len(), 3);
        for (point, point_gradient) in list_weighted_points(collocation).zip(point_gradients) {
            gradient[(0, point.category)] += point_gradient;
            gradient[(1 + point.cell, point.category)] += point_gradient;
        }
        // The other conditions have the fixed weight 1, so their entry is free for the ridge.
        gradient[(0, 2)] = ridge_gradient;
        gradient
    }

    /// Adds `update`, laid out like [`Self::gradient`], to the logarithms.
    pub fn apply_log_update(&mut self, update: &Mat<f64>) {
        let global_weights = [&mut self.equations, &mut self.initial_condition, &mut self.ridge];
        let weights = global_weights.into_iter().chain(self.cells.as_flattened_mut());
        for (weight, increment) in weights.zip(update.row_iter().flat_map(|row| row.iter())) {
            *weight *= increment.exp();
        }
        self.ridge = self.ridge.max(Self::MIN_RIDGE);
    }
}
