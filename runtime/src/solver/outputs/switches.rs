//! Quadrature across the jumps and kinks of an integrand that depend on the solution, such as `if(T > 350, 1, 0)`.
//!
//! Interval arithmetic cannot bound these, so their roots are found by sampling. Lines along one axis are cut at the
//! roots. The lines' base points come from the same rule in one dimension less, cut where a root leaves the box.

use raphson_dsl::{Point, PointWithNormal, with_coordinate};

use super::Samples;
use super::integrand::Integrand;
use crate::backend::Kernel;
use crate::mesh::{Cell, QuadraturePoints, QuadratureRule, find_sign_change};

/// A part is a whole box if its weights sum to the box's measure, to this share.
const MEASURE_TOLERANCE: f64 = 1e-12;

/// The functions whose signs select the branches of an integrand.
pub(super) struct Switches<'a> {
    integrand: &'a Integrand<'a>,
    kernel: Kernel,
}

impl<'a> Switches<'a> {
    /// `None` if the integrand has none.
    pub fn new(integrand: &'a Integrand<'a>) -> Option<Self> {
        let tape = &integrand.reduction.level_sets;
        (!tape.outputs.is_empty()).then(|| Self { integrand, kernel: Kernel::interpreted(tape) })
    }

    /// If `samples` fill `cell`, replaces them by points that follow the switches. Otherwise returns whether no switch
    /// changes sign among them.
    pub fn resolve(&self, samples: &mut Samples, cell: &Cell, rule: &QuadratureRule) -> bool {
        let points = &mut samples.points;
        let measure: f64 = cell.free_axes().map(|axis| cell.width(axis)).product();
        let grid_size: usize = cell.free_axes().map(|axis| rule.nodes(axis).len()).product();
        let first = points.nodes[0];
        if points.len() == grid_size && (points.weights.iter().sum::<f64>() / measure - 1.0).abs() < MEASURE_TOLERANCE {
            let flat_axes = (0..first.point.len()).filter(|&axis| cell.width(axis) == 0.0);
            let cell = flat_axes.fold(*cell, |cell, axis| cell.flattened(axis, first.point[axis]));
            *points = self.fill(&cell, &[cell.low], first.normal, rule);
            return true;
        }
        let values = self.integrand.read(&points.nodes).run(&self.kernel);
        values.chunks(points.len()).all(|values| values.iter().all(|&value| (value > 0.0) == (values[0] > 0.0)))
    }

    /// `[switches, points]`.
    fn evaluate(&self, points: impl Iterator<Item = Point>, normal: Point) -> Vec<f64> {
        let nodes: Vec<_> = points.map(|point| PointWithNormal { point, normal }).collect();
        self.integrand.read(&nodes).run(&self.kernel)
    }

    /// Points in `cell`, for an integrand with a kink wherever a switch vanishes on a parallel box through one of `origins`.
    fn fill(&self, cell: &Cell, origins: &[Point], normal: Point, rule: &QuadratureRule) -> QuadraturePoints {
        let Some(axis) = self.choose_line_axis(cell, normal) else {
            return QuadraturePoints { nodes: vec![PointWithNormal { point: cell.low, normal }], weights: vec![1.0] };
        };
        // The upper face itself belongs to the next patch.
        let ends = [cell.low[axis], cell.high[axis].next_down()];
        let face_origins: Vec<_> =
            origins.iter().flat_map(|&origin| ends.map(|end| with_coordinate(origin, axis, end))).collect();
        let face = cell.flattened(axis, ends[0]);
        let mut points = QuadraturePoints::default();
        for (base, weight) in self.fill(&face, &face_origins, normal, rule).iter() {
            let mut breaks = vec![cell.low[axis], cell.high[axis]];
            for &origin in origins {
                let start = face.free_axes().fold(origin, |point, free| with_coordinate(point, free, base.point[free]));
                breaks.extend(self.find_roots(start, axis, ends, normal, 2 * rule.nodes(axis).len()));
            }
            breaks.sort_by(f64::total_cmp);
            for pair in breaks.windows(2).filter(|pair| pair[0] < pair[1]) {
                let length = pair[1] - pair[0];
                for node in rule.nodes(axis) {
                    let point = with_coordinate(base.point, axis, pair[0] + node.position * length);
                    points.push(PointWithNormal { point, normal }, weight * node.weight * length);
                }
            }
        }
        points
    }

    /// The axis along which the switches that are near zero change most. `None` if `cell` is a point.
    fn choose_line_axis(&self, cell: &Cell, normal: Point) -> Option<usize> {
        let score = |axis: usize| {
            let points =
                [0.1, 0.9].map(|fraction| with_coordinate(cell.centre(), axis, cell.interpolate(axis, fraction)));
            let values = self.evaluate(points.into_iter(), normal);
            let relative_changes = values.chunks(2).map(|ends| (ends[1] - ends[0]).abs() / (ends[1] + ends[0]).abs());
            relative_changes.fold(0.0, f64::max)
        };
        cell.free_axes().max_by(|&first, &second| score(first).total_cmp(&score(second)))
    }

    fn find_roots(&self, start: Point, axis: usize, ends: [f64; 2], normal: Point, interval_count: usize) -> Vec<f64> {
        let line = Cell::default().with_interval(axis, ends);
        let positions: Vec<_> =
            (0..=interval_count).map(|index| line.interpolate(axis, index as f64 / interval_count as f64)).collect();
        let evaluate_at = |positions: &[f64]| {
            self.evaluate(positions.iter().map(|&position| with_coordinate(start, axis, position)), normal)
        };
        let mut roots = Vec::new();
        for (switch, values) in evaluate_at(&positions).chunks(positions.len()).enumerate() {
            for index in (0..interval_count).filter(|&index| (values[index] > 0.0) != (values[index + 1] > 0.0)) {
                let bracket = [positions[index], positions[index + 1]];
                roots.extend(find_sign_change(|position| evaluate_at(&[position])[switch], bracket));
            }
        }
        roots
    }
}
