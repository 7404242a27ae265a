//! The residual at held-out points, which estimates the error, and replaces it when there are no labels.
//!
//! The residual at the collocation points underestimates the error, and would fall whenever a row weight is lowered.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use raphson_dsl::Domain;

use super::output_layer::BatchSolution;
use crate::assembly::{BatchAssembler, BatchSystem, RowWeights};
use crate::backend::download;
use crate::error::Result;
use crate::nn::{EncodedPoints, Encoding};
use crate::problem::Task;

/// The weight of the equations' rows. Row scaling assumes a residual that varies on the scale of a cell, and a smoother
/// one causes a larger error.
const EQUATION_ROW_WEIGHT: f64 = 4.0;

pub(crate) struct HeldOutResidual {
    pub assembler: Arc<BatchAssembler>,
    pub points: EncodedPoints,
    /// `[1, 1, points]`.
    pub row_weights: Tensor,
}

impl HeldOutResidual {
    /// Each `point_set` above zero gives different points. Zero gives the collocation points.
    pub fn new(assembler: &BatchAssembler, domain: &Domain, encoding: &Encoding, point_set: usize) -> Result<Self> {
        let BatchAssembler { problem, scales, device, collocation, .. } = assembler;
        let collocation = Arc::new(collocation.resample(domain, point_set));
        let reference_points = collocation.reference_points();
        let assembler = Arc::new(BatchAssembler::new(problem, collocation, scales, device)?);
        let row_weights = RowWeights { equations: EQUATION_ROW_WEIGHT, ..RowWeights::uniform(0.0) };
        Ok(Self {
            points: encoding.encode(&reference_points, &assembler.jet, DType::F64, device)?,
            row_weights: row_weights.upload_per_point(&assembler)?,
            assembler,
        })
    }

    /// Each task's sum of squared scaled residuals, averaged over the time slabs. `table` has the features.
    pub fn compute_squared_norms(&self, table: &Tensor, tasks: &[Task], solution: &BatchSolution) -> Result<Vec<f64>> {
        let slab_count = solution.coefficients.len();
        let mut means = vec![0.0; tasks.len()];
        let mut previous_jets = None;
        for (slab_index, coefficients) in solution.coefficients.iter().enumerate() {
            let slab_indices = vec![slab_index; tasks.len()];
            let system = BatchSystem::new(&self.assembler, tasks, &slab_indices, previous_jets.as_ref())?;
            let jets = system.jets(table, coefficients)?;
            let (squared_norms, _) = system.loss_and_gradient(&jets, &self.row_weights, &mut Vec::new())?;
            for (mean, squared_norm) in means.iter_mut().zip(download(&squared_norms)?) {
                *mean += squared_norm / slab_count as f64;
            }
            previous_jets = Some(jets);
        }
        Ok(means)
    }
}
