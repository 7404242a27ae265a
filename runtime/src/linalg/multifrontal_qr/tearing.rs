//! Symbolic analysis: tears the rows that couple leaves, and lists each leaf's rows and columns.
//!
//! A row `a·x₁ + b·x₂ = r` over two leaves becomes `√2·a·x₁ + λ = r/√2` and `√2·b·x₂ − λ = r/√2`. Minimising over the
//! auxiliary unknown `λ` gives the same least-squares problem. A row over `n` leaves becomes a chain of `n` segments,
//! with `n − 1` auxiliary unknowns and `√n` in place of `√2`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::linalg::block_sparse::BlockSparseMatrix;

/// Consecutive columns that are eliminated together.
#[derive(Clone, Copy)]
pub(super) struct Supernode {
    pub first_column: usize,
    pub width: usize,
    /// The number of leaves that use these columns.
    pub leaf_count: usize,
    /// How many of those leaves lie outside the current subtree.
    pub outside_leaf_count: usize,
}

impl Supernode {
    pub fn columns(&self) -> Range<usize> {
        self.first_column..self.first_column + self.width
    }

    /// Whether the current subtree holds every row that uses these columns, so that they can be eliminated.
    pub fn is_fully_summed(&self) -> bool {
        self.outside_leaf_count == 0
    }
}

/// A block `sign·I` in the auxiliary columns from `first_column` on.
pub(super) struct Coupling {
    pub first_column: usize,
    pub sign: f64,
}

/// One leaf's part of a range of rows.
pub(super) struct RowSegment {
    pub rows: Range<usize>,
    /// `√n`, where `n` leaves share these rows. It multiplies the blocks and divides the right-hand side.
    pub scale: f64,
    /// Indices into [`BlockSparseMatrix::blocks`].
    pub block_indices: Vec<usize>,
    /// The ties to the previous and the next segment of the same rows.
    pub couplings: Vec<Coupling>,
}

#[derive(Default)]
pub(super) struct LeafPattern {
    /// Sorted by row.
    pub segments: Vec<RowSegment>,
    /// Sorted by column.
    pub supernodes: Vec<Supernode>,
}

/// The sparsity pattern after tearing, in which every row belongs to one leaf.
pub(super) struct TornPattern {
    pub leaves: Vec<LeafPattern>,
    /// Includes the auxiliary columns, which follow the matrix's.
    pub column_count: usize,
}

/// Ranges of rows or columns that are equal or disjoint, each with a value, in ascending order.
#[derive(Default)]
struct RangeMap<T>(BTreeMap<(usize, usize), T>);

impl<T: Default> RangeMap<T> {
    fn get_or_default(&mut self, range: &Range<usize>) -> &mut T {
        self.0.entry((range.start, range.end)).or_default()
    }

    fn into_entries(self) -> impl Iterator<Item = (Range<usize>, T)> {
        self.0.into_iter().map(|((start, end), value)| (start..end, value))
    }
}

pub(super) fn tear_rows(matrix: &BlockSparseMatrix) -> TornPattern {
    let mut leaves_by_columns = RangeMap::<BTreeSet<usize>>::default();
    for (leaf, columns) in matrix.private_columns.iter().enumerate() {
        if !columns.is_empty() {
            leaves_by_columns.get_or_default(columns).insert(leaf);
        }
    }
    // For each range of rows, the block indices of each leaf.
    let mut blocks_by_rows = RangeMap::<BTreeMap<usize, Vec<usize>>>::default();
    for (index, block) in matrix.blocks.iter().enumerate() {
        blocks_by_rows.get_or_default(&block.rows).entry(block.leaf).or_default().push(index);
        if !matrix.private_columns[block.leaf].contains(&block.columns.start) {
            leaves_by_columns.get_or_default(&block.columns).insert(block.leaf);
        }
    }

    let mut leaves: Vec<_> = matrix.private_columns.iter().map(|_| LeafPattern::default()).collect();
    let mut column_count = matrix.column_count;
    for (rows, blocks_by_leaf) in blocks_by_rows.into_entries() {
        let segment_count = blocks_by_leaf.len();
        let scale = (segment_count as f64).sqrt();
        for (position, (leaf, block_indices)) in blocks_by_leaf.into_iter().enumerate() {
            let mut couplings = Vec::new();
            if position > 0 {
                couplings.push(Coupling { first_column: column_count - rows.len(), sign: -1.0 });
            }
            if position + 1 < segment_count {
                couplings.push(Coupling { first_column: column_count, sign: 1.0 });
                column_count += rows.len();
            }
            for coupling in &couplings {
                let columns = coupling.first_column..coupling.first_column + rows.len();
                leaves_by_columns.get_or_default(&columns).insert(leaf);
            }
            leaves[leaf].segments.push(RowSegment { rows: rows.clone(), scale, block_indices, couplings });
        }
    }

    for (columns, leaf_indices) in leaves_by_columns.into_entries() {
        let supernode = Supernode {
            first_column: columns.start,
            width: columns.len(),
            leaf_count: leaf_indices.len(),
            outside_leaf_count: leaf_indices.len() - 1,
        };
        for leaf in leaf_indices {
            leaves[leaf].supernodes.push(supernode);
        }
    }
    TornPattern { leaves, column_count }
}
