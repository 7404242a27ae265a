//! Jacobian assembly in tiles of rows. The normal equations are accumulated tile by tile, so `A` is never stored.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, ColRef, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::simd::LANES;
use super::{as_contiguous_slice, dispatch_simd, lock_storage};
use crate::backend::{BatchedJacobian, JacobianTerm};

/// Small enough for a tile to stay in cache, and large enough for an efficient symmetric product.
const TARGET_TILE_ROWS: usize = 192;

/// The rows of one residual at a range of points.
struct RowTile<'a> {
    residual: usize,
    points: Range<usize>,
    terms: &'a [JacobianTerm],
    /// The coefficients of the whole block: `[tasks, channel_count, block_point_count]`.
    coefficients: &'a [f64],
    channel_count: usize,
    block_point_count: usize,
}

/// A [`BatchedJacobian`] with its tensors borrowed as slices, and its rows partitioned into tiles.
pub(super) struct TiledJacobian<'a> {
    table: &'a [f64],
    feature_count: usize,
    column_count: usize,
    /// In row order.
    tiles: Vec<RowTile<'a>>,
}

pub(super) struct NormalEquations {
    /// The lower triangle of `AᵀA`.
    pub gram: Mat<f64>,
    /// `Aᵀb`.
    pub rhs: Mat<f64>,
}

pub(in crate::backend) fn assemble_jacobian(jacobian: &BatchedJacobian) -> Result<Tensor> {
    let row_count = jacobian.row_count();
    let augmented_column_count = jacobian.column_count() + 1;
    let shape = [jacobian.task_count(), augmented_column_count, row_count];
    let mut values = vec![0.0; shape.iter().product()];
    with_tiles(jacobian, |tiled| {
        values.par_chunks_mut(augmented_column_count * row_count).enumerate().for_each(|(task, task_values)| {
            let matrix = MatMut::from_column_major_slice_mut(task_values, row_count, augmented_column_count);
            tiled.write_augmented_matrix(task, matrix);
        });
    })?;
    Tensor::from_vec(values, &shape, &Device::Cpu)
}

/// Calls `operation` while the storage of the Jacobian's tensors is locked.
pub(super) fn with_tiles<R>(jacobian: &BatchedJacobian, operation: impl FnOnce(&TiledJacobian) -> R) -> Result<R> {
    let block_storages: Vec<_> = jacobian.blocks.iter().map(|(_, coefficients)| lock_storage(coefficients)).collect();
    let table_storage = lock_storage(jacobian.table);
    let mut tiles = Vec::new();
    for (&(pattern, tensor), storage) in jacobian.blocks.iter().zip(&block_storages) {
        let coefficients = as_contiguous_slice(tensor, storage)?;
        let channel_count = tensor.dims()[1];
        let block_point_count = pattern.point_count;
        let tile_count = block_point_count.div_ceil(TARGET_TILE_ROWS);
        let tile_rows = block_point_count.div_ceil(tile_count).next_multiple_of(LANES);
        for (residual, terms) in pattern.terms_by_residual.iter().enumerate() {
            for start in (0..block_point_count).step_by(tile_rows) {
                let points = start..block_point_count.min(start + tile_rows);
                tiles.push(RowTile { residual, points, terms, coefficients, channel_count, block_point_count });
            }
        }
    }
    Ok(operation(&TiledJacobian {
        table: as_contiguous_slice(jacobian.table, &table_storage)?,
        feature_count: jacobian.feature_count(),
        column_count: jacobian.column_count(),
        tiles,
    }))
}

impl RowTile<'_> {
    fn channel(&self, task: usize, channel: usize) -> &[f64] {
        &self.coefficients[(task * self.channel_count + channel) * self.block_point_count..][self.points.clone()]
    }

    fn rhs(&self, task: usize) -> &[f64] {
        self.channel(task, self.residual)
    }

    fn terms_by_component(&self) -> impl Iterator<Item = &[JacobianTerm]> {
        self.terms.chunk_by(|a, b| a.component == b.component)
    }

    fn has_nonzero_entries(&self, task: usize) -> bool {
        self.terms.iter().any(|term| self.channel(task, term.channel).iter().any(|&coefficient| coefficient != 0.0))
    }
}

