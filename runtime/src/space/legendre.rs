//! Products of Legendre polynomials: the basis of a solve with no model.

use std::sync::{Arc, LazyLock};

use faer::Mat;
use raphson_dsl::{MAX_AXES, MultiIndex, Point};

use super::basis::{Basis, SerializedBasis};
use super::local::MAX_LOCAL_DEGREE;
use super::table::{AxisTable, BasisTable, TableTerm, add_table_terms};
use crate::backend::dispatch_simd;

/// The degree of a product is this p-norm of its factors' degrees. 1 would give the total degree and infinity the
/// tensor product. A value in between gives more accuracy per function than either.
const DEGREE_NORM_EXPONENT: f64 = 1.5;
/// A norm that exceeds an integer by at most this is rounded down.
const DEGREE_ROUNDING_SLACK: f64 = 0.3;
/// The tail consists of the functions of this many highest degrees.
const TAIL_DEGREE_COUNT: usize = 2;

/// Each function has mean square 1. They are sorted by degree, so a basis is a prefix of any of higher degree.
pub(crate) struct LegendreBasis {
    axes: Vec<usize>,
    pub degree: usize,
    /// The degree of each function along each axis.
    axis_degrees: Arc<[[u8; MAX_AXES]]>,
    /// The index of the first function of the tail.
    tail_start: usize,
}

fn compute_product_degree(axis_degrees: &[u8; MAX_AXES]) -> usize {
    let power_sum: f64 = axis_degrees.iter().map(|&degree| f64::from(degree).powf(DEGREE_NORM_EXPONENT)).sum();
    (power_sum.powf(DEGREE_NORM_EXPONENT.recip()) - DEGREE_ROUNDING_SLACK).ceil() as usize
}

/// `a(n)` in the recurrence `x·Pₙ = a(n+1)·Pₙ₊₁ + a(n)·Pₙ₋₁` of the orthonormal Legendre polynomials.
fn compute_recurrence_coefficient(degree: usize) -> f64 {
    degree as f64 / ((4 * degree * degree) as f64 - 1.0).abs().sqrt()
}

/// The polynomials up to `max_degree` at `positions`: one matrix `[points, degrees]` per order up to `max_order`.
///
/// The `k`-th derivative of the recurrence is `a(n+1)·Pₙ₊₁⁽ᵏ⁾ = x·Pₙ⁽ᵏ⁾ + k·Pₙ⁽ᵏ⁻¹⁾ − a(n)·Pₙ₋₁⁽ᵏ⁾`.
fn tabulate_polynomials(positions: &[f64], max_degree: usize, max_order: u8) -> Vec<Mat<f64>> {
    let point_count = positions.len();
    let zeros = vec![0.0; point_count];
    let mut next = zeros.clone();
    let mut by_order: Vec<Mat<f64>> = Vec::new();
    for order in 0..=max_order {
        let mut table = Mat::zeros(point_count, max_degree + 1);
        table.col_as_slice_mut(0).fill(f64::from(order == 0));
        for degree in 0..max_degree {
            let current = table.col_as_slice(degree);
            let previous = table.col_as_slice(degree.saturating_sub(1));
            let lower_order = by_order.last().map_or(zeros.as_slice(), |table| table.col_as_slice(degree));
            let previous_factor = compute_recurrence_coefficient(degree);
            let normalisation = compute_recurrence_coefficient(degree + 1).recip();
            dispatch_simd(
                #[inline(always)]
                || {
                    let inputs = positions.iter().zip(current).zip(previous.iter().zip(lower_order));
                    for (next, ((x, current), (previous, lower_order))) in next.iter_mut().zip(inputs) {
                        let sum = x * current + f64::from(order) * lower_order - previous_factor * previous;
                        *next = sum * normalisation;
                    }
                },
            );
            table.col_as_slice_mut(degree + 1).copy_from_slice(&next);
        }
        by_order.push(table);
    }
    by_order
}

