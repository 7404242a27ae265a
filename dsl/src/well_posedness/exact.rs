//! Tests `exact` against every equation and condition.

use crate::check::ONE_SIDED_OFFSET;
use crate::{
    Constraint, Diagnostic, Domain, Point, PointWithNormal, Side, StateVariable, Support, format_number, limits,
    with_coordinate,
};

const SAMPLE_COUNT: usize = 24;
/// A residual may be this fraction of its terms, which allows for constants rounded to seven digits.
const TOLERANCE: f64 = 1e-6;
/// The same, where an integral is taken by quadrature.
const INTEGRAL_TOLERANCE: f64 = 1e-3;

pub(super) fn find_violations(domain: &Domain) -> Vec<Diagnostic> {
    let interior_samples: Vec<_> = domain.samples(domain.program.equations(), 1000).take(SAMPLE_COUNT).collect();
    let size = |exact: &crate::Tape| {
        interior_samples
            .iter()
            .map(|&location| domain.value(exact, location).abs())
            .filter(|size| size.is_finite())
            .fold(0.0, f64::max)
    };
    let component_scales =
        domain.program.components.iter().map(|component| component.exact.as_ref().map_or(0.0, size)).collect();
    let check = ExactSolutionCheck { domain, interior_samples, component_scales };
    let testable = domain
        .program
        .constraints
        .iter()
        .filter(|c| c.exact_variables.is_some() && !matches!(c.support, Support::Integrand(_)));
    testable.flat_map(|constraint| check.check_constraint(constraint)).take(limits::MAX_DIAGNOSTIC_COUNT).collect()
}

struct ExactSolutionCheck<'a> {
    domain: &'a Domain<'a>,
    interior_samples: Vec<PointWithNormal>,
    /// The maximum magnitude of each component over `interior_samples`.
    component_scales: Vec<f64>,
}

