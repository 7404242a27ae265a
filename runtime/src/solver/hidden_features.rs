//! Finds features of the data, or of a function of the solution, that lie between a cell's sample points.
//!
//! Interval arithmetic bounds each [`Detector`] over the cell. Where the bound leaves the range of the samples, branch and
//! bound either rules that out or finds a point inside the feature.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use raphson_dsl::{
    Detector, Domain, FeatureKind, Interval, MAX_AXES, Point, Side, StateVariable, Support, Var, with_coordinate,
};

use crate::mesh::{Cell, ConstraintPoints};
use crate::space::TimeSlab;

/// The most cells that one search examines, for data and for functions of the solution, which cost far more.
const MAX_DATA_CELL_COUNT: usize = 400;
const MAX_SOLUTION_CELL_COUNT: usize = 120;
/// The solution's range over a cell of one to four dimensions is sampled at this many points per axis.
const RANGE_POINTS_PER_AXIS: [usize; MAX_AXES] = [33, 9, 5, 3];
/// A cell is shrunk by this many resolutions, so that a jump on its face does not count as inside it.
const FACE_MARGIN: f64 = 2.0;
/// Differences below this fraction of a detector's magnitude are no feature.
const MIN_RELATIVE_EXCESS: f64 = 1e-9;
/// The extent of a feature is measured down to the cell's width over two to this power.
const MAX_HALVING_COUNT: i32 = 42;

/// A box in which a detector is far outside the range of its samples.
pub(super) struct HiddenFeature {
    pub cell: Cell,
    /// The detector's extreme value.
    pub value: f64,
}

/// What one detector shows on one set of points.
pub(super) struct Detection {
    pub sampled_range: Interval,
    pub features: Vec<HiddenFeature>,
}

pub(super) struct FeatureSearch<'a> {
    pub domain: &'a Domain<'a>,
    pub solution: &'a TimeSlab,
    pub points: &'a ConstraintPoints,
    pub detector: &'a Detector,
}

/// A cell that may hold a feature, ordered by how far its bound exceeds the samples. Smaller cells win ties.
struct Candidate {
    cell: Cell,
    depth: usize,
    /// Of the detector times the search's sign.
    bounds: Interval,
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bounds.high.total_cmp(&other.bounds.high).then(self.depth.cmp(&other.depth))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}

