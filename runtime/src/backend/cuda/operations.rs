//! Matrix products through cuBLAS, and reductions.

use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, Tensor, bail};
use cudarc::cublas::result::{dgemm_strided_batched, sgemm_strided_batched};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};

use super::gpu::Gpu;
use super::{device_address, lock, to_c_int};
use crate::backend::operations::MatrixBatch;

/// The number of threads among which a long sum is split.
const PARTIAL_SUM_COUNT: usize = 64;

pub(in crate::backend) fn matmul(lhs: &MatrixBatch, rhs: &MatrixBatch, task_count: usize) -> Result<Tensor> {
    let dtype = lhs.tensor.dtype();
    if dtype != rhs.tensor.dtype() {
        bail!("cannot multiply dtypes {dtype:?} and {:?}", rhs.tensor.dtype());
    }
    let stream = Gpu::from_device(lhs.tensor.device())?.current_stream();
    let output = stream.allocate_uninitialized([task_count, lhs.row_count, rhs.column_count], dtype)?;
    let operation = |operand: &MatrixBatch| if operand.is_row_major { CUBLAS_OP_N } else { CUBLAS_OP_T };
    let blas = stream.device.cublas_handle();
    let _workspace_guard = lock(&stream.solver);
    // cuBLAS is column-major, so it computes `outputᵀ = rhsᵀ·lhsᵀ`.
    macro_rules! call_gemm {
        ($routine:ident) => {
            $routine(
                *blas.handle(),
                operation(rhs),
                operation(lhs),
                to_c_int(rhs.column_count)?,
                to_c_int(lhs.row_count)?,
                to_c_int(lhs.column_count)?,
                &1.0,
                device_address(rhs.tensor)? as _,
                to_c_int(rhs.leading_dimension)?,
                rhs.batch_stride as i64,
                device_address(lhs.tensor)? as _,
                to_c_int(lhs.leading_dimension)?,
                lhs.batch_stride as i64,
                &0.0,
                device_address(&output)? as _,
                to_c_int(rhs.column_count)?,
                (lhs.row_count * rhs.column_count) as i64,
                to_c_int(task_count)?,
            )
        };
    }
    // SAFETY: the sizes and strides come from the tensors' layouts. With beta zero, the output is not read.
    let status = unsafe {
        match dtype {
            DType::F32 => call_gemm!(sgemm_strided_batched),
            _ => call_gemm!(dgemm_strided_batched),
        }
    };
    status.w()?;
    Ok(output)
}

pub(in crate::backend) fn sum_over_points(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() != DType::F64 {
        bail!("`sum_over_points` needs dtype F64, got {:?}", tensor.dtype());
    }
    let gpu = Gpu::from_device(tensor.device())?;
    let stream = gpu.current_stream();
    let (task_count, channel_count, point_count) = tensor.dims3()?;
    let sums_per_row = if point_count > PARTIAL_SUM_COUNT { PARTIAL_SUM_COUNT } else { 1 };
    let sums = stream.allocate_uninitialized([task_count, channel_count, sums_per_row], DType::F64)?;
    let arguments =
        [device_address(tensor)?, device_address(&sums)?, task_count * channel_count, point_count, sums_per_row];
    // SAFETY: the arguments match `kernels.cu`, and the tensor is contiguous.
    unsafe { stream.launch(&gpu.load_builtin_kernel("partial_sums")?, sums.elem_count(), &arguments) }?;
    if sums_per_row == 1 { Ok(sums) } else { sum_over_points(&sums) }
}
