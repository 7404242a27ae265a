//! A problem's geometry, evaluated for one task. The well-posedness checks and the runtime share it.

use crate::{
    Constraint, Diagnostic, Inputs, Interval, MAX_AXES, Pin, Point, Program, Support, Tape, Var, format_number,
};

/// Positions this close, as a fraction of the box's size, are one position.
const RELATIVE_TOLERANCE: f64 = 1e-12;
/// The sample count along a line in the search for a region's boundary.
const LINE_SAMPLES: usize = 64;
/// The search for the positions of a switch stops bisecting at this many intervals, or after this many bisections.
const MAX_SWITCH_INTERVALS: usize = 8192;
const MAX_SWITCH_BISECTIONS: usize = 40;
/// The number of starting points, and of Newton steps from each, in the projection onto a region's boundary.
const PROJECTION_START_COUNT: usize = 128;
const MAX_PROJECTION_STEPS: usize = 60;

/// A point, with the outward normal if it is on the boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PointWithNormal {
    pub point: Point,
    pub normal: Point,
}

impl From<Point> for PointWithNormal {
    fn from(point: Point) -> Self {
        Self { point, normal: Point::default() }
    }
}

#[derive(Clone, Copy)]
pub struct Domain<'a> {
    pub program: &'a Program,
    pub params: &'a [f64],
    pub inputs: &'a (dyn Inputs + Sync),
    pub low: Point,
    pub high: Point,
}

/// Point `index` of an evenly spread sequence in the unit box.
pub fn quasi_random(index: usize) -> Point {
    // Roots of primes are independent over the rationals, so every choice of axes is filled too.
    [2.0, 3.0, 7.0, 11.0].map(|prime: f64| (0.3 + prime.sqrt() * (index + 1) as f64).fract())
}

/// The subintervals of `[low, high]` on which `predicate` holds, found by uniform sampling and then bisection.
pub fn find_intervals(low: f64, high: f64, samples: usize, predicate: impl Fn(f64) -> bool) -> Vec<[f64; 2]> {
    let mut intervals = Vec::new();
    let mut last = (low, predicate(low));
    let mut start = low;
    for index in 1..=samples {
        let at = if index == samples { high } else { low + (high - low) * index as f64 / samples as f64 };
        if predicate(at) != last.1 {
            let inside = bisect_predicate(last.0, at, &predicate);
            if last.1 {
                intervals.push([start, inside]);
            }
            (start, last.1) = (inside, !last.1);
        }
        last.0 = at;
    }
    if last.1 {
        intervals.push([start, high]);
    }
    intervals.retain(|[from, to]| to - from > RELATIVE_TOLERANCE * (high - low));
    intervals
}

/// Where `predicate` changes between two positions at which it differs. It holds at the result.
fn bisect_predicate(first: f64, second: f64, predicate: impl Fn(f64) -> bool) -> f64 {
    let [mut inside, mut outside] = if predicate(first) { [first, second] } else { [second, first] };
    for _ in 0..52 {
        let middle = 0.5 * (inside + outside);
        *if predicate(middle) { &mut inside } else { &mut outside } = middle;
    }
    inside
}

impl<'a> Domain<'a> {
    pub fn new(program: &'a Program, params: &'a [f64], inputs: &'a (dyn Inputs + Sync)) -> Result<Self, Diagnostic> {
        let mut domain = Self { program, params, inputs, low: Point::default(), high: Point::default() };
        for (index, axis) in program.axes.iter().enumerate() {
            let [low, high, ..] = domain.values(&axis.bounds, PointWithNormal::default());
            if !(high - low).is_finite() || high - low <= 1e3 * f64::EPSILON * low.abs().max(f64::MIN_POSITIVE) {
                let message = format!(
                    "`{}` runs from {} to {}, which is no interval",
                    axis.name,
                    format_number(low),
                    format_number(high)
                );
                return Err(Diagnostic::new(axis.span, message).hint("give two finite bounds, the lower one first"));
            }
            (domain.low[index], domain.high[index]) = (low, high);
        }
        Ok(domain)
    }

    /// The value of a variable that does not depend on the solution.
    pub fn known_value(&self, var: Var, location: PointWithNormal) -> f64 {
        match var {
            Var::Coordinate(axis) => location.point[axis],
            Var::Normal(axis) => location.normal[axis],
            Var::Param(index) => self.params[index],
            Var::State(_) => f64::NAN,
        }
    }

