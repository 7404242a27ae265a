//! L2 projection onto a Legendre basis.

use faer::{Mat, MatRef};
use raphson_dsl::Point;

use super::legendre::LegendreBasis;
use crate::mesh::{Cell, QuadraturePoints, QuadratureRule};

/// Projects functions on cells by a Gauss rule, under which the basis is orthonormal.
pub(crate) struct Projector {
    reference_points: Vec<Point>,
    /// `[points, functions]`: the basis times the quadrature weights.
    weighted_basis: Mat<f64>,
}

impl Projector {
    pub fn new(axis_count: usize, basis: &LegendreBasis) -> Self {
        let quadrature = QuadraturePoints::grid(&Cell::reference(axis_count), &QuadratureRule::gauss(basis.degree + 1));
        let reference_points: Vec<_> = quadrature.points().collect();
        let weighted_basis = basis.tabulate_weighted(&reference_points, quadrature.weights);
        Self { reference_points, weighted_basis }
    }

    /// The coefficients on `cell`, as `[components, functions]`, of a `function` that returns `[points, components]`.
    pub fn project(&self, cell: &Cell, function: impl FnOnce(&[Point]) -> Vec<f64>) -> Vec<f64> {
        let points: Vec<_> = self.reference_points.iter().map(|&point| cell.to_physical(point)).collect();
        let values = function(&points);
        let component_count = values.len() / points.len();
        let values = MatRef::from_row_major_slice(&values, points.len(), component_count);
        let coefficients = self.weighted_basis.transpose() * values;
        (0..component_count).flat_map(|component| coefficients.col_as_slice(component)).copied().collect()
    }
}
