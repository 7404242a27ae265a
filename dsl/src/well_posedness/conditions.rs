//! Counts the conditions along sample lines, against what the equations' order needs.
//!
//! Rejecting a valid problem is worse than accepting an invalid one, so where the required count depends on more
//! than the order, a lower bound is used.

use std::collections::BTreeSet;

use crate::{
    Constraint, Diagnostic, Domain, MultiIndex, Point, PointWithNormal, Side, StateVariable, Support, Varies,
    format_number, quasi_random, with_coordinate,
};

const SAMPLE_LINE_COUNT: usize = 24;

pub(super) fn find_missing(domain: &Domain, required: &[usize]) -> Vec<Diagnostic> {
    let program = domain.program;
    // Observations and surplus equations may replace conditions.
    if !program.observations.is_empty() || program.equations().residuals.len() > program.components.len() {
        return Vec::new();
    }
    let find_for_direction = |direction: f64| {
        let along = |axis: usize| match Some(axis) == program.time {
            true => find_missing_initial(domain, axis, required[axis]),
            false => find_missing_in_space(domain, axis, required[axis], direction),
        };
        (0..required.len()).filter(|&axis| required[axis] > 0).filter_map(along).collect::<Vec<_>>()
    };
    // In a steady problem, transport may run in either direction along the characteristics.
    let forward = find_for_direction(if program.backwards { -1.0 } else { 1.0 });
    if forward.is_empty() || program.time.is_some() {
        forward
    } else {
        [forward, find_for_direction(-1.0)].into_iter().min_by_key(Vec::len).unwrap_or_default()
    }
}

/// The first equation with the highest derivative along `axis`, of `component` or else of any component.
fn find_leading_equation(domain: &Domain, axis: usize, component: Option<usize>) -> crate::Span {
    let equations = domain.program.equations();
    let order = |entry: &&crate::JacobianEntry| match equations.variables[entry.variable] {
        StateVariable::Jet { component: other, orders, .. } if component.is_none_or(|component| component == other) => {
            orders.0[axis]
        }
        _ => 0,
    };
    equations.residuals[equations.jacobian.iter().rev().max_by_key(order).map_or(0, |entry| entry.residual)]
}

fn find_missing_initial(domain: &Domain, time: usize, required: usize) -> Option<Diagnostic> {
    let program = domain.program;
    if program.axes[time].periodic {
        return None;
    }
    let start = if program.backwards { domain.high[time] } else { domain.low[time] };
    let initial_conditions: Vec<_> = program
        .constraints
        .iter()
        .filter(|c| c.support == Support::Domain && c.pins.len() == 1 && c.pin(time).is_some())
        .collect();
    let point_count =
        if initial_conditions.iter().any(|constraint| constraint.filter.is_some()) { SAMPLE_LINE_COUNT } else { 1 };
    domain.samples(program.equations(), 1000).take(point_count).find_map(|location| {
        let point = with_coordinate(location.point, time, start);
        let applicable = initial_conditions.iter().filter(|constraint| domain.passes_filter(constraint, point.into()));
        let given: BTreeSet<_> = (applicable.clone().flat_map(|constraint| &constraint.variables))
            .filter_map(|variable| {
                if let StateVariable::Jet { component, orders, .. } = variable {
                    Some((*component, orders.0[time]))
                } else {
                    None
                }
            })
            .collect();
        let count = applicable.map(|constraint| constraint.residuals.len()).sum::<usize>().min(given.len());
        if count >= required {
            return None;
        }
        let mut required_derivatives = program
            .components
            .iter()
            .enumerate()
            .flat_map(|(index, component)| (0..component.orders.0[time]).map(move |order| (index, order)));
        let (component, order) = required_derivatives
            .clone()
            .find(|variable| !given.contains(variable))
            .or(required_derivatives.next_back())?;
        let name = program.variable_name(StateVariable::Jet {
            component,
            orders: MultiIndex::along(time, order),
            side: Side::Here,
        });
        let name = name.split('.').next().unwrap_or_default();
        let description = if point_count > 1 { format!(" at {}", program.format_point(&point)) } else { String::new() };
        Some(
            Diagnostic::new(
                find_leading_equation(domain, time, Some(component)),
                format!("the initial condition for `{name}` is missing{description}"),
            )
            .hint(format!("add `{name} = ... at t = {}`", format_number(start))),
        )
    })
}

