//! Numeric factorization and solution: one dense frontal matrix per node of the elimination tree.

use std::collections::BTreeMap;

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_upper_triangular_in_place;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::tearing::{LeafPattern, RowSegment, Supernode};
use super::{RankDeficient, join_at_depth};
use crate::linalg::block_sparse::BlockSparseMatrix;
use crate::linalg::householder::HouseholderQr;

/// What a frontal matrix consists of. Its rows are the children's contribution blocks, the segments, and the ridge
/// rows.
struct FrontPattern {
    children: Vec<Front>,
    segments: Vec<RowSegment>,
    /// The columns of the sparse matrix whose ridge rows this front holds.
    ridge_columns: Vec<usize>,
    /// The columns. After factorization the fully summed ones come first.
    supernodes: Vec<Supernode>,
}

/// A factored frontal matrix, with the fronts below it.
///
/// The first `pivot_count` columns are eliminated here. The remaining rows and columns are reduced to a triangle, the
/// contribution block, which becomes rows of the parent.
pub(super) struct Front {
    pattern: FrontPattern,
    pivot_count: usize,
    /// `R` and the reflectors of both factorizations.
    factors: Mat<f64>,
    pivot_qr: HouseholderQr,
    contribution_qr: HouseholderQr,
}

/// A right-hand side after multiplication by one front's `Qᵀ`, with those of the fronts below it.
pub(super) struct TransformedRhs {
    values: Vec<f64>,
    children: Vec<TransformedRhs>,
}

/// The columns that get their ridge row in a front with these `supernodes`. Auxiliary columns have none.
fn select_ridge_columns(matrix: &BlockSparseMatrix, supernodes: &[Supernode]) -> Vec<usize> {
    let has_ridge =
        |supernode: &&Supernode| supernode.is_fully_summed() && supernode.first_column < matrix.column_count;
    supernodes.iter().filter(has_ridge).flat_map(Supernode::columns).collect()
}

fn as_column(values: &mut [f64]) -> MatMut<'_, f64> {
    let row_count = values.len();
    MatMut::from_column_major_slice_mut(values, row_count, 1)
}

impl FrontPattern {
    fn assemble(&self, matrix: &BlockSparseMatrix) -> Mat<f64> {
        let mut local_starts = BTreeMap::new();
        let mut width = 0;
        for supernode in &self.supernodes {
            local_starts.insert(supernode.first_column, width);
            width += supernode.width;
        }
        let to_local = |column: usize| {
            let (first_column, local_start) =
                local_starts.range(..=column).next_back().expect("a front has a supernode for each of its columns");
            local_start + column - first_column
        };

        let contribution_row_count: usize = self.children.iter().map(|child| child.contribution_qr.rank).sum();
        let segment_row_count: usize = self.segments.iter().map(|segment| segment.rows.len()).sum();
        let mut frontal = Mat::zeros(contribution_row_count + segment_row_count + self.ridge_columns.len(), width);
        let mut row = 0;
        for child in &self.children {
            let columns = child.contribution_supernodes().flat_map(|supernode| {
                let local_start = to_local(supernode.first_column);
                local_start..local_start + supernode.width
            });
            for (index, column) in columns.enumerate() {
                let entries = child.contribution_column(index);
                frontal.col_as_slice_mut(column)[row..][..entries.len()].copy_from_slice(entries);
            }
            row += child.contribution_qr.rank;
        }
        for segment in &self.segments {
            let row_count = segment.rows.len();
            for &index in &segment.block_indices {
                let columns = &matrix.blocks[index].columns;
                let target = frontal.submatrix_mut(row, to_local(columns.start), row_count, columns.len());
                (matrix.add_block)(index, segment.scale, target);
            }
            for coupling in &segment.couplings {
                let target = frontal.submatrix_mut(row, to_local(coupling.first_column), row_count, row_count);
                target.diagonal_mut().fill(coupling.sign);
            }
            row += row_count;
        }
        for (index, &column) in self.ridge_columns.iter().enumerate() {
            frontal[(row + index, to_local(column))] = (matrix.ridge)(column);
        }
        frontal
    }

    fn factor(mut self, matrix: &BlockSparseMatrix) -> Result<Front, RankDeficient> {
        self.supernodes.sort_by_key(|supernode| !supernode.is_fully_summed());
        let pivot_supernodes = self.supernodes.iter().filter(|supernode| supernode.is_fully_summed());
        let pivot_count = pivot_supernodes.map(|supernode| supernode.width).sum();

        let mut factors = self.assemble(matrix);
        let (mut pivot_columns, mut other_columns) = factors.split_at_col_mut(pivot_count);
        let pivot_qr = HouseholderQr::factor(pivot_columns.rb_mut());
        if pivot_qr.rank < pivot_count {
            return Err(RankDeficient);
        }
        pivot_qr.apply_q_transposed(pivot_columns.rb(), other_columns.rb_mut());
        let contribution_qr = HouseholderQr::factor(other_columns.get_mut(pivot_count.., ..));
        Ok(Front { pattern: self, pivot_count, factors, pivot_qr, contribution_qr })
    }
}

