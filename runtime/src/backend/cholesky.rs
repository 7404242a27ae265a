//! Batched Cholesky factorization with a ridge.

use candle_core::{Result, Tensor};

use super::{BatchedJacobian, cpu, dispatch};

/// Each task's factor of `M + ridge·I`, for a symmetric `M`.
pub(crate) enum Cholesky {
    Cpu(cpu::CholeskyFactors),
    #[cfg(feature = "cuda")]
    Cuda(super::cuda::CholeskyFactors),
}

impl Cholesky {
    /// Returns the factors for `M = AᵀA`, and `Aᵀb` as `[tasks, 1, columns]`. A device may skip a task whose ridge is NaN.
    ///
    /// With `parallelize_single_task`, a batch of one task is split among threads, so its rounding depends on the
    /// thread count.
    pub fn factor_normal_equations(
        jacobian: &BatchedJacobian,
        ridges: &Tensor,
        parallelize_single_task: bool,
    ) -> Result<(Self, Tensor)> {
        dispatch!(jacobian.table, factor_normal_equations(jacobian, ridges, parallelize_single_task))
    }

    pub fn factor(matrices: &Tensor, ridges: &Tensor) -> Result<Self> {
        dispatch!(matrices, factor_matrices(matrices, ridges))
    }

    /// Solves for a contiguous `rhs` of shape `[tasks, 1, columns]`. A task whose factorization failed gets NaN.
    pub fn solve(&self, rhs: &Tensor) -> Result<Tensor> {
        match self {
            Self::Cpu(factors) => factors.solve(rhs),
            #[cfg(feature = "cuda")]
            Self::Cuda(factors) => factors.solve(rhs),
        }
    }
}