    /// The first outputs of a tape.
    fn values(&self, tape: &Tape, location: PointWithNormal) -> Point {
        tape.evaluate(
            |var| self.known_value(var, location),
            self.inputs,
            |outputs| std::array::from_fn(|_| outputs.next().unwrap_or(0.0)),
        )
    }

    pub fn value(&self, tape: &Tape, location: PointWithNormal) -> f64 {
        self.values(tape, location)[0]
    }

    pub fn extent(&self, axis: usize) -> f64 {
        self.high[axis] - self.low[axis]
    }

    /// How far apart two positions along `axis` may be and still count as one.
    pub fn position_tolerance(&self, axis: usize) -> f64 {
        RELATIVE_TOLERANCE * self.extent(axis) + 4.0 * f64::EPSILON * self.low[axis].abs().max(self.high[axis].abs())
    }

    /// The face that a position along `axis` lies on: 0 for the low one, 1 for the high.
    pub fn face_at(&self, axis: usize, position: f64) -> Option<usize> {
        [self.low[axis], self.high[axis]]
            .iter()
            .position(|face| (face - position).abs() <= self.position_tolerance(axis))
    }

    /// A pin's position, put exactly on a face if it is within rounding of one.
    pub fn position(&self, pin: &Pin) -> f64 {
        let position = self.value(&pin.position, PointWithNormal::default());
        self.face_at(pin.axis, position).map_or(position, |face| [self.low, self.high][face][pin.axis])
    }

    /// The positions of the splits along `axis`, in order.
    pub fn splits(&self, axis: usize) -> Vec<f64> {
        let mut splits: Vec<_> =
            self.program.splits.iter().filter(|pin| pin.axis == axis).map(|pin| self.position(pin)).collect();
        splits.sort_by(f64::total_cmp);
        splits
    }

