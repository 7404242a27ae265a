//! Integrands at quadrature points, and their integrals against the basis functions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use faer::linalg::matmul::matmul;
use faer::{Accum, ColMut, ColRef, Mat, MatRef, Par};
use raphson_dsl::{MAX_AXES, Side, StateVariable, Var, WeakJacobianEntry, WeakTerm};

use super::bilinear::add_scaled_rows;
use super::problem::{CompiledTerms, WeakProblem};
use crate::backend::Column;
use crate::mesh::{Cell, QuadraturePoints};
use crate::space::LocalBasis;

/// The channels of an element's own trace on a face, and at a split that of the other side. They follow the derivatives.
pub(super) const TRACE: usize = MAX_AXES + 1;
pub(super) const OPPOSITE_TRACE: usize = TRACE + 1;

/// A basis at quadrature points, in reference coordinates. All boxes that no level set cuts share one for each degree.
pub(super) struct TabulatedBasis {
    /// For each channel, points by functions.
    pub channels: Vec<Mat<f64>>,
    /// The weights as shares of their sum.
    shares: Vec<f64>,
    /// For each pair of channels, the mean of each product of two functions.
    mean_products: Vec<OnceLock<Mat<f64>>>,
}

impl TabulatedBasis {
    pub fn new(basis: &LocalBasis, degree: usize, points: &QuadraturePoints) -> Arc<Self> {
        let channel_count = 1 + basis.bounding_box.free_axes().count();
        let measure: f64 = points.weights.iter().sum();
        Arc::new(Self {
            channels: basis.tabulate(degree, points.points(), channel_count),
            shares: points.weights.iter().map(|weight| weight / measure).collect(),
            mean_products: vec![OnceLock::new(); channel_count * channel_count],
        })
    }

    fn get_mean_products(&self, test: usize, trial: usize) -> &Mat<f64> {
        self.mean_products[test * self.channels.len() + trial].get_or_init(|| {
            if test > trial {
                return self.get_mean_products(trial, test).transpose().to_owned();
            }
            let (point_count, function_count) = self.channels[trial].shape();
            let mut weighted = vec![0.0; point_count * function_count];
            add_scaled_rows(&mut weighted, &self.shares, self.channels[trial].as_ref());
            self.channels[test].transpose() * MatRef::from_column_major_slice(&weighted, point_count, function_count)
        })
    }
}

/// Quadrature points of one element, with its basis there.
pub(super) struct PointTable {
    pub coordinates: Vec<Vec<f64>>,
    pub normals: Vec<Vec<f64>>,
    pub weights: Vec<f64>,
    pub basis: Arc<TabulatedBasis>,
    /// The factor that turns each channel into the domain's coordinates.
    pub channel_scales: [f64; OPPOSITE_TRACE + 1],
}

impl PointTable {
    pub fn new(points: &QuadraturePoints, basis: Arc<TabulatedBasis>, bounding_box: &Cell) -> Self {
        let mut channel_scales = [1.0; OPPOSITE_TRACE + 1];
        let axes = bounding_box.free_axes();
        axes.clone().for_each(|axis| channel_scales[1 + axis] = 2.0 / bounding_box.width(axis));
        Self {
            coordinates: axes.clone().map(|axis| points.nodes.iter().map(|node| node.point[axis]).collect()).collect(),
            normals: axes.map(|axis| points.nodes.iter().map(|node| node.normal[axis]).collect()).collect(),
            weights: points.weights.clone(),
            basis,
            channel_scales,
        }
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    /// The integrals of the products of two channels' functions, as a matrix and a factor on it.
    pub fn get_mean_products(&self, test: usize, trial: usize) -> (&Mat<f64>, f64) {
        let measure = self.weights[0] / self.basis.shares[0];
        (self.basis.get_mean_products(test, trial), measure * self.channel_scales[test] * self.channel_scales[trial])
    }

    /// One channel, at some of the points, of the function with these coefficients.
    pub fn evaluate(&self, channel: usize, coefficients: &[f64], points: Range<usize>) -> Vec<f64> {
        let mut values = vec![0.0; points.len()];
        let table = self.basis.channels[channel].get(points, ..coefficients.len());
        add_product(&mut values, self.channel_scales[channel], table, coefficients);
        values
    }

    /// Adds the integral of `integrand` against one channel of each function to `sums`.
    pub fn add_moments(&self, channel: usize, integrand: &[f64], sums: &mut [f64]) {
        let weighted: Vec<_> = integrand.iter().zip(&self.weights).map(|(value, weight)| value * weight).collect();
        let table = self.basis.channels[channel].subcols(0, sums.len());
        add_product(sums, self.channel_scales[channel], table.transpose(), &weighted);
    }
}

/// `target += factor·matrix·vector`.
pub(super) fn add_product(target: &mut [f64], factor: f64, matrix: MatRef<f64>, vector: &[f64]) {
    matmul(ColMut::from_slice_mut(target), Accum::Add, matrix, ColRef::from_slice(vector), factor, Par::Seq);
}

/// A tape's outputs at some points.
pub(super) struct TermValues<'a> {
    compiled: &'a CompiledTerms<'a>,
    point_count: usize,
    outputs: Vec<f64>,
}

