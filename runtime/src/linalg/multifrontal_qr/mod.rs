//! Sparse least squares by multifrontal QR, in the nested-dissection order of an elimination tree.
//!
//! Rows that couple leaves are first [torn](tearing) into one segment per leaf, tied by auxiliary columns `λ`. Each
//! leaf then eliminates its private columns in a small dense QR, and every other column is eliminated in the
//! [frontal matrix](front) of the lowest node above all the leaves that use it. The cost follows the sizes of the
//! interfaces, and the condition number is never squared.

mod front;
mod tearing;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

use self::front::Front;
use self::tearing::tear_rows;
use super::block_sparse::{BlockSparseMatrix, EliminationTree};

/// Subtrees are processed in parallel only above this depth. A waiting thread runs stolen jobs on top of its stack, so
/// forking at every level of a deep, unbalanced tree would overflow the stack.
const MAX_PARALLEL_DEPTH: usize = 8;

/// The QR factors of a [`BlockSparseMatrix`].
pub(crate) struct MultifrontalQr {
    root: Front,
    column_count: usize,
    /// The column count with the auxiliary columns.
    torn_column_count: usize,
    /// The floating-point operations of the factorization.
    pub flop_count: f64,
    /// The number of stored matrix entries.
    pub entry_count: f64,
}

/// A front whose pivot columns are linearly dependent.
struct RankDeficient;

impl MultifrontalQr {
    /// Returns `None` if `matrix` is rank deficient even with its ridge rows, or if `tree` has no leaf.
    pub fn factor(tree: &EliminationTree, matrix: &BlockSparseMatrix) -> Option<Self> {
        assert_eq!(tree.leaf_count(), matrix.private_columns.len(), "`tree` and `matrix` differ in their leaf count");
        let torn = tear_rows(matrix);
        let leaves = torn.leaves.into_par_iter().with_max_len(1);
        let leaf_fronts = leaves.map(|leaf| Front::factor_leaf(matrix, leaf).map(|front| Some(Box::new(front))));
        let mut leaf_fronts = leaf_fronts.collect::<Result<Vec<_>, _>>().ok()?;
        let root = *factor_subtree(matrix, tree, &mut leaf_fronts, 0).ok()??;
        Some(Self {
            flop_count: root.sum_over_fronts(count_dense_qr_flops),
            entry_count: root.sum_over_fronts(|row_count, column_count| row_count * column_count),
            root,
            column_count: matrix.column_count,
            torn_column_count: torn.column_count,
        })
    }

    /// The `x` that minimises `‖A·x − rhs‖² + Σⱼ (ridge(j)·xⱼ − ridge_rhs(j))²`. It is zero in columns that are
    /// neither private to a leaf nor in any block.
    pub fn solve(&self, rhs: &[f64], ridge_rhs: &(dyn Fn(usize) -> f64 + Sync)) -> Vec<f64> {
        let transformed = self.root.transform_rhs(rhs, ridge_rhs, 0);
        let mut solution = vec![0.0; self.torn_column_count];
        self.root.back_substitute(transformed, &mut solution);
        solution.truncate(self.column_count);
        solution
    }
}

/// Takes the fronts of the leaves of `tree`, and merges them. Returns `Ok(None)` if `tree` has no leaf.
///
/// Fronts are boxed to keep the frames of this recursion small.
fn factor_subtree(
    matrix: &BlockSparseMatrix,
    tree: &EliminationTree,
    leaf_fronts: &mut [Option<Box<Front>>],
    depth: usize,
) -> Result<Option<Box<Front>>, RankDeficient> {
    let EliminationTree::Branch(children) = tree else { return Ok(leaf_fronts.first_mut().and_then(Option::take)) };
    let [left_tree, right_tree] = &**children;
    let (left_leaves, right_leaves) = leaf_fronts.split_at_mut(left_tree.leaf_count());
    let [left, right] = join_at_depth(
        depth,
        || factor_subtree(matrix, left_tree, left_leaves, depth + 1),
        || factor_subtree(matrix, right_tree, right_leaves, depth + 1),
    );
    match (left?, right?) {
        (Some(left), Some(right)) => Front::factor_branch(matrix, left, right).map(Some),
        (front, None) | (None, front) => Ok(front),
    }
}

/// Runs the jobs for the two children of a node, in parallel if `depth` is below [`MAX_PARALLEL_DEPTH`].
fn join_at_depth<T: Send>(depth: usize, left: impl FnOnce() -> T + Send, right: impl FnOnce() -> T + Send) -> [T; 2] {
    if depth < MAX_PARALLEL_DEPTH { rayon::join(left, right).into() } else { [left(), right()] }
}

/// `2·m·n² − ⅔·n³`, where `m` is the larger dimension and `n` the smaller.
fn count_dense_qr_flops(row_count: f64, column_count: f64) -> f64 {
    let larger = row_count.max(column_count);
    let smaller = row_count.min(column_count);
    2.0 * larger * smaller.powi(2) - smaller.powi(3) / 1.5
}
