//! Cholesky factorization through faer, in parallel over tasks.

use candle_core::{Device, Result, Tensor};
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Mat, MatMut, Par};
use rayon::prelude::*;

use super::jacobian::{NormalEquations, TiledJacobian, with_tiles};
use super::operations::view_matrix;
use super::{as_cpu_storage, lock_storage};
use crate::backend::operations::MatrixBatch;
use crate::backend::{BatchedJacobian, Cholesky, download};

/// Each worker accumulates a separate Gram matrix.
const MAX_WORKERS_PER_TASK: usize = 8;

pub(crate) struct CholeskyFactors {
    /// Each task's lower triangular factor, or `None` if its factorization failed or was skipped.
    factors: Vec<Option<Mat<f64>>>,
}

pub(in crate::backend) fn factor_normal_equations(
    jacobian: &BatchedJacobian,
    ridges: &Tensor,
    parallelize_single_task: bool,
) -> Result<(Cholesky, Tensor)> {
    let ridges = download(ridges)?;
    let task_count = ridges.len();
    let column_count = jacobian.column_count();
    let worker_count = if parallelize_single_task && task_count == 1 {
        rayon::current_num_threads().min(MAX_WORKERS_PER_TASK)
    } else {
        1
    };
    let factor_task = |tiled: &TiledJacobian, task: usize| {
        if ridges[task].is_nan() {
            return (None, vec![0.0; column_count]);
        }
        let NormalEquations { gram, rhs } = form_normal_equations(tiled, task, worker_count);
        (factor_with_ridge(gram, ridges[task]), rhs.col_as_slice(0).to_vec())
    };
    let (factors, rhs_by_task): (Vec<_>, Vec<_>) = with_tiles(jacobian, |tiled| {
        (0..task_count).into_par_iter().with_max_len(1).map(|task| factor_task(tiled, task)).unzip()
    })?;
    let rhs = Tensor::from_vec(rhs_by_task.concat(), (task_count, 1, column_count), &Device::Cpu)?;
    Ok((Cholesky::Cpu(CholeskyFactors { factors }), rhs))
}

/// The workers' contributions are summed in a fixed order, so the result does not depend on scheduling.
fn form_normal_equations(tiled: &TiledJacobian, task: usize, worker_count: usize) -> NormalEquations {
    let mut contributions: Vec<_> = (0..worker_count)
        .into_par_iter()
        .map(|worker| tiled.accumulate_normal_equations(task, worker, worker_count))
        .collect();
    let mut sum = contributions.remove(0);
    for contribution in contributions {
        sum.gram += contribution.gram;
        sum.rhs += contribution.rhs;
    }
    sum
}

pub(in crate::backend) fn factor_matrices(matrices: &Tensor, ridges: &Tensor) -> Result<Cholesky> {
    let ridges = download(ridges)?;
    let batch = MatrixBatch::new(matrices)?;
    let storage = lock_storage(matrices);
    let values = as_cpu_storage(&storage)?.as_slice::<f64>()?;
    let factor_task =
        |(task, &ridge)| factor_with_ridge(view_matrix(values, &batch, task).transpose().to_owned(), ridge);
    Ok(Cholesky::Cpu(CholeskyFactors { factors: ridges.par_iter().enumerate().map(factor_task).collect() }))
}

/// Returns `None` unless `matrix + ridge·I` is positive definite. Only the lower triangle is read.
fn factor_with_ridge(mut matrix: Mat<f64>, ridge: f64) -> Option<Mat<f64>> {
    for k in 0..matrix.nrows() {
        matrix[(k, k)] += ridge;
    }
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f64>(matrix.nrows(), Par::Seq, Default::default()));
    let stack = MemStack::new(&mut scratch);
    cholesky_in_place(matrix.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
    Some(matrix)
}

impl CholeskyFactors {
    pub fn solve(&self, rhs: &Tensor) -> Result<Tensor> {
        let column_count = rhs.dims()[2];
        let mut solutions = download(rhs)?;
        solutions.par_chunks_mut(column_count).zip(&self.factors).for_each(|(solution, factor)| {
            let Some(factor) = factor else { return solution.fill(f64::NAN) };
            let mut solution = MatMut::from_column_major_slice_mut(solution, column_count, 1);
            solve_lower_triangular_in_place(factor.as_ref(), solution.as_mut(), Par::Seq);
            solve_upper_triangular_in_place(factor.transpose(), solution, Par::Seq);
        });
        Tensor::from_vec(solutions, rhs.shape(), &Device::Cpu)
    }
}
