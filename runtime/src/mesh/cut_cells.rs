//! Quadrature on cells that a region cuts, and on the regions' boundaries.
//!
//! The points lie on axis-parallel lines. Each line is clipped to the domain, and each of its intervals gets the rule.

use raphson_dsl::{Domain, MAX_AXES, Point, with_coordinate};

use super::cell::Cell;
use super::quadrature::{QuadraturePoints, QuadratureRule};

/// A line extends past its cell by this fraction of the width, so that it finds a boundary on the cell's face.
const LINE_EXTENSION: f64 = 1e-9;
/// A line is searched for boundaries at this many samples per extent of the domain, so that large cells do not miss
/// small holes.
const SAMPLES_PER_EXTENT: f64 = 128.0;
const MIN_SAMPLES_PER_LINE: usize = 12;
/// A line that meets a boundary with a smaller component of the normal is tangent to it, and contributes no point.
const MIN_NORMAL_COMPONENT: f64 = 1e-3;
/// The outermost lines of a bounding-box search lie this fraction of the width inside the cell.
const FACE_INSET: f64 = 1e-6;
/// The margin of a bounding box is the sum of these fractions of the widths of the hull and of the cell.
const HULL_MARGIN: f64 = 0.03;
const CELL_MARGIN: f64 = 1e-4;

/// An axis-parallel line through a quadrature point on a cell's face.
struct ClippedLine {
    origin: Point,
    weight: f64,
    /// The intervals that lie in the domain.
    intervals: Vec<[f64; 2]>,
}

impl QuadraturePoints {
    /// Points in the part of `cell` that lies in the domain. Time varies fastest.
    pub fn in_domain(domain: &Domain, cell: &Cell, rule: &QuadratureRule) -> Self {
        let spatial_cell = flatten_time(domain, cell);
        let spatial_points = if domain.program.regions.is_empty() {
            Self::grid(&spatial_cell, rule)
        } else if let Some(axis) = choose_line_axis(domain, &spatial_cell) {
            Self::on_clipped_lines(domain, &spatial_cell, axis, rule)
        } else if domain.contains(spatial_cell.low, 0.0) {
            Self::single(spatial_cell.low)
        } else {
            Self::default()
        };
        spatial_points.extrude_in_time(domain, cell, rule)
    }

    fn on_clipped_lines(domain: &Domain, cell: &Cell, axis: usize, rule: &QuadratureRule) -> Self {
        let face = cell.flattened(axis, cell.low[axis]);
        let ends = [cell.low[axis], cell.high[axis]];
        let sample_count = count_line_samples(domain, cell, axis);
        let mut points = Self::default();
        for (origin, line_weight) in Self::grid(&face, rule).iter() {
            for interval in domain.line(origin.point, axis, ends, sample_count) {
                let segment = cell.with_interval(axis, interval);
                let length_fraction = segment.width(axis) / cell.width(axis);
                for (node, weight) in Self::single(origin.point).extrude(&segment, axis, rule).iter() {
                    points.push(node, line_weight * weight * length_fraction);
                }
            }
        }
        points
    }

    /// Points with normals on the boundaries within `cell` of the regions whose index `is_selected` accepts.
    pub fn on_region_boundaries(
        domain: &Domain,
        cell: &Cell,
        rule: &QuadratureRule,
        is_selected: impl Fn(usize) -> bool,
    ) -> Self {
        let mut points = Self::default();
        for axis in domain.program.space_axes() {
            let line_ends = extend_interval(domain, cell, axis);
            for line in clip_lines(domain, cell, axis, rule) {
                for position in line.intervals.into_iter().flatten().filter(|end| !line_ends.contains(end)) {
                    let (region, node) = domain.region_at(with_coordinate(line.origin, axis, position));
                    // Lines along every axis meet the boundary. With these weights its measure is counted once.
                    let normal_component = node.normal[axis].abs();
                    if is_selected(region) && normal_component > MIN_NORMAL_COMPONENT {
                        points.push(node, line.weight * normal_component);
                    }
                }
            }
        }
        points.extrude_in_time(domain, cell, rule)
    }

    fn extrude_in_time(self, domain: &Domain, cell: &Cell, rule: &QuadratureRule) -> Self {
        match domain.program.time {
            Some(time) if cell.width(time) > 0.0 => self.extrude(cell, time, rule),
            _ => self,
        }
    }
}

