//! Sparse and dense factorizations.

mod block_sparse;
pub(crate) mod conjugate_gradients;
mod gmres;
mod householder;
mod lanes;
mod multifrontal_lu;
mod multifrontal_qr;

pub(crate) use block_sparse::{BlockSparseMatrix, EliminationTree, MatrixBlock};
pub(crate) use gmres::{add_scaled, solve_gmres};
pub(crate) use lanes::{LaneCholesky, PANEL, PackedMatrix, PanelColumn, compute_dot_product};
pub(crate) use multifrontal_lu::{ElementMatrix, MultifrontalLu};
pub(crate) use multifrontal_qr::MultifrontalQr;
