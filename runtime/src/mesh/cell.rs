//! Axis-aligned boxes, and their reference coordinates.

use raphson_dsl::{Domain, MAX_AXES, MultiIndex, Point};

/// An axis-aligned box. It is flat along an axis where `low` equals `high`. Unused axes are flat at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Cell {
    pub low: Point,
    pub high: Point,
}

impl Cell {
    pub fn bounding_box(domain: &Domain) -> Self {
        Self { low: domain.low, high: domain.high }
    }

    /// The cell from -1 to 1 along each of the first `axis_count` axes.
    pub fn reference(axis_count: usize) -> Self {
        (0..axis_count).fold(Self::default(), |cell, axis| cell.with_interval(axis, [-1.0, 1.0]))
    }

    /// Whether the two closed cells have a point in common.
    pub fn touches(&self, other: &Self) -> bool {
        (0..MAX_AXES).all(|axis| self.low[axis] <= other.high[axis] && other.low[axis] <= self.high[axis])
    }

    pub fn width(&self, axis: usize) -> f64 {
        self.high[axis] - self.low[axis]
    }

    pub fn widths(&self) -> Point {
        std::array::from_fn(|axis| self.width(axis))
    }

    /// The axes along which the cell is not flat.
    pub fn free_axes(self) -> impl Iterator<Item = usize> + Clone {
        (0..MAX_AXES).filter(move |&axis| self.width(axis) > 0.0)
    }

    /// The measure along the free axes, as a fraction of the measure of the domain's box along them.
    pub fn volume_fraction(&self, domain: &Domain) -> f64 {
        self.free_axes().map(|axis| self.width(axis) / domain.extent(axis)).product()
    }

    /// Interpolates between `low` and `high` along `axis`. The result is exact where `fraction` is 0 or 1.
    pub fn interpolate(&self, axis: usize, fraction: f64) -> f64 {
        if self.width(axis) == 0.0 {
            self.low[axis]
        } else {
            self.low[axis] * (1.0 - fraction) + self.high[axis] * fraction
        }
    }

    pub fn centre(&self) -> Point {
        self.to_physical([0.0; MAX_AXES])
    }

    /// Maps `point` to reference coordinates, which run from -1 to 1 across the cell and are 0 along flat axes.
    pub fn to_reference(self, point: Point) -> Point {
        let map_coordinate = |axis: usize| 2.0 * (point[axis] - self.low[axis]) / self.width(axis) - 1.0;
        std::array::from_fn(|axis| if self.width(axis) > 0.0 { map_coordinate(axis) } else { 0.0 })
    }

    /// The factor that converts the derivative `orders` from reference to physical coordinates.
    pub fn derivative_scale(&self, orders: MultiIndex) -> f64 {
        orders.steps().map(|axis| 2.0 / self.width(axis)).product()
    }

    /// The inverse of [`Cell::to_reference`].
    pub fn to_physical(self, reference_point: Point) -> Point {
        std::array::from_fn(|axis| self.interpolate(axis, 0.5 * (reference_point[axis] + 1.0)))
    }

    pub fn with_interval(mut self, axis: usize, [low, high]: [f64; 2]) -> Self {
        self.low[axis] = low;
        self.high[axis] = high;
        self
    }

    pub fn flattened(self, axis: usize, position: f64) -> Self {
        self.with_interval(axis, [position; 2])
    }

    /// The cells below and above `position` along `axis`.
    pub fn cut(self, axis: usize, position: f64) -> [Self; 2] {
        [self.with_interval(axis, [self.low[axis], position]), self.with_interval(axis, [position, self.high[axis]])]
    }

    /// The intersection along this cell's free axes. `None` unless it has a positive width along each.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let mut intersection = *self;
        for axis in self.free_axes() {
            intersection.low[axis] = self.low[axis].max(other.low[axis]);
            intersection.high[axis] = self.high[axis].min(other.high[axis]);
            if intersection.width(axis) <= 0.0 {
                return None;
            }
        }
        Some(intersection)
    }
}
