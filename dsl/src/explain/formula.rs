//! One expression as text or LaTeX, with no more brackets than it needs.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Notation, names};
use crate::expr::{Graph, Id, ONE};
use crate::{Function, InputCall, MultiIndex, Op, Program, StateVariable, Var};

/// A term used once, twice or more often gets a name past these lengths. Without names the text of a deep expression
/// would grow exponentially.
const MAX_INLINE_LENGTHS: [usize; 3] = [400, 50, 22];

/// Operator precedence, lowest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Comparison,
    Sum,
    Negation,
    Quotient,
    Product,
    Power,
    Atom,
}

pub(super) struct Printer<'a> {
    program: &'a Program,
    graph: &'a Graph,
    latex: bool,
    printed: FxHashMap<Id, (String, Precedence)>,
    predicates: FxHashSet<Id>,
    /// The terms that were given names.
    pub definitions: Vec<(String, String)>,
}

impl<'a> Printer<'a> {
    /// Prints every term under `roots`. `name_count` counts the names given out, over the whole page.
    pub fn new(
        program: &'a Program,
        graph: &'a mut Graph,
        notation: Notation,
        roots: &[Id],
        name_count: &mut usize,
    ) -> Self {
        let order = graph.walk(roots, |_, _| true);
        let mut use_counts = FxHashMap::<Id, usize>::default();
        for id in order.iter().flat_map(|&id| graph.node(id).args().to_vec()).chain(roots.iter().copied()) {
            *use_counts.entry(id).or_default() += 1;
        }
        let latex = notation == Notation::Latex;
        let mut printer = Self {
            program,
            graph,
            latex,
            printed: Default::default(),
            predicates: Default::default(),
            definitions: Vec::new(),
        };
        for id in order {
            let mut printed = printer.node(id);
            if printed.1 == Precedence::Comparison {
                printer.predicates.insert(id);
            }
            if printed.0.len() > MAX_INLINE_LENGTHS[use_counts[&id].min(MAX_INLINE_LENGTHS.len()) - 1] {
                *name_count += 1;
                // No name of the user's can have this form.
                let name = if latex { format!("\\mathcal{{S}}_{{{name_count}}}") } else { format!("${name_count}") };
                printer.definitions.push((name.clone(), printed.0));
                printed = (name, Precedence::Atom);
            }
            printer.printed.insert(id, printed);
        }
        printer
    }

    pub fn format_expression(&self, id: Id) -> String {
        self.format_operand(id, Precedence::Comparison)
    }

    /// The left side of a linearised equation: each coefficient times the increment of its variable.
    pub fn format_row(&self, row: &[(StateVariable, Id)]) -> String {
        let mut text = String::new();
        for &(variable, coefficient) in row {
            let factor = if coefficient == ONE {
                "1".to_owned()
            } else {
                self.format_operand(coefficient, Precedence::Negation)
            };
            let (negative, factor) = factor.strip_prefix('-').map_or((false, factor.as_str()), |rest| (true, rest));
            text += [["", "-"], [" + ", " - "]][usize::from(!text.is_empty())][usize::from(negative)];
            if factor != "1" {
                text += &format!("{factor}{}", self.pick("*", "\\,"));
            }
            text += &format!("{}{}", self.pick("δ", "\\delta "), self.format_variable(variable));
        }
        if text.is_empty() { "0".to_owned() } else { text }
    }

    pub fn format_integral(&self, integrand: &str) -> String {
        format!("{}{}", self.pick("integral", "\\int"), self.bracket(integrand))
    }

    fn pick<'t>(&self, text: &'t str, latex: &'t str) -> &'t str {
        if self.latex { latex } else { text }
    }

    fn bracket(&self, text: &str) -> String {
        format!("{}{text}{}", self.pick("(", "\\left("), self.pick(")", "\\right)"))
    }

    fn format_operand(&self, id: Id, min_precedence: Precedence) -> String {
        match self.printed.get(&id) {
            Some((text, precedence)) if *precedence >= min_precedence => text.clone(),
            Some((text, _)) => self.bracket(text),
            None => "...".to_owned(),
        }
    }

    fn call(&self, name: &str, args: &[Id]) -> (String, Precedence) {
        let args: Vec<_> = args.iter().map(|&arg| self.format_expression(arg)).collect();
        (format!("{name}{}", self.bracket(&args.join(", "))), Precedence::Atom)
    }

    fn builtin(&self, name: &str, args: &[Id]) -> (String, Precedence) {
        self.call(&if self.latex { format!("\\operatorname{{{name}}}") } else { name.to_owned() }, args)
    }

