//! Polynomials on one element or face, orthonormal over the part of it that lies in the domain.

use std::sync::{Arc, OnceLock};

use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Mat, MatMut, Par};
use raphson_dsl::{MAX_AXES, MultiIndex, Point};

use super::{Basis, LegendreBasis};
use crate::mesh::{Cell, QuadraturePoints};

/// The highest degree of a local basis.
pub(crate) const MAX_LOCAL_DEGREE: usize = 32;

/// The Legendre basis along the free axes of `cell`.
pub(crate) fn get_legendre_basis(cell: &Cell, degree: usize) -> &'static Arc<LegendreBasis> {
    type ByDegree = [OnceLock<Arc<LegendreBasis>>; MAX_LOCAL_DEGREE + 1];
    static BASES: [ByDegree; 1 << MAX_AXES] = [const { [const { OnceLock::new() }; _] }; _];
    let axis_mask: usize = cell.free_axes().map(|axis| 1 << axis).sum();
    BASES[axis_mask][degree].get_or_init(|| Arc::new(LegendreBasis::new(cell.free_axes(), degree)))
}

/// Functions of mean square 1, sorted by degree, so that those of a lower degree are a prefix.
#[derive(Clone)]
pub(crate) struct LocalBasis {
    pub bounding_box: Cell,
    /// `R` in `legendre = orthonormal·R`. `None` where the domain fills the box.
    triangle: Option<Arc<Mat<f64>>>,
}

impl LocalBasis {
    pub fn on_box(bounding_box: Cell) -> Self {
        Self { bounding_box, triangle: None }
    }

    /// The basis up to `degree` that is orthonormal in a quadrature rule within the box.
    pub fn on_points(bounding_box: Cell, degree: usize, points: &QuadraturePoints) -> Self {
        let mut table = Self::on_box(bounding_box).tabulate(degree, points.points(), 1).remove(0);
        let measure: f64 = points.weights.iter().sum();
        let roots: Vec<_> = points.weights.iter().map(|weight| (weight / measure).sqrt()).collect();
        for column in 0..table.ncols() {
            table.col_as_slice_mut(column).iter_mut().zip(&roots).for_each(|(entry, root)| *entry *= root);
        }
        // A function that is zero to rounding on these points must still get a regular diagonal entry.
        let floor = Mat::<f64>::identity(table.ncols(), table.ncols()) * 1e-11;
        let mut triangle = faer::concat![[table], [floor]].qr().thin_R().to_owned();
        // The constant stays 1, whichever sign the factorization gave it.
        let sign = triangle[(0, 0)].signum();
        triangle.row_mut(0).iter_mut().for_each(|entry| *entry *= sign);
        Self { bounding_box, triangle: Some(Arc::new(triangle)) }
    }

    /// The same functions after the affine map that takes the cell `from` to the cell `to`.
    pub fn move_with(&self, from: &Cell, to: &Cell) -> Self {
        let map_corner = |corner| if from == to { corner } else { to.to_physical(from.to_reference(corner)) };
        let bounding_box = Cell { low: map_corner(self.bounding_box.low), high: map_corner(self.bounding_box.high) };
        Self { bounding_box, triangle: self.triangle.clone() }
    }

    pub fn function_count(&self, degree: usize) -> usize {
        get_legendre_basis(&self.bounding_box, degree).len()
    }

    /// One matrix of points by functions for each channel: the values, and then the derivative along each axis in
    /// reference coordinates.
    pub fn tabulate(&self, degree: usize, points: impl Iterator<Item = Point>, channel_count: usize) -> Vec<Mat<f64>> {
        let reference_points: Vec<_> = points.map(|point| self.bounding_box.to_reference(point)).collect();
        let derivatives = (0..channel_count - 1).map(|axis| MultiIndex::along(axis, 1));
        let orders: Vec<_> = std::iter::once(MultiIndex::NONE).chain(derivatives).collect();
        let table = get_legendre_basis(&self.bounding_box, degree).tabulate(&reference_points, &orders);
        let expand = |channel| {
            let mut matrix = table.to_matrix(channel, reference_points.len());
            if let Some(triangle) = &self.triangle {
                let leading = triangle.get(..matrix.ncols(), ..matrix.ncols());
                solve_lower_triangular_in_place(leading.transpose(), matrix.as_mut().transpose_mut(), Par::Seq);
            }
            matrix
        };
        (0..channel_count).map(expand).collect()
    }

    /// Turns coefficients of this basis into those of the Legendre basis on its box.
    pub fn convert_to_legendre(&self, coefficients: &mut [f64]) {
        if let Some(triangle) = &self.triangle {
            let count = coefficients.len();
            let column = MatMut::from_column_major_slice_mut(coefficients, count, 1);
            solve_upper_triangular_in_place(triangle.get(..count, ..count), column, Par::Seq);
        }
    }
}
