//! Conditions that are differential equations in time, such as that of a stirred vessel on a wall.
//!
//! The field's value on such a boundary is a state of its own. An initial condition or a join over the volume gives the
//! boundary no weight, so both are imposed on it again.

use raphson_dsl::{Constraint, Program, StateVariable, Support};

use super::discretization::Discretization;
use crate::mesh::{ConstraintPoints, ConstraintSampler};

/// The indices of the conditions with a time derivative of as high an order as the equations'.
pub(super) fn list_dynamic_conditions(program: &Program) -> Vec<usize> {
    let Some(time) = program.time else { return Vec::new() };
    let is_highest_derivative = |variable: &StateVariable| {
        matches!(*variable, StateVariable::Jet { component, orders, .. }
            if orders.0[time] >= program.components[component].orders.0[time].max(1))
    };
    let is_dynamic = |constraint: &Constraint| {
        let is_on_boundary = match constraint.support {
            Support::Domain => !constraint.pins.is_empty(),
            support => matches!(support, Support::Boundary | Support::BoxFaces | Support::Region(_)),
        };
        is_on_boundary && constraint.pin(time).is_none() && constraint.variables.iter().any(is_highest_derivative)
    };
    (0..program.constraints.len()).filter(|&index| is_dynamic(&program.constraints[index])).collect()
}

impl Discretization<'_> {
    /// The points of the initial conditions and of the join in time on the dynamic boundaries of `patch`.
    pub fn sample_boundary_starts(&self, sampler: &ConstraintSampler, patch: usize) -> Vec<ConstraintPoints> {
        let program = self.domain.program;
        let mut point_sets = Vec::new();
        for &condition in &self.dynamic_conditions {
            let time = program.time.expect("a dynamic condition has a time derivative");
            let has_stated_start = self.has_stated_start(&program.constraints[condition], time);
            for (index, constraint) in program.constraints.iter().enumerate() {
                let is_initial = constraint.support == Support::Domain
                    && constraint.pins.len() == 1
                    && constraint.pin(time).is_some();
                if constraint.support == Support::Join(time) || is_initial && !has_stated_start {
                    point_sets.extend(sampler.sample_start_on(index, condition, patch));
                }
            }
        }
        point_sets
    }

    /// Whether the problem gives an initial value on the support of `condition` itself.
    fn has_stated_start(&self, condition: &Constraint, time: usize) -> bool {
        let domain = &self.domain;
        let get_position = |constraint: &Constraint, axis: usize| constraint.pin(axis).map(|pin| domain.position(pin));
        domain.program.constraints.iter().any(|other| {
            other.support == condition.support
                && other.pin(time).is_some()
                && domain.program.space_axes().all(|axis| get_position(other, axis) == get_position(condition, axis))
        })
    }

    /// The weight of the rows that carry a dynamic boundary's state. It gives the boundary the mass of the whole domain,
    /// so that a compromise with a thin patch's rows loses ever less of that state.
    pub fn compute_boundary_weight(&self, points: &ConstraintPoints) -> f64 {
        let program = self.domain.program;
        let constraint = &program.constraints[points.constraint];
        let is_start =
            program.time.is_some_and(|time| points.cell.width(time) == 0.0) && !self.dynamic_conditions.is_empty();
        let mut normal_axes: Vec<_> = program.space_axes().filter(|&axis| points.cell.width(axis) == 0.0).collect();
        let is_curved = normal_axes.is_empty() && points.quadrature.nodes[0].normal != [0.0; _];
        if is_curved {
            normal_axes.extend(program.space_axes());
        }
        if !(is_start || self.dynamic_conditions.contains(&points.constraint)) || constraint.is_equations() {
            return 1.0;
        }
        let patch_box = &points.views[0].bounding_box;
        normal_axes
            .into_iter()
            .map(|axis| (self.domain.extent(axis) / patch_box.width(axis)).sqrt())
            .fold(1.0, f64::max)
    }
}
