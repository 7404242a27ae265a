//! Compiled `output` statements: each is a function of some reductions of the solution.
//!
//! To evaluate them, compute [`Program::reductions`] in order, and then run each [`Output::tape`]. In all these tapes,
//! `StateVariable::Integral(k)` is the value of reduction `k`, whatever its kind, and never an integral of the problem.
//! [`Tape::differentiate`] gives their derivatives in the params and in the reductions.

use serde::{Deserialize, Serialize};

use crate::{Constraint, Program, Span, Tape};

/// One real number per task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    pub name: String,
    pub span: Span,
    /// Outputs the value. It reads only reductions, unknowns and params, and may call inputs.
    pub tape: Tape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReductionKind {
    /// The value at the one point that the pins give.
    Value,
    /// The integral in the support's own measure: volume, area, length, or a sum over points. Never over time.
    Integral,
    Maximum,
    Minimum,
}

/// An expression in the fields, reduced to one number over a support.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reduction {
    pub kind: ReductionKind,
    /// The support, and the expression as the only residual, with its Jacobian row.
    ///
    /// The support is `Domain`, `Boundary`, `BoxFaces`, `Region` or `Split`. If the problem has time, one pin always
    /// fixes it, anywhere in its interval. The variables may include derivatives that no equation takes.
    pub constraint: Constraint,
    /// Outputs functions that change sign where the expression or the filter has a jump or a kink that depends on the
    /// solution, an input or the normal. [`Program::find_level_sets`] finds the others.
    pub level_sets: Tape,
}

impl Program {
    /// Every tape that decides where the outputs are taken, besides those of [`Program::geometry`].
    pub fn output_geometry(&self) -> impl Iterator<Item = &Tape> {
        self.reductions.iter().flat_map(|Reduction { constraint, .. }| {
            constraint.pins.iter().map(|pin| &pin.position).chain(&constraint.filter)
        })
    }
}