    fn node(&self, id: Id) -> (String, Precedence) {
        use Precedence::*;
        let node = self.graph.node(id);
        let args = node.args();
        let infix = |left, symbol: &str, right, precedence| {
            (
                format!("{}{symbol}{}", self.format_operand(args[0], left), self.format_operand(args[1], right)),
                precedence,
            )
        };
        let power = |exponent: String| {
            let base = self.format_operand(args[0], Atom);
            (if self.latex { format!("{{{base}}}^{{{exponent}}}") } else { format!("{base}^{exponent}") }, Power)
        };
        match node.op {
            Op::Const(bits) => self.number(f64::from_bits(bits)),
            Op::Pi => (self.pick("pi", "\\pi").to_owned(), Atom),
            Op::Var(Var::Coordinate(axis)) => (self.name(&self.program.axes[axis].name), Atom),
            Op::Var(Var::Param(index)) => (self.name(&self.program.params[index].name), Atom),
            Op::Var(Var::Normal(axis)) => {
                (self.name(&format!("{}_{}", self.pick("normal", "n"), self.program.axes[axis].name)), Atom)
            }
            Op::Var(Var::State(variable)) => (self.format_variable(variable), Atom),
            Op::Neg => (format!("-{}", self.format_operand(args[0], Quotient)), Negation),
            Op::Add => infix(Sum, " + ", if self.printed[&args[1]].0.starts_with('-') { Quotient } else { Sum }, Sum),
            Op::Sub => infix(Sum, " - ", Quotient, Sum),
            Op::Mul if self.printed[&args[1]].0.starts_with(|c: char| c.is_ascii_digit()) => {
                infix(Quotient, self.pick("*", " \\cdot "), Product, Product)
            }
            Op::Mul => infix(Quotient, self.pick("*", "\\,"), Product, Product),
            Op::Div if self.latex => (
                format!("\\frac{{{}}}{{{}}}", self.format_expression(args[0]), self.format_expression(args[1])),
                Product,
            ),
            Op::Div => infix(Quotient, "/", Power, Quotient),
            Op::Pow => power(self.format_operand(args[1], if self.latex { Comparison } else { Atom })),
            Op::Powi(n) => power(n.to_string()),
            Op::Less => infix(Sum, " < ", Sum, Comparison),
            Op::LessEq => infix(Sum, self.pick(" <= ", " \\le "), Sum, Comparison),
            Op::Min if self.predicates.contains(&args[0]) => {
                infix(Sum, self.pick(" and ", " \\land "), Sum, Comparison)
            }
            Op::Max if self.predicates.contains(&args[0]) => infix(Sum, self.pick(" or ", " \\lor "), Sum, Comparison),
            Op::Min => self.builtin("min", args),
            Op::Max => self.builtin("max", args),
            Op::Atan2 => self.builtin("atan2", args),
            Op::Select if self.latex => {
                let [condition, yes, no] = [0, 1, 2].map(|k| self.format_expression(args[k]));
                (format!("\\begin{{cases}} {yes} & {condition} \\\\ {no} & \\text{{otherwise}} \\end{{cases}}"), Sum)
            }
            Op::Select => self.builtin("if", args),
            Op::Function(Function::Sqrt) if self.latex => {
                (format!("\\sqrt{{{}}}", self.format_expression(args[0])), Atom)
            }
            Op::Function(Function::Abs) if self.latex => {
                (format!("\\left|{}\\right|", self.format_expression(args[0])), Atom)
            }
            Op::Function(function) => self.builtin(function.name(), args),
            Op::Input(call) => self.call(&self.input(call), args),
            Op::Integral => self.builtin("integral", args),
            Op::Jump => self.builtin("jump", args),
        }
    }

    fn number(&self, value: f64) -> (String, Precedence) {
        // Fifteen digits hide the last bit of a folded product such as 3*0.1.
        let value: f64 = format!("{value:.14e}").parse().unwrap_or(value);
        let precedence = if value < 0.0 { Precedence::Negation } else { Precedence::Atom };
        if value == 0.0 || (1e-4..1e7).contains(&value.abs()) {
            return (value.to_string(), precedence);
        }
        match format!("{value:e}").split_once('e') {
            Some((digits, power)) if self.latex => {
                (format!("{digits} \\cdot 10^{{{power}}}"), if value < 0.0 { precedence } else { Precedence::Product })
            }
            _ => (format!("{value:e}"), precedence),
        }
    }

    fn name(&self, name: &str) -> String {
        if self.latex { names::latex(name) } else { name.to_owned() }
    }

    fn subscripted(&self, name: &str, subscript: &str) -> String {
        let name = self.name(name);
        match (subscript, self.latex) {
            ("", _) => name,
            (_, true) if name.contains('_') => format!("({name})_{{{}}}", names::letters(subscript)),
            (_, true) => format!("{name}_{{{}}}", names::letters(subscript)),
            (_, false) => format!("{name}_{subscript}"),
        }
    }

    fn input(&self, InputCall { input, orders, arity }: InputCall) -> String {
        let input = &self.program.inputs[input];
        if arity == 1 && orders != MultiIndex::NONE {
            return format!("{}{}", self.name(&input.name), "'".repeat(orders.total()));
        }
        self.subscripted(
            &input.name,
            &orders.steps().map(|argument| input.formals[argument].0.as_str()).collect::<String>(),
        )
    }

    pub fn format_variable(&self, variable: StateVariable) -> String {
        let StateVariable::Jet { component, orders, side } = variable else {
            return self.name(&self.program.variable_name(variable));
        };
        let field = &self.program.fields[self.program.components[component].field];
        let mut text = self.subscripted(&field.name, &self.program.subscript(orders));
        text += self.pick(["", "[+]", "[-]"][side as usize], ["", "^{+}", "^{-}"][side as usize]);
        match (field.components.len(), component - field.components.start) {
            (1, _) => text,
            (_, half) => {
                format!("{}({text})", self.pick(["re", "im"][half], ["\\operatorname{Re}", "\\operatorname{Im}"][half]))
            }
        }
    }
}
