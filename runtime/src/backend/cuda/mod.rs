//! The CUDA backend: generated kernels through NVRTC, products through cuBLAS, and factorizations through cuSOLVER.
//!
//! Each GPU has one stream for all work, and a second on which graphs are captured.

mod cholesky;
mod compile;
mod gpu;
mod graph;
mod jacobian;
mod map;
mod operations;
mod stream;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::cuda::CudaStorageSlice;
use candle_core::{Result, Storage, Tensor, bail};
pub(crate) use cholesky::CholeskyFactors;
pub(super) use cholesky::{factor_matrices, factor_normal_equations};
pub(super) use compile::KernelCache;
use cudarc::driver::DevicePtr;
pub(super) use gpu::{max_batch_size, open_device};
pub(super) use graph::CudaGraphCache;
pub(super) use jacobian::assemble_jacobian;
pub(super) use map::run_map;
pub(super) use operations::{matmul, sum_over_points};

/// Locks `mutex`, ignoring poisoning.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address of a tensor's first element. Memory is freed in stream order, so the address is valid for any kernel
/// that is launched while the tensor is alive.
fn device_address(tensor: &Tensor) -> Result<usize> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("a kernel's operands are on different devices") };
    let (base_address, _) = match &storage.slice {
        CudaStorageSlice::F64(slice) => slice.device_ptr(slice.stream()),
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()),
        _ => bail!("unsupported dtype {:?}, expected F32 or F64", tensor.dtype()),
    };
    Ok(base_address as usize + layout.start_offset() * tensor.dtype().size_in_bytes())
}

/// Converts a size to the `int` that cuBLAS and cuSOLVER take.
fn to_c_int(size: usize) -> Result<i32> {
    i32::try_from(size).map_err(candle_core::Error::wrap)
}
