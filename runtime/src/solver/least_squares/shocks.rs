//! Detects shocks, which least squares moves at the wrong speed.
//!
//! Refinement confines a shock's residual to patches so small that the indicator ignores it. But that residual is a loss
//! of the conserved quantity, which does not shrink with the patch, and both levels lose the same.

use raphson_dsl::{JacobianEntry, Point, Program, StateVariable, Varies};

/// A patch whose scaled residual reaches this holds a discontinuity. Smaller residuals count in proportion to their square,
/// since those of a smooth solution cancel.
const DISCONTINUITY_RESIDUAL: f64 = 0.1;

/// Whether some field is carried at a speed that depends on the solution, and does not diffuse.
pub(super) fn may_form_shock(program: &Program) -> bool {
    let equations = program.equations();
    let is_nonlinear_transport = |entry: &JacobianEntry| {
        let StateVariable::Jet { component, orders, .. } = equations.variables[entry.variable] else { return false };
        let highest = program.components[component].orders.0;
        entry.varies == Varies::BySolution
            && program.time.is_some_and(|time| highest[time] > 0)
            && program.space_axes().any(|axis| orders.0[axis] == 1 && highest[axis] == 1)
    };
    equations.jacobian.iter().any(is_nonlinear_transport)
}

/// The relative error that the discontinuities would leave if they lasted for the whole time span. `squares` holds each
/// patch's squared scaled residual, by axis.
pub(super) fn estimate_shock_error(squares: &[Point]) -> f64 {
    let residuals = squares.iter().map(|squares| squares.iter().sum::<f64>().sqrt());
    residuals.map(|residual| residual * (residual / DISCONTINUITY_RESIDUAL).min(1.0)).fold(0.0, f64::max)
}
