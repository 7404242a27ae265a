//! What a constraint's state variables require of a basis.

use raphson_dsl::{Constraint, MultiIndex, StateVariable};

/// The derivatives of the fields that `constraint` reads, sorted. The value itself is always included.
pub(crate) fn required_derivatives(constraint: &Constraint) -> Vec<MultiIndex> {
    let mut derivatives = vec![MultiIndex::NONE];
    for variable in &constraint.variables {
        if let StateVariable::Jet { orders, .. } = variable {
            derivatives.push(*orders);
        }
    }
    derivatives.sort_unstable();
    derivatives.dedup();
    derivatives
}
