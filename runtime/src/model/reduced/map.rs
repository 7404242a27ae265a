//! The map `x = X(ξ)` from one reference domain onto each task's domain.
//!
//! It is linear in a task's *geometry vector*. That starts with the positions of the knots of each axis, between which
//! the map is affine. Then follows an affine displacement for each region that moves, which fades to zero at the knots
//! and at the other regions.

use faer::Mat;
use raphson_dsl::{MAX_AXES, MapStructure, MultiIndex, NoInputs, Point, Region, Var, quasi_random, with_coordinate};

use crate::mesh::Cell;

/// The step of finite differences, as a fraction of the patch.
const DIFFERENCE_STEP: f64 = 4e-3;
/// The offsets and weights of a fourth-order central difference.
const DIFFERENCE_STENCIL: [(f64, f64); 4] =
    [(-2.0, 1.0 / 12.0), (-1.0, -8.0 / 12.0), (1.0, 8.0 / 12.0), (2.0, -1.0 / 12.0)];
/// Outside its region a displacement's weight continues up to this distance, relative to that of the nearest obstacle.
const MAX_CONTINUATION: f64 = 0.25;
/// The inverse has converged at this residual, relative to the reference box.
const INVERSE_TOLERANCE: f64 = 1e-11;
const INVERSE_DIFFERENCE_STEP: f64 = 1e-7;
const MAX_INVERSE_ITERATIONS: usize = 20;
/// A root may lie outside the domain by this fraction of its size.
const INVERSE_MARGIN: f64 = 4e-3;
/// The numbers of points among which a further start of the inverse is sought.
const INVERSE_START_COUNTS: [usize; 3] = [32, 256, 4096];

/// How a region's displacement along an axis vanishes at one knot of that axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KnotRole {
    /// It need not, because the knot lies outside the domain.
    Outside = 0,
    /// It fades out between the region's boundary and the knot.
    Obstacle = 1,
    /// The boundary crosses the knot, so the displacement is proportional to the distance from it.
    Crossed = 2,
}

/// A region as it is in the reference domain.
#[derive(Clone)]
pub(crate) struct MappedRegion {
    pub region: Region,
    /// The typical length of the level set's gradient on the boundary.
    pub gradient_scale: f64,
    /// One per knot, axis after axis.
    pub knot_roles: Vec<KnotRole>,
}

#[derive(Clone)]
pub(crate) struct ReferenceMap {
    /// The params of the task whose domain is the reference domain.
    pub reference_params: Vec<f64>,
    /// For each axis, increasing positions from its lower bound to its upper.
    pub knots: Vec<Vec<f64>>,
    pub space_axes: Vec<usize>,
    pub moving_axes: [bool; MAX_AXES],
    /// Every region if any moves, and else none.
    pub regions: Vec<MappedRegion>,
}

/// A smooth minimum of two distances, which vanishes with either.
fn combine_distances(first: f64, second: f64) -> f64 {
    match first.is_infinite() {
        true => second,
        false => first * second / (first * first + second * second).sqrt().max(f64::MIN_POSITIVE),
    }
}

/// The index of the interval between `knots` that holds `position`, or of the nearest.
fn find_interval(knots: &[f64], position: f64) -> usize {
    knots[1..knots.len() - 1].partition_point(|&knot| knot <= position)
}

/// The piecewise linear function through `sources` and `targets`. It is exact at those points.
fn interpolate_linearly(sources: &[f64], targets: &[f64], position: f64) -> f64 {
    let interval = find_interval(sources, position);
    let fraction = (position - sources[interval]) / (sources[interval + 1] - sources[interval]);
    targets[interval] * (1.0 - fraction) + targets[interval + 1] * fraction
}

impl ReferenceMap {
    pub fn get_structure(&self) -> MapStructure {
        MapStructure { moving_axes: self.moving_axes, is_separable: self.regions.is_empty() }
    }

    pub fn is_identity(&self) -> bool {
        !self.moving_axes.contains(&true)
    }

