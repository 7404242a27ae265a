//! Compares the sparse QR with faer's dense least squares, on seeded random matrices.

use std::ops::Range;

use faer::linalg::solvers::SolveLstsq;
use faer::{Mat, MatMut, Scale};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::{MAX_PARALLEL_DEPTH, MultifrontalQr};
use crate::linalg::{BlockSparseMatrix, EliminationTree, MatrixBlock};
use crate::random::RandomStream;

const SEEDS: Range<u64> = 0..5;
/// The bound on the error of a solution, relative to its norm.
const TOLERANCE: f64 = 1e-11;

/// A block-sparse matrix with stored entries.
struct TestMatrix {
    rng: ChaCha8Rng,
    row_count: usize,
    private_columns: Vec<Range<usize>>,
    blocks: Vec<TestBlock>,
    /// One per column.
    ridges: Vec<f64>,
}

struct TestBlock {
    leaf: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    entries: Mat<f64>,
}

impl TestMatrix {
    /// A matrix with no rows, and `widths[leaf]` private columns per leaf.
    fn new(seed: u64, widths: &[usize]) -> Self {
        let rng = RandomStream::Testing.create_rng(seed);
        let mut matrix =
            Self { rng, row_count: 0, private_columns: Vec::new(), blocks: Vec::new(), ridges: Vec::new() };
        matrix.private_columns = widths.iter().map(|&width| matrix.add_columns(width)).collect();
        matrix
    }

    /// A matrix of full rank, whose consecutive leaves share rows.
    fn chain(seed: u64, widths: &[usize]) -> Self {
        let mut matrix = Self::new(seed, widths);
        for (leaf, width) in widths.iter().enumerate() {
            matrix.add_rows(2 * width + 1, &[leaf]);
            if leaf > 0 {
                matrix.add_rows(2, &[leaf - 1, leaf]);
            }
        }
        matrix
    }

    fn add_columns(&mut self, width: usize) -> Range<usize> {
        let start = self.ridges.len();
        self.ridges.resize(start + width, 0.0);
        start..start + width
    }

    /// Appends rows with a random block in the private columns of each of `leaves`.
    fn add_rows(&mut self, row_count: usize, leaves: &[usize]) -> Range<usize> {
        let rows = self.row_count..self.row_count + row_count;
        self.row_count = rows.end;
        for &leaf in leaves {
            self.add_block(leaf, rows.clone(), self.private_columns[leaf].clone());
        }
        rows
    }

    fn add_block(&mut self, leaf: usize, rows: Range<usize>, columns: Range<usize>) {
        let entries = Mat::from_fn(rows.len(), columns.len(), |_, _| self.rng.random_range(-1.0..1.0));
        self.blocks.push(TestBlock { leaf, rows, columns, entries });
    }

    fn draw_vector(&mut self, length: usize, range: Range<f64>) -> Vec<f64> {
        (0..length).map(|_| self.rng.random_range(range.clone())).collect()
    }

    fn factor(&self, tree: &EliminationTree) -> Option<MultifrontalQr> {
        let to_position = |block: &TestBlock| MatrixBlock {
            leaf: block.leaf,
            rows: block.rows.clone(),
            columns: block.columns.clone(),
        };
        let matrix = BlockSparseMatrix {
            column_count: self.ridges.len(),
            private_columns: self.private_columns.clone(),
            blocks: self.blocks.iter().map(to_position).collect(),
            add_block: &|index, factor, mut target: MatMut<f64>| target += Scale(factor) * &self.blocks[index].entries,
            ridge: &|column| self.ridges[column],
        };
        MultifrontalQr::factor(tree, &matrix)
    }

