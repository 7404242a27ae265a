//! Cholesky factorization through cuSOLVER. The matrices are symmetric and stored in full, so row-major and
//! column-major order coincide.

use candle_core::{DType, Result, Tensor, bail};
use cudarc::cusolver::sys::cublasFillMode_t::CUBLAS_FILL_MODE_LOWER as LOWER;
use cudarc::cusolver::sys::{
    cusolverDnDpotrf, cusolverDnDpotrf_bufferSize, cusolverDnDpotrfBatched, cusolverDnDpotrs, cusolverDnDpotrsBatched,
    cusolverStatus_t,
};

use super::gpu::{Gpu, max_batch_size};
use super::stream::StreamContext;
use super::{device_address, lock, to_c_int};
use crate::backend::operations::MatrixBatch;
use crate::backend::{BatchedJacobian, Cholesky, matmul};

pub(crate) struct CholeskyFactors {
    /// `[tasks, n, n]`.
    factors: Tensor,
    /// Raw storage for a pointer to each task's factor.
    factor_pointers: Tensor,
    /// Raw storage for one `int` per task, which is nonzero if its factorization failed.
    statuses: Tensor,
}

pub(in crate::backend) fn factor_normal_equations(
    jacobian: &BatchedJacobian,
    ridges: &Tensor,
    _parallelize_single_task: bool,
) -> Result<(Cholesky, Tensor)> {
    let task_count = jacobian.task_count();
    let column_count = jacobian.column_count();
    let bytes_per_task = size_of::<f64>() * (column_count + 1) * jacobian.row_count();
    let batch_size = max_batch_size(jacobian.table.device(), bytes_per_task);
    let mut gram_batches = Vec::new();
    let mut rhs_batches = Vec::new();
    for first_task in (0..task_count).step_by(batch_size) {
        let augmented = assemble_task_range(jacobian, first_task, batch_size.min(task_count - first_task))?;
        let a_transposed = augmented.narrow(1, 0, column_count)?;
        let b_transposed = augmented.narrow(1, column_count, 1)?;
        let a = a_transposed.t()?;
        // cuBLAS has no batched symmetric product, so this computes both triangles.
        gram_batches.push(matmul(&a_transposed, &a)?);
        rhs_batches.push(matmul(&b_transposed, &a)?);
    }
    Ok((factor_matrices(&Tensor::cat(&gram_batches, 0)?, ridges)?, Tensor::cat(&rhs_batches, 0)?))
}

/// [`BatchedJacobian::to_dense`] for `task_count` tasks, starting at `first_task`.
fn assemble_task_range(jacobian: &BatchedJacobian, first_task: usize, task_count: usize) -> Result<Tensor> {
    let mut narrowed_blocks = Vec::new();
    for &(pattern, coefficients) in &jacobian.blocks {
        narrowed_blocks.push((pattern, coefficients.narrow(0, first_task, task_count)?));
    }
    let blocks = narrowed_blocks.iter().map(|(pattern, coefficients)| (*pattern, coefficients)).collect();
    BatchedJacobian { blocks, ..*jacobian }.to_dense()
}

pub(in crate::backend) fn factor_matrices(matrices: &Tensor, ridges: &Tensor) -> Result<Cholesky> {
    let batch = MatrixBatch::new(matrices)?;
    let task_count = batch.matrix_count;
    let n = batch.row_count;
    if ridges.dims() != [task_count, 1, 1] || batch.column_count != n {
        bail!("cannot factor matrices of shape {:?} with ridges of shape {:?}", matrices.shape(), ridges.shape());
    }
    let gpu = Gpu::from_device(matrices.device())?;
    let stream = gpu.current_stream();
    let cholesky = CholeskyFactors {
        factors: stream.allocate_uninitialized([task_count, n, n], DType::F64)?,
        factor_pointers: stream.allocate_uninitialized([task_count, 1, 1], DType::F64)?,
        statuses: stream.allocate_uninitialized([task_count, 1, 1], DType::F64)?,
    };
    let arguments = [
        device_address(matrices)?,
        batch.batch_stride,
        batch.leading_dimension,
        device_address(ridges)?,
        ridges.stride()[0],
        device_address(&cholesky.factors)?,
        device_address(&cholesky.factor_pointers)?,
        task_count,
        n,
    ];
    // SAFETY: the arguments match `kernels.cu`.
    unsafe { stream.launch(&gpu.load_builtin_kernel("add_ridge")?, task_count * n * n, &arguments) }?;
    cholesky.factor_in_place(stream)?;
    Ok(Cholesky::Cuda(cholesky))
}