impl Front {
    pub fn factor_leaf(matrix: &BlockSparseMatrix, leaf: LeafPattern) -> Result<Self, RankDeficient> {
        let LeafPattern { segments, supernodes } = leaf;
        let ridge_columns = select_ridge_columns(matrix, &supernodes);
        let (interior, coupled): (Vec<_>, Vec<_>) =
            segments.into_iter().partition(|segment| segment.couplings.is_empty());
        if coupled.is_empty() {
            return FrontPattern { children: Vec::new(), segments: interior, ridge_columns, supernodes }.factor(matrix);
        }
        // The interior rows far outnumber the columns and are zero in the auxiliary ones. So a narrower front, in which
        // no column is fully summed, first reduces them to a triangle.
        let interior_supernodes = supernodes
            .iter()
            .filter(|supernode| supernode.first_column < matrix.column_count)
            .map(|&supernode| Supernode { outside_leaf_count: 1, ..supernode })
            .collect();
        let interior_pattern =
            FrontPattern { children: Vec::new(), segments: interior, ridge_columns, supernodes: interior_supernodes };
        let children = vec![interior_pattern.factor(matrix)?];
        FrontPattern { children, segments: coupled, ridge_columns: Vec::new(), supernodes }.factor(matrix)
    }

    // Inlining would put the locals into every frame of the recursion over the tree.
    #[inline(never)]
    pub fn factor_branch(
        matrix: &BlockSparseMatrix,
        left: Box<Self>,
        right: Box<Self>,
    ) -> Result<Box<Self>, RankDeficient> {
        let mut by_column = BTreeMap::<usize, Supernode>::new();
        for supernode in left.contribution_supernodes().chain(right.contribution_supernodes()) {
            let inside_leaf_count = supernode.leaf_count - supernode.outside_leaf_count;
            by_column
                .entry(supernode.first_column)
                .and_modify(|merged| merged.outside_leaf_count -= inside_leaf_count)
                .or_insert(*supernode);
        }
        let supernodes: Vec<_> = by_column.into_values().collect();
        let ridge_columns = select_ridge_columns(matrix, &supernodes);
        let pattern = FrontPattern { children: vec![*left, *right], segments: Vec::new(), ridge_columns, supernodes };
        pattern.factor(matrix).map(Box::new)
    }

    fn contribution_supernodes(&self) -> impl Iterator<Item = &Supernode> {
        self.pattern.supernodes.iter().filter(|supernode| !supernode.is_fully_summed())
    }

    /// Column `index` of the contribution block, down to its diagonal.
    fn contribution_column(&self, index: usize) -> &[f64] {
        let length = self.contribution_qr.rank.min(index + 1);
        &self.factors.col_as_slice(self.pivot_count + index)[self.pivot_count..][..length]
    }

    /// The sum of `cost(row_count, column_count)` over this front and those below it.
    pub fn sum_over_fronts(&self, cost: fn(f64, f64) -> f64) -> f64 {
        let children_cost: f64 = self.pattern.children.iter().map(|child| child.sum_over_fronts(cost)).sum();
        cost(self.factors.nrows() as f64, self.factors.ncols() as f64) + children_cost
    }

    /// Multiplies the right-hand side by `Qᵀ`, from the leaves up to this front.
    pub fn transform_rhs(
        &self,
        rhs: &[f64],
        ridge_rhs: &(dyn Fn(usize) -> f64 + Sync),
        depth: usize,
    ) -> TransformedRhs {
        let children: Vec<_> = match self.pattern.children.as_slice() {
            [left, right] => join_at_depth(
                depth,
                || left.transform_rhs(rhs, ridge_rhs, depth + 1),
                || right.transform_rhs(rhs, ridge_rhs, depth + 1),
            )
            .into(),
            children => children.iter().map(|child| child.transform_rhs(rhs, ridge_rhs, depth)).collect(),
        };
        let mut values = Vec::with_capacity(self.factors.nrows());
        for (child, transformed) in self.pattern.children.iter().zip(&children) {
            values.extend(&transformed.values[child.pivot_count..][..child.contribution_qr.rank]);
        }
        for segment in &self.pattern.segments {
            let inverse_scale = segment.scale.recip();
            values.extend(rhs[segment.rows.clone()].iter().map(|value| value * inverse_scale));
        }
        values.extend(self.pattern.ridge_columns.iter().map(|&column| ridge_rhs(column)));

        let pivot_columns = self.factors.get(.., ..self.pivot_count);
        self.pivot_qr.apply_q_transposed(pivot_columns, as_column(&mut values));
        let contribution_block = self.factors.get(self.pivot_count.., self.pivot_count..);
        self.contribution_qr.apply_q_transposed(contribution_block, as_column(&mut values[self.pivot_count..]));
        TransformedRhs { values, children }
    }

    /// Solves for the pivot columns of this front and those below it. `solution` holds those of its ancestors.
    pub fn back_substitute(&self, transformed: TransformedRhs, solution: &mut [f64]) {
        let TransformedRhs { mut values, children } = transformed;
        let known: Vec<f64> =
            self.contribution_supernodes().flat_map(|supernode| &solution[supernode.columns()]).copied().collect();
        let known = MatRef::from_column_major_slice(&known, known.len(), 1);
        let (triangle, off_diagonal) = self.factors.get(..self.pivot_count, ..).split_at_col(self.pivot_count);
        let pivot_values = &mut values[..self.pivot_count];
        matmul(as_column(pivot_values), Accum::Add, off_diagonal, known, -1.0, Par::Seq);
        solve_upper_triangular_in_place(triangle, as_column(pivot_values), Par::Seq);

        let columns = self.pattern.supernodes.iter().flat_map(Supernode::columns);
        for (column, value) in columns.zip(pivot_values) {
            solution[column] = *value;
        }
        for (child, transformed) in self.pattern.children.iter().zip(children) {
            child.back_substitute(transformed, solution);
        }
    }
}
