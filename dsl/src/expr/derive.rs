//! Derivatives along coordinates, and Newton rows. Both use one chain rule and differ only at the leaves.

use std::rc::Rc;

use super::{Function, Graph, Id, InputCall, MAX_AXES, MultiIndex, ONE, Op, StateVariable, Uses, Var, ZERO};

/// The nonzero partial derivatives of an expression, sorted by variable.
pub(crate) type Gradient = Rc<[(StateVariable, Id)]>;

impl Graph {
    /// The total derivative along `axis`: a field's jet moves up one order.
    pub fn derivative(&mut self, root: Id, axis: usize) -> Id {
        let cached = |graph: &Self, id| graph.derivatives[axis].get(&id).copied();
        for id in
            self.walk(&[root], |graph, id| graph.uses(id).contains(Uses::axis(axis)) && cached(graph, id).is_none())
        {
            let node = self.node(id);
            let derivative = match node.op {
                Op::Var(Var::State(StateVariable::Jet { component, orders, side })) => {
                    self.var(Var::State(StateVariable::Jet { component, orders: orders.raised(axis), side }))
                }
                Op::Var(_) => ONE,
                _ => self.chain(id, node.args.map(|arg| cached(self, arg).unwrap_or(ZERO))),
            };
            let switch = match node.op {
                Op::Select => node.args[0],
                Op::Function(Function::Sign) => id,
                Op::Div => self.sign_in_quotient(node.args[0], node.args[1]),
                _ => ZERO,
            };
            if self.uses(switch).contains(Uses::axis(axis)) {
                self.crossings.push((switch, axis));
            }
            self.derivatives[axis].insert(id, derivative);
        }
        cached(self, root).unwrap_or(ZERO)
    }

    /// The `sign(e)` that is hidden in `e/abs(e)` or `abs(e)/e`, or else zero.
    fn sign_in_quotient(&mut self, numerator: Id, denominator: Id) -> Id {
        let factors = |id: Id| if self.node(id).op == Op::Mul { self.node(id).args().to_vec() } else { vec![id] };
        let inside = |id: Id| (self.node(id).op == Op::Function(Function::Abs)).then(|| self.node(id).args[0]);
        let cancelled =
            factors(numerator).into_iter().filter_map(inside).filter(|inner| factors(denominator).contains(inner));
        let hidden = factors(denominator).into_iter().filter_map(inside).chain(cancelled).next();
        hidden.map_or(ZERO, |inner| self.call(Function::Sign, inner))
    }

    /// For each derivative that was taken, and for its negative: the operands and axes that give it, latest first.
    pub fn find_antiderivatives(&mut self) -> rustc_hash::FxHashMap<Id, Vec<(Id, usize)>> {
        let mut taken = Vec::new();
        for (axis, derivatives) in self.derivatives.iter().enumerate() {
            taken.extend(derivatives.iter().map(|(&operand, &derivative)| (operand, axis, derivative)));
        }
        taken.retain(|&(operand, _, _)| self.uses(operand).contains(Uses::FIELD));
        taken.sort_unstable_by(|a, b| b.cmp(a));
        let mut antiderivatives = rustc_hash::FxHashMap::<Id, Vec<_>>::default();
        for (operand, axis, derivative) in taken {
            antiderivatives.entry(derivative).or_default().push((operand, axis));
            // A sum absorbs the sign of its terms.
            if let (Op::Neg, &[magnitude]) = (self.node(derivative).op, self.node(derivative).args()) {
                antiderivatives.entry(magnitude).or_default().push((self.neg(operand), axis));
            }
        }
        antiderivatives
    }

    pub fn partial(&mut self, root: Id, orders: MultiIndex) -> Id {
        orders.steps().fold(root, |id, axis| self.derivative(id, axis))
    }

    /// The partial derivative of each root with respect to `variable`, with all other variables held fixed.
    pub fn differentiate_by_variable(&mut self, roots: &[Id], variable: Var) -> Vec<Id> {
        let mut derivatives = rustc_hash::FxHashMap::from_iter([(self.var(variable), ONE)]);
        for id in self.walk(roots, |graph, id| graph.value(id).is_none()) {
            let operands = self.node(id).args.map(|arg| derivatives.get(&arg).copied().unwrap_or(ZERO));
            if operands != [ZERO; MAX_AXES] {
                derivatives.insert(id, self.chain(id, operands));
            }
        }
        roots.iter().map(|root| derivatives.get(root).copied().unwrap_or(ZERO)).collect()
    }

    /// The Jacobian row of a residual: its partial derivative with respect to each state variable.
    pub fn gradient(&mut self, root: Id) -> Gradient {
        let mut cache = std::mem::take(&mut self.gradients);
        let row = self.linearise(root, &mut cache, Self::chain);
        self.gradients = cache;
        row
    }