    pub fn knot_count(&self) -> usize {
        self.knots.iter().map(Vec::len).sum()
    }

    /// The entries of the geometry vector for one region: along each axis, a constant and a slope in each coordinate.
    pub fn displacement_length(&self) -> usize {
        self.space_axes.len() * (self.space_axes.len() + 1)
    }

    pub fn geometry_length(&self) -> usize {
        self.knot_count() + self.regions.len() * self.displacement_length()
    }

    pub fn get_bounding_box(&self) -> Cell {
        let add_axis = |cell: Cell, (axis, knots): (usize, &Vec<f64>)| {
            cell.with_interval(axis, [knots[0], knots[knots.len() - 1]])
        };
        self.knots.iter().enumerate().fold(Cell::default(), add_axis)
    }

    pub fn get_task_bounding_box(&self, geometry: &[f64]) -> Cell {
        let Cell { low, high } = self.get_bounding_box();
        let move_corner =
            |corner: Point| std::array::from_fn(|axis| self.move_coordinate(geometry, axis, corner[axis]));
        Cell { low: move_corner(low), high: move_corner(high) }
    }

    /// The image of `position` under the knots of `axis` alone.
    pub fn move_coordinate(&self, geometry: &[f64], axis: usize, position: f64) -> f64 {
        if !self.moving_axes[axis] {
            return position;
        }
        interpolate_linearly(&self.knots[axis], &geometry[self.get_knot_range(axis)], position)
    }

    /// The part of a geometry vector that holds the knots of `axis`.
    pub fn get_knot_range(&self, axis: usize) -> std::ops::Range<usize> {
        let start = self.knots[..axis].iter().map(Vec::len).sum();
        start..start + self.knots[axis].len()
    }

    /// Whether the knots in `geometry` are in order.
    pub fn is_valid(&self, geometry: &[f64]) -> bool {
        (0..self.knots.len()).all(|axis| geometry[self.get_knot_range(axis)].is_sorted_by(|low, high| low < high))
    }

    /// Calls `visit(index, axis, value)` for each term `geometry[index]·value` of `X(point)[axis]`. On a knot, `anchor`
    /// selects the side, whose formula also continues beyond the knot.
    pub fn visit_terms(&self, point: Point, anchor: Point, mut visit: impl FnMut(usize, usize, f64)) {
        for (axis, knots) in self.knots.iter().enumerate() {
            let interval = find_interval(knots, anchor[axis]);
            let fraction = (point[axis] - knots[interval]) / (knots[interval + 1] - knots[interval]);
            let index = self.get_knot_range(axis).start + interval;
            visit(index, axis, 1.0 - fraction);
            visit(index + 1, axis, fraction);
        }
        let mut index = self.knot_count();
        for (region_index, region) in self.regions.iter().enumerate() {
            let (distance, foot) = self.project_onto_boundary(region, point);
            let others = self.regions.iter().enumerate().filter(|&(other_index, _)| other_index != region_index);
            let other_distances = others.map(|(_, other)| self.project_onto_boundary(other, point).0);
            let region_clearance = other_distances.fold(f64::INFINITY, combine_distances);
            for &axis in &self.space_axes {
                let (clearance, factor) = self.measure_knots(region, axis, point, anchor, region_clearance);
                // With nothing in the way, the displacement is affine everywhere. Otherwise it is constant along the
                // normals, which keeps the map invertible for larger displacements.
                let (weight, source) = match clearance.is_infinite() {
                    true => (factor, point),
                    false => {
                        let total = clearance + distance.max(-MAX_CONTINUATION * clearance.abs());
                        (if total == 0.0 { factor } else { factor * clearance / total }, foot)
                    }
                };
                visit(index, axis, weight);
                for (offset, &other_axis) in self.space_axes.iter().enumerate() {
                    visit(index + 1 + offset, axis, weight * (source[other_axis] - self.knots[other_axis][0]));
                }
                index += 1 + self.space_axes.len();
            }
        }
    }