impl ExactSolutionCheck<'_> {
    fn check_constraint(&self, constraint: &Constraint) -> Vec<Diagnostic> {
        let has_integral = constraint.variables.iter().any(|variable| matches!(variable, StateVariable::Integral(_)));
        let (count, tolerance) = if has_integral { (2, INTEGRAL_TOLERANCE) } else { (SAMPLE_COUNT, TOLERANCE) };
        let mut scales = self.estimate_variable_scales(constraint);
        let mut diagnostics: Vec<Diagnostic> = Vec::new();
        for location in self.domain.samples(constraint, 40 * SAMPLE_COUNT).take(count) {
            let state = self.evaluate_variables(constraint, location);
            scales.iter_mut().zip(&state).for_each(|(scale, value)| *scale = scale.max(value.abs()));
            let outputs = self.domain.evaluate_constraint(constraint, location, &state);
            let (residuals, jacobian) = outputs.split_at(constraint.residuals.len());
            let mut terms = vec![1e-9; residuals.len()];
            for (entry, value) in constraint.jacobian.iter().zip(jacobian) {
                terms[entry.residual] += value.abs() * scales[entry.variable];
            }
            for ((residual, terms), &span) in residuals.iter().zip(terms).zip(&constraint.residuals) {
                if residual.abs() > tolerance * terms && diagnostics.iter().all(|diagnostic| diagnostic.span != span) {
                    diagnostics.push(self.describe_violation(constraint, span, *residual, location.point));
                }
            }
        }
        diagnostics
    }

    fn describe_violation(
        &self,
        constraint: &Constraint,
        span: crate::Span,
        residual: f64,
        point: Point,
    ) -> Diagnostic {
        let program = self.domain.program;
        let params = program.params.iter().zip(self.domain.params).take(8);
        let params: String =
            params.map(|(param, &value)| format!(", {} = {}", param.name, format_number(value))).collect();
        let difference = format!("by {} at {}{params}", format_number(residual.abs()), program.format_point(&point));
        match constraint.support {
            Support::Join(axis) => Diagnostic::new(
                span,
                format!("`exact` is not periodic in `{}`: the faces differ {difference}", program.axes[axis].name),
            ),
            _ => Diagnostic::new(span, format!("`exact` does not satisfy this: the sides differ {difference}"))
                .hint("correct one of them, or write `= exact` to make the right side from the solution"),
        }
    }

    /// The magnitude of each variable over the domain. Residuals are scaled by it, since a local value may be zero.
    fn estimate_variable_scales(&self, constraint: &Constraint) -> Vec<f64> {
        let minimum_scale = |variable: &StateVariable| match *variable {
            StateVariable::Jet { component, orders, .. } => {
                orders.steps().fold(self.component_scales[component], |size, axis| size / self.domain.extent(axis))
            }
            _ => {
                self.component_scales.iter().copied().fold(0.0, f64::max)
                    * self.domain.program.space_axes().map(|axis| self.domain.extent(axis)).product::<f64>()
            }
        };
        self.interior_samples.iter().take(8).fold(
            constraint.variables.iter().map(minimum_scale).collect(),
            |scales: Vec<f64>, location| {
                let values = self.evaluate_jets(constraint, location.point);
                scales
                    .iter()
                    .zip(values)
                    .map(|(scale, value)| if value.is_finite() { scale.max(value.abs()) } else { *scale })
                    .collect()
            },
        )
    }

    fn evaluate_jets(&self, constraint: &Constraint, point: Point) -> Vec<f64> {
        let tape = constraint.exact_variables.as_ref().expect("only constraints with an exact solution are tested");
        tape.evaluate(|var| self.domain.known_value(var, point.into()), self.domain.inputs, |outputs| outputs.collect())
    }

    fn evaluate_variables(&self, constraint: &Constraint, PointWithNormal { point, .. }: PointWithNormal) -> Vec<f64> {
        let domain = self.domain;
        let sides = match constraint.support {
            Support::Split(split) => {
                let axis = domain.program.splits[split].axis;
                [ONE_SIDED_OFFSET, -ONE_SIDED_OFFSET]
                    .map(|offset| with_coordinate(point, axis, point[axis] + offset * domain.extent(axis)))
                    .to_vec()
            }
            Support::Join(axis) => vec![point, with_coordinate(point, axis, domain.high[axis])],
            _ => vec![point],
        };
        let jets: Vec<_> = sides.into_iter().map(|point| self.evaluate_jets(constraint, point)).collect();
        let value = |(index, variable): (usize, &StateVariable)| match *variable {
            StateVariable::Jet { side, .. } => jets[usize::from(side == Side::Lower)][index],
            StateVariable::Integral(integral) if constraint.support == Support::Integrand(integral) => 0.0,
            StateVariable::Integral(integral) if constraint.is_user_defined() => self.integrate(integral, point),
            _ => f64::NAN,
        };
        constraint.variables.iter().enumerate().map(value).collect()
    }

    /// By the tanh-sinh rule. NaN if two step sizes disagree, as they do where a region cuts the box.
    fn integrate(&self, index: usize, point: Point) -> f64 {
        let domain = self.domain;
        let integrand =
            domain.program.constraints.iter().find(|constraint| constraint.support == Support::Integrand(index));
        let integrand = integrand.expect("each integral has its constraint");
        let half_count = [200, 40, 12][domain.program.space_axes().count() - 1];
        let [coarse, fine] = [half_count * 2 / 3, half_count].map(|half_count| {
            let nodes = domain.program.space_axes().fold(vec![(point, 1.0)], |nodes, axis| {
                let rule = (-half_count..=half_count).map(|k| {
                    let (step, radius) = (2.5 / f64::from(half_count), 0.5 * domain.extent(axis));
                    let inner = std::f64::consts::FRAC_PI_2 * (f64::from(k) * step).sinh();
                    let weight = radius * step * std::f64::consts::FRAC_PI_2 * (f64::from(k) * step).cosh()
                        / inner.cosh().powi(2);
                    (domain.low[axis] + radius * (1.0 + inner.tanh()), weight)
                });
                nodes
                    .iter()
                    .flat_map(|&(point, outer_weight)| {
                        rule.clone().map(move |(at, weight)| (with_coordinate(point, axis, at), outer_weight * weight))
                    })
                    .collect()
            });
            let interior_nodes = nodes.into_iter().filter(|node| domain.in_regions(node.0));
            interior_nodes
                .map(|(point, weight)| {
                    weight
                        * domain.evaluate_constraint(
                            integrand,
                            point.into(),
                            &self.evaluate_variables(integrand, point.into()),
                        )[0]
                })
                .sum::<f64>()
        });
        if (coarse - fine).abs() <= 0.1 * INTEGRAL_TOLERANCE * fine.abs() { fine } else { f64::NAN }
    }
}
