//! The CPU backend: faer for matrix products, rayon for threads, and the widest SIMD that the processor supports.
//!
//! Work is partitioned by its shape alone, so results do not depend on the thread count.

mod cholesky;
mod interpreter;
mod jacobian;
mod kernel;
mod map;
mod math;
mod operations;
mod simd;

use candle_core::{CpuStorage, Result, Storage, StorageRef, Tensor, bail};
pub(crate) use cholesky::CholeskyFactors;
pub(super) use cholesky::{factor_matrices, factor_normal_equations};
pub(super) use jacobian::assemble_jacobian;
pub(crate) use kernel::{Column, Kernel};
pub use kernel::{Generated, Input, Job, run};
pub(super) use map::run_map;
pub(super) use operations::{matmul, sum_over_points};
pub(crate) use simd::{LANES, dispatch_simd, flatten_lanes, flatten_lanes_mut, tanh_all};
pub use simd::{Real, erf, less, less_eq, sech, select, sign};

fn as_cpu_storage<'a>(storage: &'a StorageRef) -> Result<&'a CpuStorage> {
    match &**storage {
        Storage::Cpu(storage) => Ok(storage),
        _ => bail!("a kernel's operands are on different devices"),
    }
}

/// The elements of a contiguous `f64` tensor, borrowed from its locked `storage`.
fn as_contiguous_slice<'a>(tensor: &Tensor, storage: &'a StorageRef) -> Result<&'a [f64]> {
    Ok(&as_cpu_storage(storage)?.as_slice()?[tensor.layout().start_offset()..][..tensor.elem_count()])
}

fn lock_storage(tensor: &Tensor) -> StorageRef<'_> {
    let (storage, _) = tensor.storage_and_layout();
    storage
}
