//! Detects problems that compile but are ill posed, by evaluating their tapes at sample points.

mod conditions;
mod exact;
mod geometry;
mod structure;

use std::cell::OnceCell;

use crate::{
    Constraint, Crossing, Diagnostic, Domain, InputCall, Inputs, MAX_AXES, Point, PointWithNormal, Program, Var, limits,
};

/// The value of a param that has neither a default nor a range.
const FALLBACK_PARAM_VALUE: f64 = 0.83;

pub(crate) fn check_well_posed(program: &Program) -> Result<(), Vec<Diagnostic>> {
    if program.is_operator {
        // With no domain there is no split, and no interval that a jump could lie outside of.
        return to_result(
            program.crossings.iter().map(|crossing| geometry::jump_crossing_error(crossing, "somewhere", "x = c")),
        );
    }
    let required_counts = structure::count_required_conditions(program).map_err(|diagnostic| vec![diagnostic])?;
    let is_unset = |var: &Var| matches!(var, Var::Param(index) if program.params[*index].typical_value().is_none());
    let depends_on_unset_value = |tape: &crate::Tape| {
        tape.inputs.iter().any(is_unset)
            || tape
                .steps
                .iter()
                .any(|step| matches!(step.op, crate::Op::Input(call) if program.inputs[call.input].default.is_none()))
    };
    if program.geometry().any(depends_on_unset_value) {
        return Ok(());
    }
    let params = typical_params(program);
    let defaults = DefaultInputs { program, params: &params };
    let domain = Domain::new(program, &params, &defaults).map_err(|diagnostic| vec![diagnostic])?;
    let formulas = program.inputs.iter().filter_map(|input| input.default.as_ref());
    to_result(domain.geometry_diagnostics())?;
    to_result(formulas.flat_map(|formula| domain.crossing_diagnostics(&formula.crossings)))?;
    if !program.output_geometry().any(depends_on_unset_value) {
        to_result(domain.output_diagnostics())?;
    }
    to_result(conditions::find_missing(&domain, &required_counts))
}

/// Tests `exact` with the typical params, and with two more from their ranges.
pub(crate) fn check_exact_solution(program: &Program) -> Result<(), Vec<Diagnostic>> {
    if program.is_operator || program.components.iter().all(|component| component.exact.is_none()) {
        return Ok(());
    }
    let typical = typical_params(program);
    let drawn = [0.31, 0.77].map(|start: f64| {
        let params = program.params.iter().zip(&typical).enumerate();
        let fraction = |index: usize| (start + 0.618 * index as f64).fract();
        params
            .map(|(index, (param, &typical))| param.range.as_ref().map_or(typical, |range| range.at(fraction(index))))
            .collect()
    });
    for params in std::iter::once(&typical).chain(drawn.iter().filter(|&drawn| *drawn != typical)) {
        if let Ok(domain) = Domain::new(program, params, &DefaultInputs { program, params }) {
            to_result(domain.exact_diagnostics())?;
        }
    }
    Ok(())
}

fn typical_params(program: &Program) -> Vec<f64> {
    program.params.iter().map(|param| param.typical_value().unwrap_or(FALLBACK_PARAM_VALUE)).collect()
}

fn to_result(diagnostics: impl IntoIterator<Item = Diagnostic>) -> Result<(), Vec<Diagnostic>> {
    let mut distinct = Vec::new();
    for diagnostic in diagnostics.into_iter().take(limits::MAX_DIAGNOSTIC_COUNT) {
        if distinct
            .iter()
            .all(|existing: &Diagnostic| (existing.span, &existing.hint) != (diagnostic.span, &diagnostic.hint))
        {
            distinct.push(diagnostic);
        }
    }
    if distinct.is_empty() { Ok(()) } else { Err(distinct) }
}

/// The inputs' defaults. An input with none evaluates to NaN, which every check treats as inconclusive.
struct DefaultInputs<'a> {
    program: &'a Program,
    params: &'a [f64],
}

impl Inputs for DefaultInputs<'_> {
    fn call(&self, call: InputCall, at: Point) -> f64 {
        self.program.inputs[call.input]
            .default
            .as_ref()
            .map_or(f64::NAN, |formula| formula.value(call.orders, at, self.params))
    }
}

impl Domain<'_> {
    /// The errors in this task's geometry: conditions that hold nowhere, and derivatives across jumps.
    pub fn geometry_diagnostics(&self) -> Vec<Diagnostic> {
        if let Err(diagnostic) = geometry::check_shape(self) {
            return vec![diagnostic];
        }
        let conditions = self.program.constraints.iter().filter(|constraint| constraint.is_user_defined());
        let support_errors = conditions.map(|constraint| geometry::check_support(self, constraint));
        let support_errors = support_errors.filter_map(Result::err).take(limits::MAX_DIAGNOSTIC_COUNT);
        support_errors.chain(self.crossing_diagnostics(&self.program.crossings)).collect()
    }

    /// The outputs whose support has no point in this task.
    pub fn output_diagnostics(&self) -> Vec<Diagnostic> {
        let supports = self.program.reductions.iter().map(|reduction| &reduction.constraint);
        let mut diagnostics: Vec<_> =
            supports.filter_map(|support| geometry::check_support(self, support).err()).collect();
        for diagnostic in &mut diagnostics {
            diagnostic.message = diagnostic.message.replace("condition holds", "output is taken");
        }
        diagnostics.dedup();
        diagnostics
    }

    /// The coefficients among `crossings` that jump anywhere but at a split.
    pub fn crossing_diagnostics(&self, crossings: &[Crossing]) -> Vec<Diagnostic> {
        let switch_positions: [OnceCell<Vec<f64>>; MAX_AXES] = Default::default();
        let check = |crossing: &Crossing| {
            let switch_positions = switch_positions[crossing.axis]
                .get_or_init(|| self.find_switch_positions(crossing.axis, self.program.switches.iter()));
            geometry::check_crossing(self, crossing, switch_positions).err()
        };
        crossings.iter().filter_map(check).take(limits::MAX_DIAGNOSTIC_COUNT).collect()
    }

    /// The equations and conditions that `exact` does not satisfy in this task.
    pub fn exact_diagnostics(&self) -> Vec<Diagnostic> {
        exact::find_violations(self)
    }

    /// A constraint's residuals and Jacobian entries at `location`, with its variables set to `state`.
    fn evaluate_constraint(&self, constraint: &Constraint, location: PointWithNormal, state: &[f64]) -> Vec<f64> {
        let var = |var| match var {
            Var::State(variable) => {
                constraint.variables.binary_search(&variable).map_or(f64::NAN, |index| state[index])
            }
            _ => self.known_value(var, location),
        };
        constraint.tape.evaluate(var, self.inputs, |outputs| outputs.collect())
    }
}
