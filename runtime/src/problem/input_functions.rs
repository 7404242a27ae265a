//! Input functions other than formulas: splines through tables, and Fourier series drawn from a sampler.

use std::f64::consts::{PI, SQRT_2, TAU};
use std::path::Path;

use nalgebra::Complex;
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;
use raphson_dsl::{Input, Interval, Sampler};

use super::compiled::Problem;
use crate::error::{Error, Result};
use crate::table::{ColumnSelection, Table};

/// A cubic spline with not-a-knot end conditions, which reproduces cubic polynomials exactly.
#[derive(Debug)]
pub(crate) struct Spline {
    pub knots: Vec<f64>,
    pub(super) values: Vec<f64>,
    pub(super) second_derivatives: Vec<f64>,
}

/// One row of a spline's table.
struct Sample {
    argument: f64,
    value: f64,
    row: usize,
}

struct TridiagonalRow {
    lower: f64,
    diagonal: f64,
    upper: f64,
    rhs: f64,
}

impl Spline {
    /// Interpolates the table at `path`, which has one column for the argument of `input` and one for its value.
    pub(super) fn read(input: &Input, path: &Path, problem: &Problem) -> Result<Self> {
        let [(argument_name, _)] = input.formals.as_slice() else {
            let message = format!("`{}` has several arguments, but a table gives a function of one", input.name);
            return Err(Error::Input(message));
        };
        let table = Table::read(path, &[argument_name, &input.name], ColumnSelection::AllOrInOrder, problem.aliases())?;
        let mut samples = Vec::new();
        for row in 0..table.row_count() {
            samples.push(Sample { argument: table.number(row, 0)?, value: table.number(row, 1)?, row });
        }
        samples.sort_by(|a, b| a.argument.total_cmp(&b.argument));
        samples.dedup_by_key(|sample| (sample.argument, sample.value));
        if let Some([_, duplicate]) = samples.windows(2).find(|pair| pair[0].argument == pair[1].argument) {
            let message = format!("{argument_name} = {} has two different values; keep one", duplicate.argument);
            return Err(table.row_error(duplicate.row, &message));
        }
        if samples.len() < 2 {
            return Err(table.row_error(0, "a function needs at least two rows"));
        }
        let knots: Vec<_> = samples.iter().map(|sample| sample.argument).collect();
        let values: Vec<_> = samples.iter().map(|sample| sample.value).collect();
        let second_derivatives = solve_second_derivatives(&knots, &values);
        Ok(Self { knots, values, second_derivatives })
    }

    /// The first and the last knot.
    pub fn range(&self) -> [f64; 2] {
        [self.knots[0], self.knots[self.knots.len() - 1]]
    }

    /// The derivative of the given `order` at `x`. Outside the knots the spline is constant, because a Newton iterate
    /// may leave their range. The solver rejects a final solution that does.
    pub fn derivative(&self, order: usize, x: f64) -> f64 {
        let [low, high] = self.range();
        let clamped = x.clamp(low, high);
        if order > 0 && (x - clamped).abs() > 1e-6 * (high - low) {
            return 0.0;
        }
        let k = self.knots.partition_point(|&knot| knot <= clamped).clamp(1, self.knots.len() - 1) - 1;
        let h = self.knots[k + 1] - self.knots[k];
        let offset = clamped - self.knots[k];
        let second = self.second_derivatives[k];
        let third = (self.second_derivatives[k + 1] - second) / h;
        let first = (self.values[k + 1] - self.values[k]) / h - h * (second / 2.0 + h * third / 6.0);
        // Horner's scheme for the Taylor polynomial about knot `k`.
        let knot_derivatives = [self.values[k], first, second, third];
        let mut sum = 0.0;
        for (power, derivative) in knot_derivatives.iter().skip(order).enumerate().rev() {
            sum = derivative + sum * offset / (power + 1) as f64;
        }
        sum
    }

