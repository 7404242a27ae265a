//! Evaluates syntax to symbolic values: names, operators and calls.

use super::complex::Complex;
use super::scope::{Resolution, Symbol};
use super::value::{Predicate, Value};
use super::{Checker, already_reported, builtins, too_large};
use crate::diagnostic::Fallible;
use crate::expr::{Id, ONE, Uses, ZERO};
use crate::syntax::{Expr, ExprKind, Infix, Name};
use crate::{Crossing, Diagnostic, InputCall, MultiIndex, Op, Span, StateVariable, Tape, Var, limits};

/// The arguments of the `fn` or input whose body is being evaluated.
#[derive(Clone, Copy, Default)]
pub(super) struct Frame<'f> {
    pub formals: &'f [Name],
    pub values: &'f [Value],
}

impl Checker<'_> {
    pub(super) fn value_of(&mut self, expr: &Expr) -> Fallible<Value> {
        self.evaluate(expr, Frame::default())
    }

    /// A real expression that depends on nothing but `allowed`. `role` names it in the message.
    pub(super) fn restricted(&mut self, expr: &Expr, allowed: Uses, role: &str) -> Fallible<Id> {
        let id = self.value_of(expr)?.real(expr.span)?;
        self.restrict(id, allowed, role, expr.span)
    }

    pub(super) fn restrict(&self, id: Id, allowed: Uses, role: &str, span: Span) -> Fallible<Id> {
        let time = self.program.time.map_or(Uses::empty(), Uses::axis);
        let dependencies = [
            (Uses::FIELD, "a field"),
            (Uses::UNKNOWN, "an unknown"),
            (Uses::INTEGRAL, "an integral"),
            (Uses::JUMP, "a jump"),
            (Uses::NORMAL, "the normal"),
            (Uses::INPUT, "an input"),
            (time, "time"),
            (Uses::AXES, "a coordinate"),
            (Uses::PARAM, "a param"),
        ];
        match dependencies.iter().find(|(uses, _)| self.graph.uses(id).difference(allowed).intersects(*uses)) {
            Some((_, dependency)) => Err(Diagnostic::new(span, format!("{role} cannot depend on {dependency}"))),
            None => Ok(id),
        }
    }

    pub(super) fn constant(&mut self, expr: &Expr, role: &str) -> Fallible<f64> {
        let id = self.restricted(expr, Uses::empty(), role)?;
        let value = self.graph.value(id).filter(|value| value.is_finite());
        value.ok_or_else(|| Diagnostic::new(expr.span, format!("{role} must be a finite number")))
    }

    pub(super) fn evaluate(&mut self, expr: &Expr, frame: Frame) -> Fallible<Value> {
        self.graph.add_work(1);
        if self.graph.exceeds_work_limit() {
            return Err(too_large(expr.span));
        }
        if self.depth == limits::MAX_EXPANSION_DEPTH {
            let message =
                format!("expressions and calls nest deeper than the limit of {}", limits::MAX_EXPANSION_DEPTH);
            return Err(Diagnostic::new(expr.span, message));
        }
        self.depth += 1;
        let value = match &expr.kind {
            ExprKind::Number(number) => Ok(self.graph.constant(*number).into()),
            ExprKind::Name(name) => self.evaluate_name(name, frame),
            ExprKind::Call(name, arguments) => self.call(name, arguments, expr.span, frame),
            ExprKind::Vector(elements) => {
                self.evaluate_all(elements, frame).and_then(|elements| Value::vector(elements, expr.span))
            }
            ExprKind::Negate(inner) => {
                self.evaluate(inner, frame).and_then(|value| self.linear(Op::Neg, &value, expr.span))
            }
            ExprKind::Chain(first, rest) => self.chain(first, rest, frame),
        };
        self.depth -= 1;
        value
    }

    pub(super) fn evaluate_all(&mut self, elements: &[Expr], frame: Frame) -> Fallible<Vec<Value>> {
        elements.iter().map(|element| self.evaluate(element, frame)).collect()
    }

    /// Applies a linear operation to every real number in a value.
    pub(super) fn linear(&mut self, op: Op, value: &Value, span: Span) -> Fallible<Value> {
        value.map(span, &mut |number| number.each(|part| self.graph.apply(op, &[part])))
    }

    fn evaluate_name(&mut self, name: &Name, frame: Frame) -> Fallible<Value> {
        let (resolution, orders) = self.resolve(name, frame.formals)?;
        let value = match resolution {
            Resolution::Formal(index) => frame.values[index].clone(),
            Resolution::Pi => self.graph.apply(Op::Pi, &[]).into(),
            Resolution::ImaginaryUnit => Value::Number(Complex { re: ZERO, im: ONE }),
            Resolution::Normal => self.normal(name)?,
            Resolution::Symbol(Symbol::Axis(axis)) => self.graph.var(Var::Coordinate(axis)).into(),
            Resolution::Symbol(Symbol::Param(index)) => self.graph.var(Var::Param(index)).into(),
            Resolution::Symbol(Symbol::Unknown(index)) => {
                self.graph.var(Var::State(StateVariable::Unknown(index))).into()
            }
            Resolution::Symbol(Symbol::Field(index)) => {
                let mut components = self.program.fields[index]
                    .components
                    .clone()
                    .map(|p| self.graph.var(Var::State(StateVariable::value(p))));
                Value::Number(Complex { re: components.next().unwrap_or(ZERO), im: components.next().unwrap_or(ZERO) })
            }
            Resolution::Symbol(Symbol::Input(index)) => {
                let axes = self.program.inputs[index].formals.iter().map(|&(_, axis)| axis);
                let axes: Vec<usize> = axes.collect::<Option<_>>().ok_or_else(|| needs_arguments(name))?;
                let arguments: Vec<_> = axes.into_iter().map(|axis| self.graph.var(Var::Coordinate(axis))).collect();
                self.input_at(index, MultiIndex::NONE, &arguments)
            }
            Resolution::Symbol(Symbol::Let(index)) => self.defined[index].clone().ok_or_else(already_reported)?,
            Resolution::Symbol(Symbol::Output(index)) => self.get_output_value(index)?,
            Resolution::Symbol(Symbol::Fn(_)) => return Err(needs_arguments(name)),
        };
        self.differentiate(value, orders, name.span)
    }

    fn input_at(&mut self, input: usize, orders: MultiIndex, arguments: &[Id]) -> Value {
        self.graph.apply(Op::Input(InputCall { input, orders, arity: arguments.len() }), arguments).into()
    }

    /// A derivative that the user asks for.
    pub(super) fn differentiate(&mut self, value: Value, orders: MultiIndex, span: Span) -> Fallible<Value> {
        if orders == MultiIndex::NONE {
            return Ok(value);
        }
        if orders.0.iter().any(|&order| order > limits::MAX_DERIVATIVE_ORDER) {
            return Err(order_too_high(span));
        }
        self.reject_reduction_derivative(&value, orders, span)?;
        let result = value.map(span, &mut |number| number.each(|part| self.graph.partial(part, orders)))?;
        self.note_crossings(span)?;
        Ok(result)
    }

    /// Keeps the jumps that derivatives have just been taken across, for the well-posedness check to match with splits.
    pub(super) fn note_crossings(&mut self, span: Span) -> Fallible<()> {
        for (switch, axis) in std::mem::take(&mut self.graph.crossings) {
            if self.graph.uses(switch).intersects(Uses::SOLUTION | Uses::JUMP | Uses::NORMAL) {
                return Err(Diagnostic::new(
                    span,
                    "this derivative is taken across a jump that moves with the solution",
                )
                .hint(
                    "no `split` can follow it: smooth the `if`, `sign`, `abs`, `min` or `max`, for example with `tanh`",
                ));
            }
            let switch = Tape::lower(&mut self.graph, &[switch]);
            self.program.crossings.push(Crossing { span, axis, switch });
        }
        Ok(())
    }

    fn call(&mut self, name: &Name, arguments: &[Expr], span: Span, frame: Frame) -> Fallible<Value> {
        if builtins::is_builtin(&name.text) {
            return self.call_builtin(name, arguments, span, frame);
        }
        if let Some(kind) = self.find_extremum_kind(name) {
            builtins::expect_arguments(name, arguments, 1..=1, span)?;
            let argument = self.evaluate(&arguments[0], frame)?.real(arguments[0].span)?;
            return self.add_extremum(kind, argument, name).map(Value::from);
        }
        match self.callee(name, frame.formals)? {
            (Symbol::Fn(index), _) => {
                let definition = &self.definitions[index];
                let formals = definition.formals.as_deref().unwrap_or_default();
                builtins::expect_arguments(name, arguments, formals.len()..=formals.len(), span)?;
                self.defined[index].as_ref().ok_or_else(already_reported)?;
                let key = (index, self.evaluate_all(arguments, frame)?);
                if let Some(cached) = self.calls.get(&key) {
                    return Ok(cached.clone());
                }
                let value = self.evaluate(&definition.body, Frame { formals, values: &key.1 })?;
                self.calls.insert(key, value.clone());
                Ok(value)
            }
            (Symbol::Input(index), by_axis) => {
                let formals = &self.program.inputs[index].formals;
                builtins::expect_arguments(name, arguments, formals.len()..=formals.len(), span)?;
                let positions = by_axis.steps().map(|axis| formals.iter().position(|formal| formal.1 == Some(axis)));
                let Some(orders) = positions.collect::<Option<Vec<_>>>() else { return Ok(ZERO.into()) };
                let values = arguments.iter().map(|argument| self.evaluate(argument, frame)?.real(argument.span));
                let values = values.collect::<Fallible<Vec<_>>>()?;
                Ok(self.input_at(index, orders.into_iter().fold(MultiIndex::NONE, MultiIndex::raised), &values))
            }
            _ => unreachable!("only these can be called"),
        }
    }

    /// The `fn` or input that `name` calls.
    pub(super) fn callee(&self, name: &Name, formals: &[Name]) -> Fallible<(Symbol, MultiIndex)> {
        let diagnostic = Diagnostic::new(name.span, format!("`{}` is not a function", name.text));
        let end = Span::new(name.span.end, name.span.end);
        match self.resolve(name, formals) {
            Ok((Resolution::Symbol(symbol @ (Symbol::Fn(_) | Symbol::Input(_))), orders)) => Ok((symbol, orders)),
            Ok((Resolution::Symbol(Symbol::Field(_)), _)) => Err(diagnostic.hint(format!(
                "a field takes no arguments: write `{0}*(...)` for a product, or `{0} = ... at x = 0` for a condition",
                name.text
            ))),
            Ok(_) => Err(diagnostic.hint("there is no implicit product: write the `*`").fix(end, "*")),
            Err(_) => {
                let callable =
                    self.symbols.iter().filter(|(_, symbol)| matches!(symbol, Symbol::Fn(_) | Symbol::Input(_)));
                let known = callable.map(|(name, _)| name.as_str()).chain(builtins::names().map(|name| name as &str));
                Err(diagnostic.suggest(&name.text, known, format!("define it: `fn {}(a) = ...`", name.text)))
            }
        }
    }

    fn chain(&mut self, first: &Expr, rest: &[(Infix, Expr)], frame: Frame) -> Fallible<Value> {
        let (mut result, mut span) = (self.evaluate(first, frame)?, first.span);
        let mut compared = None;
        for (op, operand) in rest {
            let value = self.evaluate(operand, frame)?;
            span = span.to(operand.span);
            result = match (op, compared.take()) {
                // `a < b < c` is `a < b and b < c`.
                (_, Some(middle)) => {
                    let next = self.infix(*op, &middle, &value, span)?;
                    self.infix(Infix::And, &result, &next, span)?
                }
                _ => self.infix(*op, &result, &value, span)?,
            };
            compared = matches!(op, Infix::Less | Infix::LessEq | Infix::Greater | Infix::GreaterEq).then_some(value);
        }
        Ok(result)
    }

    pub(super) fn infix(&mut self, op: Infix, a: &Value, b: &Value, span: Span) -> Fallible<Value> {
        let g = &mut self.graph;
        match (op, a, b) {
            (Infix::Add, ..) => a.zip(b, span, &mut |a, b| a.pairwise(g, Op::Add, &[], b)),
            (Infix::Sub, ..) => a.zip(b, span, &mut |a, b| a.pairwise(g, Op::Sub, &[], b)),
            (Infix::Mul, Value::Vector(_), Value::Vector(_)) => {
                Err(Diagnostic::new(span, "`*` does not multiply two vectors").hint("write `dot(a, b)`"))
            }
            (Infix::Mul, Value::Number(a), _) => b.map(span, &mut |b| a.mul(g, b)),
            (Infix::Mul | Infix::Div, ..) => {
                let b = b.number(span)?;
                a.map(span, &mut |a| if op == Infix::Mul { a.mul(g, b) } else { a.div(g, b) })
            }
            (Infix::Pow, ..) => Ok(Value::Number(a.number(span)?.pow(g, b.number(span)?))),
            (Infix::Less | Infix::LessEq, ..) => {
                let (a, b) = (a.real(span)?, b.real(span)?);
                let holds = g.apply(if op == Infix::Less { Op::Less } else { Op::LessEq }, &[a, b]);
                Ok(Value::Predicate(Predicate { holds, level: g.sub(b, a) }))
            }
            (Infix::Greater, ..) => self.infix(Infix::Less, b, a, span),
            (Infix::GreaterEq, ..) => self.infix(Infix::LessEq, b, a, span),
            (Infix::And | Infix::Or, ..) => {
                let (a, b, op) =
                    (a.predicate(span)?, b.predicate(span)?, if op == Infix::And { Op::Min } else { Op::Max });
                Ok(Value::Predicate(Predicate {
                    holds: g.apply(op, &[a.holds, b.holds]),
                    level: g.apply(op, &[a.level, b.level]),
                }))
            }
        }
    }
}

fn needs_arguments(name: &Name) -> Diagnostic {
    Diagnostic::new(name.span, format!("`{}` is a function, and needs its arguments", name.text))
        .hint(format!("write `{}(...)`", name.text))
}

pub(super) fn order_too_high(span: Span) -> Diagnostic {
    Diagnostic::new(span, format!("this derivative's order is past the limit of {}", limits::MAX_DERIVATIVE_ORDER))
}
