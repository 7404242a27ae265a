//! The box of params that a reduced model was trained on, and polynomials over it.

use faer::Mat;

use crate::backend::{Real, dispatch_simd};
use crate::linalg::PackedMatrix;

/// The trained values of one param.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TrainedRange {
    pub low: f64,
    pub high: f64,
    /// Whether polynomials are in the logarithm of the param.
    pub is_logarithmic: bool,
    /// The only trained values, if the range is a set. Otherwise empty.
    pub members: Vec<f64>,
}

impl TrainedRange {
    pub fn varies(&self) -> bool {
        self.low < self.high
    }

    pub fn contains(&self, value: f64) -> bool {
        (self.low..=self.high).contains(&value) && (self.members.is_empty() || self.members.contains(&value))
    }

    /// Maps the range onto [-1, 1].
    pub fn to_unit(&self, value: f64) -> f64 {
        match (self.varies(), self.is_logarithmic) {
            (false, _) => 0.0,
            (true, false) => 2.0 * (value - self.low) / (self.high - self.low) - 1.0,
            (true, true) => 2.0 * (value / self.low).ln() / (self.high / self.low).ln() - 1.0,
        }
    }

    /// The trained value that is nearest to the position `unit`.
    pub fn select_value(&self, unit: f64) -> f64 {
        let fraction = 0.5 * (unit + 1.0);
        if let Some(last_index) = self.members.len().checked_sub(1) {
            return self.members[((fraction * self.members.len() as f64) as usize).min(last_index)];
        }
        let value = if self.is_logarithmic {
            self.low * (self.high / self.low).powf(fraction)
        } else {
            self.low + (self.high - self.low) * fraction
        };
        if unit >= 1.0 { self.high } else { value.clamp(self.low, self.high) }
    }
}

/// A vector of sparse polynomials in the params: a sum of products of Chebyshev polynomials.
#[derive(Clone)]
pub(crate) struct Expansion {
    /// One per param. They define the polynomials' variables.
    pub ranges: Vec<TrainedRange>,
    /// Each term's degree in each param.
    pub degrees: Vec<Vec<u8>>,
    /// `[outputs, terms]`.
    pub coefficients: Mat<f64>,
    packed: PackedMatrix,
    /// One more than the highest degree.
    degree_count: usize,
}

impl Expansion {
    pub fn new(ranges: Vec<TrainedRange>, degrees: Vec<Vec<u8>>, coefficients: Mat<f64>) -> Self {
        let degree_count = 1 + usize::from(degrees.iter().flatten().copied().max().unwrap_or(0));
        Self { packed: PackedMatrix::new(coefficients.as_ref()), ranges, degrees, coefficients, degree_count }
    }

    /// `output_count` polynomials that are zero.
    pub fn zero(ranges: &[TrainedRange], output_count: usize) -> Self {
        Self::new(ranges.to_vec(), vec![vec![0; ranges.len()]], Mat::zeros(output_count, 1))
    }

    /// The length of the buffer that [`Self::evaluate`] writes.
    pub fn padded_length(&self) -> usize {
        self.packed.padded_row_count()
    }

    /// `scratch` keeps its capacity between calls.
    pub fn evaluate(&self, params: &[Real], scratch: &mut Vec<Real>, values: &mut [Real]) {
        let table_length = params.len() * self.degree_count;
        scratch.resize(scratch.len().max(table_length + self.degrees.len()), Real::default());
        let (tables, terms) = scratch.split_at_mut(table_length);
        dispatch_simd(
            #[inline(always)]
            || {
                for ((table, Real(lanes)), range) in tables.chunks_mut(self.degree_count).zip(params).zip(&self.ranges)
                {
                    let unit = Real(lanes.map(|value| range.to_unit(value)));
                    let mut previous = unit;
                    let mut current = Real::from(1.0);
                    for entry in table {
                        *entry = current;
                        current = (unit + unit).mul_add(current, -previous);
                        previous = *entry;
                    }
                }
                for (term, degrees) in terms.iter_mut().zip(&self.degrees) {
                    let mut product = Real::from(1.0);
                    for (param, &degree) in degrees.iter().enumerate() {
                        product = product * tables[param * self.degree_count + usize::from(degree)];
                    }
                    *term = product;
                }
            },
        );
        self.packed.multiply(terms, values);
    }

    /// The values for one task.
    pub fn evaluate_task(&self, params: &[f64]) -> Vec<f64> {
        let params: Vec<_> = params.iter().map(|&value| value.into()).collect();
        let mut values = vec![Real::default(); self.padded_length()];
        self.evaluate(&params, &mut Vec::new(), &mut values);
        values[..self.coefficients.nrows()].iter().map(|Real(lanes)| lanes[0]).collect()
    }
}
