//! The linearized equations with their coefficients frozen at one point, and the exponential solutions of those.
//!
//! Substituting `exp(z·s + i·k·x)` turns the equations into a matrix polynomial in `z`. Its roots are growth rates if `s`
//! is time, and otherwise give the wavenumbers of the waves that the equations carry.

use faer::linalg::solvers::Solve;
use faer::{Mat, c64};
use raphson_dsl::{Constraint, MultiIndex, Point, StateVariable};

/// A root this many times farther away than the shift is an infinite one, which a constraint causes, plus rounding.
const MAX_ROOT_OVER_SHIFT: f64 = 1e5;
/// A factor on each shift, so that it is no root by coincidence.
const GENERIC_FACTOR: f64 = 1.137;

/// A nonzero coefficient of the linearized constraint.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SymbolTerm {
    pub residual: usize,
    pub component: usize,
    pub orders: MultiIndex,
    pub coefficient: f64,
}

/// The linearization of one constraint at one point, in the fields alone.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Symbol {
    pub terms: Vec<SymbolTerm>,
}

impl Symbol {
    /// `get_entry` gives the value of each entry of the constraint's Jacobian.
    pub fn new(constraint: &Constraint, get_entry: impl Fn(usize) -> f64) -> Self {
        let mut terms = Vec::new();
        for (index, entry) in constraint.jacobian.iter().enumerate() {
            if let StateVariable::Jet { component, orders, .. } = constraint.variables[entry.variable] {
                terms.push(SymbolTerm { residual: entry.residual, component, orders, coefficient: get_entry(index) });
            }
        }
        Self { terms }
    }

    /// The equations that advance `components` in `time`, in those components alone, renumbered. `None` unless they are
    /// as many as the components.
    pub fn restrict(&self, components: &[usize], time: usize) -> Option<Self> {
        let advances = |term: &&SymbolTerm| term.orders.0[time] > 0 && components.contains(&term.component);
        let mut residuals: Vec<_> = self.terms.iter().filter(advances).map(|term| term.residual).collect();
        residuals.dedup();
        let renumber = |term: &SymbolTerm| {
            let residual = residuals.iter().position(|&residual| residual == term.residual)?;
            let component = components.iter().position(|&component| component == term.component)?;
            Some(SymbolTerm { residual, component, ..*term })
        };
        (residuals.len() == components.len()).then(|| Self { terms: self.terms.iter().filter_map(renumber).collect() })
    }

    /// Each equation as one in its most differentiated component alone.
    pub fn list_diagonal_blocks(&self) -> Vec<Self> {
        let to_block = |terms: &[SymbolTerm]| {
            let leading = terms.iter().max_by_key(|term| term.orders.total()).map(|term| term.component);
            let kept = terms.iter().filter(|term| Some(term.component) == leading);
            Self { terms: kept.map(|&term| SymbolTerm { residual: 0, component: 0, ..term }).collect() }
        };
        self.terms.chunk_by(|first, second| first.residual == second.residual).map(to_block).collect()
    }

    /// The finite roots along `axis`, and perhaps their conjugates, at the `wavenumbers` along the other axes. They are
    /// most accurate up to `magnitude`. Empty if the system is not square or is degenerate.
    pub fn find_roots(&self, axis: usize, wavenumbers: Point, magnitude: f64) -> Vec<c64> {
        let count = self.terms.iter().map(|term| term.component + 1).max().unwrap_or(0);
        if self.terms.iter().map(|term| term.residual + 1).max() != Some(count) {
            return Vec::new();
        }
        // The companion form `(constant + z·linear)·v = 0`, whose unknowns are each component's lower derivatives.
        let mut starts = vec![0];
        for component in 0..count {
            let orders = self.terms.iter().filter(|term| term.component == component).map(|term| term.orders.0[axis]);
            starts.push(starts[component] + usize::from(orders.max().unwrap_or(0).max(1)));
        }
        let size = starts[count];
        let mut constant = Mat::<c64>::zeros(size, size);
        let mut linear = Mat::<c64>::zeros(size, size);
        for term in &self.terms {
            let transverse = term.orders.steps().filter(|&other| other != axis);
            let order = usize::from(term.orders.0[axis]);
            // In units of `magnitude`.
            let value = transverse.map(|other| c64::new(0.0, wavenumbers[other])).product::<c64>()
                * (term.coefficient * magnitude.powi(order as i32));
            match starts[term.component] + order {
                column if column < starts[term.component + 1] => constant[(term.residual, column)] += value,
                column => linear[(term.residual, column - 1)] += value,
            }
        }
        let chained_columns = (1..size).filter(|column| !starts.contains(column));
        for (row, column) in (count..).zip(chained_columns) {
            constant[(row, column)] = c64::new(-1.0, 0.0);
            linear[(row, column - 1)] = c64::new(1.0, 0.0);
        }
        let mut roots = solve_pencil(&constant, &linear);
        roots.iter_mut().for_each(|root| *root *= magnitude);
        roots
    }
}

/// The finite `z` at which `constant + z·linear` is singular, by shift and invert.
fn solve_pencil(constant: &Mat<c64>, linear: &Mat<c64>) -> Vec<c64> {
    let size = constant.nrows();
    if size == 1 {
        return Some(-constant[(0, 0)] / linear[(0, 0)]).into_iter().filter(|root| root.is_finite()).collect();
    }
    // A real matrix of twice the size has the roots and their conjugates.
    let to_real = |get: &dyn Fn(usize, usize) -> c64| {
        Mat::from_fn(2 * size, 2 * size, |row, column| {
            let value = get(row % size, column % size);
            [[value.re, -value.im], [value.im, value.re]][row / size][column / size]
        })
    };
    let shifted = to_real(&|row, column| constant[(row, column)] + linear[(row, column)] * GENERIC_FACTOR);
    let mut inverse = shifted.partial_piv_lu().solve(to_real(&|row, column| linear[(row, column)]));
    if !inverse.is_all_finite() {
        return Vec::new();
    }
    balance_matrix(&mut inverse);
    let finite = inverse.eigenvalues().unwrap_or_default().into_iter();
    finite.filter(|value| value.norm() * MAX_ROOT_OVER_SHIFT > 1.0).map(|value| GENERIC_FACTOR - value.inv()).collect()
}

/// A diagonal similarity that equalises each row's norm with its column's, so that the fields' units cost no accuracy.
fn balance_matrix(matrix: &mut Mat<f64>) {
    const SWEEP_COUNT: usize = 4;
    let size = matrix.nrows();
    for index in (0..SWEEP_COUNT).flat_map(|_| 0..size) {
        let others = || (0..size).filter(|&other| other != index);
        let row_norm: f64 = others().map(|other| matrix[(index, other)].abs()).sum();
        let column_norm: f64 = others().map(|other| matrix[(other, index)].abs()).sum();
        // A row or a column that is zero off the diagonal decouples its eigenvalue.
        let [row_factor, column_factor] = match (column_norm / row_norm).sqrt() {
            factor if factor.is_normal() => [factor, factor.recip()],
            _ => [0.0; 2],
        };
        for other in others() {
            matrix[(index, other)] *= row_factor;
            matrix[(other, index)] *= column_factor;
        }
    }
}
