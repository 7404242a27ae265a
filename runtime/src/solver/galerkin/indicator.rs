//! Attributes the difference between the two degrees to elements and axes, and tells where the solution is smooth.
//!
//! With the difference `e`, solve the adjoint problem `Jᵀz = M·e`. Then `‖e‖² = -R·z`, for the residual `R` of the coarse
//! solution in the fine space. Each term of that product belongs to one basis function, and so to the place where its
//! part of the error arises, however far the equations then carry it (the dual weighted residual method).

use raphson_dsl::{MAX_AXES, Point};

use super::newton::NewtonSolution;
use crate::assembly::GalerkinSpace;
use crate::mesh::Cell;
use crate::space::{LegendreBasis, get_legendre_basis};

/// What one element shows of the error and of the solution.
#[derive(Clone, Debug, Default)]
pub(super) struct ElementIndicator {
    /// Its share of the error, split by the axis along which the resolution is short.
    pub error: Point,
    /// The factor by which the solution's coefficients fall from one degree to the next, at the highest degrees.
    pub decay_rate: f64,
    /// For each axis, near 1 if the solution is least smooth at the upper end, near -1 at the lower, and else near 0.
    pub singular_end: Point,
    /// The singular corners and edges that it touches.
    pub corners: Vec<Cell>,
}

impl ElementIndicator {
    pub fn total_error(&self) -> f64 {
        self.error.iter().sum()
    }
}

/// `weights` holds each component's factor on its squared difference. The indicators' errors sum to 1, or are all zero.
pub(super) fn compute_indicators(
    space: &GalerkinSpace,
    solution: &NewtonSolution,
    difference: &[f64],
    weights: &[f64],
    degree_drop: usize,
    corners: &[Cell],
) -> Vec<ElementIndicator> {
    let mesh = space.mesh;
    let mut load = vec![0.0; difference.len()];
    for (component, weight) in weights.iter().enumerate() {
        for element in 0..mesh.elements.len() {
            let range = space.component_range(component, element);
            crate::linalg::add_scaled(
                &mut load[range.clone()],
                weight * space.element_measure(element),
                &difference[range],
            );
        }
    }
    let mut products = solution.linearization.solve_transposed(load);
    products.iter_mut().zip(&solution.initial_residual).for_each(|(product, residual)| *product *= residual);

    let mut indicators: Vec<_> =
        (0..mesh.elements.len()).map(|element| measure_smoothness(space, solution, element)).collect();
    for corner in corners {
        for element in mesh.mesh.find_touching_patches(corner) {
            // An edge's end does not make an element singular.
            let is_along = |axis: usize| {
                corner.low[axis] < mesh.mesh.cells[element].high[axis]
                    && mesh.mesh.cells[element].low[axis] < corner.high[axis]
            };
            indicators[element].corners.extend(corner.free_axes().all(is_along).then_some(*corner));
        }
    }
    // The coarse functions' terms are due to quadrature alone, and mostly cancel.
    let mut coarse_sums = vec![0.0; indicators.len()];
    for (element, indicator) in indicators.iter_mut().enumerate() {
        let (cell, degree) = (&mesh.mesh.cells[element], mesh.elements[element].degree);
        for (component, index) in space.problem.components.iter().enumerate() {
            let coarse_degree = degree - degree_drop - usize::from(!index.is_primary);
            let terms = &products[space.component_range(component, element)];
            coarse_sums[element] += attribute_terms(terms, cell, degree, coarse_degree, 1.0, &mut indicator.error);
        }
    }
    for (index, face) in mesh.faces.iter().enumerate().filter(|&(index, _)| space.trace_function_count(index) > 0) {
        let degree = space.trace_degree(index);
        let blocks = (0..space.problem.group_count()).map(|group| &products[space.layout.face_block(group, index)]);
        for terms in blocks.flat_map(|block| block.chunks(space.trace_function_count(index))) {
            for element in face.elements.into_iter().flatten() {
                coarse_sums[element] += attribute_terms(
                    terms,
                    &face.cell,
                    degree,
                    degree - degree_drop,
                    0.5,
                    &mut indicators[element].error,
                );
            }
        }
    }
    let axis_count = space.problem.channel_count() - 1;
    for (indicator, sum) in indicators.iter_mut().zip(coarse_sums) {
        indicator.error[..axis_count].iter_mut().for_each(|error| *error += sum.abs() / axis_count as f64);
    }
    let total: f64 = indicators.iter().map(ElementIndicator::total_error).sum();
    let factor = if total.is_normal() { total.recip() } else { 0.0 };
    indicators
        .iter_mut()
        .for_each(|indicator| indicator.error = indicator.error.map(|error| (factor * error).max(0.0)));
    indicators
}

