//! The syntax tree, and the way from text to it.

mod errors;
mod parse;
mod statements;

pub(crate) use parse::{parse, parse_expression};

use unicode_normalization::UnicodeNormalization;

use crate::Span;

/// A name as names are compared.
pub fn normalise(name: &str) -> String {
    name.nfkc().collect()
}

/// An identifier, normalised to NFKC.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) enum ExprKind {
    Number(f64),
    Name(Name),
    Call(Name, Vec<Expr>),
    Vector(Vec<Expr>),
    Negate(Box<Expr>),
    /// Operators of one precedence, from left to right.
    Chain(Box<Expr>, Vec<(Infix, Expr)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Infix {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Less,
    LessEq,
    Greater,
    GreaterEq,
    And,
    Or,
}

impl Infix {
    const SYMBOLS: [(Infix, &str); 11] = [
        (Infix::Add, "+"),
        (Infix::Sub, "-"),
        (Infix::Mul, "*"),
        (Infix::Div, "/"),
        (Infix::Pow, "^"),
        (Infix::Less, "<"),
        (Infix::LessEq, "<="),
        (Infix::Greater, ">"),
        (Infix::GreaterEq, ">="),
        (Infix::And, "and"),
        (Infix::Or, "or"),
    ];

    pub fn symbol(self) -> &'static str {
        Self::SYMBOLS[self as usize].1
    }
}

impl Expr {
    /// Calls `visit` on every name that the expression uses or calls.
    pub fn each_name<'a>(&'a self, visit: &mut impl FnMut(&'a Name)) {
        match &self.kind {
            ExprKind::Number(_) => {}
            ExprKind::Name(name) => visit(name),
            ExprKind::Call(name, arguments) => {
                visit(name);
                arguments.iter().for_each(|argument| argument.each_name(visit));
            }
            ExprKind::Vector(elements) => elements.iter().for_each(|element| element.each_name(visit)),
            ExprKind::Negate(inner) => inner.each_name(visit),
            ExprKind::Chain(first, rest) => {
                first.each_name(visit);
                rest.iter().for_each(|(_, operand)| operand.each_name(visit));
            }
        }
    }
}

/// `name = value`.
#[derive(Debug)]
pub(crate) struct Binding {
    pub name: Name,
    pub value: Expr,
}

#[derive(Debug)]
pub(crate) struct AxisSyntax {
    pub name: Name,
    pub bounds: [Expr; 2],
}

#[derive(Debug)]
pub(crate) enum RangeSyntax {
    Interval { bounds: [Expr; 2], log: bool },
    Set(Vec<Expr>),
}

#[derive(Debug)]
pub(crate) struct ParamSyntax {
    pub name: Name,
    pub default: Option<Expr>,
    pub range: Option<RangeSyntax>,
}

#[derive(Debug)]
pub(crate) struct InputSyntax {
    pub name: Name,
    pub formals: Vec<Name>,
    pub default: Option<Expr>,
    pub sampler: Option<(Name, Vec<Binding>)>,
    pub table: Option<String>,
}

/// A `let`, which has no formals, or a `fn`.
#[derive(Debug)]
pub(crate) struct Definition {
    pub name: Name,
    pub formals: Option<Vec<Name>>,
    pub body: Expr,
}

#[derive(Debug)]
pub(crate) enum Location {
    Interior,
    At(Vec<Binding>),
    On(Name),
}

/// An equation or a condition.
#[derive(Debug)]
pub(crate) struct Relation {
    pub span: Span,
    pub left: Expr,
    /// `None` for `= exact`.
    pub right: Option<Expr>,
    pub location: Location,
    pub filter: Option<Expr>,
}

/// An `output` statement.
#[derive(Debug)]
pub(crate) struct OutputSyntax {
    pub span: Span,
    pub binding: Binding,
    pub location: Location,
    pub filter: Option<Expr>,
}

/// The statements of a problem, sorted by kind.
#[derive(Debug, Default)]
pub(crate) struct Source {
    pub axes: Vec<AxisSyntax>,
    pub regions: Vec<Binding>,
    pub splits: Vec<Binding>,
    /// Each field, and whether it is complex.
    pub fields: Vec<(Name, bool)>,
    pub params: Vec<ParamSyntax>,
    pub inputs: Vec<InputSyntax>,
    pub definitions: Vec<Definition>,
    pub periodic: Vec<Name>,
    pub exact: Vec<[Expr; 2]>,
    pub guess: Vec<[Expr; 2]>,
    pub unknowns: Vec<Binding>,
    pub observations: Vec<(Name, String)>,
    pub settings: Vec<Binding>,
    pub relations: Vec<Relation>,
    pub outputs: Vec<OutputSyntax>,
}