fn find_missing_in_space(domain: &Domain, axis: usize, order: usize, direction: f64) -> Option<Diagnostic> {
    let program = domain.program;
    let orders = program.components.iter().map(|component| usize::from(component.orders.0[axis]));
    // In a system with a constraint, such as Stokes flow, an open face is common and often harmless.
    let required = if order < orders.clone().sum() { order.div_ceil(2) } else { order };
    let counter = ConditionCounter {
        domain,
        axis,
        required,
        direction,
        is_first_order: orders.max() == Some(1),
        splits: domain.splits(axis),
    };
    let is_uniform =
        program.regions.is_empty() && program.constraints.iter().all(|constraint| constraint.filter.is_none());
    let lines = (0..if is_uniform { 2 } else { SAMPLE_LINE_COUNT }).map(|line| domain.point_at(quasi_random(line)));
    lines.flat_map(|point| domain.chords(point, axis)).find_map(|chord| counter.check_chord(chord))
}

struct ConditionCounter<'a> {
    domain: &'a Domain<'a>,
    axis: usize,
    required: usize,
    /// The direction of time, or of the time-like coordinate of a steady problem: 1 or -1.
    direction: f64,
    is_first_order: bool,
    splits: Vec<f64>,
}

impl ConditionCounter<'_> {
    fn check_chord(&self, ends: [(Support, PointWithNormal); 2]) -> Option<Diagnostic> {
        let (domain, axis, program) = (self.domain, self.axis, self.domain.program);
        let [from, to] = ends.map(|end| end.1.point[axis]);
        let interior_point = with_coordinate(ends[0].1.point, axis, from + 0.47 * (to - from));
        let is_interior = |position: f64| from < position && position < to;
        let (required, is_required_at) = self.count_required(ends, interior_point)?;
        let at_ends = ends.map(|end| self.count_at_end(end, interior_point));
        let between = self.count_residuals(|constraint| match constraint.support {
            Support::Global => constraint.pins.is_empty(),
            _ => self.pinned_position(constraint).is_some_and(|at| {
                is_interior(at) && domain.passes_filter(constraint, with_coordinate(interior_point, axis, at).into())
            }),
        });
        let splits: Vec<_> = self.splits.iter().filter(|&&split| is_interior(split)).collect();
        let (given_total, required_total) = (at_ends[0] + at_ends[1] + between, required * (1 + splits.len()));
        let unconstrained_end = (0..2).find(|&end| is_required_at[end] && at_ends[end] == 0 && between == 0);
        if given_total >= required_total && unconstrained_end.is_none() {
            return None;
        }
        let name = &program.axes[axis].name;
        let count_at_split =
            |split: f64| self.count_residuals(|constraint| self.pinned_position(constraint) == Some(split));
        let reported_end = unconstrained_end.unwrap_or(usize::from(at_ends[1] < at_ends[0]));
        let (description, hint) =
            match (splits.iter().find(|&&&split| count_at_split(split) < required), ends[reported_end]) {
                (Some(&&split), _) => {
                    let description = format!("{name} = {}", format_number(split));
                    (
                        format!("the split {description}"),
                        format!("join its sides, as in `jump(u) = 0 at {description}` and the same for the flux"),
                    )
                }
                (None, (Support::Region(region), _)) => {
                    let region = &program.regions[region].name;
                    (format!("the boundary `{region}`"), format!("add a condition `on {region}`"))
                }
                (None, (_, location)) => {
                    let description = format!("{name} = {}", format_number(location.point[axis]));
                    (
                        format!("the face {description}"),
                        format!("add a condition `at {description}`, or `periodic {name}`"),
                    )
                }
            };
        let has_filter = program.constraints.iter().any(|constraint| constraint.filter.is_some());
        let near = if has_filter && program.axes.len() > 1 {
            format!(", near {}", program.format_point(&ends[reported_end].1.point))
        } else {
            String::new()
        };
        let message = match given_total < required_total {
            true if at_ends[0] == at_ends[1] && at_ends[0] > 0 && splits.is_empty() => {
                let message = format!("too few conditions along `{name}`, {given_total} of {required_total}");
                return Some(
                    Diagnostic::new(find_leading_equation(domain, axis, None), message)
                        .hint(format!("{hint}; or one at the other end")),
                );
            }
            true => format!(
                "too few conditions along `{name}`, {given_total} of {required_total}: {description} lacks one{near}"
            ),
            false => format!("{description} needs a condition{near}; one at the other end cannot stand in for it"),
        };
        Some(Diagnostic::new(find_leading_equation(domain, axis, None), message).hint(hint))
    }

    /// The conditions that a chord needs, and the ends that must have one. `None` if that depends on the solution.
    fn count_required(
        &self,
        ends: [(Support, PointWithNormal); 2],
        interior_point: Point,
    ) -> Option<(usize, [bool; 2])> {
        let program = self.domain.program;
        if !self.is_first_order || program.axes.len() == 1 {
            // In time, waves and diffusion come in from both ends.
            return Some((self.required, [program.time.is_some() && self.required > 1; 2]));
        }
        let equations = program.equations();
        let is_derivative =
            |variable: StateVariable| matches!(variable, StateVariable::Jet { orders, .. } if orders.total() > 0);
        let varies = equations
            .jacobian
            .iter()
            .filter(|entry| is_derivative(equations.variables[entry.variable]))
            .map(|entry| entry.varies)
            .max()?;
        match (varies, self.advection_speed(interior_point)) {
            _ if !program.regions.is_empty() => None,
            (Varies::Never | Varies::ByPoint, Some(speed)) => {
                let is_inflow = |end: (Support, PointWithNormal)| {
                    self.advection_speed(end.1.point)
                        .is_some_and(|end_speed| end_speed * end.1.normal[self.axis] < -1e-12 * speed.abs())
                };
                let inflows = ends.map(is_inflow);
                Some((inflows.iter().filter(|&&is_inflow| is_inflow).count(), inflows))
            }
            (Varies::Never, None) if program.time.is_some() && program.axes.len() == 2 => {
                Some((self.required, [false; 2]))
            }
            _ => None,
        }
    }

    /// The speed at which a single equation of first order carries its field along the axis.
    fn advection_speed(&self, point: Point) -> Option<f64> {
        let program = self.domain.program;
        let [component] = program.components.as_slice() else { return None };
        let is_transport = program
            .time
            .map_or(component.orders.0.iter().all(|&order| order <= 1), |time| component.orders.0[time] == 1);
        let coefficients = self.evaluate_coefficients(point);
        let coefficient =
            |axis| coefficients.iter().find(|entry| entry.0 == MultiIndex::along(axis, 1)).map(|entry| entry.1);
        let is_mixed = coefficients.iter().any(|entry| entry.0.0[self.axis] > 0 && entry.0.total() > 1);
        (is_transport && !is_mixed)
            .then_some(self.direction * coefficient(self.axis)? / program.time.map_or(Some(1.0), coefficient)?)
    }

    /// The equations' Jacobian entry for each field derivative at `point`, at an arbitrary state.
    fn evaluate_coefficients(&self, point: Point) -> Vec<(MultiIndex, f64)> {
        let equations = self.domain.program.equations();
        let state: Vec<_> = (0..equations.variables.len()).map(|index| 0.2 + 0.6 * quasi_random(index)[0]).collect();
        let outputs = self.domain.evaluate_constraint(equations, point.into(), &state);
        let entries = equations.jacobian.iter().zip(&outputs[equations.residuals.len()..]);
        entries
            .filter_map(|(entry, &value)| {
                if let StateVariable::Jet { orders, .. } = equations.variables[entry.variable] {
                    Some((orders, value))
                } else {
                    None
                }
            })
            .collect()
    }

    /// Whether the equations lose their order at `face`, as on the axis of a pipe. Such a face needs no condition.
    fn is_degenerate(&self, face: Point, interior_point: Point) -> bool {
        let (at_face, inside) = (self.evaluate_coefficients(face), self.evaluate_coefficients(interior_point));
        let highest = inside.iter().map(|entry| entry.0.0[self.axis]).max();
        let mut pairs = at_face.iter().zip(&inside);
        pairs.clone().any(|(face, inside)| {
            inside.1.is_finite() && (face.1.is_nan() || face.1.abs() > 1e12 * inside.1.abs().max(1.0))
        }) || pairs.any(|(face, inside)| Some(face.0.0[self.axis]) == highest && face.1.abs() <= 1e-12 * inside.1.abs())
    }

    fn count_at_end(&self, (boundary, location): (Support, PointWithNormal), interior_point: Point) -> usize {
        let applies = |constraint: &Constraint| self.domain.holds_at(constraint, (boundary, location), self.axis);
        // Conditions on the same variable count once.
        let constraints = self.domain.program.constraints.iter().filter(|constraint| applies(constraint));
        let stated_count = self
            .count_residuals(applies)
            .min(constraints.flat_map(|constraint| &constraint.variables).collect::<BTreeSet<_>>().len());
        let is_periodic = boundary == Support::BoxFaces && self.domain.program.axes[self.axis].periodic;
        let is_exempt = is_periodic
            || stated_count < self.required.div_ceil(2) && self.is_degenerate(location.point, interior_point);
        stated_count + if is_exempt { self.required.div_ceil(2) } else { 0 }
    }

    /// Where a constraint cuts the axis, if it holds on a whole cross-section.
    fn pinned_position(&self, constraint: &Constraint) -> Option<f64> {
        constraint.pin(self.axis).filter(|_| constraint.pins.len() == 1).map(|pin| self.domain.position(pin))
    }

    fn count_residuals(&self, applies: impl Fn(&Constraint) -> bool) -> usize {
        self.domain
            .program
            .constraints
            .iter()
            .filter(|constraint| applies(constraint))
            .map(|constraint| constraint.residuals.len())
            .sum()
    }
}
