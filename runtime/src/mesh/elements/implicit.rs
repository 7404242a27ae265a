//! The regions and the data's features as level sets, bounded over cells by interval arithmetic.

use raphson_dsl::{Domain, Interval, LevelSet, Point, Tape};

use crate::mesh::Cell;

/// A root is found to this fraction of its bracket, in at most this many evaluations.
const ROOT_TOLERANCE: f64 = 1e-15;
const MAX_ROOT_ITERATIONS: usize = 100;

#[derive(Clone, Copy)]
pub(crate) struct ImplicitGeometry<'a> {
    pub domain: Domain<'a>,
    pub level_sets: &'a [LevelSet],
}

/// The regions and the level sets that may change sign within a cell.
#[derive(Clone, Debug, Default)]
pub(crate) struct ActiveSets {
    pub regions: Vec<usize>,
    pub level_sets: Vec<usize>,
}

impl ImplicitGeometry<'_> {
    pub(super) fn list_all_sets(&self) -> ActiveSets {
        ActiveSets {
            regions: (0..self.domain.program.regions.len()).collect(),
            level_sets: (0..self.level_sets.len()).collect(),
        }
    }

    /// Bounds on a tape over a cell, less a margin of rounding: a zero set on the cell's face does not cut it.
    pub(super) fn bound(&self, tape: &Tape, cell: &Cell) -> Vec<Interval> {
        let get_margin = |axis: usize| self.domain.position_tolerance(axis).min(0.5 * cell.width(axis));
        let low = std::array::from_fn(|axis| cell.low[axis] + get_margin(axis));
        let high = std::array::from_fn(|axis| cell.high[axis] - get_margin(axis));
        tape.compute_bounds(|var| self.domain.bound_known_value(var, low, high), self.domain.inputs)
    }

    /// Those of `candidates` that are active in `cell`. `None` if a region excludes the whole cell.
    pub(super) fn find_active_sets(&self, cell: &Cell, candidates: &ActiveSets) -> Option<ActiveSets> {
        let mut active = ActiveSets::default();
        for &region in &candidates.regions {
            let bounds = self.bound(&self.domain.program.regions[region].level, cell)[0];
            if bounds.high <= 0.0 {
                return None;
            }
            active.regions.extend(bounds.straddles_zero().then_some(region));
        }
        for &index in &candidates.level_sets {
            let level_set = &self.level_sets[index];
            if level_set.region.is_none_or(|region| active.regions.contains(&region)) && self.may_vanish(index, cell) {
                active.level_sets.push(index);
            }
        }
        Some(active)
    }

    pub(super) fn may_vanish(&self, level_set: usize, cell: &Cell) -> bool {
        let level_set = &self.level_sets[level_set];
        let bounds = self.bound(&level_set.value, cell)[0];
        bounds.straddles_zero() && bounds.width() >= level_set.min_variation
    }

    fn evaluate_region(&self, region: usize, point: Point) -> f64 {
        self.domain.value(&self.domain.program.regions[region].level, point.into())
    }

    /// Whether all of `regions` keep the point.
    pub(super) fn contains(&self, regions: &[usize], point: Point) -> bool {
        regions.iter().all(|&region| self.evaluate_region(region, point) >= 0.0)
    }

    /// The region that excludes a point just outside the domain.
    pub fn find_excluding_region(&self, point: Point) -> usize {
        let levels = (0..self.domain.program.regions.len()).map(|region| (region, self.evaluate_region(region, point)));
        levels.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(region, _)| region)
    }

    pub(super) fn evaluate_level_set(&self, level_set: usize, point: Point) -> f64 {
        self.domain.value(&self.level_sets[level_set].value, point.into())
    }

    pub(super) fn evaluate_gradient(&self, level_set: usize, point: Point) -> Point {
        self.level_sets[level_set].gradient.evaluate(
            |var| self.domain.known_value(var, point.into()),
            self.domain.inputs,
            |outputs| std::array::from_fn(|_| outputs.next().unwrap_or(0.0)),
        )
    }
}

/// The position in `interval` at which `function` becomes positive or stops being so, if its ends differ in that.
///
/// This is regula falsi in its Illinois form, with bisection where the secant makes no progress.
pub(crate) fn find_sign_change(function: impl Fn(f64) -> f64, interval: [f64; 2]) -> Option<f64> {
    let mut ends = interval;
    let mut values = interval.map(&function);
    let is_upper_positive = values[1] > 0.0;
    if (values[0] > 0.0) == is_upper_positive {
        return None;
    }
    let tolerance =
        ROOT_TOLERANCE * (interval[1] - interval[0]) + f64::EPSILON * interval[0].abs().max(interval[1].abs());
    let mut last_moved = None;
    let mut position = ends[0];
    for _ in 0..MAX_ROOT_ITERATIONS {
        let secant = ends[0] + (ends[1] - ends[0]) * (values[0] / (values[0] - values[1]));
        let is_interior = ends[0] < secant && secant < ends[1];
        // A zero at an end says nothing where the function vanishes on a whole interval.
        if ends[1] - ends[0] <= tolerance || (secant - position).abs() <= tolerance && !values.contains(&0.0) {
            break;
        }
        position = if is_interior { secant } else { 0.5 * (ends[0] + ends[1]) };
        let value = function(position);
        let moved = usize::from((value > 0.0) == is_upper_positive);
        ends[moved] = position;
        values[moved] = value;
        if last_moved.replace(moved) == Some(moved) {
            values[1 - moved] *= 0.5;
        }
    }
    Some(position)
}
