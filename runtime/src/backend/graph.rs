//! Replay of kernel sequences.

use candle_core::{Result, Tensor};

/// Runs kernel sequences that repeat. A GPU captures each as a CUDA graph, and the CPU runs them directly.
#[derive(Default)]
pub(crate) struct GraphCache {
    #[cfg(feature = "cuda")]
    graphs: super::cuda::CudaGraphCache,
}

impl GraphCache {
    /// Returns `launch_kernels(arguments)`, whose intermediate tensors take about `working_bytes`.
    ///
    /// `launch_kernels` may only launch kernels, on its contiguous `f64` arguments and on tensors that outlive `self`.
    /// For one `key` and one set of argument shapes it must always launch the same kernels.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn run(
        &self,
        key: &str,
        working_bytes: usize,
        arguments: &[Tensor],
        launch_kernels: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        #[cfg(feature = "cuda")]
        if arguments[0].device().is_cuda() {
            return self.graphs.run(key, working_bytes, arguments, &launch_kernels);
        }
        launch_kernels(arguments)
    }
}
