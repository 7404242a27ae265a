//! The compiler of raphson: from a PDE as text to its Newton rows.
//!
//! [`compile`] parses, checks, linearises and lowers. The result can be explained, printed as Rust or CUDA, or handed
//! to the runtime as a [`Program`]. Nothing here knows of matrices, files or devices.

mod check;
mod diagnostic;
mod domain;
pub mod emit;
mod explain;
mod expr;
mod features;
mod fingerprint;
mod interval;
pub mod jets;
pub mod limits;
mod output;
pub mod pointwise;
mod program;
mod pullback;
mod settings;
mod syntax;
mod tape;
mod weak_form;
mod well_posedness;

pub use check::{constant, formula, quantity, with_method};
pub use diagnostic::{Diagnostic, Span, render_all};
pub use domain::{Domain, PointWithNormal, find_intervals, quasi_random, with_coordinate};
pub use explain::Notation;
pub use expr::{Function, InputCall, MAX_AXES, MultiIndex, Op, Point, Side, StateVariable, Var};
pub use features::{ConstraintFeatures, Detector, FeatureKind, find_features};
pub use interval::Interval;
pub use output::{Output, Reduction, ReductionKind};
pub use program::*;
pub use pullback::MapStructure;
pub use settings::*;
pub use syntax::normalise;
pub use tape::{Inputs, Instruction, NoInputs, Tape};
pub use weak_form::{FieldGroup, LevelSet, NoWeakForm, WeakForm, WeakJacobianEntry, WeakTerm, WeakTerms};

/// A checked problem, with the expressions that its tapes were made from.
pub struct Compiled {
    pub program: Program,
    graph: expr::Graph,
    /// The residuals of each constraint.
    forms: Vec<Vec<expr::Id>>,
    integrands: Vec<expr::Id>,
}

impl Compiled {
    /// For each constraint, a tape with the outputs of its own, but with Picard's slopes for Newton's.
    pub fn picard_tapes(mut self) -> Vec<Tape> {
        self.graph.reset_work_counter();
        let tape = |(constraint, forms): (&Constraint, &Vec<expr::Id>)| {
            let rows: Vec<_> = forms.iter().map(|&form| self.graph.picard_row(form)).collect();
            let lagged = |slope: &JacobianEntry| {
                let entry = rows[slope.residual].iter().find(|entry| entry.0 == constraint.variables[slope.variable]);
                entry.map_or(expr::ZERO, |entry| entry.1)
            };
            let outputs: Vec<_> = forms.iter().copied().chain(constraint.jacobian.iter().map(lagged)).collect();
            Tape::lower(&mut self.graph, &outputs)
        };
        self.program.constraints.iter().zip(&self.forms).map(tape).collect()
    }
}

/// Compiles a problem, or lists its mistakes. An `exact` that does not solve the problem is one.
pub fn compile(text: &str) -> Result<Compiled, Vec<Diagnostic>> {
    let compiled = compile_trusting_exact(text)?;
    well_posedness::check_exact_solution(&compiled.program)?;
    Ok(compiled)
}

/// Like [`compile`], but does not test `exact`: a solve must not depend on it.
pub fn compile_trusting_exact(text: &str) -> Result<Compiled, Vec<Diagnostic>> {
    let source = syntax::parse(text)?;
    let compiled = check::check(source)?;
    well_posedness::check_well_posed(&compiled.program)?;
    Ok(compiled)
}

/// The params that a text declares, even if it has mistakes, so that a macro can still emit its struct.
pub fn declared_params(text: &str) -> Vec<String> {
    let parsed = text.split([';', '\n']).filter_map(|statement| syntax::parse(statement).ok());
    let names = parsed.flat_map(|source| source.params).map(|param| param.name.text);
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// Compiles a text that has passed its checks before, without repeating those that sample the domain.
pub fn recompile(text: &str) -> Result<Compiled, Vec<Diagnostic>> {
    check::check(syntax::parse(text)?)
}

/// [`recompile`], with the statements sorted, so that the indices of constraints, regions, unknowns and integrals are
/// the same for all texts with one fingerprint. Params and inputs keep their order.
pub fn compile_sorted(text: &str) -> Result<Program, Vec<Diagnostic>> {
    let mut source = syntax::parse(text)?;
    fingerprint::sort_statements(&mut source);
    Ok(check::check(source)?.program)
}