impl TiledJacobian<'_> {
    /// Writes `[A | b]` into a zeroed `matrix`.
    fn write_augmented_matrix(&self, task: usize, mut matrix: MatMut<f64>) {
        let mut first_row = 0;
        for tile in &self.tiles {
            let mut tile_rows = matrix.as_mut().subrows_mut(first_row, tile.points.len());
            self.write_tile(tile, task, tile_rows.as_mut());
            tile_rows.col_mut(self.column_count).copy_from(ColRef::from_slice(tile.rhs(task)));
            first_row += tile.points.len();
        }
    }

    /// Writes a tile's rows of `A`. The columns of components for which it has no terms are left unchanged.
    fn write_tile(&self, tile: &RowTile, task: usize, mut output: MatMut<f64>) {
        for terms in tile.terms_by_component() {
            let coefficients: Vec<_> = terms.iter().map(|term| tile.channel(task, term.channel)).collect();
            let first_column = terms[0].component * self.feature_count;
            let columns = output.as_mut().subcols_mut(first_column, self.feature_count).col_iter_mut();
            let feature_tables = self.table.chunks(self.table.len() / self.feature_count);
            dispatch_simd(
                #[inline(always)]
                || {
                    for (column, table) in columns.zip(feature_tables) {
                        let column = column.try_as_col_major_mut().expect("the output is column-major").as_slice_mut();
                        let term = |k: usize| [coefficients[k], &table[terms[k].offset + tile.points.start..]];
                        // The first four terms are summed in one pass over the column.
                        match terms.len() {
                            1 => sum_products::<1, false>(column, [term(0)]),
                            2 => sum_products::<2, false>(column, [term(0), term(1)]),
                            3 => sum_products::<3, false>(column, [term(0), term(1), term(2)]),
                            _ => sum_products::<4, false>(column, [term(0), term(1), term(2), term(3)]),
                        }
                        for k in 4..terms.len() {
                            sum_products::<1, true>(column, [term(k)]);
                        }
                    }
                },
            );
        }
    }

    /// One worker's contribution to the normal equations of `task`: that of every `worker_count`th nonzero tile.
    pub fn accumulate_normal_equations(&self, task: usize, worker: usize, worker_count: usize) -> NormalEquations {
        const FULL: BlockStructure = BlockStructure::Rectangular;
        let width = self.feature_count;
        let mut gram = Mat::zeros(self.column_count, self.column_count);
        let mut rhs = Mat::zeros(self.column_count, 1);
        let mut buffer = Mat::zeros(TARGET_TILE_ROWS + LANES, self.column_count);
        let nonzero_tiles = self.tiles.iter().filter(|tile| tile.has_nonzero_entries(task));
        for tile in nonzero_tiles.skip(worker).step_by(worker_count) {
            let row_count = tile.points.len();
            self.write_tile(tile, task, buffer.subrows_mut(0, row_count));
            let b = MatRef::from_column_major_slice(tile.rhs(task), row_count, 1);
            let component_offsets = || tile.terms_by_component().map(|terms| terms[0].component * width);
            for row_offset in component_offsets() {
                let left = buffer.submatrix(0, row_offset, row_count, width).transpose();
                matmul(rhs.subrows_mut(row_offset, width), Accum::Add, left, b, 1.0, Par::Seq);
                for column_offset in component_offsets().filter(|&offset| offset <= row_offset) {
                    let right = buffer.submatrix(0, column_offset, row_count, width);
                    let structure = if column_offset == row_offset { BlockStructure::TriangularLower } else { FULL };
                    let gram_block = gram.submatrix_mut(row_offset, column_offset, width, width);
                    triangular::matmul(gram_block, structure, Accum::Add, left, FULL, right, FULL, 1.0, Par::Seq);
                }
            }
        }
        NormalEquations { gram, rhs }
    }
}

/// Sets `output` to the sum of the pairs' elementwise products, or adds that sum to it if `ACCUMULATE`.
#[inline(always)]
fn sum_products<const N: usize, const ACCUMULATE: bool>(output: &mut [f64], mut pairs: [[&[f64]; 2]; N]) {
    // Equal lengths let the compiler remove the bounds checks.
    for factor in pairs.as_flattened_mut() {
        *factor = &factor[..output.len()];
    }
    for (point, entry) in output.iter_mut().enumerate() {
        let mut sum = if ACCUMULATE { *entry } else { 0.0 };
        for [a, b] in pairs {
            sum += a[point] * b[point];
        }
        *entry = sum;
    }
}