impl LegendreBasis {
    pub fn new(axes: impl IntoIterator<Item = usize>, degree: usize) -> Self {
        let axes: Vec<_> = axes.into_iter().collect();
        let mut axis_degrees = vec![[0; MAX_AXES]];
        for &axis in &axes {
            for mut degrees in std::mem::take(&mut axis_degrees) {
                for axis_degree in 0..=degree as u8 {
                    degrees[axis] = axis_degree;
                    if compute_product_degree(&degrees) <= degree {
                        axis_degrees.push(degrees);
                    }
                }
            }
        }
        axis_degrees.sort_by_cached_key(|degrees| (compute_product_degree(degrees), *degrees));
        let tail_start =
            axis_degrees.partition_point(|degrees| compute_product_degree(degrees) + TAIL_DEGREE_COUNT <= degree);
        Self { axes, degree, axis_degrees: axis_degrees.into(), tail_start }
    }

    /// The degree of each function along each axis.
    pub fn axis_degrees(&self) -> &[[u8; MAX_AXES]] {
        &self.axis_degrees
    }

    /// The sum of the tail's squared coefficients, each divided among the axes in proportion to its squared degrees.
    /// `coefficients` is `[components, functions]`, and is divided by each component's entry in `scales`.
    pub fn tail_energy(&self, coefficients: &[f64], scales: &[f64]) -> Point {
        let mut energies = Point::default();
        for (coefficients, scale) in coefficients.chunks(self.len()).zip(scales) {
            for (coefficient, degrees) in coefficients.iter().zip(self.axis_degrees.iter()).skip(self.tail_start) {
                let squared_degrees = degrees.map(|degree| f64::from(degree).powi(2));
                let unit_energy = (coefficient / scale).powi(2) / squared_degrees.iter().sum::<f64>();
                for (energy, squared_degree) in energies.iter_mut().zip(squared_degrees) {
                    *energy += unit_energy * squared_degree;
                }
            }
        }
        energies
    }

    /// The `derivatives` of every function at `points`.
    pub fn tabulate(&self, points: &[Point], derivatives: &[MultiIndex]) -> BasisTable {
        let mut axis_tables = Vec::with_capacity(self.axes.len());
        for &axis in &self.axes {
            let positions: Vec<_> = points.iter().map(|point| point[axis]).collect();
            let max_order = derivatives.iter().map(|MultiIndex(orders)| orders[axis]).max().unwrap_or(0);
            axis_tables.push(AxisTable { axis, by_order: tabulate_polynomials(&positions, self.degree, max_order) });
        }
        BasisTable { derivatives: derivatives.to_vec(), axis_tables, axis_degrees: self.axis_degrees.clone() }
    }

    /// Writes every function's value at one point, with no allocation.
    pub fn evaluate_at(&self, point: Point, values: &mut [f64]) {
        static RECURRENCE: LazyLock<[f64; MAX_LOCAL_DEGREE + 1]> =
            LazyLock::new(|| std::array::from_fn(compute_recurrence_coefficient));
        let recurrence = &*RECURRENCE;
        values.fill(1.0);
        for &axis in &self.axes {
            let mut table = [1.0; MAX_LOCAL_DEGREE + 1];
            for degree in 0..self.degree {
                let previous = recurrence[degree] * table[degree.saturating_sub(1)];
                table[degree + 1] = (point[axis] * table[degree] - previous) * recurrence[degree + 1].recip();
            }
            for (value, degrees) in values.iter_mut().zip(self.axis_degrees.iter()) {
                *value *= table[usize::from(degrees[axis])];
            }
        }
    }

    /// The matrix `[points, functions]` of the functions' values, with each row multiplied by its entry in `weights`.
    pub fn tabulate_weighted(&self, points: &[Point], weights: Vec<f64>) -> Mat<f64> {
        let table = self.tabulate(points, &[MultiIndex::NONE]);
        let mut matrix = Mat::zeros(points.len(), self.len());
        add_table_terms(matrix.as_mut(), &[TableTerm { table: &table, derivative: 0, point_factors: weights }]);
        matrix
    }
}

impl Basis for LegendreBasis {
    fn len(&self) -> usize {
        self.axis_degrees.len()
    }

    fn to_serialized(&self) -> SerializedBasis {
        SerializedBasis::Polynomials { axes: self.axes.clone(), degree: self.degree }
    }

    fn evaluate_combinations(&self, points: &[Point], orders: MultiIndex, coefficients: &[f64]) -> Vec<f64> {
        let table = self.tabulate(points, &[orders]);
        let mut values = vec![0.0; points.len() * coefficients.len() / self.len()];
        for (values, coefficients) in values.chunks_mut(points.len()).zip(coefficients.chunks(self.len())) {
            table.add_values(values, 0, coefficients, 1.0);
        }
        values
    }
}
