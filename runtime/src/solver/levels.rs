//! What a solver hands on besides its solution, so that the errors of derived quantities can be estimated.

use std::sync::Arc;

use super::gradient::TangentSolver;
use crate::space::DiscreteFunction;

/// The fields at one level of a discretization.
#[derive(Clone)]
pub(crate) struct Approximation {
    pub function: DiscreteFunction,
    /// For each element of a Galerkin solution, the factor of its penalty. Empty for any other solution.
    pub penalty_factors: Vec<f64>,
}

impl From<DiscreteFunction> for Approximation {
    fn from(function: DiscreteFunction) -> Self {
        Self { function, penalty_factors: Vec::new() }
    }
}

#[derive(Clone)]
pub(crate) struct Levels {
    /// The solution at a lower degree, on the same mesh and with the same penalties.
    pub coarse: Approximation,
    pub(super) tangents: Arc<dyn TangentSolver>,
}

impl Levels {
    pub(super) fn new(coarse: Approximation, tangents: impl TangentSolver + 'static) -> Self {
        Self { coarse, tangents: Arc::new(tangents) }
    }
}