    /// Bounds on the derivative of the given `order` over `argument`: its values at the knots and the ends, and what the
    /// curvature adds between them.
    pub(super) fn compute_bounds(&self, order: usize, argument: Interval) -> Interval {
        let [first, last] = self.range();
        let [low, high] = [argument.low, argument.high].map(|end| end.clamp(first, last));
        let start = self.knots.partition_point(|&knot| knot <= low);
        let interior = self.knots[start..].iter().copied().take_while(|&knot| knot < high);
        let mut bounds = Interval::hull([argument.low, argument.high].map(|end| self.derivative(order, end)));
        let mut previous = low;
        for position in interior.chain([high]) {
            let ends = [previous, position];
            let curvature = Interval::hull(ends.map(|end| self.derivative(order + 2, end))).abs().high;
            let margin = curvature * (position - previous).powi(2) / 8.0;
            let values = Interval::hull(ends.map(|end| self.derivative(order, end)));
            bounds = bounds.union(Interval { low: values.low - margin, high: values.high + margin });
            previous = position;
        }
        bounds
    }

    /// Knots that divide the spline into pieces, each within `tolerance` times its range of one polynomial. They are few
    /// where the table is smooth, and surround each spike.
    pub fn find_breakpoints(&self, tolerance: f64) -> Vec<f64> {
        let max_error = tolerance * Interval::hull_of_finite(self.values.iter().copied()).width();
        let mut breakpoints = Vec::new();
        let mut pieces = vec![[0, self.knots.len() - 1]];
        while let Some([first, last]) = pieces.pop() {
            if last - first > 1 && !self.is_near_polynomial(&self.knots[first..=last], max_error) {
                let middle = first.midpoint(last);
                breakpoints.push(self.knots[middle]);
                pieces.extend([[middle, last], [first, middle]]);
            }
        }
        breakpoints
    }

    /// Compares the spline with its Chebyshev interpolant, at `knots` and halfway between them.
    fn is_near_polynomial(&self, knots: &[f64], max_error: f64) -> bool {
        const DEGREE: usize = 8;
        let (first, last) = (knots[0], knots[knots.len() - 1]);
        let nodes: [f64; DEGREE + 1] = std::array::from_fn(|index| {
            first + 0.5 * (last - first) * (1.0 - (PI * index as f64 / DEGREE as f64).cos())
        });
        // Newton's divided differences.
        let mut differences = nodes.map(|node| self.derivative(0, node));
        for (level, index) in (1..=DEGREE).flat_map(|level| (level..=DEGREE).rev().map(move |index| (level, index))) {
            let span = (nodes[index] - nodes[index - level]) / (last - first);
            differences[index] = (differences[index] - differences[index - 1]) / span;
        }
        let interpolate = |x: f64| {
            let terms = nodes.iter().zip(differences).rev();
            terms.fold(0.0, |sum, (node, difference)| difference + sum * (x - node) / (last - first))
        };
        let mut positions = knots.windows(2).flat_map(|pair| [pair[0], pair[0].midpoint(pair[1])]);
        positions.all(|x| (interpolate(x) - self.derivative(0, x)).abs() <= max_error)
    }
}

/// The second derivatives of the not-a-knot spline at its knots. Two knots give a line, and three a parabola.
fn solve_second_derivatives(knots: &[f64], values: &[f64]) -> Vec<f64> {
    let n = knots.len();
    let h: Vec<_> = knots.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let rhs = |k: usize| 6.0 * ((values[k + 1] - values[k]) / h[k] - (values[k] - values[k - 1]) / h[k - 1]);
    match n {
        2 => return vec![0.0; n],
        3 => return vec![rhs(1) / (3.0 * (h[0] + h[1])); n],
        _ => {}
    }

    // One row per interior knot. The not-a-knot conditions eliminate the two end unknowns.
    let mut rows: Vec<_> = (1..n - 1)
        .map(|k| TridiagonalRow { lower: h[k - 1], diagonal: 2.0 * (h[k - 1] + h[k]), upper: h[k], rhs: rhs(k) })
        .collect();
    let first_ratio = h[0] / h[1];
    let last_ratio = h[n - 2] / h[n - 3];
    rows[0].diagonal += h[0] * (1.0 + first_ratio);
    rows[0].upper -= h[0] * first_ratio;
    rows[n - 3].diagonal += h[n - 2] * (1.0 + last_ratio);
    rows[n - 3].lower -= h[n - 2] * last_ratio;

    // The Thomas algorithm.
    for k in 1..n - 2 {
        let multiplier = rows[k].lower / rows[k - 1].diagonal;
        rows[k].diagonal -= multiplier * rows[k - 1].upper;
        rows[k].rhs -= multiplier * rows[k - 1].rhs;
    }
    let mut m = vec![0.0; n];
    for (k, row) in rows.iter().enumerate().rev() {
        m[k + 1] = (row.rhs - row.upper * m[k + 2]) / row.diagonal;
    }
    m[0] = m[1] + first_ratio * (m[1] - m[2]);
    m[n - 1] = m[n - 2] + last_ratio * (m[n - 2] - m[n - 3]);
    m
}

