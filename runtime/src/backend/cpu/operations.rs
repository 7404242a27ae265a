//! Matrix products through faer, and reductions.

use candle_core::{DType, Device, Result, Tensor, WithDType};
use faer::reborrow::ReborrowMut;
use faer::traits::ComplexField;
use faer::{Accum, ColRef, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::{as_contiguous_slice, as_cpu_storage, lock_storage};
use crate::backend::operations::MatrixBatch;

/// A product with at most this many multiplications is not split further.
const MAX_MULTIPLICATIONS_PER_JOB: usize = 16_000_000;
/// A narrower product is memory-bound, and costs as much as one of this width.
const MIN_EFFECTIVE_WIDTH: usize = 24;

pub(in crate::backend) fn matmul(lhs: &MatrixBatch, rhs: &MatrixBatch, task_count: usize) -> Result<Tensor> {
    match lhs.tensor.dtype() {
        DType::F32 => multiply_batches::<f32>(lhs, rhs, task_count),
        _ => multiply_batches::<f64>(lhs, rhs, task_count),
    }
}

/// The matrix of `task`, where `storage` is the whole storage of `batch.tensor`.
pub(super) fn view_matrix<'a, T>(storage: &'a [T], batch: &MatrixBatch, task: usize) -> MatRef<'a, T> {
    let values = &storage[batch.tensor.layout().start_offset() + task * batch.batch_stride..];
    let MatrixBatch { row_count, column_count, leading_dimension, .. } = *batch;
    if batch.is_row_major {
        MatRef::from_column_major_slice_with_stride(values, column_count, row_count, leading_dimension).transpose()
    } else {
        MatRef::from_column_major_slice_with_stride(values, row_count, column_count, leading_dimension)
    }
}

fn multiply_batches<T: WithDType + ComplexField>(
    lhs: &MatrixBatch,
    rhs: &MatrixBatch,
    task_count: usize,
) -> Result<Tensor> {
    let lhs_storage = lock_storage(lhs.tensor);
    let rhs_storage = lock_storage(rhs.tensor);
    let lhs_values = as_cpu_storage(&lhs_storage)?.as_slice::<T>()?;
    let rhs_values = as_cpu_storage(&rhs_storage)?.as_slice::<T>()?;
    let output_length = lhs.row_count * rhs.column_count;
    let min_tasks_per_job = MAX_MULTIPLICATIONS_PER_JOB.div_ceil(8 * output_length * lhs.column_count);
    let mut outputs = vec![T::from_f64(0.0); task_count * output_length];
    outputs.par_chunks_mut(output_length).enumerate().with_min_len(min_tasks_per_job).for_each(|(task, output)| {
        // faer is column-major, so it computes `outputᵀ = rhsᵀ·lhsᵀ`.
        multiply_recursively(
            MatMut::from_column_major_slice_mut(output, rhs.column_count, lhs.row_count),
            view_matrix(rhs_values, rhs, task).transpose(),
            view_matrix(lhs_values, lhs, task).transpose(),
        );
    });
    Tensor::from_vec(outputs, (task_count, lhs.row_count, rhs.column_count), &Device::Cpu)
}

/// Halves the longest dimension, in parallel, until each product is a single job.
fn multiply_recursively<T: WithDType + ComplexField>(mut output: MatMut<T>, lhs: MatRef<T>, rhs: MatRef<T>) {
    let row_count = lhs.nrows();
    let inner_length = lhs.ncols();
    let column_count = rhs.ncols();
    let midpoint = |length: usize| (length / 2).next_multiple_of(16);
    let cost = row_count.max(MIN_EFFECTIVE_WIDTH) * inner_length * column_count.max(MIN_EFFECTIVE_WIDTH);
    if cost <= MAX_MULTIPLICATIONS_PER_JOB {
        faer::linalg::matmul::matmul(output, Accum::Replace, lhs, rhs, T::from_f64(1.0), Par::Seq);
    } else if inner_length > 2 * row_count.max(column_count) {
        let (lhs_left, lhs_right) = lhs.split_at_col(midpoint(inner_length));
        let (rhs_top, rhs_bottom) = rhs.split_at_row(midpoint(inner_length));
        let mut second_product = Mat::zeros(row_count, column_count);
        rayon::join(
            || multiply_recursively(output.rb_mut(), lhs_left, rhs_top),
            || multiply_recursively(second_product.as_mut(), lhs_right, rhs_bottom),
        );
        output += second_product;
    } else if row_count >= column_count {
        let (output_top, output_bottom) = output.split_at_row_mut(midpoint(row_count));
        let (lhs_top, lhs_bottom) = lhs.split_at_row(midpoint(row_count));
        rayon::join(
            || multiply_recursively(output_top, lhs_top, rhs),
            || multiply_recursively(output_bottom, lhs_bottom, rhs),
        );
    } else {
        let (output_left, output_right) = output.split_at_col_mut(midpoint(column_count));
        let (rhs_left, rhs_right) = rhs.split_at_col(midpoint(column_count));
        rayon::join(
            || multiply_recursively(output_left, lhs, rhs_left),
            || multiply_recursively(output_right, lhs, rhs_right),
        );
    }
}

pub(in crate::backend) fn sum_over_points(tensor: &Tensor) -> Result<Tensor> {
    let (task_count, channel_count, point_count) = tensor.dims3()?;
    let storage = lock_storage(tensor);
    let sums = as_contiguous_slice(tensor, &storage)?.chunks(point_count).map(|row| ColRef::from_slice(row).sum());
    Tensor::from_vec(sums.collect(), (task_count, channel_count, 1), &Device::Cpu)
}