    /// Combines `clearance` with the distances to the knots that are obstacles. Also returns the product of the
    /// relative distances to those that the region crosses.
    fn measure_knots(
        &self,
        region: &MappedRegion,
        axis: usize,
        point: Point,
        anchor: Point,
        clearance: f64,
    ) -> (f64, f64) {
        let knots = &self.knots[axis];
        let interval = find_interval(knots, anchor[axis]);
        let roles = &region.knot_roles[self.get_knot_range(axis)][interval..];
        let distances = [point[axis] - knots[interval], knots[interval + 1] - point[axis]];
        let mut clearance = clearance;
        let mut factor = 1.0;
        for (role, distance) in roles.iter().zip(distances) {
            match role {
                KnotRole::Outside => {}
                KnotRole::Obstacle => clearance = combine_distances(clearance, distance),
                KnotRole::Crossed => factor *= distance / (knots[interval + 1] - knots[interval]),
            }
        }
        (clearance, factor)
    }

    /// Smooth approximations of the signed distance to a region's boundary, and of the nearest point on it.
    fn project_onto_boundary(&self, mapped: &MappedRegion, point: Point) -> (f64, Point) {
        let get_value = |var| match var {
            Var::Coordinate(axis) => point[axis],
            Var::Param(index) => self.reference_params[index],
            Var::Normal(_) | Var::State(_) => unreachable!("a region reads only coordinates and params"),
        };
        let read_point = |outputs: &mut dyn Iterator<Item = f64>| -> Point {
            std::array::from_fn(|_| outputs.next().unwrap_or(0.0))
        };
        let [level, ..] = mapped.region.level.evaluate(get_value, &NoInputs, read_point);
        // The gradient of a distance is undefined at its centre.
        let gradient = mapped
            .region
            .gradient
            .evaluate(get_value, &NoInputs, read_point)
            .map(|entry| if entry.is_finite() { entry } else { 0.0 });
        let mean_square =
            0.5 * (gradient.iter().map(|entry| entry * entry).sum::<f64>() + mapped.gradient_scale.powi(2));
        (level / mean_square.sqrt(), std::array::from_fn(|axis| point[axis] - level * gradient[axis] / mean_square))
    }

    /// `X(point)`.
    pub fn to_physical(&self, geometry: &[f64], point: Point) -> Point {
        if self.is_identity() {
            return point;
        }
        let mut image = Point::default();
        self.visit_terms(point, point, |index, axis, value| image[axis] += geometry[index] * value);
        image
    }

    /// The `ξ` with `X(ξ) = target`, which must lie in the task's domain, or `None` if Newton's method does not find it.
    pub fn to_reference(&self, geometry: &[f64], target: Point) -> Option<Point> {
        let mut point = target;
        for (axis, knots) in self.knots.iter().enumerate().filter(|&(axis, _)| self.moving_axes[axis]) {
            point[axis] = interpolate_linearly(&geometry[self.get_knot_range(axis)], knots, target[axis]);
        }
        if self.regions.is_empty() {
            return Some(point);
        }

        let bounding_box = self.get_bounding_box();
        let size = self.space_axes.iter().map(|&axis| bounding_box.width(axis)).fold(0.0, f64::max);
        let is_inside = |point: Point, margin: f64| {
            let is_in_box = |&axis: &usize| {
                (point[axis] - point[axis].clamp(bounding_box.low[axis], bounding_box.high[axis])).abs() <= margin
            };
            self.space_axes.iter().all(is_in_box)
                && self.regions.iter().all(|region| self.project_onto_boundary(region, point).0 >= -margin)
        };
        let find_root = |start: Point| {
            self.solve_inverse(geometry, target, start).filter(|&root| is_inside(root, INVERSE_MARGIN * size))
        };
        // Outside the domain the map may fold. So the next start is the point of the domain whose image is nearest.
        Some(point).filter(|&point| is_inside(point, 0.0)).and_then(find_root).or_else(|| {
            let build_start = |index: usize| {
                let fractions = quasi_random(index);
                self.space_axes.iter().fold(point, |start, &axis| {
                    with_coordinate(start, axis, bounding_box.interpolate(axis, fractions[axis]))
                })
            };
            let measure_distance = |start: Point| -> f64 {
                self.to_physical(geometry, start)
                    .iter()
                    .zip(target)
                    .map(|(image, target)| (image - target).powi(2))
                    .sum()
            };
            INVERSE_START_COUNTS.into_iter().find_map(|start_count| {
                let starts = (0..start_count).map(build_start).filter(|&start| is_inside(start, 0.0));
                let (_, start) = starts
                    .map(|start| (measure_distance(start), start))
                    .min_by(|first, second| first.0.total_cmp(&second.0))?;
                find_root(start)
            })
        })
    }

