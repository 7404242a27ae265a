//! The built-in functions and differential operators.

use std::ops::RangeInclusive;

use super::Checker;
use super::complex::Complex;
use super::evaluate::{Frame, order_too_high};
use super::value::Value;
use crate::diagnostic::Fallible;
use crate::expr::{Uses, ZERO};
use crate::syntax::{Expr, ExprKind, Infix, Name};
use crate::{Diagnostic, Function, MultiIndex, Op, Span, Var, limits};

const SPECIAL_FUNCTIONS: [&str; 17] = [
    "log", "atan2", "min", "max", "re", "im", "conj", "if", "diff", "grad", "div", "curl", "lap", "dot", "dn",
    "integral", "jump",
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    Function::ALL.into_iter().map(Function::name).chain(SPECIAL_FUNCTIONS)
}

pub(super) fn is_builtin(name: &str) -> bool {
    names().any(|builtin| builtin == name)
}

pub(super) fn expect_arguments(name: &Name, given: &[Expr], arity: RangeInclusive<usize>, span: Span) -> Fallible<()> {
    let count = match (*arity.start(), *arity.end()) {
        _ if arity.contains(&given.len()) => return Ok(()),
        (1, 1) => "1 argument".to_owned(),
        (min, usize::MAX) => format!("{min} or more arguments"),
        (min, max) if min < max => format!("{min} or {max} arguments"),
        (count, _) => format!("{count} arguments"),
    };
    Err(Diagnostic::new(span, format!("`{}` takes {count}, not {}", name.text, given.len())))
}

