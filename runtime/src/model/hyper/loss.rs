//! The physics loss of per-task networks, and its gradient.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use raphson_dsl::{Activation, MAX_AXES, Precision};

use super::tiles::TiledPoints;
use crate::assembly::{BatchAssembler, BatchSystem, RowWeights};
use crate::backend::{download, map_batches};
use crate::error::Result;
use crate::nn::{EncodedPoints, Encoding, Matrices};
use crate::problem::Task;

/// The number of point sets that the steps cycle through, so that a network cannot overfit one of them.
pub(crate) const POINT_SET_COUNT: usize = 16;
/// The length scale of the row scaling, as a fraction of the bounding box. With the size of one cell, the equations would
/// weigh so little relative to the boundary conditions that gradient steps, unlike a direct solve, would ignore them.
const ROW_SCALING_LENGTH: f64 = 0.25;
/// The tensors that a forward and a backward pass hold per layer: sums, outputs, and the adjoint of each.
const TENSORS_PER_LAYER: usize = 4;

/// A loss, and a gradient with respect to a network's layers.
pub(crate) struct LossAndGradient {
    pub loss: f64,
    pub gradient: Matrices,
}

/// The sum of squared scaled residuals on one set of collocation points.
pub(crate) struct PhysicsLoss {
    assembler: Arc<BatchAssembler>,
    tiles: TiledPoints,
    row_weights: Tensor,
}

/// The data type that the `precision` setting selects.
pub(crate) fn get_training_dtype(assembler: &BatchAssembler) -> DType {
    match assembler.problem.program().settings.precision {
        Some(Precision::Double) => DType::F64,
        Some(Precision::Single) | None => DType::F32,
    }
}

/// Applies `evaluate_batch` to `tasks`: one task per thread on the CPU, and as many as fit in memory on a GPU.
///
/// `point_sets` and one task's `layers` determine the memory per task.
pub(crate) fn evaluate_in_batches<T: Sync>(
    point_sets: &[&EncodedPoints],
    tasks: &[T],
    layers: &Matrices,
    evaluate_batch: impl Fn(&[T]) -> Result<Vec<LossAndGradient>> + Sync + Send,
) -> Result<Vec<LossAndGradient>> {
    let bytes_per_unit: usize =
        point_sets.iter().map(|points| points.inputs.dtype().size_in_bytes() * points.inputs.dims()[2]).sum();
    let unit_count: usize = layers.iter().map(|layer| layer.nrows()).sum();
    let bytes_per_task = TENSORS_PER_LAYER * bytes_per_unit * unit_count;
    let batches = map_batches(point_sets[0].inputs.device(), tasks, [bytes_per_task, 1], evaluate_batch)?;
    Ok(batches.into_iter().flatten().collect())
}

impl PhysicsLoss {
    /// Samples new points in the cells of `assembler`. Each `point_set_index` gives different points.
    pub fn new(
        assembler: &BatchAssembler,
        example_task: &Task,
        (encoding, activation): (&Encoding, Activation),
        point_set_index: usize,
        dtype: DType,
    ) -> Result<Self> {
        let mut collocation = assembler.collocation.resample(&example_task.domain()?, 1 + point_set_index);
        collocation.cell_sizes.fill([ROW_SCALING_LENGTH; MAX_AXES]);
        let assembler =
            BatchAssembler::new(&assembler.problem, Arc::new(collocation), &assembler.scales, &assembler.device)?;
        let assembler = Arc::new(assembler);
        let tiles = TiledPoints::new(&assembler, encoding, activation, dtype)?;
        let row_weights = RowWeights::uniform(0.0).upload_per_point(&assembler)?;
        Ok(Self { assembler, tiles, row_weights })
    }

    /// Evaluates each task's network, given by its layers.
    pub fn evaluate(&self, networks: &[(&Task, &Matrices)]) -> Result<Vec<LossAndGradient>> {
        let (_, first_layers) = networks[0];
        evaluate_in_batches(&self.tiles.collect_point_sets(), networks, first_layers, |batch| {
            self.evaluate_batch(batch, &mut Vec::new())
        })
    }

    /// [`Self::evaluate`] for one batch. See [`BatchSystem::loss_and_gradient`] for `row_scales`.
    pub fn evaluate_batch(
        &self,
        batch: &[(&Task, &Matrices)],
        row_scales: &mut Vec<Tensor>,
    ) -> Result<Vec<LossAndGradient>> {
        let (tasks, task_layers): (Vec<_>, Vec<_>) = batch.iter().map(|&(task, layers)| (task.clone(), layers)).unzip();
        let slab_indices = vec![0; tasks.len()];
        let system = BatchSystem::new(&self.assembler, &tasks, &slab_indices, None)?;
        let compute_loss = |jets: &Tensor| system.loss_and_gradient(jets, &self.row_weights, row_scales);
        let (losses, gradients) = self.tiles.compute_gradients(&task_layers, compute_loss)?;
        let results = download(&losses)?.into_iter().zip(gradients);
        Ok(results.map(|(loss, gradient)| LossAndGradient { loss, gradient }).collect())
    }
}
