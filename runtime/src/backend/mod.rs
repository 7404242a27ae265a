//! The kernels that differ between the CPU and a GPU. The layers above are written once, in terms of these.
//!
//! Arrays are candle tensors of rank 3, whose first dimension indexes tasks. A first dimension of length 1 is
//! broadcast to every task.
//!
//! | item | operation |
//! |---|---|
//! | [`Map`] | Evaluates a tape at every point |
//! | [`matmul`], [`sum_over_points`] | Batched matrix products and reductions |
//! | [`BatchedJacobian`], [`Cholesky`] | Jacobian assembly, and the factorization of the normal equations |
//! | [`GraphCache`] | Replays a fixed sequence of kernels |

mod cholesky;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod graph;
mod jacobian;
mod map;
mod operations;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use cholesky::Cholesky;
pub(crate) use cpu::{Column, Kernel, LANES, dispatch_simd, flatten_lanes, flatten_lanes_mut, tanh_all};
pub use cpu::{Generated, Input, Job, Real, erf, less, less_eq, run, sech, select, sign};
pub use device::Device;
pub(crate) use device::{compiles_kernels, map_batches, max_tile_size};
pub(crate) use graph::GraphCache;
pub(crate) use jacobian::{BatchedJacobian, JacobianPattern, JacobianTerm};
pub(crate) use map::{InputFunctions, Map, MapCache, map};
pub(crate) use operations::{add, dot, dot_per_point, matmul, sum_over_points};
#[cfg(test)]
pub(crate) use tests::on_each_device;
pub(crate) use transfer::{SerializableTensor, Stored, download, from_matrix, to_matrix, to_shape_and_values, upload};

/// Calls `$function` in the module of the device that holds `$tensor`.
macro_rules! dispatch {
    ($tensor:expr, $function:ident($($argument:expr),*)) => {
        match $tensor.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => $crate::backend::cuda::$function($($argument),*),
            _ => $crate::backend::cpu::$function($($argument),*),
        }
    };
}
use dispatch;
