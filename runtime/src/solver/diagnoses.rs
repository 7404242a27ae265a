//! The shortfalls that both solvers report for a problem with no solution or many.

use raphson_dsl::Domain;

/// The shortfall of a problem whose linearization has a null vector in `component`.
pub(super) fn format_undetermined(domain: &Domain, component: usize) -> String {
    format!(
        "the equations and conditions do not determine `{}` to working precision, so there is no solution or there are \
         many. Add a condition that fixes it, such as its value at {}; look for a resonance, or a barrier that all but \
         separates the domain; or if it does not matter, leave it out of `judge`",
        domain.program.components[component].name,
        domain.program.format_point(&domain.point_at([0.5; _]))
    )
}

/// The shortfall of a problem whose sources do not balance, and whose constant only `gauge` fixes.
pub(super) fn format_imbalance(gauge: &str) -> String {
    format!(
        "no solution meets all the equations and conditions: the sources and the fluxes through the boundary do not \
         balance, and {gauge} can only fix a constant. Correct the fluxes, or give a value or a Robin condition on part \
         of the boundary"
    )
}