impl<'a> TermValues<'a> {
    /// `read_variable` gives one channel of one component, on one side, at the points.
    pub fn evaluate(
        problem: &WeakProblem,
        compiled: &'a CompiledTerms<'a>,
        coordinates: &[Vec<f64>],
        normals: &[Vec<f64>],
        read_variable: impl Fn(usize, usize, Side) -> Vec<f64>,
    ) -> Self {
        let read = |var: &Var| match *var {
            Var::State(StateVariable::Jet { component, orders, side }) => {
                read_variable(component, orders.to_channel(), side)
            }
            _ => Vec::new(),
        };
        let inputs = &compiled.kernel.tape.inputs;
        let variables: Vec<_> = inputs.iter().map(read).collect();
        let columns: Vec<_> = inputs
            .iter()
            .zip(&variables)
            .map(|(var, values)| match *var {
                Var::Coordinate(axis) => Column::PerPoint(&coordinates[axis]),
                Var::Normal(axis) => Column::PerPoint(&normals[axis]),
                Var::Param(index) => Column::Constant(problem.domain().params[index]),
                Var::State(_) => Column::PerPoint(values),
            })
            .collect();
        let point_count = coordinates[0].len();
        let mut outputs = vec![0.0; compiled.kernel.tape.outputs.len() * point_count];
        compiled.kernel.run_into(&mut outputs, point_count, problem.domain().inputs, &columns);
        // A derivative such as that of sqrt(u) at zero is no reason to stop: the step ignores that term.
        let jacobian = &mut outputs[compiled.terms.terms.len() * point_count..];
        jacobian.iter_mut().for_each(|entry| *entry = if entry.is_finite() { *entry } else { 0.0 });
        Self { compiled, point_count, outputs }
    }

    pub fn terms(&self) -> impl Iterator<Item = (WeakTerm, &[f64])> {
        self.compiled.terms.terms.iter().copied().zip(self.outputs.chunks_exact(self.point_count.max(1)))
    }

    pub fn jacobian(&self) -> impl Iterator<Item = (WeakJacobianEntry, &[f64])> {
        let columns = self.outputs.chunks_exact(self.point_count.max(1)).skip(self.compiled.terms.terms.len());
        self.compiled.terms.jacobian.iter().copied().zip(columns)
    }

    /// Multiplies the part of each flux that is linear in the gradients by `factor`, for continuation.
    pub fn scale_diffusion(&mut self, factor: f64, read_variable: impl Fn(usize, usize, Side) -> Vec<f64>) {
        let layout = self.compiled.terms;
        let (terms, jacobian) = self.outputs.split_at_mut(layout.terms.len() * self.point_count);
        for (entry, derivatives) in layout.jacobian.iter().zip(jacobian.chunks_exact_mut(self.point_count.max(1))) {
            let index = layout.terms.iter().position(|&term| term == entry.term);
            let Some(index) = index.filter(|_| entry.channel > 0 && entry.term.channel > 0) else { continue };
            let gradients = read_variable(entry.component, entry.channel, entry.side);
            for ((flux, derivative), gradient) in
                terms[index * self.point_count..].iter_mut().zip(derivatives).zip(gradients)
            {
                *flux += (factor - 1.0) * *derivative * gradient;
                *derivative *= factor;
            }
        }
    }
}

/// A sparse family of functions on one set of points. One that was never added to is zero.
pub(super) struct PointFunctions<K> {
    point_count: usize,
    functions: BTreeMap<K, Vec<f64>>,
}

impl<K: Ord + Copy> PointFunctions<K> {
    pub fn new(point_count: usize) -> Self {
        Self { point_count, functions: BTreeMap::new() }
    }

    pub fn get(&self, key: K) -> Option<&[f64]> {
        self.functions.get(&key).map(Vec::as_slice)
    }

    pub fn get_mut(&mut self, key: K) -> &mut [f64] {
        self.functions.entry(key).or_insert_with(|| vec![0.0; self.point_count])
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &[f64])> {
        self.functions.iter().map(|(&key, values)| (key, values.as_slice()))
    }

    /// Adds `factor·values` to a function.
    pub fn add(&mut self, key: K, factor: f64, values: &[f64]) {
        self.get_mut(key).iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
    }

    /// Adds the pointwise product of `first` and `second` to a function.
    pub fn add_product(&mut self, key: K, first: &[f64], second: &[f64]) {
        self.get_mut(key).iter_mut().zip(first).zip(second).for_each(|((sum, a), b)| *sum += a * b);
    }
}