/// The real part of the sum of `amplitude*exp(2πi*mode*s)` over the terms, where `s` runs from 0 to 1 over `interval`.
#[derive(Debug)]
pub(crate) struct FourierSeries {
    pub(super) interval: [f64; 2],
    pub(super) terms: Vec<FourierTerm>,
}

#[derive(Debug)]
pub(super) struct FourierTerm {
    pub mode: f64,
    pub amplitude: Complex<f64>,
}

impl FourierSeries {
    /// A Gaussian random field is truncated where a mode's standard deviation falls below this fraction of the first.
    const MIN_RELATIVE_STD_DEV: f64 = 1e-9;
    const MAX_MODE_COUNT: usize = 256;

    pub fn draw(sampler: &Sampler, interval: [f64; 2], rng: &mut impl Rng) -> Self {
        let mut terms = Vec::new();
        match *sampler {
            Sampler::Grf { sigma, tau, gamma } => {
                let std_dev = |mode: f64| SQRT_2 * sigma * ((TAU * mode).powi(2) + tau * tau).powf(-gamma / 2.0);
                let cutoff = Self::MIN_RELATIVE_STD_DEV * std_dev(1.0).abs();
                let modes = (1..=Self::MAX_MODE_COUNT).map(|mode| mode as f64);
                for mode in modes.take_while(|&mode| std_dev(mode).abs() >= cutoff) {
                    let normal = Complex::new(rng.sample(StandardNormal), rng.sample(StandardNormal));
                    terms.push(FourierTerm { mode, amplitude: normal.scale(std_dev(mode)) });
                }
            }
            Sampler::Fourier { terms: term_count, amplitude: [low, high], ref modes } => {
                for _ in 0..term_count {
                    let magnitude = low + (high - low) * rng.random::<f64>();
                    let phase = rng.random_range(-PI..PI);
                    let mode = modes[rng.random_range(0..modes.len())];
                    terms.push(FourierTerm { mode, amplitude: Complex::new(phase.sin(), -phase.cos()) * magnitude });
                }
            }
        }
        Self { interval, terms }
    }

    /// The derivative of the given `order` at `x`.
    pub fn derivative(&self, order: usize, x: f64) -> f64 {
        let wavenumber = TAU / (self.interval[1] - self.interval[0]);
        let compute_phasor = |mode: f64| {
            let (sin, cos) = (mode * wavenumber * (x - self.interval[0])).sin_cos();
            Complex::new(cos, sin)
        };
        // Consecutive modes use a recurrence, which costs one complex product instead of a sine and a cosine.
        let fundamental = compute_phasor(1.0);
        let mut previous_mode = 0.0;
        let mut phasor = Complex::new(1.0, 0.0);
        let evaluate_term = |&FourierTerm { mode, amplitude }: &FourierTerm| {
            phasor = if mode == previous_mode + 1.0 { phasor * fundamental } else { compute_phasor(mode) };
            previous_mode = mode;
            (amplitude * phasor * Complex::new(0.0, mode * wavenumber).powu(order as u32)).re
        };
        self.terms.iter().map(evaluate_term).sum()
    }
}
