//! Whether a task's solve succeeded.

use crate::nonlinear::{NewtonResult, NewtonStatus};

/// The outcome of one task. A failure is that of its first time slab that failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TaskStatus {
    /// Newton's method succeeded in every slab, or the model takes no Newton steps.
    Solved,
    NewtonFailed {
        slab_index: usize,
        status: NewtonStatus,
        remaining_error: f64,
    },
    /// The iteration leaves out rows whose residuals are not finite, so it can converge without satisfying them.
    ResidualNotFinite {
        slab_index: usize,
    },
}

impl TaskStatus {
    pub(super) fn for_slab(slab_index: usize, result: &NewtonResult, is_residual_finite: bool) -> Self {
        if !is_residual_finite {
            Self::ResidualNotFinite { slab_index }
        } else if result.status.is_success() {
            Self::Solved
        } else {
            Self::NewtonFailed { slab_index, status: result.status, remaining_error: result.remaining_error }
        }
    }
}
