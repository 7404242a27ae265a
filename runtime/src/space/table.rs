//! Derivatives of a product basis at a set of points, and the products that assembly takes with them.

use std::sync::Arc;

use faer::{Mat, MatMut};
use raphson_dsl::{MAX_AXES, MultiIndex};

use crate::backend::dispatch_simd;

/// The one-dimensional polynomials along one axis.
pub(super) struct AxisTable {
    pub axis: usize,
    /// One matrix `[points, degrees]` per order of derivative.
    pub by_order: Vec<Mat<f64>>,
}

/// Stores only the one-dimensional factors of the functions, so that it stays in cache.
pub(crate) struct BasisTable {
    pub(super) derivatives: Vec<MultiIndex>,
    pub(super) axis_tables: Vec<AxisTable>,
    /// The degree of each function along each axis.
    pub(super) axis_degrees: Arc<[[u8; MAX_AXES]]>,
}

/// One derivative of every function in a table, times a factor at each point.
pub(crate) struct TableTerm<'a> {
    pub table: &'a BasisTable,
    /// The result of [`BasisTable::index_of`].
    pub derivative: usize,
    pub point_factors: Vec<f64>,
}

/// Adds `scale` times the elementwise product of `factors` to `target`.
#[inline(always)]
fn add_product<const N: usize>(target: &mut [f64], scale: f64, mut factors: [&[f64]; N]) {
    // Equal lengths let the compiler remove the bounds checks and vectorise.
    for factor in &mut factors {
        *factor = &factor[..target.len()];
    }
    for (point, sum) in target.iter_mut().enumerate() {
        let mut product = scale;
        for factor in factors {
            product *= factor[point];
        }
        *sum += product;
    }
}

impl BasisTable {
    pub fn function_count(&self) -> usize {
        self.axis_degrees.len()
    }

    /// The index of the derivative `orders`, which must have been tabulated.
    pub fn index_of(&self, orders: MultiIndex) -> usize {
        let index = self.derivatives.iter().position(|&derivative| derivative == orders);
        index.unwrap_or_else(|| panic!("derivative {orders:?} is not among the tabulated {:?}", self.derivatives))
    }

    /// Adds one derivative of one function to `target`, times `scale` and any `point_factors`.
    #[inline(always)]
    fn add_function(
        &self,
        target: &mut [f64],
        derivative: usize,
        function: usize,
        scale: f64,
        point_factors: Option<&[f64]>,
    ) {
        let mut factors = [point_factors.unwrap_or_default(); MAX_AXES + 1];
        let mut factor_count = usize::from(point_factors.is_some());
        let MultiIndex(orders) = &self.derivatives[derivative];
        for AxisTable { axis, by_order } in &self.axis_tables {
            let order = orders[*axis];
            let degree = self.axis_degrees[function][*axis];
            if order > degree {
                return;
            }
            factors[factor_count] = by_order[usize::from(order)].col_as_slice(degree.into());
            factor_count += 1;
        }
        // A constant number of factors unrolls the inner loop.
        let [a, b, c, d, e] = factors;
        match factor_count {
            0 => add_product(target, scale, []),
            1 => add_product(target, scale, [a]),
            2 => add_product(target, scale, [a, b]),
            3 => add_product(target, scale, [a, b, c]),
            4 => add_product(target, scale, [a, b, c, d]),
            _ => add_product(target, scale, [a, b, c, d, e]),
        }
    }

    /// One derivative of every function, as a matrix `[points, functions]`.
    pub fn to_matrix(&self, derivative: usize, point_count: usize) -> Mat<f64> {
        let mut matrix = Mat::zeros(point_count, self.function_count());
        dispatch_simd(
            #[inline(always)]
            || {
                for function in 0..self.function_count() {
                    self.add_function(matrix.col_as_slice_mut(function), derivative, function, 1.0, None);
                }
            },
        );
        matrix
    }

    /// Adds `factor` times one derivative of a linear combination to `values`. Extra `coefficients` are ignored.
    pub fn add_values(&self, values: &mut [f64], derivative: usize, coefficients: &[f64], factor: f64) {
        dispatch_simd(
            #[inline(always)]
            || {
                for (function, &coefficient) in coefficients[..self.function_count()].iter().enumerate() {
                    if coefficient != 0.0 {
                        self.add_function(values, derivative, function, factor * coefficient, None);
                    }
                }
            },
        );
    }
}

/// Adds `terms` to `matrix`, which is `[points, functions]`. Each column is completed while it is in cache.
pub(crate) fn add_table_terms(matrix: MatMut<f64>, terms: &[TableTerm]) {
    dispatch_simd(
        #[inline(always)]
        || {
            for (function, column) in matrix.col_iter_mut().enumerate() {
                let column = column.try_as_col_major_mut().expect("`matrix` is column-major").as_slice_mut();
                for term in terms {
                    term.table.add_function(column, term.derivative, function, 1.0, Some(&term.point_factors));
                }
            }
        },
    );
}