/// Adds `share` of each fine function's term to `error`, and returns that share of the coarse functions' sum.
fn attribute_terms(
    terms: &[f64],
    cell: &Cell,
    degree: usize,
    coarse_degree: usize,
    share: f64,
    error: &mut Point,
) -> f64 {
    let coarse_count = get_legendre_basis(cell, coarse_degree).axis_degrees().len();
    for (term, degrees) in terms.iter().zip(get_legendre_basis(cell, degree).axis_degrees()).skip(coarse_count) {
        let squares = degrees.map(|degree| f64::from(degree).powi(2));
        let per_square = share * term.abs() / squares.iter().sum::<f64>();
        error.iter_mut().zip(squares).for_each(|(error, square)| *error += per_square * square);
    }
    share * terms[..coarse_count].iter().sum::<f64>()
}

fn measure_smoothness(space: &GalerkinSpace, solution: &NewtonSolution, element: usize) -> ElementIndicator {
    let (cell, degree) = (&space.mesh.mesh.cells[element], space.mesh.elements[element].degree);
    let basis = get_legendre_basis(cell, degree);
    let count_up_to = |degree: usize| get_legendre_basis(cell, degree).axis_degrees().len();
    // Two degrees are taken together, since a symmetric solution has only every other one.
    let band_starts = [count_up_to(degree - 4), count_up_to(degree - 2)];
    let mut band_energies = [0.0; 2];
    let mut correlations = Correlations::default();
    for (component, _) in space.problem.components.iter().enumerate().filter(|(_, index)| index.is_primary) {
        let scale = solution.scales[component].max(f64::MIN_POSITIVE);
        let coefficients: Vec<_> =
            solution.state[space.component_range(component, element)].iter().map(|value| value / scale).collect();
        band_energies[0] += coefficients[band_starts[0]..band_starts[1]].iter().map(|value| value * value).sum::<f64>();
        band_energies[1] += coefficients[band_starts[1]..].iter().map(|value| value * value).sum::<f64>();
        correlations.add(basis, &coefficients, band_starts[1]);
    }
    let decay_rate = (band_energies[1] / band_energies[0]).powf(0.25);
    let singular_end = if space.mesh.elements[element].is_cut { Point::default() } else { correlations.normalize() };
    ElementIndicator {
        corners: Vec::new(),
        error: Point::default(),
        decay_rate: if decay_rate.is_nan() { 0.0 } else { decay_rate },
        singular_end,
    }
}

/// For each axis, how the highest coefficients correlate with those of one degree less along it. Legendre coefficients keep
/// their sign for a singularity at the upper end, and alternate for one at the lower.
#[derive(Default)]
struct Correlations {
    products: Point,
    upper_squares: Point,
    lower_squares: Point,
}

impl Correlations {
    fn add(&mut self, basis: &LegendreBasis, coefficients: &[f64], first: usize) {
        let degrees = basis.axis_degrees();
        for (function, axis) in
            (first..coefficients.len()).flat_map(|function| (0..MAX_AXES).map(move |axis| (function, axis)))
        {
            // The lowest degrees along an axis tell of a slope, not of a singularity.
            if degrees[function][axis] < 3 {
                continue;
            }
            let mut lowered = degrees[function];
            lowered[axis] -= 1;
            let lower = degrees[..function]
                .iter()
                .rposition(|&other| other == lowered)
                .map_or(0.0, |index| coefficients[index]);
            self.products[axis] += coefficients[function] * lower;
            self.upper_squares[axis] += coefficients[function].powi(2);
            self.lower_squares[axis] += lower * lower;
        }
    }

    fn normalize(&self) -> Point {
        std::array::from_fn(|axis| {
            // A function that is symmetric along the axis has squares of very different sizes, and gives about zero.
            let norm = (self.upper_squares[axis] * self.lower_squares[axis]).sqrt().max(0.3 * self.upper_squares[axis]);
            if norm > 0.0 { self.products[axis] / norm } else { 0.0 }
        })
    }
}
