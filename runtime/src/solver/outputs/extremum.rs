//! The maximum or minimum over a support.
//!
//! The local maxima among Gauss points that resolve the solution are the candidates. Each is refined on ever smaller
//! grids around it, whose lines are clipped to the support, so that a maximum on an edge or in a corner is found too.

use raphson_dsl::{Point, PointWithNormal, Support, find_intervals, with_coordinate};

use super::integrand::Integrand;
use super::support::{SupportMesh, flatten_to_pins};
use super::{Rule, Samples};
use crate::mesh::{Cell, QuadratureRule};

/// How many candidates take part in each refinement. After these, only the best one does.
const CANDIDATE_COUNTS: [usize; 8] = [24, 8, 4, 3, 2, 2, 2, 2];
/// A grid has this many intervals along each axis, and the next one spans two of them.
const INTERVAL_COUNT: usize = 6;
/// A candidate's first grid reaches this many mean spacings of the Gauss points to each side.
const INITIAL_RADIUS: f64 = 1.7;
/// Refinement ends once a grid is this share of the first one's width, or after this many grids.
const MIN_RELATIVE_WIDTH: f64 = 1e-13;
const MAX_GRID_COUNT: usize = 200;

#[derive(Clone, Copy)]
struct Candidate {
    node: PointWithNormal,
    /// The expression times the sign that makes the extremum a maximum.
    value: f64,
    boundary: Support,
    /// The half-widths of its first grid, and those of its next grid relative to them.
    radii: Point,
    relative_width: f64,
    /// How much the last grids raised `value`.
    last_gain: f64,
}

/// `sign` is 1 for the maximum and -1 for the minimum. The result is NaN if the expression is NaN at a Gauss point.
pub(super) fn find_extremum(integrand: &Integrand, support: &SupportMesh, sign: f64) -> (f64, Rule) {
    let mut candidates = list_candidates(integrand, support, sign);
    if candidates.is_empty() || candidates.iter().any(|candidate| candidate.value.is_nan()) {
        return (f64::NAN, Rule { samples: Vec::new(), error: f64::NAN });
    }
    for grid_index in 0..MAX_GRID_COUNT {
        candidates.sort_by(|first, second| second.value.total_cmp(&first.value));
        candidates.truncate(CANDIDATE_COUNTS.get(grid_index).copied().unwrap_or(1));
        if candidates[0].relative_width < MIN_RELATIVE_WIDTH {
            break;
        }
        refine_candidates(integrand, &mut candidates, sign);
    }
    let best = candidates[0];
    (sign * best.value, Rule { samples: vec![Samples::at_node(best.node)], error: best.last_gain })
}

fn list_candidates(integrand: &Integrand, support: &SupportMesh, sign: f64) -> Vec<Candidate> {
    let domain = integrand.domain;
    let node_count = integrand.count_nodes();
    let rule = QuadratureRule::gauss(node_count);
    let mut candidates = Vec::new();
    for part in support.list_parts() {
        // A flat part gets a radius across it too, so that grid lines cross a region's boundary there.
        let max_share =
            part.cell.free_axes().map(|axis| part.cell.width(axis) / domain.extent(axis)).fold(0.0, f64::max);
        let radii: Point = std::array::from_fn(|axis| {
            let width =
                if part.cell.width(axis) > 0.0 { part.cell.width(axis) } else { max_share * domain.extent(axis) };
            INITIAL_RADIUS * width / node_count as f64
        });
        for mut samples in support.sample(&part, &rule) {
            samples.apply_filter(domain, &integrand.reduction.constraint);
            let mut nodes: Vec<_> = samples.points.nodes.iter().copied().zip(integrand.evaluate(&samples)).collect();
            nodes.sort_by(|first, second| (sign * second.1).total_cmp(&(sign * first.1)));
            for (rank, &(node, value)) in nodes.iter().enumerate() {
                let is_near = |(other, _): &(PointWithNormal, f64)| {
                    (0..radii.len()).all(|axis| (other.point[axis] - node.point[axis]).abs() <= radii[axis])
                };
                if value.is_nan() || !nodes[..rank].iter().rev().any(is_near) {
                    let boundary = samples.boundary;
                    let value = sign * value;
                    candidates.push(Candidate { node, value, boundary, radii, relative_width: 1.0, last_gain: 0.0 });
                }
            }
        }
    }
    candidates
}

