//! Multifrontal LU of a matrix that is a sum of element matrices.
//!
//! A block of unknowns belongs to one element, or is shared by two. The former are eliminated in their element, which is
//! static condensation, and the latter at the lowest node of the tree that holds both elements.
//!
//! There is no pivoting, so the result does not depend on the units of the rows. The caller orders each element's
//! unknowns so that the leading minors are regular, and corrects rounding errors by iterating on the residual.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place,
    solve_upper_triangular_in_place,
};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Col, Mat, MatMut, Par};

use super::EliminationTree;

/// Up to this size, a block is factored without recursion.
const UNBLOCKED_SIZE: usize = 8;
/// Subtrees are factored in parallel down to this depth. Deeper forks could overflow a stack in a graded tree.
const MAX_PARALLEL_DEPTH: usize = 8;

/// The rows and columns of `matrix` are the `private` unknowns, and then the `shared` ones.
pub(crate) struct ElementMatrix {
    pub private: Vec<Range<usize>>,
    pub shared: Vec<Range<usize>>,
    pub matrix: Mat<f64>,
}

/// The factors of one node.
struct Front {
    /// The unknowns that it eliminates, and then those that it passes up.
    indices: Vec<usize>,
    /// `[LU₁₁, U₁₂]`.
    upper: Mat<f64>,
    /// `L₂₁`.
    lower: Mat<f64>,
}

/// A factored subtree. The Schur complement on its `shared` unknowns is the last rows and columns of `matrix`.
struct Subtree {
    fronts: Vec<Front>,
    shared: Vec<Range<usize>>,
    matrix: Mat<f64>,
}

pub(crate) struct MultifrontalLu {
    /// Children before their parents.
    fronts: Vec<Front>,
}

impl MultifrontalLu {
    /// `assemble` gives the matrix of each leaf of the tree. A zero pivot makes solutions non-finite.
    pub fn factor(tree: &EliminationTree, assemble: &(dyn Fn(usize) -> ElementMatrix + Sync)) -> Self {
        Self { fronts: factor_subtree(tree, 0, assemble, 0).map_or(Vec::new(), |root| root.fronts) }
    }

    /// The floating-point operations that the factorization took.
    pub fn flop_count(&self) -> f64 {
        let cube = |size: usize| (size as f64).powi(3);
        self.fronts.iter().map(|front| (cube(front.indices.len()) - cube(front.lower.nrows())) / 1.5).sum()
    }

    /// The numbers that the factors hold.
    pub fn entry_count(&self) -> usize {
        self.fronts.iter().map(|front| front.upper.nrows() * (front.upper.ncols() + front.lower.nrows())).sum()
    }

    /// Replaces the right-hand side in `values` by the solution, of the transposed system if `is_transposed`.
    pub fn solve_in_place(&self, values: &mut [f64], is_transposed: bool) {
        for front in &self.fronts {
            let (diagonal, right) = front.upper.split_at_col(front.upper.nrows());
            front.update(values, |mut eliminated, rest| {
                let coupling = if is_transposed {
                    solve_lower_triangular_in_place(diagonal.transpose(), eliminated.rb_mut(), Par::Seq);
                    right.transpose()
                } else {
                    solve_unit_lower_triangular_in_place(diagonal, eliminated.rb_mut(), Par::Seq);
                    front.lower.as_ref()
                };
                matmul(rest, Accum::Add, coupling, eliminated.rb(), -1.0, Par::Seq);
            });
        }
        for front in self.fronts.iter().rev() {
            let (diagonal, right) = front.upper.split_at_col(front.upper.nrows());
            front.update(values, |mut eliminated, rest| {
                let coupling = if is_transposed { front.lower.transpose() } else { right };
                matmul(eliminated.rb_mut(), Accum::Add, coupling, rest.rb(), -1.0, Par::Seq);
                if is_transposed {
                    solve_unit_upper_triangular_in_place(diagonal.transpose(), eliminated, Par::Seq);
                } else {
                    solve_upper_triangular_in_place(diagonal, eliminated, Par::Seq);
                }
            });
        }
    }
}

impl Front {
    /// Gathers this front's eliminated and remaining entries of `values` for `change`, and scatters them back.
    fn update(&self, values: &mut [f64], change: impl FnOnce(MatMut<f64>, MatMut<f64>)) {
        let mut local = Col::from_fn(self.indices.len(), |row| values[self.indices[row]]);
        let (eliminated, rest) = local.as_mat_mut().split_at_row_mut(self.upper.nrows());
        change(eliminated, rest);
        self.indices.iter().zip(local.iter()).for_each(|(&index, &value)| values[index] = value);
    }
}

fn factor_subtree(
    tree: &EliminationTree,
    first_leaf: usize,
    assemble: &(dyn Fn(usize) -> ElementMatrix + Sync),
    depth: usize,
) -> Option<Subtree> {
    match tree {
        EliminationTree::Empty => None,
        EliminationTree::Leaf => Some(eliminate(assemble(first_leaf), Vec::new())),
        EliminationTree::Branch(children) => {
            let first_leaves = [first_leaf, first_leaf + children[0].leaf_count()];
            let factor_child = |side: usize| factor_subtree(&children[side], first_leaves[side], assemble, depth + 1);
            let children = match depth < MAX_PARALLEL_DEPTH {
                true => rayon::join(|| factor_child(0), || factor_child(1)),
                false => (factor_child(0), factor_child(1)),
            };
            match children {
                (Some(first), Some(second)) => Some(merge(first, second)),
                (first, second) => first.or(second),
            }
        }
    }
}