impl CholeskyFactors {
    fn factor_in_place(&self, stream: &StreamContext) -> Result<()> {
        let (task_count, n, _) = self.factors.dims3()?;
        let n = to_c_int(n)?;
        let statuses = device_address(&self.statuses)? as *mut i32;
        let solver = lock(&stream.solver);
        if task_count != 1 {
            let pointers = device_address(&self.factor_pointers)? as *mut *mut f64;
            let task_count = to_c_int(task_count)?;
            // SAFETY: there is one pointer to an n × n matrix, and one status, per task.
            return check_status(unsafe {
                cusolverDnDpotrfBatched(solver.cu(), LOWER, n, pointers, n, statuses, task_count)
            });
        }
        let matrix = device_address(&self.factors)? as *mut f64;
        let mut workspace_length = 0;
        // SAFETY: the matrix is n × n, and the workspace has the length that cuSOLVER requests.
        unsafe {
            check_status(cusolverDnDpotrf_bufferSize(solver.cu(), LOWER, n, matrix, n, &mut workspace_length))?;
            let workspace = stream.allocate_uninitialized([1, 1, workspace_length.max(1) as usize], DType::F64)?;
            let workspace_pointer = device_address(&workspace)? as *mut f64;
            check_status(cusolverDnDpotrf(
                solver.cu(),
                LOWER,
                n,
                matrix,
                n,
                workspace_pointer,
                workspace_length,
                statuses,
            ))
        }
    }

    pub fn solve(&self, rhs: &Tensor) -> Result<Tensor> {
        let (task_count, n, _) = self.factors.dims3()?;
        if rhs.dims() != [task_count, 1, n] || !rhs.is_contiguous() {
            bail!("expected a contiguous right-hand side of shape {:?}, got {:?}", [task_count, 1, n], rhs.layout());
        }
        let gpu = Gpu::from_device(rhs.device())?;
        let stream = gpu.current_stream();
        let solutions = stream.allocate_uninitialized([task_count, 1, n], DType::F64)?;
        let solutions_address = device_address(&solutions)?;
        // Raw storage for a pointer to each solution, followed by the status that cuSOLVER writes.
        let scratch = stream.allocate_uninitialized([task_count + 1, 1, 1], DType::F64)?;
        let pointers_address = device_address(&scratch)?;
        let status = (pointers_address + task_count * size_of::<usize>()) as *mut i32;
        let copy_arguments = [device_address(rhs)?, solutions_address, pointers_address, task_count, n];
        let mark_arguments = [solutions_address, device_address(&self.statuses)?, task_count, n];
        let order = to_c_int(n)?;
        let solver = lock(&stream.solver);
        // SAFETY: the kernels' arguments match `kernels.cu`, and every buffer has the size that cuSOLVER requires.
        unsafe {
            stream.launch(&gpu.load_builtin_kernel("copy_vectors")?, task_count * n, &copy_arguments)?;
            check_status(if task_count == 1 {
                let factor = device_address(&self.factors)? as *const f64;
                cusolverDnDpotrs(solver.cu(), LOWER, order, 1, factor, order, solutions_address as _, order, status)
            } else {
                cusolverDnDpotrsBatched(
                    solver.cu(),
                    LOWER,
                    order,
                    1,
                    device_address(&self.factor_pointers)? as _,
                    order,
                    pointers_address as _,
                    order,
                    status,
                    to_c_int(task_count)?,
                )
            })?;
            stream.launch(&gpu.load_builtin_kernel("mark_failures")?, task_count * n, &mark_arguments)?;
        }
        Ok(solutions)
    }
}

fn check_status(status: cusolverStatus_t) -> Result<()> {
    status.result().map_err(candle_core::Error::wrap)
}
