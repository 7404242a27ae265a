//! Batched matrix products, reductions and elementwise sums.

use candle_core::{Result, Tensor, bail};

use super::{dispatch, map};

/// Each task's matrix product. Either operand may be a transposed or narrowed view.
pub(crate) fn matmul(lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
    let lhs = MatrixBatch::new(lhs)?;
    let rhs = MatrixBatch::new(rhs)?;
    let task_count = lhs.matrix_count.max(rhs.matrix_count);
    let is_broadcastable = [lhs.matrix_count, rhs.matrix_count].iter().all(|&count| count == 1 || count == task_count);
    if lhs.column_count != rhs.row_count || !is_broadcastable {
        bail!("cannot multiply shapes {:?} and {:?}", lhs.tensor.shape(), rhs.tensor.shape());
    }
    dispatch!(lhs.tensor, matmul(&lhs, &rhs, task_count))
}

/// The sums along the last dimension of a contiguous `f64` tensor.
pub(crate) fn sum_over_points(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.is_contiguous() {
        bail!("`sum_over_points` needs a contiguous tensor, got layout {:?}", tensor.layout());
    }
    dispatch!(tensor, sum_over_points(tensor))
}

/// The dot product over channels, at each point.
pub(crate) fn dot_per_point(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    map([a, b], |[a, b]| vec![a.iter().zip(b).map(|(&a, &b)| a * b).sum()])
}

/// Each task's dot product, over channels and points.
pub(crate) fn dot(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    sum_over_points(&dot_per_point(a, b)?)
}

/// The sum of two contiguous tensors of the same shape.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // With one channel, a single traced map serves every shape.
    let to_single_channel = |tensor: &Tensor| tensor.reshape(((), 1, a.dims()[2]));
    map([&to_single_channel(a)?, &to_single_channel(b)?], |[a, b]| vec![a[0] + b[0]])?.reshape(a.shape())
}

/// A tensor as a strided batch of matrices, in the terms of BLAS.
pub(super) struct MatrixBatch<'a> {
    pub tensor: &'a Tensor,
    pub matrix_count: usize,
    pub row_count: usize,
    pub column_count: usize,
    /// The stride between matrices, or zero if there is only one.
    pub batch_stride: usize,
    pub is_row_major: bool,
    /// The stride between rows if row-major, otherwise between columns.
    pub leading_dimension: usize,
}

impl<'a> MatrixBatch<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let (matrix_count, row_count, column_count) = tensor.dims3()?;
        let batch_stride = if matrix_count == 1 { 0 } else { tensor.stride()[0] };
        let row_stride = tensor.stride()[1];
        let column_stride = tensor.stride()[2];
        let has_contiguous_rows = column_stride == 1 || column_count == 1;
        let has_contiguous_columns = row_stride == 1 || row_count == 1;
        let (is_row_major, leading_dimension) = if has_contiguous_rows && row_count == 1 {
            (true, column_count)
        } else if has_contiguous_rows && row_stride >= column_count {
            (true, row_stride)
        } else if has_contiguous_columns && column_stride >= row_count {
            (false, column_stride)
        } else {
            bail!("layout {:?} is neither row-major nor column-major", tensor.layout());
        };
        Ok(Self { tensor, matrix_count, row_count, column_count, batch_stride, is_row_major, leading_dimension })
    }
}
