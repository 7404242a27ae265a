//! The input of a sparse factorization: a block-sparse matrix, partitioned over the leaves of an elimination tree.

use std::ops::Range;

use faer::MatMut;

/// The order of a nested dissection. Leaves are indexed from left to right, and `Empty` nodes take no index.
pub(crate) enum EliminationTree {
    Empty,
    Leaf,
    Branch(Box<[EliminationTree; 2]>),
}

impl EliminationTree {
    pub fn branch(left: Self, right: Self) -> Self {
        Self::Branch(Box::new([left, right]))
    }

    pub fn leaf_count(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Leaf => 1,
            Self::Branch(children) => children.iter().map(Self::leaf_count).sum(),
        }
    }
}

/// The position of a dense block, and the leaf that assembles it.
///
/// The `rows` of two blocks are equal or disjoint. `columns` lies within the private columns of `leaf`, or else is a
/// shared column block. Shared column blocks are equal or disjoint, and overlap no leaf's private columns.
pub(crate) struct MatrixBlock {
    pub leaf: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// A sum of dense blocks, with one ridge row per column appended.
///
/// The entries are not stored: a factorization has `add_block` write them straight into its frontal matrices.
pub(crate) struct BlockSparseMatrix<'a> {
    pub column_count: usize,
    /// For each leaf, the columns that only its blocks use.
    pub private_columns: Vec<Range<usize>>,
    pub blocks: Vec<MatrixBlock>,
    /// `add_block(index, factor, target)` adds `factor` times the entries of `blocks[index]` to `target`.
    pub add_block: &'a (dyn Fn(usize, f64, MatMut<f64>) + Sync),
    /// `ridge(column)` is the only nonzero entry of that column's ridge row.
    pub ridge: &'a (dyn Fn(usize) -> f64 + Sync),
}
