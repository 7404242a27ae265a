//! The least-squares system of one time slab, or of a whole steady problem.

use std::collections::HashMap;

use faer::{ColMut, ColRef, MatMut};
use raphson_dsl::{MultiIndex, StateVariable, Support};
use rayon::prelude::*;

use super::block::{AssemblyContext, ResidualBlock};
use super::evaluation::BlockEvaluation;
use crate::linalg::{BlockSparseMatrix, MatrixBlock, MultifrontalQr};
use crate::mesh::CellTree;
use crate::metrics::Moments;

/// The fewest residual blocks per parallel job.
pub(super) const MIN_BLOCKS_PER_JOB: usize = 4;

pub(crate) struct PatchSystem<'a> {
    pub context: AssemblyContext<'a>,
    pub blocks: Vec<ResidualBlock<'a>>,
    pub row_count: usize,
}

/// An iterate, with every residual block evaluated at it.
#[derive(Clone, Default)]
pub(crate) struct SystemState {
    pub coefficients: Vec<f64>,
    pub blocks: Vec<BlockEvaluation>,
}

/// For each residual block, the factors of its rows: `[residuals, points]`.
pub(crate) type RowScales = Vec<Vec<f64>>;

impl<'a> PatchSystem<'a> {
    /// Assigns rows to `blocks`. The blocks of one integral in one slab share their rows, which sums them.
    pub fn new(context: AssemblyContext<'a>, mut blocks: Vec<ResidualBlock<'a>>) -> Self {
        let mut row_count = 0;
        let mut integral_rows = HashMap::new();
        for block in &mut blocks {
            block.first_row = match block.constraint.support {
                Support::Integrand(index) => *integral_rows.entry((index, block.points.slab)).or_insert(row_count),
                _ => row_count,
            };
            row_count = row_count.max(block.first_row + block.row_count * block.constraint.residuals.len());
        }
        Self { context, blocks, row_count }
    }

    pub fn evaluate(&self, coefficients: Vec<f64>) -> SystemState {
        self.evaluate_in(&self.context, coefficients)
    }

    /// [`Self::evaluate`] with other params or initial data, on the same points.
    pub fn evaluate_in(&self, context: &AssemblyContext, coefficients: Vec<f64>) -> SystemState {
        let blocks = self.blocks.par_iter().with_min_len(MIN_BLOCKS_PER_JOB);
        let evaluations = blocks.map(|block| block.evaluate(context, &coefficients)).collect();
        SystemState { coefficients, blocks: evaluations }
    }

    /// Factors the scaled Jacobian at `state`, with one entry of `ridges` per quantity. `None` if it is singular.
    pub fn factor(
        &self,
        tree: &CellTree,
        state: &SystemState,
        row_scales: &RowScales,
        ridges: &[f64],
    ) -> Option<MultifrontalQr> {
        let layout = &self.context.layout;
        let mut matrix_blocks = Vec::new();
        let mut sources = Vec::new();
        for (block_index, block) in self.blocks.iter().enumerate() {
            for jacobian_block in &block.jacobian_blocks {
                matrix_blocks.push(MatrixBlock {
                    leaf: jacobian_block.patch,
                    rows: block.residual_rows(jacobian_block.residual),
                    columns: jacobian_block.column..jacobian_block.column + jacobian_block.width,
                });
                sources.push((block_index, jacobian_block));
            }
        }
        let add_block = |index: usize, factor: f64, target: MatMut<f64>| {
            let (block_index, jacobian_block) = sources[index];
            let evaluation = &state.blocks[block_index];
            let scales = &row_scales[block_index];
            self.blocks[block_index].add_jacobian_block(jacobian_block, evaluation, scales, factor, target);
        };
        let matrix = BlockSparseMatrix {
            column_count: layout.len(),
            private_columns: (0..layout.patch_count).map(|patch| layout.patch_columns(patch)).collect(),
            blocks: matrix_blocks,
            add_block: &add_block,
            ridge: &|column| ridges[layout.quantity(column)],
        };
        MultifrontalQr::factor(&tree.to_elimination_tree(), &matrix)
    }

    pub fn is_linear(&self) -> bool {
        self.blocks.iter().all(|block| block.constraint.is_linear())
    }

