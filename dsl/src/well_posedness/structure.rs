//! Structural analysis: whether the equations determine the fields, and how many conditions they need.

use pathfinding::kuhn_munkres::kuhn_munkres;
use pathfinding::matrix::Matrix;

use crate::diagnostic::Fallible;
use crate::{Diagnostic, Program, StateVariable};

/// The weight of pairing a field with an equation that does not use it.
const ABSENT_WEIGHT: i64 = -(1 << 20);

/// The order of the system along each axis: the maximum total derivative order over all matchings of components to
/// equations. The pressure in incompressible flow therefore adds nothing.
pub(super) fn count_required_conditions(program: &Program) -> Fallible<Vec<usize>> {
    let equations = program.equations();
    let (component_count, equation_count) = (program.components.len(), equations.residuals.len());
    let field_of = |component: usize| &program.fields[program.components[component].field];
    if component_count > equation_count {
        let mut used = vec![false; component_count];
        equations.variables.iter().for_each(|variable| {
            if let StateVariable::Jet { component, .. } = variable {
                used[*component] = true
            }
        });
        let field = field_of(used.iter().position(|used| !used).unwrap_or(component_count - 1));
        let complex_note = if component_count > program.fields.len() { " (complex ones count twice)" } else { "" };
        return Err(Diagnostic::new(
            field.span,
            format!("there are more fields than equations: {component_count} against {equation_count}{complex_note}"),
        )
        .hint(format!("add an equation, or if `{}` is known, make it a `let` or an `input`", field.name)));
    }
    if let Some(unknown) = program.unknowns.iter().enumerate().find(|&(index, _)| {
        program
            .constraints
            .iter()
            .all(|constraint| constraint.variables.binary_search(&StateVariable::Unknown(index)).is_err())
    }) {
        return Err(Diagnostic::new(unknown.1.span, format!("nothing depends on the unknown `{}`", unknown.1.name))
            .hint("use it, or remove it"));
    }
    let order_along = |axis: usize| {
        let mut orders = Matrix::new(component_count, equation_count, ABSENT_WEIGHT);
        for jacobian_entry in &equations.jacobian {
            if let StateVariable::Jet { component, orders: derivative, .. } =
                equations.variables[jacobian_entry.variable]
            {
                let entry = &mut orders[(component, jacobian_entry.residual)];
                *entry = (*entry).max(derivative.0[axis].into());
            }
        }
        let (total, matching) = kuhn_munkres(&orders);
        match (0..component_count)
            .find(|&component| orders[(component, matching[component])] == ABSENT_WEIGHT)
            .map(field_of)
        {
            None => Ok(total as usize),
            Some(field) => {
                Err(Diagnostic::new(field.span, format!("no equation is left to determine `{}`", field.name))
                    .hint("each field needs an equation of its own in which it appears"))
            }
        }
    };
    (0..program.axes.len()).map(order_along).collect()
}