    fn solve_dense(&self, rhs: &[f64], ridge_rhs: &[f64]) -> Mat<f64> {
        let column_count = self.ridges.len();
        let mut dense = Mat::<f64>::zeros(self.row_count + column_count, column_count);
        for block in &self.blocks {
            let mut target = dense.get_mut(block.rows.clone(), block.columns.clone());
            target += &block.entries;
        }
        for (column, &ridge) in self.ridges.iter().enumerate() {
            dense[(self.row_count + column, column)] = ridge;
        }
        let stacked_rhs = [rhs, ridge_rhs].concat();
        dense.col_piv_qr().solve_lstsq(Mat::from_fn(stacked_rhs.len(), 1, |row, _| stacked_rhs[row]))
    }

    #[track_caller]
    fn assert_solves(&self, qr: &MultifrontalQr, rhs: &[f64], ridge_rhs: &[f64]) {
        let expected = self.solve_dense(rhs, ridge_rhs);
        let actual = qr.solve(rhs, &|column| ridge_rhs[column]);
        let actual = Mat::from_fn(actual.len(), 1, |row, _| actual[row]);
        let error = (&actual - &expected).norm_l2() / expected.norm_l2();
        assert!(error < TOLERANCE, "the relative error is {error:e}");
    }

    /// Solves for two random right-hand sides with one factorization.
    #[track_caller]
    fn assert_matches_dense(&mut self, tree: &EliminationTree) {
        let qr = self.factor(tree).expect("the matrix has full rank");
        for _ in 0..2 {
            let rhs = self.draw_vector(self.row_count, -1.0..1.0);
            self.assert_solves(&qr, &rhs, &vec![0.0; self.ridges.len()]);
        }
    }
}

fn build_balanced_tree(leaf_count: usize) -> EliminationTree {
    if leaf_count == 1 {
        return EliminationTree::Leaf;
    }
    EliminationTree::branch(build_balanced_tree(leaf_count / 2), build_balanced_tree(leaf_count.div_ceil(2)))
}

#[test]
fn solves_a_single_leaf() {
    for seed in SEEDS {
        TestMatrix::chain(seed, &[7]).assert_matches_dense(&EliminationTree::Leaf);
    }
}

#[test]
fn solves_rows_shared_by_several_leaves() {
    for seed in SEEDS {
        // The widest leaf takes faer's blocked Householder path.
        let mut matrix = TestMatrix::chain(seed, &[3, 70, 4, 1, 6]);
        matrix.add_rows(4, &[0, 4]);
        matrix.add_rows(3, &[0, 2, 3]);
        matrix.add_rows(2, &[0, 1, 2, 3, 4]);
        matrix.assert_matches_dense(&build_balanced_tree(5));
    }
}

#[test]
fn solves_a_leaf_that_has_only_shared_rows() {
    for seed in SEEDS {
        let mut matrix = TestMatrix::new(seed, &[4, 3, 4]);
        matrix.add_rows(8, &[0]);
        matrix.add_rows(8, &[2]);
        matrix.add_rows(2, &[0, 1]);
        matrix.add_rows(4, &[1, 2]);
        matrix.assert_matches_dense(&build_balanced_tree(3));
    }
}

#[test]
fn sums_overlapping_blocks_within_private_columns() {
    for seed in SEEDS {
        let mut matrix = TestMatrix::chain(seed, &[6, 6]);
        let rows = matrix.add_rows(3, &[0]);
        matrix.add_block(0, rows.clone(), 2..5);
        matrix.add_block(1, rows, 9..12);
        matrix.assert_matches_dense(&build_balanced_tree(2));
    }
}

#[test]
fn solves_a_column_block_shared_by_all_leaves() {
    for seed in SEEDS {
        let mut matrix = TestMatrix::chain(seed, &[4; 6]);
        let shared_by_all = matrix.add_columns(3);
        let shared_rows = matrix.add_rows(2, &[0, 1, 2, 3, 4, 5]);
        for leaf in 0..6 {
            let rows = matrix.add_rows(5, &[leaf]);
            matrix.add_block(leaf, rows, shared_by_all.clone());
            matrix.add_block(leaf, shared_rows.clone(), shared_by_all.clone());
        }
        // These columns are eliminated below the root, and in a leaf.
        for leaves in [&[1, 2][..], &[4]] {
            let columns = matrix.add_columns(2);
            for &leaf in leaves {
                let rows = matrix.add_rows(4, &[leaf]);
                matrix.add_block(leaf, rows, columns.clone());
            }
        }
        matrix.assert_matches_dense(&build_balanced_tree(6));
    }
}