    /// Newton's method with a line search, from `point`.
    fn solve_inverse(&self, geometry: &[f64], target: Point, mut point: Point) -> Option<Point> {
        let bounding_box = self.get_bounding_box();
        let compute_residual = |point: Point| {
            let image = self.to_physical(geometry, point);
            let mut residual = nalgebra::Vector4::zeros();
            for &axis in &self.space_axes {
                residual[axis] = (image[axis] - target[axis]) / bounding_box.width(axis);
            }
            residual
        };
        let mut residual = compute_residual(point);
        for _ in 0..MAX_INVERSE_ITERATIONS {
            if residual.norm() <= INVERSE_TOLERANCE {
                return Some(point);
            }
            let mut jacobian = nalgebra::Matrix4::identity();
            for &axis in &self.space_axes {
                let step = INVERSE_DIFFERENCE_STEP * bounding_box.width(axis);
                jacobian.set_column(
                    axis,
                    &((compute_residual(with_coordinate(point, axis, point[axis] + step)) - residual) / step),
                );
            }
            let mut step = jacobian.try_inverse()? * residual;
            let previous_norm = residual.norm();
            let start = point;
            for _ in 0..MAX_INVERSE_ITERATIONS {
                point = std::array::from_fn(|axis| start[axis] - step[axis]);
                residual = compute_residual(point);
                if residual.norm() < previous_norm {
                    break;
                }
                step *= 0.5;
            }
        }
        None
    }

    /// Adds `factor` times the derivative `orders` of `X(point)[axis]` to `row`, which has one entry per entry of the
    /// geometry vector. `patch` holds the point.
    pub fn add_derivative(
        &self,
        point: Point,
        patch: &Cell,
        axis: usize,
        orders: MultiIndex,
        factor: f64,
        row: &mut [f64],
    ) {
        let Some(direction) = orders.steps().next() else {
            return self.visit_terms(point, patch.centre(), |index, term_axis, value| {
                if term_axis == axis {
                    row[index] += factor * value;
                }
            });
        };
        let mut lower_orders = orders;
        lower_orders.0[direction] -= 1;
        // Between knots a separable map is affine, so a long step is exact and has no rounding error.
        let step = if self.regions.is_empty() {
            self.get_bounding_box().width(direction)
        } else {
            DIFFERENCE_STEP * patch.width(direction)
        };
        for (offset, weight) in DIFFERENCE_STENCIL {
            let shifted = with_coordinate(point, direction, point[direction] + offset * step);
            self.add_derivative(shifted, patch, axis, lower_orders, factor * weight / step, row);
        }
    }

    /// `∂X/∂ξ` at `point`.
    pub fn compute_jacobian(&self, geometry: &[f64], point: Point) -> Mat<f64> {
        let bounding_box = self.get_bounding_box();
        let image = self.to_physical(geometry, point);
        Mat::from_fn(self.knots.len(), self.knots.len(), |row, column| {
            let step = INVERSE_DIFFERENCE_STEP * bounding_box.width(column);
            (self.to_physical(geometry, with_coordinate(point, column, point[column] + step))[row] - image[row]) / step
        })
    }
}
