//! Decides whether the Fourier solver applies, and splits the equations into a stiff linear part and a remainder.

use raphson_dsl::{Constraint, Domain, MultiIndex, Program, StateVariable, Support, Var, Varies};

use crate::backend::Column;
use crate::problem::Task;

/// The index of the equations among a program's constraints.
const EQUATIONS_INDEX: usize = 0;

/// The interval of one coordinate.
#[derive(Clone, Copy)]
pub(super) struct AxisInterval {
    pub axis: usize,
    pub start: f64,
    pub length: f64,
}

/// A variable that appears in only one equation, with a constant coefficient.
#[derive(Clone, Copy)]
pub(super) struct ConstantTerm {
    pub equation: usize,
    pub coefficient: f64,
}

/// A term of `L`: a constant multiple of a space derivative of a component, in that component's evolution equation.
pub(super) struct LinearTerm {
    pub variable: StateVariable,
    pub component: usize,
    pub space_order: u8,
    pub coefficient: f64,
}

/// A component's initial condition, `jacobian_entry·u + residual = 0`.
pub(super) struct InitialCondition {
    pub constraint: usize,
    /// Indices among the outputs of the constraint's kernel.
    pub residual_output: usize,
    pub jacobian_output: usize,
}

pub(super) struct Splitting<'a> {
    task: &'a Task,
    pub space: AxisInterval,
    pub time: AxisInterval,
    /// One per component.
    pub time_derivatives: Vec<ConstantTerm>,
    pub linear_terms: Vec<LinearTerm>,
    /// One per component.
    pub initial_conditions: Vec<InitialCondition>,
}

impl<'a> Splitting<'a> {
    /// Returns `None` if the Fourier solver does not apply.
    pub fn new(task: &'a Task, domain: &Domain) -> Option<Self> {
        let program = domain.program;
        let time_axis = program.time?;
        let space_axis = program.space_axes().next()?;
        let is_supported = program.regions.is_empty()
            && program.splits.is_empty()
            && program.observations.is_empty()
            && !program.backwards
            && program.axes.len() == 2
            && program.axes[space_axis].periodic
            && program.equations().residuals.len() == program.components.len();
        if !is_supported {
            return None;
        }
        let get_interval = |axis| AxisInterval { axis, start: domain.low[axis], length: domain.extent(axis) };
        let mut splitting = Self {
            task,
            space: get_interval(space_axis),
            time: get_interval(time_axis),
            time_derivatives: Vec::new(),
            linear_terms: Vec::new(),
            initial_conditions: find_initial_conditions(program, time_axis)?,
        };
        splitting.classify_variables(program)?;
        Some(splitting)
    }

    pub fn component_count(&self) -> usize {
        self.initial_conditions.len()
    }

    /// The state variables that the equations read.
    pub fn variables(&self) -> &[StateVariable] {
        &self.task.program().equations().variables
    }

    /// Fills `time_derivatives` and `linear_terms`. Returns `None` if a variable rules out the Fourier solver.
    fn classify_variables(&mut self, program: &Program) -> Option<()> {
        let equations = program.equations();
        // Only the constant Jacobian entries are read, so the point and the state are arbitrary.
        let outputs = self.evaluate_equations(&[0.0], self.time.start, |_| Column::Constant(1.0));
        let jacobian_values = &outputs[equations.residuals.len()..];
        for (index, &variable) in equations.variables.iter().enumerate() {
            let StateVariable::Jet { component, orders, .. } = variable else { return None };
            let constant_term = find_constant_term(equations, jacobian_values, index);
            if orders.0[self.time.axis] > 0 {
                // Each component needs a first time derivative with a constant coefficient, in a separate equation.
                let term = constant_term?;
                let is_next_component = component == self.time_derivatives.len();
                let is_new_equation = self.time_derivatives.iter().all(|other| other.equation != term.equation);
                if orders != MultiIndex::along(self.time.axis, 1) || !is_next_component || !is_new_equation {
                    return None;
                }
                self.time_derivatives.push(term);
                continue;
            }
            let space_order = orders.0[self.space.axis];
            let evolution_equation = find_evolution_equation(equations, component, self.time.axis);
            if let Some(term) = constant_term.filter(|term| Some(term.equation) == evolution_equation) {
                self.linear_terms.push(LinearTerm { variable, component, space_order, coefficient: term.coefficient });
            } else if space_order > 1 && space_order == program.components[component].orders.0[self.space.axis] {
                // The highest derivative is stiff, so it cannot be part of the explicit remainder.
                return None;
            }
        }
        (self.time_derivatives.len() == program.components.len()).then_some(())
    }