impl Checker<'_> {
    pub(super) fn call_builtin(
        &mut self,
        name: &Name,
        arguments: &[Expr],
        span: Span,
        frame: Frame,
    ) -> Fallible<Value> {
        let arity = match name.text.as_str() {
            "atan2" | "dot" => 2..=2,
            "min" | "max" => 2..=usize::MAX,
            "diff" => 2..=3,
            "if" => 3..=3,
            _ => 1..=1,
        };
        expect_arguments(name, arguments, arity, span)?;
        let values = self.evaluate_all(arguments, frame)?;
        let (first, at) = (&values[0], arguments[0].span);
        let g = &mut self.graph;
        match name.text.as_str() {
            "re" => first.map(at, &mut |number| number.re.into()),
            "im" => first.map(at, &mut |number| number.im.into()),
            "conj" => first.map(at, &mut |number| number.conj(g)),
            "atan2" | "min" | "max" => {
                let op = [("atan2", Op::Atan2), ("min", Op::Min)]
                    .iter()
                    .find(|op| op.0 == name.text)
                    .map_or(Op::Max, |op| op.1);
                let mut reals = values.iter().zip(arguments).skip(1).map(|(value, argument)| value.real(argument.span));
                reals.try_fold(first.real(at)?, |a, b| Ok(g.apply(op, &[a, b?]))).map(Value::from)
            }
            "if" => {
                let condition = [first.predicate(at)?.holds];
                values[1].zip(&values[2], span, &mut |a, b| a.pairwise(g, Op::Select, &condition, b))
            }
            "abs" if matches!(first, Value::Vector(_)) => {
                let reals: Vec<_> = first.numbers(at)?.iter().flat_map(|number| [number.re, number.im]).collect();
                let square = g.inner_product(&reals, &reals);
                Ok(g.call(Function::Sqrt, square).into())
            }
            "diff" => self.diff(&values, arguments, span),
            "dot" => {
                let is_gradient = matches!(&arguments[0].kind, ExprKind::Call(callee, _) if callee.text == "grad");
                if is_gradient && matches!(first.elements()[0], Value::Vector(_)) {
                    return Err(Diagnostic::new(
                        span,
                        "books disagree on what the gradient of a vector times a vector is",
                    )
                    .hint("for the convective term, write `dot(U, grad(U))`"));
                }
                self.dot(first, &values[1], span)
            }
            "jump" => self.linear(Op::Jump, first, at),
            "grad" | "div" | "curl" | "lap" | "dn" | "integral" => self.apply_spatial_operator(name, first, span),
            _ => self.call_elementary(name, first.number(at)?, span).map(Value::Number),
        }
    }

    fn call_elementary(&mut self, name: &Name, x: Complex, span: Span) -> Fallible<Complex> {
        let canonical_name = if name.text == "log" { "ln" } else { &name.text };
        let is_complex = self.program.components.len() > self.program.fields.len();
        if canonical_name == "sqrt"
            && is_complex
            && x.im == ZERO
            && self.graph.value(x.re).is_some_and(|value| value < 0.0)
        {
            let magnitude = self.graph.neg(x.re);
            return Ok(Complex { re: ZERO, im: self.graph.call(Function::Sqrt, magnitude) });
        }
        let function = Function::ALL.into_iter().find(|function| function.name() == canonical_name);
        function.and_then(|function| x.call(&mut self.graph, function)).ok_or_else(|| {
            Diagnostic::new(span, format!("`{}` takes a real number, not a complex one", name.text))
                .hint("take its `re`, `im` or `abs`")
        })
    }

    fn diff(&mut self, values: &[Value], arguments: &[Expr], span: Span) -> Fallible<Value> {
        let along = values[1].real(arguments[1].span)?;
        let Op::Var(Var::Coordinate(axis)) = self.graph.node(along).op else {
            return Err(Diagnostic::new(arguments[1].span, "`diff` differentiates along a coordinate")
                .hint("write `diff(EXPR, x)` or `diff(EXPR, x, 2)`"));
        };
        let order = match values.get(2) {
            None => 1.0,
            Some(order) => {
                let order = self.graph.value(order.real(arguments[2].span)?).filter(|n| n.fract() == 0.0 && *n >= 0.0);
                order
                    .ok_or_else(|| Diagnostic::new(arguments[2].span, "a derivative's order is a fixed whole number"))?
            }
        };
        if order > limits::MAX_DERIVATIVE_ORDER.into() {
            return Err(order_too_high(span));
        }
        self.reject_normal_derivative(&values[0], span)?;
        let numbers = values[0].numbers(span)?;
        if self.program.is_operator && numbers.iter().all(|number| !self.graph.uses(number.re).intersects(Uses::AXES)) {
            return Err(Diagnostic::new(span, "this is the derivative of a constant")
                .hint("with no declarations, a name is a field only if it has a subscript somewhere, as in `u_x`"));
        }
        self.differentiate(values[0].clone(), MultiIndex::along(axis, order as u8), span)
    }

    /// The normal is held fixed under derivatives, which is right for `dn(dn(u))` and wrong for anything else.
    fn reject_normal_derivative(&self, value: &Value, span: Span) -> Fallible<()> {
        if value
            .numbers(span)?
            .iter()
            .any(|number| (self.graph.uses(number.re) | self.graph.uses(number.im)).contains(Uses::NORMAL))
        {
            return Err(
                Diagnostic::new(span, "the normal cannot be differentiated").hint("take `normal` or `dn` outside")
            );
        }
        Ok(())
    }

    fn require_space_axes(&self, name: &Name) -> Fallible<Vec<usize>> {
        let axes: Vec<_> = self.program.space_axes().collect();
        if self.program.is_operator || axes.is_empty() {
            return Err(Diagnostic::new(name.span, format!("`{}` needs a domain with space coordinates", name.text))
                .hint("declare them, as in `domain x in [0, 1], y in [0, 1]`, or use subscripts such as `u_xx`"));
        }
        Ok(axes)
    }

    pub(super) fn normal(&mut self, name: &Name) -> Fallible<Value> {
        let elements = self.require_space_axes(name)?.into_iter().map(|axis| self.graph.var(Var::Normal(axis)).into());
        Value::vector(elements.collect(), name.span)
    }

    fn apply_spatial_operator(&mut self, name: &Name, value: &Value, span: Span) -> Fallible<Value> {
        let axes = self.require_space_axes(name)?;
        self.reject_polar(name)?;
        if !matches!(name.text.as_str(), "dn" | "integral") {
            self.reject_normal_derivative(value, span)?;
        }
        let along = |checker: &mut Self, value: &Value, k: usize, order| {
            checker.differentiate(value.clone(), MultiIndex::along(axes[k], order), span)
        };
        let elements = value.elements();
        let curl_component = |checker: &mut Self, j: usize, k: usize| {
            let (first, second) = (along(checker, &elements[k], j, 1)?, along(checker, &elements[j], k, 1)?);
            checker.infix(Infix::Sub, &first, &second, span)
        };
        match (name.text.as_str(), axes.len(), elements.len()) {
            ("integral", ..) => self.linear(Op::Integral, value, span),
            ("grad", n, _) => Value::vector((0..n).map(|k| along(self, value, k, 1)).collect::<Fallible<_>>()?, span),
            ("lap", n, _) => self.sum(n, span, |checker, k| along(checker, value, k, 2)),
            ("dn", n, _) => self.sum(n, span, |checker, k| {
                let (normal, derivative) = (checker.graph.var(Var::Normal(axes[k])), along(checker, value, k, 1)?);
                checker.infix(Infix::Mul, &normal.into(), &derivative, span)
            }),
            ("div", n, length) if n == length => self.sum(n, span, |checker, k| along(checker, &elements[k], k, 1)),
            ("curl", 2, 1) => {
                let (dy, dx) = (along(self, value, 1, 1)?, along(self, value, 0, 1)?);
                Value::vector(vec![dy, self.linear(Op::Neg, &dx, span)?], span)
            }
            ("curl", 2, 2) => curl_component(self, 0, 1),
            ("curl", 3, 3) => Value::vector(
                vec![curl_component(self, 1, 2)?, curl_component(self, 2, 0)?, curl_component(self, 0, 1)?],
                span,
            ),
            (operator, n, _) => {
                let message = format!("`{operator}` does not apply to {} in {n}-dimensional space", value.describe());
                Err(Diagnostic::new(span, message).hint("give it a vector with one part per space coordinate"))
            }
        }
    }

    fn reject_polar(&self, name: &Name) -> Fallible<()> {
        let polar = match name.text.as_str() {
            "lap" => "`u_rr + u_r/r + u_θθ/r^2` in polar coordinates, or `u_rr + 2*u_r/r` with spherical symmetry",
            "div" => "`diff(r*a, r)/r + diff(b, θ)/r` for `[a, b]` in polar coordinates",
            "curl" => "`diff(r*b, r)/r - diff(a, θ)/r` for `[a, b]` in polar coordinates",
            "integral" => "`integral(2*pi*s*u)` in polar coordinates, with `r` renamed to `s`",
            _ => return Ok(()),
        };
        match self.axis_named("r") {
            None => Ok(()),
            Some(_) => {
                Err(Diagnostic::new(name.span, format!("`{}` is Cartesian, but `r` looks like a radius", name.text))
                    .hint(format!("write {polar}; if `r` is Cartesian, rename it")))
            }
        }
    }

    fn sum(&mut self, count: usize, span: Span, term: impl Fn(&mut Self, usize) -> Fallible<Value>) -> Fallible<Value> {
        (0..count).try_fold(ZERO.into(), |sum, k| {
            let term = term(self, k)?;
            self.infix(Infix::Add, &sum, &term, span)
        })
    }

    /// Contracts the last index of `a` with the first of `b`.
    fn dot(&mut self, a: &Value, b: &Value, span: Span) -> Fallible<Value> {
        if matches!(a.elements()[0], Value::Vector(_)) {
            return Value::vector(
                a.elements().iter().map(|row| self.dot(row, b, span)).collect::<Fallible<_>>()?,
                span,
            );
        }
        if a.elements().len() != b.elements().len() {
            return Err(Diagnostic::new(span, format!("`dot` cannot join {} and {}", a.describe(), b.describe())));
        }
        self.sum(a.elements().len(), span, |checker, k| {
            checker.infix(Infix::Mul, &a.elements()[k], &b.elements()[k], span)
        })
    }
}
