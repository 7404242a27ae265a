//! Integrals of coefficients times products of test and trial functions: the blocks of an element's matrix.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par, unzip, zip};

use super::integrands::{PointTable, TRACE};
use crate::backend::dispatch_simd;

/// Fewer consecutive points than this with zero coefficients are not worth a second matrix product.
const MIN_SKIPPED_POINTS: usize = 12;

/// The coefficient of one channel of a row's test function, times one channel of a column's trial function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Coupling {
    pub row: usize,
    pub column: usize,
    pub test: usize,
    pub trial: usize,
}

/// One channel of a basis at a run of points, and where its functions lie in an element's matrix.
#[derive(Clone, Copy)]
pub(super) struct ChannelTable<'a> {
    pub values: MatRef<'a, f64>,
    pub offset: usize,
}

/// Couplings that one matrix product serves. They share their test channel, or else their trial channel.
pub(super) struct Product<'a> {
    shares_trial: bool,
    couplings: Vec<(Coupling, &'a [f64])>,
}

/// Groups couplings into few products. The functions of a row or a column must be the same in all the channels that a
/// product sums, so traces and elements are grouped apart.
pub(super) fn group_couplings<'a>(couplings: impl Iterator<Item = (Coupling, &'a [f64])>) -> Vec<Product<'a>> {
    let shares_trial = |coupling: &Coupling| coupling.test < TRACE && (coupling.trial == 0 || coupling.trial == TRACE);
    let key = |(coupling, _): &(Coupling, _)| {
        let shared_channel = if shares_trial(coupling) { coupling.trial } else { coupling.test };
        (coupling.row, coupling.column, shares_trial(coupling), shared_channel, coupling.trial == TRACE)
    };
    let mut sorted: Vec<_> = couplings.collect();
    sorted.sort_by_key(key);
    let to_product =
        |run: &[(Coupling, &'a [f64])]| Product { shares_trial: shares_trial(&run[0].0), couplings: run.to_vec() };
    sorted.chunk_by(|a, b| key(a) == key(b)).map(to_product).collect()
}

/// Adds integrals to one element's matrix.
pub(super) struct MatrixIntegrator<'m> {
    matrix: MatMut<'m, f64>,
    weighted: Vec<f64>,
    combined: Vec<f64>,
}

impl<'m> MatrixIntegrator<'m> {
    pub fn new(matrix: MatMut<'m, f64>) -> Self {
        Self { matrix, weighted: Vec::new(), combined: Vec::new() }
    }

    /// Adds a coupling whose coefficient is constant, from the integrals that the table keeps.
    pub fn add_constant(
        &mut self,
        table: &PointTable,
        coupling: Coupling,
        coefficient: f64,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let (means, factor) = table.get_mean_products(coupling.test, coupling.trial);
        let means = means.get(..rows.len(), ..columns.len());
        let factor = factor * coefficient;
        zip!(self.matrix.as_mut().get_mut(rows, columns), means).for_each(|unzip!(sum, mean)| *sum += factor * mean);
    }

    /// Adds the integral of a product over `points`. `tabulate` gives a row's or a column's channel at those points.
    pub fn add_product<'t>(
        &mut self,
        table: &PointTable,
        points: Range<usize>,
        product: &Product,
        tabulate: impl Fn(usize, usize) -> ChannelTable<'t>,
    ) {
        let is_nonzero = |&point: &usize| product.couplings.iter().any(|(_, coefficients)| coefficients[point] != 0.0);
        let mut nonzero = points.clone().filter(is_nonzero).peekable();
        while let Some(start) = nonzero.next() {
            let mut end = start + 1;
            while let Some(point) = nonzero.next_if(|point| point - end < MIN_SKIPPED_POINTS) {
                end = point + 1;
            }
            self.add_run(table, start..end, product, |row, channel| {
                let whole = tabulate(row, channel);
                ChannelTable { values: whole.values.subrows(start - points.start, end - start), ..whole }
            });
        }
    }

    fn add_run<'t>(
        &mut self,
        table: &PointTable,
        points: Range<usize>,
        product: &Product,
        tabulate: impl Fn(usize, usize) -> ChannelTable<'t>,
    ) {
        let first = product.couplings[0].0;
        let test = tabulate(first.row, first.test);
        let trial = tabulate(first.column, first.trial);
        let function_count = if product.shares_trial { test.values.ncols() } else { trial.values.ncols() };
        self.combined.clear();
        self.combined.resize(points.len() * function_count, 0.0);
        for (coupling, coefficients) in &product.couplings {
            let scale = table.channel_scales[coupling.test] * table.channel_scales[coupling.trial];
            let pairs = coefficients[points.clone()].iter().zip(&table.weights[points.clone()]);
            self.weighted.clear();
            self.weighted.extend(pairs.map(|(coefficient, weight)| scale * coefficient * weight));
            let summed = if product.shares_trial {
                tabulate(coupling.row, coupling.test)
            } else {
                tabulate(coupling.column, coupling.trial)
            };
            add_scaled_rows(&mut self.combined, &self.weighted, summed.values);
        }
        let combined = MatRef::from_column_major_slice(&self.combined, points.len(), function_count);
        let (left, right) = if product.shares_trial { (combined, trial.values) } else { (test.values, combined) };
        let target = self.matrix.as_mut().submatrix_mut(test.offset, trial.offset, left.ncols(), right.ncols());
        matmul(target, Accum::Add, left.transpose(), right, 1.0, Par::Seq);
    }
}

/// `target += diag(factors)·matrix`, for a column-major `target`.
pub(super) fn add_scaled_rows(target: &mut [f64], factors: &[f64], matrix: MatRef<f64>) {
    dispatch_simd(
        #[inline(always)]
        || {
            for (target, column) in target.chunks_exact_mut(factors.len()).zip(matrix.col_iter()) {
                let column = column.try_as_col_major().expect("tables are column-major").as_slice();
                target.iter_mut().zip(factors).zip(column).for_each(|((sum, factor), entry)| *sum += factor * entry);
            }
        },
    );
}