    pub fn zip_blocks<'s>(
        &'s self,
        state: &'s SystemState,
    ) -> impl Iterator<Item = (&'s ResidualBlock<'a>, &'s BlockEvaluation)> + Clone {
        self.blocks.iter().zip(&state.blocks)
    }

    /// The scaled residual of every row.
    pub fn residual(&self, state: &SystemState, row_scales: &RowScales) -> Vec<f64> {
        let mut residual = vec![0.0; self.row_count];
        for ((block, evaluation), block_scales) in self.zip_blocks(state).zip(row_scales) {
            for (index, scales) in block_scales.chunks_exact(block.point_count()).enumerate() {
                let scaled: Vec<_> =
                    evaluation.residual(index).iter().zip(scales).map(|(value, scale)| value * scale).collect();
                let target = ColMut::from_slice_mut(&mut residual[block.residual_rows(index)]);
                block.add_reduced_rows(ColRef::from_slice(&scaled).as_mat(), target.as_mat_mut());
            }
        }
        residual
    }

    /// The mean and the variance of each quantity at `state`. An unknown or an integral counts as having no mean.
    pub fn compute_moments(&self, state: &SystemState) -> Vec<Moments> {
        let layout = &self.context.layout;
        let mut moments = vec![Moments::default(); layout.quantity_count()];
        for (block, evaluation) in self.zip_blocks(state).filter(|(block, _)| block.constraint.is_equations()) {
            let volume_fraction = block.points.cell.volume_fraction(&self.context.domain);
            let weights = &block.points.quadrature.weights;
            let total_weight: f64 = weights.iter().sum();
            for (component, moments) in moments[..layout.component_count].iter_mut().enumerate() {
                let values = evaluation.jet(block.value_access(component));
                let samples = || values.iter().zip(weights);
                let shift = samples().map(|(value, weight)| weight * (value - values[0])).sum::<f64>() / total_weight;
                let mean = values[0] + shift;
                let squares: f64 = samples().map(|(value, weight)| weight * (value - mean).powi(2)).sum();
                moments.add_group(volume_fraction * total_weight, mean, squares / total_weight);
            }
        }
        if layout.quantity_count() > layout.component_count {
            for (moments, norm) in moments.iter_mut().zip(self.rms_norms(state, None)).skip(layout.component_count) {
                moments.add_group(1.0, 0.0, norm * norm);
            }
        }
        moments
    }

    /// The moments of each component over the boundary conditions that read its value.
    pub fn compute_boundary_moments(&self, state: &SystemState) -> Vec<Moments> {
        let domain = &self.context.domain;
        let mut moments = vec![Moments::default(); self.context.layout.component_count];
        for (block, evaluation) in self.zip_blocks(state) {
            let constraint = block.constraint;
            let is_initial = domain.program.time.is_some_and(|time| constraint.pin(time).is_some());
            if !constraint.is_user_defined() || constraint.is_equations() || is_initial {
                continue;
            }
            let volume_fraction = block.points.cell.volume_fraction(domain);
            for (index, &variable) in constraint.variables.iter().enumerate() {
                let StateVariable::Jet { component, orders: MultiIndex::NONE, .. } = variable else { continue };
                for (&value, weight) in evaluation.jet(index).iter().zip(&block.points.quadrature.weights) {
                    moments[component].add_sample(volume_fraction * weight, value);
                }
            }
        }
        moments
    }

    /// The root mean square of each quantity at `state`, or of its difference from `base`.
    pub fn rms_norms(&self, state: &SystemState, base: Option<&SystemState>) -> Vec<f64> {
        let layout = &self.context.layout;
        let mut mean_squares = vec![0.0; layout.quantity_count()];
        let mut total_weight = 0.0;
        for (index, block) in self.blocks.iter().enumerate() {
            if !block.constraint.is_equations() {
                continue;
            }
            let volume_fraction = block.points.cell.volume_fraction(&self.context.domain);
            let weights = &block.points.quadrature.weights;
            total_weight += volume_fraction * weights.iter().sum::<f64>();
            for (component, mean_square) in mean_squares[..layout.component_count].iter_mut().enumerate() {
                let access = block.value_access(component);
                let values = state.blocks[index].jet(access);
                let base_values = base.map(|base| base.blocks[index].jet(access));
                let mut sum = 0.0;
                for (point, weight) in weights.iter().enumerate() {
                    let difference = values[point] - base_values.map_or(0.0, |base_values| base_values[point]);
                    sum += weight * difference.powi(2);
                }
                *mean_square += volume_fraction * sum;
            }
        }
        for mean_square in &mut mean_squares {
            *mean_square /= total_weight;
        }
        // Unknowns and integrals have orthonormal bases, so their coefficients give the norms.
        for column in layout.unknown_offset(0)..layout.len() {
            let slab_count = if column < layout.integral_offset(0, 0) { 1 } else { layout.slab_count };
            let difference = state.coefficients[column] - base.map_or(0.0, |base| base.coefficients[column]);
            mean_squares[layout.quantity(column)] += difference.powi(2) / slab_count as f64;
        }
        mean_squares.into_iter().map(f64::sqrt).collect()
    }
}