    /// Propagates one partial derivative per variable up from the leaves, by `rule`.
    pub(super) fn linearise(
        &mut self,
        root: Id,
        cache: &mut rustc_hash::FxHashMap<Id, Gradient>,
        mut rule: impl FnMut(&mut Self, Id, [Id; MAX_AXES]) -> Id,
    ) -> Gradient {
        for id in self.walk(&[root], |graph, id| graph.uses(id).intersects(Uses::SOLUTION) && !cache.contains_key(&id))
        {
            let node = self.node(id);
            let mut partials = Vec::new();
            for (position, arg) in node.args().iter().enumerate() {
                partials.extend(
                    cache.get(arg).into_iter().flat_map(|row| row.iter()).map(|&(variable, d)| (variable, position, d)),
                );
            }
            self.add_work(partials.len());
            if self.exceeds_work_limit() {
                break;
            }
            partials.sort();
            let mut row = Vec::new();
            for same_variable in partials.chunk_by(|a, b| a.0 == b.0) {
                let mut d = [ZERO; MAX_AXES];
                same_variable.iter().for_each(|&(_, position, derivative)| d[position] = derivative);
                row.push((same_variable[0].0, rule(self, id, d)));
            }
            if let Op::Var(Var::State(variable)) = node.op {
                row.push((variable, ONE));
            }
            cache.insert(id, row.into_iter().filter(|&(_, derivative)| derivative != ZERO).collect());
        }
        cache.get(&root).cloned().unwrap_or_default()
    }

    /// The derivative of node `id`, given those of its operands.
    pub(super) fn chain(&mut self, id: Id, d: [Id; MAX_AXES]) -> Id {
        let node = self.node(id);
        let ([a, b, ..], [da, db, dc, _]) = (node.args, d);
        match node.op {
            Op::Const(_) | Op::Pi | Op::Var(_) | Op::Less | Op::LessEq => ZERO,
            Op::Neg | Op::Add | Op::Sub | Op::Integral | Op::Jump => self.apply(node.op, &d[..node.op.arity()]),
            Op::Mul => {
                let terms = [self.mul(da, b), self.mul(a, db)];
                self.apply(Op::Add, &terms)
            }
            Op::Div => {
                let shift = self.mul(id, db);
                let numerator = self.sub(da, shift);
                self.div(numerator, b)
            }
            Op::Powi(n) => {
                let lower = self.powi(a, n - 1);
                let derivative = self.scale(n.into(), lower);
                self.mul(derivative, da)
            }
            Op::Pow => {
                let exponent = self.sub(b, ONE);
                let (lower, log) = (self.apply(Op::Pow, &[a, exponent]), self.call(Function::Ln, a));
                let partials = [self.mul(b, lower), self.mul(id, log)];
                self.inner_product(&partials, &d)
            }
            Op::Atan2 => {
                let partials = [b, self.neg(a)];
                let (numerator, denominator) = (self.inner_product(&partials, &d), self.sum_of_squares(a, b));
                self.div(numerator, denominator)
            }
            Op::Min | Op::Max => {
                let selects_first = self.apply(Op::LessEq, &if node.op == Op::Min { [a, b] } else { [b, a] });
                self.apply(Op::Select, &[selects_first, da, db])
            }
            Op::Select => self.apply(Op::Select, &[a, db, dc]),
            Op::Function(function) => self.function_rule(function, id, a, da),
            Op::Input(call) => {
                let raised = |k| Op::Input(InputCall { orders: call.orders.raised(k), ..call });
                let partials: Vec<_> = (0..call.arity).map(|k| self.apply(raised(k), node.args())).collect();
                self.inner_product(&partials, &d)
            }
        }
    }

    pub fn inner_product(&mut self, left: &[Id], right: &[Id]) -> Id {
        left.iter().zip(right).fold(ZERO, |sum, (&a, &b)| {
            let term = self.mul(a, b);
            self.add(sum, term)
        })
    }

    /// The derivative of `y = function(x)`, in forms that stay finite wherever `y` is smooth.
    fn function_rule(&mut self, function: Function, y: Id, x: Id, dx: Id) -> Id {
        let one_and_square = |graph: &mut Self, op, id| {
            let square = graph.powi(id, 2);
            graph.apply(op, &[ONE, square])
        };
        let (op, factor) = match function {
            Function::Sin => (Op::Mul, self.call(Function::Cos, x)),
            Function::Cos => (Op::Mul, self.call(Function::Sin, x)),
            Function::Tan => (Op::Mul, one_and_square(self, Op::Add, y)),
            Function::Asin | Function::Acos => {
                let radicand = one_and_square(self, Op::Sub, x);
                (Op::Div, self.call(Function::Sqrt, radicand))
            }
            Function::Atan => (Op::Div, one_and_square(self, Op::Add, x)),
            Function::Sinh => (Op::Mul, self.call(Function::Cosh, x)),
            Function::Cosh => (Op::Mul, self.call(Function::Sinh, x)),
            Function::Tanh => (Op::Mul, one_and_square(self, Op::Sub, y)),
            Function::Sech => {
                let tanh = self.call(Function::Tanh, x);
                (Op::Mul, self.mul(y, tanh))
            }
            Function::Exp => (Op::Mul, y),
            Function::Ln => (Op::Div, x),
            Function::Sqrt => (Op::Div, self.scale(2.0, y)),
            Function::Abs => (Op::Mul, self.call(Function::Sign, x)),
            Function::Sign => (Op::Mul, ZERO),
            Function::Erf => {
                let square = self.powi(x, 2);
                let exponent = self.neg(square);
                let gaussian = self.call(Function::Exp, exponent);
                (Op::Mul, self.scale(std::f64::consts::FRAC_2_SQRT_PI, gaussian))
            }
        };
        let derivative = if op == Op::Mul { self.mul(factor, dx) } else { self.div(dx, factor) };
        if matches!(function, Function::Cos | Function::Acos | Function::Sech) {
            self.neg(derivative)
        } else {
            derivative
        }
    }
}