    /// The positions along `axis` at which any of the `switches` that lie across it changes.
    pub fn find_switch_positions<'s>(
        &self,
        axis: usize,
        switches: impl Iterator<Item = &'s (usize, Tape)>,
    ) -> Vec<f64> {
        let mut positions = Vec::new();
        for (_, switch) in switches.filter(|switch| switch.0 == axis) {
            let is_on = |position| self.value(switch, with_coordinate(self.low, axis, position).into()) != 0.0;
            for [low, high] in self.isolate_switches(axis, switch) {
                positions.extend((is_on(low) != is_on(high)).then(|| bisect_predicate(low, high, is_on)));
            }
        }
        positions.retain(|&position| self.face_at(axis, position).is_none());
        positions.sort_by(f64::total_cmp);
        positions.dedup_by(|a, b| (*a - *b).abs() <= self.position_tolerance(axis));
        positions
    }

    /// Short intervals outside which `switch` is constant, by interval arithmetic. So no window is too thin to be found.
    fn isolate_switches(&self, axis: usize, switch: &Tape) -> Vec<[f64; 2]> {
        let may_change = |&[low, high]: &[f64; 2]| {
            let [low, high] = [low, high].map(|position| with_coordinate(self.low, axis, position));
            self.compute_bounds(switch, low, high).width() > 0.0
        };
        let bisect = |[low, high]: [f64; 2]| [[low, 0.5 * (low + high)], [0.5 * (low + high), high]];
        let mut intervals = vec![[self.low[axis], self.high[axis]]];
        for _ in 0..MAX_SWITCH_BISECTIONS {
            if intervals.len() < MAX_SWITCH_INTERVALS {
                intervals = intervals.into_iter().flat_map(bisect).filter(may_change).collect();
            }
        }
        intervals
    }

    /// Bounds on a tape's first output over the box from `low` to `high`.
    pub fn compute_bounds(&self, tape: &Tape, low: Point, high: Point) -> Interval {
        tape.compute_bounds(|var| self.bound_known_value(var, low, high), self.inputs)[0]
    }

    /// Bounds on a variable over the box from `low` to `high`. Nothing is known of a normal or of the solution.
    pub fn bound_known_value(&self, var: Var, low: Point, high: Point) -> Interval {
        match var {
            Var::Coordinate(axis) => Interval { low: low[axis], high: high[axis] },
            Var::Param(index) => Interval::hull([self.params[index]]),
            Var::Normal(_) | Var::State(_) => Interval::ENTIRE,
        }
    }

    /// The point at these fractions of the box.
    pub fn point_at(&self, fractions: Point) -> Point {
        std::array::from_fn(|axis| self.low[axis] + fractions[axis] * self.extent(axis))
    }

    /// Whether every region keeps the point.
    pub fn in_regions(&self, point: Point) -> bool {
        self.program.regions.iter().all(|region| self.value(&region.level, point.into()) >= 0.0)
    }

    /// Whether the point is in the domain, or outside it by at most `tolerance` times the box's size.
    pub fn contains(&self, point: Point, tolerance: f64) -> bool {
        let margin = |axis| tolerance * self.extent(axis) + self.position_tolerance(axis);
        let axes = 0..self.program.axes.len();
        axes.clone()
            .all(|axis| point[axis] >= self.low[axis] - margin(axis) && point[axis] <= self.high[axis] + margin(axis))
            && self.program.regions.iter().all(|region| {
                let level = self.value(&region.level, point.into());
                level >= 0.0 || {
                    let gradient = self.values(&region.gradient, point.into());
                    level + axes.clone().map(|axis| gradient[axis].abs() * margin(axis)).sum::<f64>() >= 0.0
                }
            })
    }

    /// The region whose boundary passes through `point`, and the outward normal there.
    pub fn region_at(&self, point: Point) -> (usize, PointWithNormal) {
        let candidates = self.program.regions.iter().enumerate().map(|(index, region)| {
            let gradient = self.values(&region.gradient, point.into());
            let norm = gradient.iter().map(|derivative| derivative * derivative).sum::<f64>().sqrt();
            let distance = self.value(&region.level, point.into()).abs() / norm;
            (if distance.is_nan() { f64::MAX } else { distance }, index, gradient.map(|derivative| -derivative / norm))
        });
        let (_, index, normal) =
            candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("only a region ends a line early");
        (index, PointWithNormal { point, normal })
    }

    /// Points on the boundary of `region`, found by Newton's method on its level-set function from several starting
    /// points. Sample lines can miss a small hole, whereas the gradient leads to it from a distance.
    pub fn find_boundary_points(&self, region: usize) -> impl Iterator<Item = PointWithNormal> + use<'a> {
        let (domain, declaration) = (*self, &self.program.regions[region]);
        let project = move |mut point: Point| {
            for _ in 0..MAX_PROJECTION_STEPS {
                let (level, gradient) = (
                    domain.value(&declaration.level, point.into()),
                    domain.values(&declaration.gradient, point.into()),
                );
                let scaled: Point = std::array::from_fn(|axis| gradient[axis] * domain.extent(axis));
                let squared_norm = scaled.iter().map(|derivative| derivative * derivative).sum::<f64>();
                point =
                    std::array::from_fn(|axis| point[axis] - level / squared_norm * scaled[axis] * domain.extent(axis));
                if level * level <= RELATIVE_TOLERANCE * RELATIVE_TOLERANCE * squared_norm {
                    let is_inside = domain.contains(point, 0.0)
                        && domain.program.space_axes().all(|axis| domain.face_at(axis, point[axis]).is_none());
                    return Some(domain.region_at(point))
                        .filter(|found| is_inside && found.0 == region)
                        .map(|found| found.1);
                }
            }
            None
        };
        (0..PROJECTION_START_COUNT).filter_map(move |start| project(domain.point_at(quasi_random(start))))
    }

    /// The intervals of the line through `point` along `axis`, between `ends`, that lie in every region.
    pub fn line(&self, point: Point, axis: usize, ends: [f64; 2], samples: usize) -> Vec<[f64; 2]> {
        if self.program.regions.is_empty() {
            return vec![ends];
        }
        find_intervals(ends[0], ends[1], samples, |position| self.in_regions(with_coordinate(point, axis, position)))
    }

    /// The two ends of each such interval across the whole box, each with the boundary that it lies on.
    pub(crate) fn chords(&self, point: Point, axis: usize) -> Vec<[(Support, PointWithNormal); 2]> {
        let end = |position: f64| {
            let point = with_coordinate(point, axis, position);
            match self.face_at(axis, position) {
                Some(face) => (
                    Support::BoxFaces,
                    PointWithNormal { point, normal: with_coordinate(Point::default(), axis, [-1.0, 1.0][face]) },
                ),
                None => {
                    let (region, location) = self.region_at(point);
                    (Support::Region(region), location)
                }
            }
        };
        let intervals = self.line(point, axis, [self.low[axis], self.high[axis]], LINE_SAMPLES);
        intervals.into_iter().map(|interval| interval.map(end)).collect()
    }

    /// Whether a constraint holds at one end of a chord along `axis`.
    pub(crate) fn holds_at(
        &self,
        constraint: &Constraint,
        (boundary, location): (Support, PointWithNormal),
        axis: usize,
    ) -> bool {
        let is_pinned = constraint.pins.len() == 1
            && constraint.pin(axis).is_some_and(|pin| self.position(pin) == location.point[axis]);
        (is_pinned || self.covers(constraint.support, boundary, axis)) && self.passes_filter(constraint, location)
    }

    /// The points where the line through `point` along `axis` leaves the domain, with the indices of their conditions.
    pub fn list_line_ends(&self, point: Point, axis: usize) -> Vec<(PointWithNormal, Vec<usize>)> {
        let constraints = &self.program.constraints;
        let list_conditions =
            |end| (0..constraints.len()).filter(|&index| self.holds_at(&constraints[index], end, axis)).collect();
        let ends = self.chords(point, axis).into_iter().flatten();
        ends.filter(|end| self.covers(Support::Boundary, end.0, axis))
            .map(|end| (end.1, list_conditions(end)))
            .collect()
    }

    pub fn passes_filter(&self, constraint: &Constraint, location: PointWithNormal) -> bool {
        constraint.filter.as_ref().is_none_or(|filter| self.value(filter, location) != 0.0)
    }

    /// The normal where a constraint's pins hold it to one face of the box, and zero elsewhere.
    pub fn pinned_normal(&self, constraint: &Constraint) -> Point {
        let mut spatial = constraint.pins.iter().filter(|pin| Some(pin.axis) != self.program.time);
        let (Some(pin), None) = (spatial.next(), spatial.next()) else { return Point::default() };
        with_coordinate(
            Point::default(),
            pin.axis,
            self.face_at(pin.axis, self.position(pin)).map_or(0.0, |face| [-1.0, 1.0][face]),
        )
    }

    /// Points where a constraint holds, from `attempts` quasi-random samples. For a periodic join, on the low face.
    pub fn samples(
        &self,
        constraint: &'a Constraint,
        attempts: usize,
    ) -> impl Iterator<Item = PointWithNormal> + use<'a> {
        let (domain, space) = (*self, self.program.space_axes().collect::<Vec<_>>());
        let pins: Vec<_> = constraint.pins.iter().map(|pin| (pin.axis, self.position(pin))).collect();
        let normal = self.pinned_normal(constraint);
        let locations = (0..attempts).flat_map(move |attempt| {
            let point = pins
                .iter()
                .fold(domain.point_at(quasi_random(attempt)), |point, pin| with_coordinate(point, pin.0, pin.1));
            match constraint.support {
                Support::Boundary | Support::BoxFaces | Support::Region(_) if space.is_empty() => Vec::new(),
                Support::Boundary | Support::BoxFaces | Support::Region(_) => {
                    let axis = space[attempt % space.len()];
                    let ends = domain.chords(point, axis).into_iter().flatten();
                    ends.filter(|&(boundary, _)| domain.covers(constraint.support, boundary, axis))
                        .map(|end| end.1)
                        .collect()
                }
                Support::Global => vec![point.into()],
                Support::Join(axis) if !domain.program.axes[axis].periodic => Vec::new(),
                Support::Join(axis) => Some(with_coordinate(point, axis, domain.low[axis]))
                    .into_iter()
                    .filter(|&p| domain.contains(p, 0.0))
                    .map(PointWithNormal::from)
                    .collect(),
                _ => domain.contains(point, 0.0).then_some(PointWithNormal { point, normal }).into_iter().collect(),
            }
        });
        let region = if let Support::Region(region) = constraint.support { Some(region) } else { None };
        let locations = region.into_iter().flat_map(move |region| domain.find_boundary_points(region)).chain(locations);
        locations.filter(move |&location| domain.passes_filter(constraint, location))
    }

    /// Whether a condition on `support` applies to `boundary`, reached along `axis`. A periodic face is not a boundary.
    pub fn covers(&self, support: Support, boundary: Support, axis: usize) -> bool {
        (support == Support::Boundary || support == boundary)
            && !(boundary == Support::BoxFaces && self.program.axes[axis].periodic)
    }
}

/// `point` with one coordinate replaced.
pub fn with_coordinate(mut point: Point, axis: usize, position: f64) -> [f64; MAX_AXES] {
    point[axis] = position;
    point
}
