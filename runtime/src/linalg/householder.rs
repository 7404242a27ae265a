//! Dense Householder QR that keeps its reflectors, so that they can be applied to later right-hand sides.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::householder::{
    apply_block_householder_sequence_transpose_on_the_left_in_place_scratch as apply_reflectors_scratch,
    apply_block_householder_sequence_transpose_on_the_left_in_place_with_conj as apply_reflectors,
};
use faer::linalg::qr::no_pivoting::factor::{qr_in_place, qr_in_place_scratch, recommended_block_size};
use faer::{Conj, Mat, MatMut, MatRef, Par};

/// The block Householder factors of an in-place QR. The reflectors and `R` are stored in the factored matrix.
pub(super) struct HouseholderQr {
    block_factors: Mat<f64>,
    /// The number of rows of `R`. It is less than the column count if columns are linearly dependent.
    pub rank: usize,
}

impl HouseholderQr {
    /// Overwrites `matrix` with its reflectors and `R`.
    pub fn factor(matrix: MatMut<f64>) -> Self {
        let (row_count, column_count) = matrix.shape();
        let block_size = recommended_block_size::<f64>(row_count, column_count);
        let mut block_factors = Mat::zeros(block_size, row_count.min(column_count));
        let scratch_size =
            qr_in_place_scratch::<f64>(row_count, column_count, block_size, Par::Seq, Default::default());
        let mut scratch = MemBuffer::new(scratch_size);
        let stack = MemStack::new(&mut scratch);
        let rank = qr_in_place(matrix, block_factors.as_mut(), Par::Seq, stack, Default::default()).rank;
        Self { block_factors, rank }
    }

    /// Multiplies `target` by `Qᵀ`. `factored` is the matrix that [`Self::factor`] overwrote.
    pub fn apply_q_transposed(&self, factored: MatRef<f64>, target: MatMut<f64>) {
        if self.rank == 0 || target.ncols() == 0 {
            return;
        }
        let scratch_size =
            apply_reflectors_scratch::<f64>(factored.nrows(), self.block_factors.nrows(), target.ncols());
        let mut scratch = MemBuffer::new(scratch_size);
        let reflectors = factored.subcols(0, self.rank);
        let block_factors = self.block_factors.subcols(0, self.rank);
        apply_reflectors(reflectors, block_factors, Conj::No, target, Par::Seq, MemStack::new(&mut scratch));
    }
}
