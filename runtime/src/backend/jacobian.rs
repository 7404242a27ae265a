//! Jacobians of a batch of tasks, as linear combinations of tabulated features.

use candle_core::{Result, Tensor};

use super::dispatch;

/// One term of a residual's Jacobian. At `point`, it adds `coefficients[channel][point] * table[feature][offset + point]`
/// to the column of `feature` in `component`.
#[derive(Clone, Copy)]
pub(crate) struct JacobianTerm {
    pub component: usize,
    pub channel: usize,
    pub offset: usize,
}

/// The structure of the Jacobian's rows at one set of points. Rows are ordered by residual, then by point.
pub(crate) struct JacobianPattern {
    pub(super) point_count: usize,
    /// Each residual's terms, sorted by component.
    pub(super) terms_by_residual: Vec<Vec<JacobianTerm>>,
    #[cfg(feature = "cuda")]
    pub(super) compiled: super::cuda::KernelCache,
}

impl JacobianPattern {
    pub fn new(point_count: usize, mut terms_by_residual: Vec<Vec<JacobianTerm>>) -> Self {
        for terms in &mut terms_by_residual {
            terms.sort_by_key(|term| term.component);
        }
        Self {
            point_count,
            terms_by_residual,
            #[cfg(feature = "cuda")]
            compiled: Default::default(),
        }
    }

    pub(super) fn row_count(&self) -> usize {
        self.point_count * self.terms_by_residual.len()
    }
}

/// Each task's linear system `A·w = b`. `A` has one column per component and feature.
pub(crate) struct BatchedJacobian<'a> {
    /// The features' values: `[1, features, derivatives and points]`.
    pub table: &'a Tensor,
    pub component_count: usize,
    /// Row blocks: a pattern and its contiguous coefficients, `[tasks, channels, points]`. Channel `k` holds `b` for
    /// residual `k`.
    pub blocks: Vec<(&'a JacobianPattern, &'a Tensor)>,
}

impl BatchedJacobian<'_> {
    pub fn task_count(&self) -> usize {
        let (_, coefficients) = self.blocks[0];
        coefficients.dims()[0]
    }

    pub fn row_count(&self) -> usize {
        self.blocks.iter().map(|(pattern, _)| pattern.row_count()).sum()
    }

    pub fn column_count(&self) -> usize {
        self.component_count * self.feature_count()
    }

    pub(super) fn feature_count(&self) -> usize {
        self.table.dims()[1]
    }

    /// The transpose of the augmented matrix `[A | b]`: `[tasks, columns + 1, rows]`.
    pub fn to_dense(&self) -> Result<Tensor> {
        dispatch!(self.table, assemble_jacobian(self))
    }
}