fn refine_candidates(integrand: &Integrand, candidates: &mut [Candidate], sign: f64) {
    let grids: Vec<_> = candidates.iter().map(|candidate| build_grid(integrand, candidate)).collect();
    let nodes = grids.concat();
    let mut values = integrand.expression.evaluate(&mut integrand.read(&nodes)).into_iter();
    for (candidate, grid) in candidates.iter_mut().zip(grids) {
        let previous = *candidate;
        for (node, value) in grid.into_iter().zip(values.by_ref()) {
            if sign * value > candidate.value {
                candidate.node = node;
                candidate.value = sign * value;
            }
        }
        candidate.last_gain = (candidate.value - previous.value).max(0.3 * previous.last_gain);
        // From the edge of the grid, the search may have further to go along a ridge.
        let is_on_edge = (0..previous.radii.len()).any(|axis| {
            let distance = (candidate.node.point[axis] - previous.node.point[axis]).abs();
            distance > 0.99 * previous.relative_width * previous.radii[axis]
        });
        let is_progress = candidate.value - previous.value > 8.0 * f64::EPSILON * candidate.value.abs();
        candidate.relative_width *= if is_on_edge && is_progress { 1.5 } else { 2.0 / INTERVAL_COUNT as f64 };
    }
}

/// The points of the support on the lines of a grid around `candidate`: its vertices, and where the lines end.
fn build_grid(integrand: &Integrand, candidate: &Candidate) -> Vec<PointWithNormal> {
    let domain = integrand.domain;
    let constraint = &integrand.reduction.constraint;
    let mut cell = flatten_to_pins(domain, constraint);
    let is_normal = |axis: usize| candidate.node.normal[axis] != 0.0;
    for axis in cell.free_axes() {
        let centre = candidate.node.point[axis];
        let stays_on_face = candidate.boundary == Support::BoxFaces && is_normal(axis);
        let radius = if stays_on_face { 0.0 } else { candidate.relative_width * candidate.radii[axis] };
        cell =
            cell.with_interval(axis, [(centre - radius).max(cell.low[axis]), (centre + radius).min(cell.high[axis])]);
    }
    if matches!(constraint.support, Support::Boundary | Support::Region(_))
        && matches!(candidate.boundary, Support::Region(_))
    {
        let ends = list_line_ends(&cell, |point| domain.in_regions(point)).map(|point| domain.region_at(point));
        let selected = ends.filter(|&(region, _)| domain.covers(constraint.support, Support::Region(region), 0));
        return selected.map(|(_, node)| node).filter(|&node| domain.passes_filter(constraint, node)).collect();
    }
    let to_node = |point: Point| PointWithNormal { point, normal: candidate.node.normal };
    let is_in_support = |point: Point| domain.contains(point, 0.0) && domain.passes_filter(constraint, to_node(point));
    let mut points: Vec<_> = list_vertices(&cell).into_iter().filter(|&point| is_in_support(point)).collect();
    if points.len() < (INTERVAL_COUNT + 1).pow(cell.free_axes().count() as u32) {
        points.extend(list_line_ends(&cell, is_in_support));
    }
    points.into_iter().map(to_node).collect()
}

fn list_vertices(cell: &Cell) -> Vec<Point> {
    cell.free_axes().fold(vec![cell.low], |points, axis| {
        let positions = (0..=INTERVAL_COUNT).map(|index| cell.interpolate(axis, index as f64 / INTERVAL_COUNT as f64));
        positions.flat_map(|position| points.iter().map(move |&point| with_coordinate(point, axis, position))).collect()
    })
}

/// Where `predicate` starts or stops to hold on the grid's lines, on the side where it holds.
fn list_line_ends(cell: &Cell, predicate: impl Fn(Point) -> bool) -> std::vec::IntoIter<Point> {
    let mut points = Vec::new();
    for axis in cell.free_axes() {
        let [low, high] = [cell.low[axis], cell.high[axis]];
        for base in list_vertices(&cell.flattened(axis, low)) {
            let holds_at = |position| predicate(with_coordinate(base, axis, position));
            let ends = find_intervals(low, high, INTERVAL_COUNT, holds_at).into_iter().flatten();
            points.extend(ends.filter(|&end| low < end && end < high).map(|end| with_coordinate(base, axis, end)));
        }
    }
    points.into_iter()
}
