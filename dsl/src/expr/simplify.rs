//! Constructors that fold constants and drop what does nothing, so that derived rows stay short.

use super::{Function, Graph, Id, ONE, Op, Uses, ZERO};

impl Graph {
    /// The node `op(args)`, or a simpler one with the same value.
    pub fn apply(&mut self, op: Op, args: &[Id]) -> Id {
        if let Some(simpler) = self.fold(op, args).or_else(|| self.simplify(op, args)) {
            return simpler;
        }
        self.intern(op, args)
    }

    pub fn add(&mut self, a: Id, b: Id) -> Id {
        self.apply(Op::Add, &[a, b])
    }

    pub fn sub(&mut self, a: Id, b: Id) -> Id {
        self.apply(Op::Sub, &[a, b])
    }

    pub fn mul(&mut self, a: Id, b: Id) -> Id {
        self.apply(Op::Mul, &[a, b])
    }

    pub fn div(&mut self, a: Id, b: Id) -> Id {
        self.apply(Op::Div, &[a, b])
    }

    pub fn neg(&mut self, a: Id) -> Id {
        self.apply(Op::Neg, &[a])
    }

    pub fn powi(&mut self, a: Id, exponent: i32) -> Id {
        self.apply(Op::Powi(exponent), &[a])
    }

    pub fn call(&mut self, function: Function, a: Id) -> Id {
        self.apply(Op::Function(function), &[a])
    }

    pub fn scale(&mut self, factor: f64, a: Id) -> Id {
        let factor = self.constant(factor);
        self.mul(factor, a)
    }

    pub fn sum_of_squares(&mut self, a: Id, b: Id) -> Id {
        let squares = [self.powi(a, 2), self.powi(b, 2)];
        self.apply(Op::Add, &squares)
    }

    fn literal(&self, id: Id) -> Option<f64> {
        if let Op::Const(bits) = self.node(id).op { Some(f64::from_bits(bits)) } else { None }
    }

    /// Arithmetic on literals is done now. `pi`, `sqrt(2)` and `1/3` stay as written, for `explain`.
    fn fold(&mut self, op: Op, args: &[Id]) -> Option<Id> {
        let result = self.result(op, args).filter(|result| result.is_finite() && !args.is_empty())?;
        let exact = match op {
            Op::Div | Op::Pow | Op::Atan2 | Op::Function(_) => (result * 1024.0).fract() == 0.0,
            _ => true,
        };
        let literals = args.iter().all(|&arg| self.literal(arg).is_some());
        (op.is_switch() || literals && exact).then(|| self.constant(result))
    }

    /// `-id`, if `id` is written with a leading minus.
    fn unsigned(&mut self, id: Id) -> Option<Id> {
        match self.node(id).op {
            Op::Neg => Some(self.node(id).args[0]),
            _ => self.literal(id).filter(|value| *value < 0.0).map(|value| self.constant(-value)),
        }
    }

    /// `id` as a literal factor times the rest.
    fn coefficient(&self, id: Id) -> (f64, Id) {
        let node = self.node(id);
        match (node.op, self.literal(node.args[0])) {
            (Op::Mul, Some(factor)) => (factor, node.args[1]),
            _ => (1.0, id),
        }
    }

    fn is_sum_of_squares(&self, id: Id, depth: usize) -> bool {
        let node = self.node(id);
        match node.op {
            Op::Powi(n) => n % 2 == 0,
            Op::Add => depth > 0 && node.args().iter().all(|&arg| self.is_sum_of_squares(arg, depth - 1)),
            _ => self.value(id).is_some_and(|value| value >= 0.0),
        }
    }

    fn simplify(&mut self, op: Op, args: &[Id]) -> Option<Id> {
        match (op, args) {
            (Op::Neg, &[a]) => self.unsigned(a),
            (Op::Add, &[ZERO, a] | &[a, ZERO]) | (Op::Sub, &[a, ZERO]) => Some(a),
            (Op::Sub, &[ZERO, a]) => Some(self.neg(a)),
            (Op::Add | Op::Sub, &[a, b]) => self.simplify_sum(op, a, b),
            (Op::Mul, &[ZERO, _] | &[_, ZERO]) => Some(ZERO),
            (Op::Div, &[ZERO, b]) if b != ZERO => Some(ZERO),
            (Op::Mul, &[ONE, a] | &[a, ONE]) | (Op::Div, &[a, ONE]) | (Op::Powi(1), &[a]) => Some(a),
            (Op::Mul | Op::Div, &[a, b]) => self.simplify_product(op, a, b),
            (Op::Powi(0), _) => Some(ONE),
            (Op::Powi(n), &[a]) => self.simplify_power(a, n),
            (Op::Pow, &[a, b]) => match self.value(b)? {
                0.5 => Some(self.call(Function::Sqrt, a)),
                n => (n.fract() == 0.0 && n.abs() <= 1024.0).then(|| self.powi(a, n as i32)),
            },
            (Op::Min | Op::Max, &[a, b]) | (Op::Select, &[_, a, b]) if a == b => Some(a),
            (Op::Select, &[condition, a, b]) => self.value(condition).map(|value| if value != 0.0 { a } else { b }),
            (Op::Function(Function::Sqrt), &[a]) if self.node(a).op == Op::Powi(2) => {
                Some(self.call(Function::Abs, self.node(a).args[0]))
            }
            (Op::Integral, &[ZERO]) => Some(ZERO),
            (Op::Jump, &[a]) if !self.uses(a).intersects(Uses::AXES) => Some(ZERO),
            _ => None,
        }
    }

    fn simplify_sum(&mut self, op: Op, a: Id, b: Id) -> Option<Id> {
        if let Some(b) = self.unsigned(b) {
            return Some(if op == Op::Add { self.sub(a, b) } else { self.add(a, b) });
        }
        let ((first, term), (second, other)) = (self.coefficient(a), self.coefficient(b));
        (term == other).then(|| self.scale(if op == Op::Add { first + second } else { first - second }, term))
    }

    fn simplify_product(&mut self, op: Op, a: Id, b: Id) -> Option<Id> {
        if let Some(args) = self.unsigned(a).map(|a| [a, b]).or_else(|| self.unsigned(b).map(|b| [a, b])) {
            let magnitude = self.apply(op, &args);
            return Some(self.neg(magnitude));
        }
        if op == Op::Div {
            return None;
        }
        let ((first, left), (second, right)) = (self.coefficient(a), self.coefficient(b));
        match (self.literal(a), self.literal(b)) {
            (Some(_), Some(_)) => None,
            (None, Some(_)) => Some(self.mul(b, a)),
            (Some(factor), None) => {
                (second != 1.0 && (factor * second).is_normal()).then(|| self.scale(factor * second, right))
            }
            _ if a == b => Some(self.powi(a, 2)),
            _ if second != 1.0 && (first * second).is_normal() => {
                let product = self.intern(Op::Mul, &[left, right]);
                Some(self.scale(first * second, product))
            }
            _ => None,
        }
    }

    /// Even powers cancel `abs` and `sqrt`, whose derivatives at zero would spoil a smooth term like `abs(h)^2`.
    fn simplify_power(&mut self, a: Id, n: i32) -> Option<Id> {
        let inner = self.node(a).args[0];
        match self.node(a).op {
            Op::Neg | Op::Function(Function::Abs) if n % 2 == 0 => Some(self.intern(Op::Powi(n), &[inner])),
            Op::Function(Function::Sqrt) if n % 2 == 0 && self.is_sum_of_squares(inner, 8) => {
                Some(self.powi(inner, n / 2))
            }
            _ => None,
        }
    }
}
