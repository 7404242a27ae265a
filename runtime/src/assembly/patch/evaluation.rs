//! The residuals and the Jacobian of a residual block at an iterate.

use faer::{Mat, MatMut};
use raphson_dsl::{StateVariable, Var};

use super::block::{AssemblyContext, JacobianBlock, ResidualBlock};
use crate::backend::Column;
use crate::space::{TableTerm, add_table_terms};

/// The values of a [`ResidualBlock`] at one iterate.
#[derive(Clone, Default)]
pub(crate) struct BlockEvaluation {
    point_count: usize,
    /// `[accesses, points]`.
    jets: Vec<f64>,
    /// `[outputs, points]`: the residuals, then the Jacobian entries.
    outputs: Vec<f64>,
}

impl BlockEvaluation {
    /// The values of the variable with this index into [`ResidualBlock::accesses`].
    pub fn jet(&self, access: usize) -> &[f64] {
        &self.jets[access * self.point_count..][..self.point_count]
    }

    pub fn residual(&self, index: usize) -> &[f64] {
        self.output(index)
    }

    fn output(&self, index: usize) -> &[f64] {
        &self.outputs[index * self.point_count..][..self.point_count]
    }
}

impl ResidualBlock<'_> {
    pub fn evaluate(&self, context: &AssemblyContext, coefficients: &[f64]) -> BlockEvaluation {
        let point_count = self.point_count();
        let jets = self.evaluate_jets(context, coefficients);
        let mut outputs = self.kernel.run(point_count, context.domain.inputs, |input| match input {
            Var::Coordinate(axis) => Column::PerPoint(&self.coordinates[axis]),
            Var::Normal(axis) => Column::PerPoint(&self.normals[axis]),
            Var::Param(index) => Column::Constant(context.domain.params[index]),
            Var::State(variable) => {
                let index = self.constraint.variables.binary_search(&variable).unwrap_or_default();
                Column::PerPoint(&jets[index * point_count..][..point_count])
            }
        });
        let (residuals, jacobian) = outputs.split_at_mut(self.constraint.residuals.len() * point_count);
        if context.diffusion_factor != 1.0 && self.constraint.is_equations() {
            self.scale_leading_terms(context.diffusion_factor, &jets, residuals, jacobian);
        }
        for (residual, target) in residuals.iter_mut().zip(&self.targets) {
            *residual -= target;
        }
        // A condition may be undefined at the points that its filter excludes.
        for (residual, &weight) in residuals.iter_mut().zip(self.points.quadrature.weights.iter().cycle()) {
            if weight == 0.0 {
                *residual = 0.0;
            }
        }
        // A non-finite entry, such as that of sqrt(u) at zero, is dropped so that Newton's method can continue.
        for entry in jacobian {
            *entry = if entry.is_finite() { *entry } else { 0.0 };
        }
        BlockEvaluation { point_count, jets, outputs }
    }

    /// `[accesses, points]`.
    fn evaluate_jets(&self, context: &AssemblyContext, coefficients: &[f64]) -> Vec<f64> {
        let point_count = self.point_count();
        let variables = &self.constraint.variables;
        let mut jets = vec![0.0; self.accesses.len() * point_count];
        for (index, access) in self.accesses.iter().enumerate() {
            let start = index * point_count;
            // A component's value is copied if it is also one of the constraint's variables.
            if let Some(component) = index.checked_sub(variables.len())
                && let Ok(source) = variables.binary_search(&StateVariable::value(component))
            {
                jets.copy_within(source * point_count..(source + 1) * point_count, start);
                continue;
            }
            let coefficients = match context.previous_slab {
                Some((_, previous_coefficients)) if access.is_previous_slab => previous_coefficients,
                _ => coefficients,
            };
            let values = &mut jets[start..][..point_count];
            let table = &self.tables[access.table];
            table.add_values(values, access.derivative, &coefficients[access.column..], access.factor);
        }
        jets
    }

    /// Multiplies the terms with the highest derivatives, which are linear in them, by `factor`.
    fn scale_leading_terms(&self, factor: f64, jets: &[f64], residuals: &mut [f64], jacobian: &mut [f64]) {
        let point_count = self.point_count();
        for (index, entry) in self.constraint.leading_entries() {
            let residuals = &mut residuals[entry.residual * point_count..][..point_count];
            let entry_values = &mut jacobian[index * point_count..][..point_count];
            let jet = &jets[entry.variable * point_count..][..point_count];
            for point in 0..point_count {
                residuals[point] += (factor - 1.0) * entry_values[point] * jet[point];
                entry_values[point] *= factor;
            }
        }
    }

    /// The values of entry `index` of the constraint's Jacobian.
    pub fn jacobian_entry<'e>(&self, evaluation: &'e BlockEvaluation, index: usize) -> &'e [f64] {
        evaluation.output(self.constraint.residuals.len() + index)
    }

    /// Adds `factor` times the scaled rows of `block` to `target`. `row_scales` is `[residuals, points]`.
    pub(super) fn add_jacobian_block(
        &self,
        block: &JacobianBlock,
        evaluation: &BlockEvaluation,
        row_scales: &[f64],
        factor: f64,
        target: MatMut<f64>,
    ) {
        let row_scales = &row_scales[block.residual * self.point_count()..];
        let mut terms = Vec::with_capacity(block.entries.len());
        for &index in &block.entries {
            let access = &self.accesses[self.constraint.jacobian[index].variable];
            let entry_values = self.jacobian_entry(evaluation, index).iter();
            let point_factors =
                entry_values.zip(row_scales).map(|(value, scale)| factor * (access.factor * value * scale)).collect();
            terms.push(TableTerm { table: &self.tables[access.table], derivative: access.derivative, point_factors });
        }
        if self.row_count == self.point_count() {
            return add_table_terms(target, &terms);
        }
        let mut point_rows = Mat::zeros(self.point_count(), block.width);
        add_table_terms(point_rows.as_mut(), &terms);
        self.add_reduced_rows(point_rows.as_ref(), target);
    }
}
