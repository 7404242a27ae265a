//! The points at which a solution is evaluated for output.

use std::path::Path;
use std::sync::Arc;

use raphson_dsl::{Domain, MAX_AXES, Point, format_number};

use super::task::{Pde, Task};
use crate::error::{Error, Result};
use crate::table::{ColumnSelection, Table};

/// A point outside the domain by at most this fraction of the bounding box counts as on the boundary, because data
/// files often store only seven digits.
const BOUNDARY_TOLERANCE: f64 = 1e-7;
/// The limit on that fraction for coordinates that were stored in single or half precision.
pub(crate) const MAX_BOUNDARY_TOLERANCE: f64 = 1e-3;
/// The point count along each axis of the default grid, for domains with one to four axes.
const DEFAULT_GRID_SIZES: [usize; MAX_AXES] = [201, 101, 31, 15];

/// Points in a task's domain.
#[derive(Clone, Debug)]
pub struct Points {
    pub(crate) points: Arc<[Point]>,
    axis_count: usize,
    /// The relative rounding error of coordinates that were stored in less than double precision, or else zero.
    epsilon: f64,
    /// On a regular grid, each point's index along each axis, in lexicographic order.
    pub(crate) grid_indices: Option<Arc<[[u32; MAX_AXES]]>>,
}

impl Points {
    /// Points with their coordinates in the order of [`Problem::coordinates`](super::Problem::coordinates).
    pub fn new<P: AsRef<[f64]>>(pde: &impl Pde, points: impl IntoIterator<Item = P>) -> Result<Self> {
        let task = pde.task();
        let domain = task.domain()?;
        let names = task.problem.coordinates();
        let mut checked_points = Vec::new();
        for coordinates in points {
            let coordinates = coordinates.as_ref();
            if coordinates.len() != names.len() {
                return Err(Error::Input(format!(
                    "a point needs the coordinates {}, but has {} numbers",
                    names.join(", "),
                    coordinates.len()
                )));
            }
            let mut point = Point::default();
            point[..names.len()].copy_from_slice(coordinates);
            if let Some(message) = check_point_in_domain(&domain, point, 0.0) {
                return Err(Error::Input(message));
            }
            checked_points.push(point);
        }
        Ok(Self::new_unchecked(checked_points, names.len()))
    }

    /// Reads the rows of a table with one column per coordinate. They must lie in the domain of each of `tasks`.
    pub fn read(path: impl AsRef<Path>, tasks: &[Task]) -> Result<Self> {
        Self::read_for(path, tasks.iter().cloned())
    }

    /// [`Points::read`] for tasks that are built on demand.
    pub fn read_for(path: impl AsRef<Path>, tasks: impl Iterator<Item = Task>) -> Result<Self> {
        let mut tasks = tasks.peekable();
        let Some(first_task) = tasks.peek().cloned() else {
            return Err(Error::Input("there is no task to read points for".to_owned()));
        };
        let problem = &first_task.problem;
        let names = problem.coordinates();
        let axis_count = names.len();
        let table = Table::read(path.as_ref(), &names, ColumnSelection::Coordinates, problem.aliases())?;
        let epsilon = table.get_coordinate_epsilon(axis_count);
        let points = (0..table.row_count()).map(|row| table.point(row, axis_count)).collect::<Result<Vec<_>>>()?;
        let geometry_varies = problem.program().geometry().any(|tape| tape.varies_by_task());
        let domain_count = if geometry_varies { usize::MAX } else { 1 };
        // A task with an invalid domain is skipped here: solving it reports the error.
        for task in tasks.filter(|task| task.domain().is_ok()).take(domain_count) {
            let domain = task.domain()?;
            for (row, &point) in points.iter().enumerate() {
                if let Some(message) = check_point_in_domain(&domain, point, epsilon) {
                    return Err(table.row_error(row, &message));
                }
            }
        }
        Ok(Self::new_unchecked(points, axis_count).with_epsilon(epsilon))
    }

    /// A regular grid over the bounding box, without the points that a region excludes. The last coordinate varies
    /// fastest.
    pub fn grid(pde: &impl Pde) -> Result<Self> {
        let task = pde.task();
        let domain = task.domain()?;
        let axis_count = domain.program.axes.len();
        let default_sizes = vec![DEFAULT_GRID_SIZES[axis_count - 1]; axis_count];
        let sizes = domain.program.settings.grid.as_ref().unwrap_or(&default_sizes);
        let mut points = Vec::new();
        let mut grid_indices = Vec::new();
        for flat_index in 0..sizes.iter().product() {
            let mut point = Point::default();
            let mut grid_index = [0; MAX_AXES];
            let mut quotient: usize = flat_index;
            for (axis, &size) in sizes.iter().enumerate().rev() {
                let index = quotient % size;
                quotient /= size;
                point[axis] = compute_grid_coordinate(domain.low[axis], domain.high[axis], index, size);
                grid_index[axis] = index as u32;
            }
            if domain.contains(point, 0.0) {
                points.push(point);
                grid_indices.push(grid_index);
            }
        }
        Ok(Self { points: points.into(), axis_count, epsilon: 0.0, grid_indices: Some(grid_indices.into()) })
    }

    pub(crate) fn new_unchecked(points: Vec<Point>, axis_count: usize) -> Self {
        Self { points: points.into(), axis_count, epsilon: 0.0, grid_indices: None }
    }

    pub(crate) fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Fails unless every point lies in the domain of `task`. The points may have been created for another task.
    pub(crate) fn check(&self, task: &Task) -> Result<()> {
        let domain = task.domain()?;
        if self.axis_count != domain.program.axes.len() {
            return Err(Error::Input("these points belong to a problem with other coordinates".to_owned()));
        }
        match self.points.iter().find_map(|&point| check_point_in_domain(&domain, point, self.epsilon)) {
            Some(message) => Err(Error::Input(message)),
            None => Ok(()),
        }
    }

    /// Iterates over the points, each as a slice of its coordinates.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        self.points.iter().map(|point| &point[..self.axis_count])
    }
}

/// Coordinate `index` of `size` equally spaced ones in `[low, high]`. The last is exactly `high`.
fn compute_grid_coordinate(low: f64, high: f64, index: usize, size: usize) -> f64 {
    let last = size - 1;
    if index == last { high } else { (low * (last - index) as f64 + high * index as f64) / last as f64 }
}

/// Returns an error message if `point` is outside `domain` by more than [`BOUNDARY_TOLERANCE`], and by more than the
/// relative rounding error `epsilon` of its coordinates.
pub(crate) fn check_point_in_domain(domain: &Domain, point: Point, epsilon: f64) -> Option<String> {
    let rounding_errors = (0..domain.program.axes.len()).map(|axis| epsilon * point[axis].abs() / domain.extent(axis));
    if domain.contains(point, rounding_errors.fold(BOUNDARY_TOLERANCE, f64::max).min(MAX_BOUNDARY_TOLERANCE)) {
        return None;
    }
    let axes = &domain.program.axes;
    let coordinates: Vec<_> = axes.iter().zip(point).map(|(axis, value)| format!("{} = {value}", axis.name)).collect();
    let reason = match (0..axes.len()).find(|&axis| !(domain.low[axis]..=domain.high[axis]).contains(&point[axis])) {
        Some(axis) => {
            let low = format_number(domain.low[axis]);
            let high = format_number(domain.high[axis]);
            format!("`{}` runs from {low} to {high}", axes[axis].name)
        }
        None => "a region cuts it away".to_owned(),
    };
    Some(format!("the point {} is outside the domain: {reason}", coordinates.join(", ")))
}