/// Adds the Schur complements of two subtrees, and eliminates the unknowns that they have in common.
#[inline(never)]
fn merge(first: Subtree, second: Subtree) -> Subtree {
    let mut blocks: Vec<_> = first.shared.iter().chain(&second.shared).cloned().collect();
    blocks.sort_unstable_by_key(|block| block.start);
    let mut private = Vec::new();
    let mut shared = Vec::new();
    for copies in blocks.chunk_by(|a, b| a == b) {
        if copies.len() == 2 { &mut private } else { &mut shared }.push(copies[0].clone());
    }
    let mut size = 0;
    let mut offsets = Vec::new();
    for block in private.iter().chain(&shared) {
        offsets.push((block.start, size));
        size += block.len();
    }
    offsets.sort_unstable();
    let mut matrix = Mat::zeros(size, size);
    let mut fronts = Vec::new();
    for child in [first, second] {
        let locate = |block: &Range<usize>| {
            let start = offsets[offsets.partition_point(|&(first_index, _)| first_index < block.start)].1;
            start..start + block.len()
        };
        let targets: Vec<_> = child.shared.iter().map(locate).collect();
        let skipped = child.matrix.nrows() - targets.iter().map(Range::len).sum::<usize>();
        for (source_column, column) in (skipped..).zip(targets.iter().cloned().flatten()) {
            let mut source = child.matrix.col_as_slice(source_column)[skipped..].iter();
            let target = matrix.col_as_slice_mut(column);
            for rows in &targets {
                let (head, tail) = source.as_slice().split_at(rows.len());
                target[rows.clone()].iter_mut().zip(head).for_each(|(sum, entry)| *sum += entry);
                source = tail.iter();
            }
        }
        if fronts.is_empty() { fronts = child.fronts } else { fronts.extend(child.fronts) }
    }
    eliminate(ElementMatrix { private, shared, matrix }, fronts)
}

fn eliminate(ElementMatrix { private, shared, mut matrix }: ElementMatrix, mut fronts: Vec<Front>) -> Subtree {
    let count = private.iter().map(Range::len).sum();
    eliminate_leading(matrix.as_mut(), count);
    fronts.push(Front {
        indices: private.iter().chain(&shared).cloned().flatten().collect(),
        upper: matrix.get(..count, ..).to_owned(),
        lower: matrix.get(count.., ..count).to_owned(),
    });
    Subtree { fronts, shared, matrix }
}

/// Gaussian elimination of the first `count` unknowns. The rest of the matrix becomes their Schur complement.
fn eliminate_leading(matrix: MatMut<f64>, count: usize) {
    let (mut diagonal, mut right, mut below, rest) = matrix.split_at_mut(count, count);
    factor_dense(diagonal.rb_mut());
    solve_unit_lower_triangular_in_place(diagonal.rb(), right.rb_mut(), Par::Seq);
    solve_lower_triangular_in_place(diagonal.rb().transpose(), below.rb_mut().transpose_mut(), Par::Seq);
    matmul(rest, Accum::Add, below.rb(), right.rb(), -1.0, Par::Seq);
}

fn factor_dense(mut matrix: MatMut<f64>) {
    let size = matrix.nrows();
    if size > UNBLOCKED_SIZE {
        let half = (size / 2).next_multiple_of(4);
        eliminate_leading(matrix.rb_mut(), half);
        return factor_dense(matrix.get_mut(half.., half..));
    }
    for pivot in 0..size {
        let reciprocal = matrix[(pivot, pivot)].recip();
        for row in pivot + 1..size {
            matrix[(row, pivot)] *= reciprocal;
            for column in pivot + 1..size {
                matrix[(row, column)] -= matrix[(row, pivot)] * matrix[(pivot, column)];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ring of elements, each with 11 unknowns of its own and 5 shared with each neighbour.
    fn assemble_ring_element(index: usize) -> ElementMatrix {
        let shared = [index, (index + 1) % 5].map(|face| 55 + 5 * face..60 + 5 * face);
        let entry = |row: usize, column: usize| {
            ((index + 3 * row + 7 * column * column) as f64).sin() + 9.0 * f64::from(row == column)
        };
        ElementMatrix {
            private: vec![11 * index..11 * index + 11; 1],
            shared: shared.into(),
            matrix: Mat::from_fn(21, 21, entry),
        }
    }

    #[test]
    fn solutions_satisfy_the_assembled_system_and_its_transpose() {
        let tree = (0..5).fold(EliminationTree::Empty, |tree, _| EliminationTree::branch(tree, EliminationTree::Leaf));
        let factors = MultifrontalLu::factor(&tree, &assemble_ring_element);
        let mut dense = Mat::<f64>::zeros(80, 80);
        for element in (0..5).map(assemble_ring_element) {
            let indices: Vec<_> = element.private.into_iter().chain(element.shared).flatten().collect();
            for (row, column) in (0..21).flat_map(|row| (0..21).map(move |column| (row, column))) {
                dense[(indices[row], indices[column])] += element.matrix[(row, column)];
            }
        }
        let right_side = Col::from_fn(80, |row| (row as f64).cos());
        for (is_transposed, matrix) in [(false, dense.as_ref()), (true, dense.transpose())] {
            let mut solution: Vec<_> = right_side.iter().copied().collect();
            factors.solve_in_place(&mut solution, is_transposed);
            assert!((matrix * faer::ColRef::from_slice(&solution) - &right_side).norm_l2() < 1e-12);
        }
    }
}