/// The bounding box, with a margin, of the part of `cell` that lies in the domain. `None` if there is no such part.
pub(super) fn fit_bounding_box(domain: &Domain, cell: &Cell) -> Option<Cell> {
    if domain.program.regions.is_empty() {
        return Some(*cell);
    }
    // In three dimensions the number of lines is quadratic in their density, so that is reduced.
    let density_divisor = if domain.program.space_axes().count() > 2 { 3 } else { 1 };
    let line_counts = std::array::from_fn(|axis| count_line_samples(domain, cell, axis).div_ceil(density_divisor));
    let mut rule = QuadratureRule::uniform(line_counts, [0.5; MAX_AXES]);
    rule.add_unweighted_node(FACE_INSET);
    rule.add_unweighted_node(1.0 - FACE_INSET);

    let mut hull = Cell { low: [f64::INFINITY; MAX_AXES], high: [f64::NEG_INFINITY; MAX_AXES] };
    for line_axis in domain.program.space_axes() {
        for line in clip_lines(domain, cell, line_axis, &rule) {
            for position in line.intervals.into_iter().flatten() {
                let point = with_coordinate(line.origin, line_axis, position);
                hull.low = std::array::from_fn(|axis| hull.low[axis].min(point[axis]));
                hull.high = std::array::from_fn(|axis| hull.high[axis].max(point[axis]));
            }
        }
    }

    let mut bounding_box = *cell;
    for axis in domain.program.space_axes() {
        if hull.width(axis) < 0.0 {
            return None;
        }
        let margin = HULL_MARGIN * hull.width(axis) + CELL_MARGIN * cell.width(axis);
        bounding_box.low[axis] = (hull.low[axis] - margin).max(cell.low[axis]);
        bounding_box.high[axis] = (hull.high[axis] + margin).min(cell.high[axis]);
    }
    Some(bounding_box)
}

/// The face of `cell` at its lowest time.
fn flatten_time(domain: &Domain, cell: &Cell) -> Cell {
    domain.program.time.map_or(*cell, |time| cell.flattened(time, cell.low[time]))
}

/// The extended lines along `axis` through the nodes of `rule`. Intervals as short as the extension are dropped.
fn clip_lines(domain: &Domain, cell: &Cell, axis: usize, rule: &QuadratureRule) -> Vec<ClippedLine> {
    let face = flatten_time(domain, cell).flattened(axis, cell.low[axis]);
    let ends = extend_interval(domain, cell, axis);
    let sample_count = count_line_samples(domain, cell, axis);
    let min_length = 10.0 * LINE_EXTENSION * cell.width(axis);
    let mut lines = Vec::new();
    for (origin, weight) in QuadraturePoints::grid(&face, rule).iter() {
        let mut intervals = domain.line(origin.point, axis, ends, sample_count);
        intervals.retain(|[start, end]| end - start > min_length);
        lines.push(ClippedLine { origin: origin.point, weight, intervals });
    }
    lines
}

/// The interval of `cell` along `axis`, extended by [`LINE_EXTENSION`] within the domain's box.
fn extend_interval(domain: &Domain, cell: &Cell, axis: usize) -> [f64; 2] {
    let margin = LINE_EXTENSION * cell.width(axis);
    [(cell.low[axis] - margin).max(domain.low[axis]), (cell.high[axis] + margin).min(domain.high[axis])]
}

/// The number of samples at which a line across `cell` is searched for boundaries.
fn count_line_samples(domain: &Domain, cell: &Cell, axis: usize) -> usize {
    if cell.width(axis) > 0.0 {
        ((SAMPLES_PER_EXTENT * cell.width(axis) / domain.extent(axis)) as usize).max(MIN_SAMPLES_PER_LINE)
    } else {
        1
    }
}

/// The free axis that is closest to normal to the nearest boundary, so that the clipped intervals vary smoothly.
/// `None` if `cell` is a point.
fn choose_line_axis(domain: &Domain, cell: &Cell) -> Option<usize> {
    let (_, nearest) = domain.region_at(cell.centre());
    // `max` replaces the NaN of an undefined normal by zero.
    let alignment = |axis: usize| (nearest.normal[axis].abs() * cell.width(axis)).max(0.0);
    cell.free_axes().max_by(|&first, &second| alignment(first).total_cmp(&alignment(second)))
}
