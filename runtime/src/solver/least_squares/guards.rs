//! Checks on a slab's iterates that need the values of its fields at the collocation points.

use raphson_dsl::{Domain, StateVariable};

use super::discretization::Discretization;
use super::slab::SlabSolution;
use super::termination::Termination;
use crate::assembly::{AssemblyContext, PatchSystem, SystemState};
use crate::solver::poles::retract_from_poles;
use crate::solver::table_ranges::{Extrapolation, find_extrapolation};

impl Discretization<'_> {
    /// See [`retract_from_poles`].
    pub fn retract_guess(&self, system: &PatchSystem, state: SystemState) -> SystemState {
        let layout = &system.context.layout;
        let contract = |state: &SystemState, fraction: f64| {
            let moments = system.compute_moments(state);
            let mut coefficients = state.coefficients.clone();
            for (column, coefficient) in coefficients[..layout.unknown_offset(0)].iter_mut().enumerate() {
                // The first basis function is the constant.
                let mean =
                    if column % layout.function_count == 0 { moments[layout.quantity(column)].mean } else { 0.0 };
                *coefficient += fraction * (mean - *coefficient);
            }
            system.evaluate(coefficients)
        };
        retract_from_poles(state, contract, |state| self.pole_guard.is_straddled(&read_values(system, state)))
    }

    /// Fails if `solution` evaluates a tabulated input further outside its range than the solution's error explains.
    pub fn check_table_ranges(&self, solution: &SlabSolution) -> Result<(), Termination> {
        let extrapolation = find_extrapolation(self.task, self.tol, |inputs| {
            let context = AssemblyContext { domain: Domain { inputs, ..self.domain }, ..solution.system.context };
            for block in &solution.system.blocks {
                block.evaluate(&context, &solution.state.coefficients);
            }
        });
        extrapolation
            .map_or(Ok(()), |Extrapolation { input, argument, .. }| Err(Termination::OutsideTable { input, argument }))
    }
}

/// Reads `state` for the [pole guard](crate::solver::poles).
pub(super) fn read_values<'a>(
    system: &'a PatchSystem,
    state: &'a SystemState,
) -> impl Fn(usize, usize) -> Vec<f64> + 'a {
    move |constraint, component| {
        let mut values = Vec::new();
        for (block, evaluation) in system.zip_blocks(state).filter(|(block, _)| block.points.constraint == constraint) {
            let variable = block.constraint.variables.binary_search(&StateVariable::value(component));
            values.extend(evaluation.jet(variable.expect("a quotient reads only its constraint's variables")));
        }
        values
    }
}