    /// [`Self::evaluate_constraint`] for the equations.
    pub fn evaluate_equations<'c>(
        &self,
        positions: &'c [f64],
        time: f64,
        get_state: impl Fn(StateVariable) -> Column<'c>,
    ) -> Vec<f64> {
        self.evaluate_constraint(EQUATIONS_INDEX, positions, time, get_state)
    }

    /// Returns `[outputs, positions]` in row-major order. The outputs are the residuals, then the Jacobian entries.
    pub fn evaluate_constraint<'c>(
        &self,
        constraint: usize,
        positions: &'c [f64],
        time: f64,
        get_state: impl Fn(StateVariable) -> Column<'c>,
    ) -> Vec<f64> {
        self.task.problem.kernels()[constraint].run(positions.len(), self.task, |var| match var {
            Var::Coordinate(axis) if axis == self.space.axis => Column::PerPoint(positions),
            Var::Coordinate(_) | Var::Normal(_) => Column::Constant(time),
            Var::Param(index) => Column::Constant(self.task.params[index]),
            Var::State(variable) => get_state(variable),
        })
    }
}

/// Returns `None` unless the variable has exactly one Jacobian entry, and that entry is constant.
fn find_constant_term(equations: &Constraint, jacobian_values: &[f64], variable_index: usize) -> Option<ConstantTerm> {
    let entries = equations.jacobian.iter().zip(jacobian_values);
    let mut entries = entries.filter(|(entry, _)| entry.variable == variable_index);
    let (entry, &coefficient) = entries.next()?;
    let is_constant_term = entries.next().is_none() && entry.varies == Varies::Never;
    is_constant_term.then_some(ConstantTerm { equation: entry.residual, coefficient })
}

/// The index of the first equation that contains a time derivative of `component`.
fn find_evolution_equation(equations: &Constraint, component: usize, time_axis: usize) -> Option<usize> {
    let is_time_derivative = |variable| match variable {
        StateVariable::Jet { component: other, orders, .. } => other == component && orders.0[time_axis] > 0,
        _ => false,
    };
    let entry = equations.jacobian.iter().find(|entry| is_time_derivative(equations.variables[entry.variable]))?;
    Some(entry.residual)
}

/// Returns the initial conditions in component order. Returns `None` unless each component's value has exactly one, and
/// all other constraints are the equations and joins.
fn find_initial_conditions(program: &Program, time_axis: usize) -> Option<Vec<InitialCondition>> {
    let mut conditions = Vec::new();
    for (index, constraint) in program.constraints.iter().enumerate() {
        if index == EQUATIONS_INDEX || matches!(constraint.support, Support::Join(_)) {
            continue;
        }
        let residual_count = constraint.residuals.len();
        let is_at_fixed_time =
            constraint.pins.len() == 1 && constraint.pin(time_axis).is_some() && constraint.filter.is_none();
        if !is_at_fixed_time || !constraint.is_linear() || constraint.jacobian.len() != residual_count {
            return None;
        }
        for (row, entry) in constraint.jacobian.iter().enumerate() {
            let condition =
                InitialCondition { constraint: index, residual_output: row, jacobian_output: residual_count + row };
            conditions.push((constraint.variables[entry.variable], condition));
        }
    }
    conditions.sort_by_key(|&(variable, _)| variable);
    let (variables, conditions): (Vec<_>, Vec<_>) = conditions.into_iter().unzip();
    let expected_variables = (0..program.components.len()).map(StateVariable::value);
    variables.into_iter().eq(expected_variables).then_some(conditions)
}
