//! A Gauss-Newton step by conjugate gradients on `(AᵀA + λI)δ = Aᵀb − λw`, preconditioned with an earlier factorization.
//!
//! An iteration reads the feature table twice, which for a system of fields costs far less than forming `AᵀA`.

use candle_core::{Result, Tensor};

use super::least_squares::Iterate;
use crate::assembly::{BatchSystem, ConstraintKernels};
use crate::backend::{Cholesky, download, matmul};
use crate::linalg::conjugate_gradients::{
    ConjugateGradientOptions, OperatorOutput, add_scaled, solve_conjugate_gradients, subtract_scaled,
};

pub(super) struct NormalEquations<'a> {
    pub system: &'a BatchSystem,
    pub table: &'a Tensor,
    /// Each constraint's right side `b` and Jacobian entries.
    pub linearized: &'a [Tensor],
    /// Each task's `λ`, which is NaN for an inactive task.
    pub ridges: &'a Tensor,
}

impl NormalEquations<'_> {
    /// The step from `coefficients`, or `None` if the Jacobian has changed too much since `preconditioner` was factored.
    pub fn solve(
        &self,
        coefficients: &Tensor,
        preconditioner: &Cholesky,
        options: &ConjugateGradientOptions,
    ) -> Result<Option<Iterate>> {
        let projected = self.multiply_transposed(|_, linearized| Ok(linearized.clone()))?;
        let right_side = subtract_scaled(&projected, self.ridges, coefficients)?;
        let is_active: Vec<_> = download(self.ridges)?.iter().map(|ridge| !ridge.is_nan()).collect();
        let solution = solve_conjugate_gradients(
            |direction| self.apply_operator(direction),
            |residual| preconditioner.solve(residual),
            right_side,
            &is_active,
            options,
        )?;
        Ok(solution.map(|solution| Iterate { coefficients: solution.vector, jets: solution.intermediate }))
    }

    /// `(AᵀA + λI)·direction`, and the jets of `direction`.
    fn apply_operator(&self, direction: &Tensor) -> Result<OperatorOutput> {
        let jets = self.system.jets(self.table, direction)?;
        let product = self.multiply_transposed(|constraint, linearized| constraint.multiply(linearized, &jets))?;
        Ok(OperatorOutput { product: add_scaled(&product, self.ridges, direction)?, intermediate: jets })
    }

    /// `Aᵀv`, where `compute_rows` gives each constraint's rows of `v` from its linearization.
    fn multiply_transposed(
        &self,
        compute_rows: impl Fn(&ConstraintKernels, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let assembler = &self.system.assembler;
        let [task_count, channel_count, _] = assembler.jet_shape(self.system.task_count());
        let mut jets = Vec::new();
        for (constraint, linearized) in assembler.constraints.iter().zip(self.linearized) {
            let rows = compute_rows(constraint, linearized)?;
            jets.extend(constraint.multiply_transposed(linearized, &rows, channel_count)?);
        }
        let by_component = Tensor::cat(&jets, 2)?.reshape((1, (), self.table.dims()[2]))?;
        matmul(&by_component, &self.table.t()?)?.reshape((task_count, 1, ()))
    }
}
