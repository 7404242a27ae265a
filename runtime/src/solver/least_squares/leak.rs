//! Detects flux or force that least squares loses at a singular corner.
//!
//! No degree removes the residual at such a corner, so the fit reduces it by letting flux escape there. Both levels lose
//! about the same amount, and their difference does not show it. The fit is then a compromise between the rows at the
//! corner and all others, so the step that the largest residuals alone would take is large.

use raphson_dsl::{Function, Op, Program, StateVariable};

#[derive(Clone, Copy, Debug)]
pub(super) struct LeakOptions {
    /// The error as a multiple of that step. The step shrinks again as a leak nears the whole flux: on clamped plates and
    /// slender beams the error was up to 32 times the step.
    pub safety_factor: f64,
    /// A solve ends if a tighter pass leaves this fraction of a leak, since refinement only hides it.
    pub min_persistent_fraction: f64,
}

impl Default for LeakOptions {
    fn default() -> Self {
        Self { safety_factor: 30.0, min_persistent_fraction: 0.7 }
    }
}

/// Whether the problem's structure allows a corner at which the solution is singular for smooth data.
pub(super) fn may_have_singular_corner(program: &Program) -> bool {
    let is_kink = |op: Op| matches!(op, Op::Min | Op::Max | Op::Select | Op::Function(Function::Abs));
    let has_region_corner = program.regions.iter().any(|region| region.level.steps.iter().any(|step| is_kink(step.op)));
    let has_mixed_conditions = program.constraints.iter().any(|constraint| constraint.filter.is_some());
    let has_material_corner = program.splits.iter().any(|split| split.axis != program.splits[0].axis);
    program.space_axes().count() > 1
        && (has_region_corner || has_mixed_conditions || has_material_corner || is_singular_at_right_angles(program))
}

/// Plates, and equations with second derivatives of several components, as in elasticity.
fn is_singular_at_right_angles(program: &Program) -> bool {
    let equations = program.equations();
    let mut second_order_components = vec![None; equations.residuals.len()];
    equations.jacobian.iter().any(|entry| {
        let StateVariable::Jet { component, orders, .. } = equations.variables[entry.variable] else { return false };
        let order: u8 = program.space_axes().map(|axis| orders.0[axis]).sum();
        order > 2 || order == 2 && *second_order_components[entry.residual].get_or_insert(component) != component
    })
}

/// The right-hand side of the step. Rows below the residuals' typical size are reduced in proportion to their size.
pub(super) fn select_large_residuals(residuals: &[f64]) -> Vec<f64> {
    let sum_powers = |exponent: i32| residuals.iter().map(|residual| residual.powi(exponent)).sum::<f64>();
    let typical_size = (sum_powers(4) / sum_powers(2)).sqrt();
    // `min` ignores the NaN of an exact fit.
    residuals.iter().map(|residual| residual * (residual.abs() / typical_size).min(1.0)).collect()
}