#[test]
fn applies_the_right_hand_side_of_the_ridge_rows() {
    for seed in SEEDS {
        // With fewer rows than columns, the ridge rows determine part of the solution.
        let mut matrix = TestMatrix::new(seed, &[5; 4]);
        let shared_columns = matrix.add_columns(2);
        for leaf in 0..4 {
            let rows = matrix.add_rows(2, &[leaf]);
            matrix.add_block(leaf, rows, shared_columns.clone());
        }
        matrix.add_rows(2, &[0, 1, 2]);
        let column_count = matrix.ridges.len();
        matrix.ridges = matrix.draw_vector(column_count, 0.1..1.0);

        let qr = matrix.factor(&build_balanced_tree(4)).expect("the ridge rows give full rank");
        let rhs = matrix.draw_vector(matrix.row_count, -1.0..1.0);
        let ridge_rhs = matrix.draw_vector(column_count, -1.0..1.0);
        matrix.assert_solves(&qr, &rhs, &ridge_rhs);
        matrix.assert_solves(&qr, &vec![0.0; rhs.len()], &ridge_rhs);
    }
}

#[test]
fn solves_on_an_unbalanced_tree_with_empty_leaves() {
    use EliminationTree::{Empty, Leaf};
    let leaf_count = 2 * MAX_PARALLEL_DEPTH;
    let mut tree = EliminationTree::branch(Empty, Leaf);
    for level in 1..leaf_count {
        tree = match level % 3 {
            0 => EliminationTree::branch(tree, EliminationTree::branch(Leaf, Empty)),
            1 => EliminationTree::branch(EliminationTree::branch(Empty, Leaf), tree),
            _ => EliminationTree::branch(EliminationTree::branch(Empty, Empty), EliminationTree::branch(tree, Leaf)),
        };
    }
    for seed in SEEDS {
        let mut matrix = TestMatrix::chain(seed, &vec![3; leaf_count]);
        matrix.add_rows(2, &[0, leaf_count / 2, leaf_count - 1]);
        matrix.assert_matches_dense(&tree);
    }
}

#[test]
fn rejects_a_tree_with_no_leaf() {
    assert!(TestMatrix::new(0, &[]).factor(&EliminationTree::Empty).is_none());
}

#[test]
fn rejects_a_singular_matrix_until_it_has_a_ridge() {
    let tree = build_balanced_tree(3);
    for seed in SEEDS {
        let mut zero_column = TestMatrix::chain(seed, &[4; 3]);
        for block in zero_column.blocks.iter_mut().filter(|block| block.leaf == 1) {
            block.entries.col_mut(2).fill(0.0);
        }

        let mut repeated_column = TestMatrix::chain(seed, &[4; 3]);
        for block in repeated_column.blocks.iter_mut().filter(|block| block.leaf == 1) {
            let first_column = block.entries.col(0).to_owned();
            block.entries.col_mut(2).copy_from(&first_column);
        }

        // No leaf is singular by itself, so only the root can detect this one.
        let mut underdetermined = TestMatrix::new(seed, &[4; 3]);
        for leaf in 0..3 {
            underdetermined.add_rows(3, &[leaf]);
        }
        underdetermined.add_rows(2, &[0, 1, 2]);

        for mut matrix in [zero_column, repeated_column, underdetermined] {
            assert!(matrix.factor(&tree).is_none(), "seed {seed}");
            matrix.ridges.fill(0.1);
            matrix.assert_matches_dense(&tree);
        }
    }
}
