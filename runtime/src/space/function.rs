//! A solution as a function: time slabs of patches, each with coefficients on a basis.

use std::sync::Arc;

use raphson_dsl::{MultiIndex, Point};
use rayon::prelude::*;

use super::basis::Basis;
use super::layout::DofLayout;
use crate::mesh::Mesh;

/// The most points that are tabulated together.
const MAX_BATCH_POINTS: usize = 256;
/// A time outside the slabs by at most this fraction of their duration belongs to the nearest one.
const TIME_TOLERANCE: f64 = 2e-7;

/// The fields over one time interval, or over the whole domain.
#[derive(Clone)]
pub(crate) struct TimeSlab {
    pub mesh: Arc<Mesh>,
    pub basis: Arc<dyn Basis>,
    pub layout: DofLayout,
    pub coefficients: Vec<f64>,
}

impl TimeSlab {
    /// `[points, components]`.
    pub fn values(&self, points: &[Point]) -> Vec<f64> {
        let slabs = std::slice::from_ref(self);
        evaluate_on_slabs(slabs, self.layout.component_count, MultiIndex::NONE, points, |_| Some(0))
    }

    /// The derivative `orders` at `points` of one patch, for the components in `columns`: `[components, points]`.
    fn evaluate_on_patch(
        &self,
        patch: usize,
        columns: std::ops::Range<usize>,
        orders: MultiIndex,
        points: impl Iterator<Item = Point>,
    ) -> Vec<f64> {
        let bounding_box = self.mesh.bounding_boxes[patch];
        let reference_points: Vec<_> = points.map(|point| bounding_box.to_reference(point)).collect();
        let coefficients = &self.coefficients[columns];
        let mut values = self.basis.evaluate_combinations(&reference_points, orders, coefficients);
        let derivative_scale = bounding_box.derivative_scale(orders);
        for value in &mut values {
            *value *= derivative_scale;
        }
        values
    }

    /// The derivative `orders` of one component's function on `patch`, at `points`.
    pub fn evaluate_component(&self, patch: usize, component: usize, orders: MultiIndex, points: &[Point]) -> Vec<f64> {
        let start = self.layout.component_offset(patch, component);
        self.evaluate_on_patch(patch, start..start + self.layout.function_count, orders, points.iter().copied())
    }

    /// The start and end of a slab whose mesh has no cut along `time`.
    fn time_interval(&self, time: usize) -> [f64; 2] {
        let cell = &self.mesh.cells[0];
        [cell.low[time], cell.high[time]]
    }
}

/// The order of the fields sorts points by patch.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LocatedPoint {
    slab: usize,
    patch: usize,
    index: usize,
}

/// The derivative `orders` as `[points, components]`. It is NaN where `find_slab` gives no index into `slabs`.
fn evaluate_on_slabs(
    slabs: &[TimeSlab],
    component_count: usize,
    orders: MultiIndex,
    points: &[Point],
    find_slab: impl Fn(Point) -> Option<usize>,
) -> Vec<f64> {
    let mut located_points = Vec::with_capacity(points.len());
    for (index, &point) in points.iter().enumerate() {
        if let Some(slab) = find_slab(point) {
            located_points.push(LocatedPoint { slab, patch: slabs[slab].mesh.locate(point), index });
        }
    }
    located_points.sort_unstable();
    let by_patch = located_points.chunk_by(|first, second| first.slab == second.slab && first.patch == second.patch);
    let batches: Vec<_> = by_patch.flat_map(|patch_points| patch_points.chunks(MAX_BATCH_POINTS)).collect();
    let evaluate_batch = |batch: &&[LocatedPoint]| {
        let LocatedPoint { slab, patch, .. } = batch[0];
        let columns = slabs[slab].layout.patch_columns(patch);
        slabs[slab].evaluate_on_patch(patch, columns, orders, batch.iter().map(|located| points[located.index]))
    };
    let results: Vec<_> = batches.par_iter().with_min_len(2).map(evaluate_batch).collect();

    let mut values = vec![f64::NAN; points.len() * component_count];
    for (batch, result) in batches.into_iter().zip(results) {
        for (component, component_values) in result.chunks_exact(batch.len()).enumerate() {
            for (located, &value) in batch.iter().zip(component_values) {
                values[located.index * component_count + component] = value;
            }
        }
    }
    values
}

/// The fields over the whole domain, or up to the time that a solve reached.
#[derive(Clone)]
pub(crate) struct DiscreteFunction {
    pub component_count: usize,
    /// The axis along which the slabs follow one another.
    pub time: Option<usize>,
    /// In order of increasing time.
    pub slabs: Vec<TimeSlab>,
}

impl DiscreteFunction {
    /// `[points, components]`, with NaN at times that were not reached.
    pub fn values(&self, points: &[Point]) -> Vec<f64> {
        self.derivative(MultiIndex::NONE, points)
    }

    /// The derivative `orders`, laid out like [`Self::values`].
    pub fn derivative(&self, orders: MultiIndex, points: &[Point]) -> Vec<f64> {
        evaluate_on_slabs(&self.slabs, self.component_count, orders, points, |point| self.locate_slab(point))
    }

    fn locate_slab(&self, point: Point) -> Option<usize> {
        match self.time {
            Some(time) => self.find_slab(time, point[time]),
            None => (!self.slabs.is_empty()).then_some(0),
        }
    }

    /// The slab that contains the time of `point`.
    pub fn find_slab_at(&self, point: Point) -> Option<&TimeSlab> {
        self.locate_slab(point).map(|index| &self.slabs[index])
    }

    /// The value of an `unknown`. NaN if there is no slab.
    pub fn unknown_value(&self, index: usize) -> f64 {
        self.slabs.first().map_or(f64::NAN, |slab| slab.coefficients[slab.layout.unknown_offset(index)])
    }

    /// The index of the slab that contains `position` along the axis `time`.
    pub fn find_slab(&self, time: usize, position: f64) -> Option<usize> {
        let [start, _] = self.slabs.first()?.time_interval(time);
        let [_, end] = self.slabs.last()?.time_interval(time);
        let is_covered = (position - position.clamp(start, end)).abs() <= TIME_TOLERANCE * (end - start);
        let started_count = self.slabs.partition_point(|slab| slab.time_interval(time)[0] <= position);
        is_covered.then_some(started_count.saturating_sub(1))
    }
}