impl FeatureSearch<'_> {
    pub fn run(&self) -> Detection {
        let cell = self.grow_cell(&self.points.cell, -FACE_MARGIN);
        let samples: Vec<_> = self.points.quadrature.points().collect();
        let sampled_state = self.evaluate_state(&samples);
        let program = self.domain.program;
        // A jump may lie along a face, outside all samples. A front that moves in time soon leaves there.
        let includes_faces = program.axes.len() == 1 || program.time.is_none() && is_event(self.detector);
        let bounds =
            if includes_faces { self.bound_on_cell(&cell) } else { self.bound_with_state(&cell, &sampled_state) };
        let mut detection = Detection { sampled_range: bounds, features: Vec::new() };
        if bounds.width() == 0.0 {
            return detection;
        }
        let range = Interval::hull_of_finite(self.evaluate_with_state(&samples, &sampled_state));
        detection.sampled_range = range;
        let margin = range.width().max(MIN_RELATIVE_EXCESS * range.abs().high);
        for sign in [1.0, -1.0] {
            let sampled_extreme = range.scale(sign).high;
            let root = Candidate { cell, depth: 0, bounds: bounds.scale(sign) };
            if let Some((point, value)) = self.maximize(root, sign, sampled_extreme + margin) {
                let is_inside = |other: f64| sign * other > 0.5 * (value + sampled_extreme);
                let feature = self.measure_feature(&cell, point, sign * value, is_inside);
                // A pole on a face, as that of 1/r, lies just outside the shrunken cell.
                let is_pole =
                    self.bound_on_cell(&self.grow_cell(&feature.cell, 2.0 * FACE_MARGIN)).width().is_infinite();
                detection.features.extend((!is_pole).then_some(feature));
            }
        }
        detection
    }

    /// Moves each face of `cell` outwards by this many resolutions.
    fn grow_cell(&self, cell: &Cell, resolution_count: f64) -> Cell {
        cell.free_axes().fold(*cell, |grown, axis| {
            let margin = (resolution_count * self.get_resolution(axis)).max(-0.25 * cell.width(axis));
            grown.with_interval(axis, [cell.low[axis] - margin, cell.high[axis] + margin])
        })
    }

    /// The smallest distance that the search distinguishes along `axis`.
    fn get_resolution(&self, axis: usize) -> f64 {
        let cell = &self.points.cell;
        let rounding = 4.0 * f64::EPSILON * cell.low[axis].abs().max(cell.high[axis].abs());
        1e-12 * cell.width(axis) + rounding
    }

    /// A point at which the detector times `sign` exceeds `threshold` and is near its maximum, with that value. `None` if
    /// there is none, or if the maximum is a pole, whose integral the ordinary samples approach from outside.
    fn maximize(&self, root: Candidate, sign: f64, threshold: f64) -> Option<(Point, f64)> {
        let max_cell_count = if self.detector.reads_solution() { MAX_SOLUTION_CELL_COUNT } else { MAX_DATA_CELL_COUNT };
        let mut best: Option<(Point, f64)> = None;
        let mut candidates = BinaryHeap::from([root]);
        for _ in 0..max_cell_count {
            let Some(Candidate { cell, depth, bounds }) = candidates.pop() else { break };
            let best_value = best.map_or(threshold, |(_, value)| value);
            if bounds.high <= 2.0 * best_value - threshold || bounds.high.is_nan() {
                break;
            }
            let centre = cell.centre();
            let value = sign * self.evaluate(&[centre])[0];
            // A curved boundary passes anywhere through a cell, so the whole cell must lie in the feature.
            let is_on_support =
                if self.is_on_curved_boundary() { bounds.low > threshold } else { self.domain.in_regions(centre) };
            if value > best_value && is_on_support {
                best = Some((centre, value));
            }
            let Some(axis) = self.choose_bisection_axis(&cell) else {
                if bounds.high.is_infinite() {
                    return None;
                }
                continue;
            };
            for half in cell.cut(axis, centre[axis]).into_iter().filter(|half| self.may_meet_support(half)) {
                candidates.push(Candidate {
                    cell: half,
                    depth: depth + 1,
                    bounds: self.bound_on_cell(&half).scale(sign),
                });
            }
        }
        best.filter(|_| candidates.peek().is_none_or(|candidate| candidate.bounds.high.is_finite()))
    }

    /// The relatively widest axis that the detector depends on.
    fn choose_bisection_axis(&self, cell: &Cell) -> Option<usize> {
        let depends_on_all = self.detector.reads_solution() || !self.domain.program.regions.is_empty();
        let axes = cell.free_axes().filter(|&axis| {
            (depends_on_all || self.detector.tape.inputs.contains(&Var::Coordinate(axis)))
                && cell.width(axis) > self.get_resolution(axis)
        });
        let relative_width = |axis: usize| cell.width(axis) / self.points.cell.width(axis);
        axes.max_by(|&first, &second| relative_width(first).total_cmp(&relative_width(second)))
    }

    fn is_on_curved_boundary(&self) -> bool {
        let program = self.domain.program;
        matches!(program.constraints[self.points.constraint].support, Support::Boundary | Support::Region(_))
            && program.space_axes().all(|axis| self.points.cell.width(axis) > 0.0)
    }

    fn may_meet_support(&self, cell: &Cell) -> bool {
        let regions = self.domain.program.regions.iter();
        let levels: Vec<_> =
            regions.map(|region| self.domain.compute_bounds(&region.level, cell.low, cell.high)).collect();
        levels.iter().all(|level| level.high >= 0.0)
            && (!self.is_on_curved_boundary() || levels.iter().any(|level| level.low <= 0.0))
    }

    /// Grows a box from `point` along each axis, by doubling, while the detector's value `is_inside` the feature.
    fn measure_feature(&self, cell: &Cell, point: Point, value: f64, is_inside: impl Fn(f64) -> bool) -> HiddenFeature {
        let mut extent = *cell;
        for axis in cell.free_axes() {
            let find_end = |face: f64| {
                let move_towards_face = |halving_count: i32| {
                    let position = face + (point[axis] - face) * (1.0 - 0.5f64.powi(halving_count));
                    with_coordinate(point, axis, position)
                };
                let ladder: Vec<_> = (0..=MAX_HALVING_COUNT).rev().map(move_towards_face).collect();
                let inside_count = self.evaluate(&ladder).into_iter().take_while(|&other| is_inside(other)).count();
                ladder[inside_count.saturating_sub(1)][axis]
            };
            extent = extent.with_interval(axis, [find_end(cell.low[axis]), find_end(cell.high[axis])]);
        }
        HiddenFeature { cell: extent, value }
    }

    /// For each input of the detector's tape, its values at `points` if it is a state variable.
    fn evaluate_state(&self, points: &[Point]) -> Vec<Vec<f64>> {
        let evaluate_variable = |var: &Var| match *var {
            Var::State(StateVariable::Jet { component, orders, side }) => {
                let view = &self.points.views[usize::from(side == Side::Lower)];
                self.solution.evaluate_component(view.patch, component, orders, points)
            }
            Var::State(StateVariable::Unknown(index)) => {
                vec![self.solution.coefficients[self.solution.layout.unknown_offset(index)]; points.len()]
            }
            _ => Vec::new(),
        };
        self.detector.tape.inputs.iter().map(evaluate_variable).collect()
    }

    fn find_input(&self, var: Var) -> usize {
        self.detector.tape.inputs.binary_search(&var).expect("a tape lists its inputs in order")
    }

    fn evaluate(&self, points: &[Point]) -> Vec<f64> {
        self.evaluate_with_state(points, &self.evaluate_state(points))
    }

    fn evaluate_with_state(&self, points: &[Point], state: &[Vec<f64>]) -> Vec<f64> {
        let evaluate_at = |(index, &point): (usize, &Point)| {
            let get_value = |var| match var {
                Var::State(_) => state[self.find_input(var)][index],
                _ => self.domain.known_value(var, point.into()),
            };
            self.detector.tape.evaluate(get_value, self.domain.inputs, |outputs| outputs.next().unwrap_or(f64::NAN))
        };
        points.iter().enumerate().map(evaluate_at).collect()
    }

    /// The solution is a resolved polynomial, so a grid gives its range. Only the functions of it can be narrow.
    fn bound_on_cell(&self, cell: &Cell) -> Interval {
        let mut grid = vec![cell.low];
        for axis in cell.free_axes().filter(|_| self.detector.reads_solution()) {
            let count = RANGE_POINTS_PER_AXIS[cell.free_axes().count() - 1];
            let positions = (0..count).map(|index| cell.interpolate(axis, index as f64 / (count - 1) as f64));
            let extrude = |position| grid.iter().map(move |&point| with_coordinate(point, axis, position));
            grid = positions.flat_map(extrude).collect();
        }
        self.bound_with_state(cell, &self.evaluate_state(&grid))
    }

    fn bound_with_state(&self, cell: &Cell, state: &[Vec<f64>]) -> Interval {
        let get_bounds = |var| match var {
            Var::State(_) => Interval::hull_of_finite(state[self.find_input(var)].iter().copied()),
            _ => self.domain.bound_known_value(var, cell.low, cell.high),
        };
        self.detector.tape.compute_bounds(get_bounds, self.domain.inputs)[0]
    }
}

impl Detection {
    /// Whether the detector takes more than one value.
    pub fn varies(&self) -> bool {
        self.sampled_range.width() > 0.0 || !self.features.is_empty()
    }
}

/// Whether `detector` stands for a jump that the solution triggers.
pub(super) fn is_event(detector: &Detector) -> bool {
    detector.kind == FeatureKind::Jump && detector.reads_solution()
}
