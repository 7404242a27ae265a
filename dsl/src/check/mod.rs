//! From syntax to a [`Program`]: names are resolved, and vectors, complex numbers and operators such as `lap` become
//! real scalar expressions, so that later stages have few cases.

mod builtins;
mod complex;
mod declarations;
mod definitions;
mod evaluate;
mod inputs;
mod lower;
mod method;
mod operator;
mod outputs;
mod relations;
mod scope;
mod value;

pub use inputs::formula;
pub use method::with_method;
pub(crate) use relations::ONE_SIDED_OFFSET;
use rustc_hash::FxHashMap;
use scope::Symbol;
use value::Value;

use crate::diagnostic::Fallible;
use crate::expr::{Graph, Id, Uses, ZERO};
use crate::syntax::{Definition, Source};
use crate::{Compiled, Diagnostic, Program, Span, Tape, fingerprint, limits};

pub(crate) fn check(mut source: Source) -> Result<Compiled, Vec<Diagnostic>> {
    let is_operator = operator::declare_implicitly(&mut source);
    let mut checker = Checker::declaring(&source, is_operator)?;
    checker.read_method(&source.settings);
    let relations = checker.evaluate_relations(&source);
    checker.fail_on_diagnostics()?;
    checker.lower(relations);
    checker.compile_outputs(&source.outputs);
    checker.compile_inputs(&source.inputs);
    checker.fail_on_diagnostics()?;
    let integrands = checker.integrands.iter().map(|integrand| integrand.0).collect();
    Ok(Compiled { integrands, program: checker.program, graph: checker.graph, forms: checker.forms })
}

/// The tapes of an expression in the fields and `let`s of a valid `problem`, each with the suffix of its column name.
pub fn quantity(problem: &str, text: &str) -> Result<Vec<(String, Tape)>, Diagnostic> {
    let (expr, source) = (
        crate::syntax::parse_expression(text)?,
        crate::syntax::parse(problem).map_err(|mut diagnostics| diagnostics.remove(0))?,
    );
    let mut checker = Checker::declaring(&source, false).map_err(|mut diagnostics| diagnostics.remove(0))?;
    let tapes = checker.attempt(expr.span, |checker| {
        let (numbers, mut tapes) = (checker.value_of(&expr)?.numbers(expr.span)?, Vec::new());
        for (index, number) in numbers.iter().enumerate() {
            let parts =
                if number.im == ZERO { &[("", number.re)][..] } else { &[(".re", number.re), (".im", number.im)] };
            for &(suffix, id) in parts {
                let allowed = Uses::all().difference(Uses::INTEGRAL | Uses::JUMP | Uses::NORMAL);
                let id = checker.restrict(id, allowed, "a quantity to report", expr.span)?;
                let entry = if numbers.len() > 1 { format!(".{index}") } else { String::new() };
                tapes.push((entry + suffix, Tape::lower(&mut checker.graph, &[id])));
            }
        }
        Ok(tapes)
    });
    tapes.ok_or_else(|| checker.diagnostics.pop().unwrap_or_else(already_reported))
}

/// The value of an expression of numbers alone, such as `0.01/pi`.
pub fn constant(text: &str) -> Result<f64, Diagnostic> {
    Checker::new(Program::default(), &[]).constant(&crate::syntax::parse_expression(text)?, "a param's value")
}

struct Checker<'a> {
    program: Program,
    graph: Graph,
    symbols: FxHashMap<String, Symbol>,
    definitions: &'a [Definition],
    /// The value of each `let`, once known. A `fn` has a placeholder. One with an error stays `None`.
    defined: Vec<Option<Value>>,
    calls: FxHashMap<(usize, Vec<Value>), Value>,
    depth: usize,
    bounds: Vec<[Id; 2]>,
    splits: Vec<(usize, Id)>,
    exact: Vec<Option<Id>>,
    integrands: Vec<(Id, Span)>,
    filters: Vec<Id>,
    forms: Vec<Vec<Id>>,
    outputs: outputs::OutputScope,
    diagnostics: Vec<Diagnostic>,
}

impl<'a> Checker<'a> {
    /// A checker that knows every name that `source` declares.
    fn declaring(source: &'a Source, is_operator: bool) -> Result<Self, Vec<Diagnostic>> {
        let time = source.axes.iter().position(|axis| axis.name.text == "t").filter(|&axis| axis < crate::MAX_AXES);
        let program =
            Program { time, is_operator, fingerprint: fingerprint::fingerprint(source), ..Program::default() };
        let mut checker = Self::new(program, &source.definitions);
        checker.declare(source);
        checker.fail_on_diagnostics()?;
        checker.evaluate_definitions();
        checker.evaluate_declarations(source);
        Ok(checker)
    }

    fn new(program: Program, definitions: &'a [Definition]) -> Self {
        Self {
            graph: Graph::new(program.time),
            program,
            symbols: FxHashMap::default(),
            definitions,
            defined: vec![None; definitions.len()],
            calls: FxHashMap::default(),
            depth: 0,
            bounds: Vec::new(),
            splits: Vec::new(),
            exact: Vec::new(),
            integrands: Vec::new(),
            filters: Vec::new(),
            forms: Vec::new(),
            outputs: outputs::OutputScope::default(),
            diagnostics: Vec::new(),
        }
    }

    /// Checks one statement. An error is recorded and checking continues, so that one run reports several.
    fn attempt<T>(&mut self, span: Span, check_statement: impl FnOnce(&mut Self) -> Fallible<T>) -> Option<T> {
        if self.graph.exceeds_work_limit() || self.diagnostics.len() >= limits::MAX_DIAGNOSTIC_COUNT {
            return None;
        }
        let result = check_statement(self);
        let result = if self.graph.exceeds_work_limit() { Err(too_large(span)) } else { result };
        result.map_err(|diagnostic| self.report(diagnostic)).ok()
    }

    fn report(&mut self, diagnostic: Diagnostic) {
        if diagnostic != already_reported() && !self.diagnostics.contains(&diagnostic) {
            self.diagnostics.push(diagnostic);
        }
    }

    fn fail_on_diagnostics(&mut self) -> Result<(), Vec<Diagnostic>> {
        self.diagnostics.sort_by_key(|diagnostic| diagnostic.span.start);
        self.diagnostics.truncate(limits::MAX_DIAGNOSTIC_COUNT);
        if self.diagnostics.is_empty() { Ok(()) } else { Err(std::mem::take(&mut self.diagnostics)) }
    }
}

/// A placeholder error at each use of a definition that failed, which is not reported again.
fn already_reported() -> Diagnostic {
    Diagnostic::new(Span::default(), "")
}

fn too_large(span: Span) -> Diagnostic {
    Diagnostic::new(
        span,
        format!("the problem expands past the limit of {} steps of symbolic work", limits::MAX_WORK_STEPS),
    )
    .hint("look for `fn`s that call one another many times, or high derivatives of long expressions")
}
