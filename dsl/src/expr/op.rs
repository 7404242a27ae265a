//! The operations of expressions and tapes, and what they mean on plain numbers.

use serde::{Deserialize, Serialize};

/// Three space coordinates and time.
pub const MAX_AXES: usize = 4;

/// Coordinates in the domain's order, padded with zeros.
pub type Point = [f64; MAX_AXES];

/// How many times a function is differentiated along each axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MultiIndex(pub [u8; MAX_AXES]);

impl MultiIndex {
    pub const NONE: Self = Self([0; MAX_AXES]);

    pub fn along(axis: usize, order: u8) -> Self {
        let mut orders = Self::NONE;
        orders.0[axis] = order;
        orders
    }

    pub fn raised(mut self, axis: usize) -> Self {
        self.0[axis] = self.0[axis].saturating_add(1);
        self
    }

    pub fn total(self) -> usize {
        self.0.iter().map(|&order| usize::from(order)).sum()
    }

    /// Each axis, as often as it is differentiated along.
    pub fn steps(self) -> impl Iterator<Item = usize> {
        (0..MAX_AXES).flat_map(move |axis| std::iter::repeat_n(axis, self.0[axis].into()))
    }
}

/// The side of an interface from which a field is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Side {
    /// Not at an interface.
    Here,
    Upper,
    Lower,
}

/// A quantity that Newton's method solves for. A Jacobian row has one entry per state variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum StateVariable {
    /// A derivative of a real field.
    Jet {
        component: usize,
        orders: MultiIndex,
        side: Side,
    },
    Unknown(usize),
    Integral(usize),
}

impl StateVariable {
    pub fn value(component: usize) -> Self {
        Self::Jet { component, orders: MultiIndex::NONE, side: Side::Here }
    }
}

/// An input of a tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Var {
    Coordinate(usize),
    Normal(usize),
    Param(usize),
    State(StateVariable),
}

/// A function of one real number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Function {
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Sech,
    Exp,
    Ln,
    Sqrt,
    Abs,
    Sign,
    Erf,
}

impl Function {
    pub const ALL: [Self; 16] = {
        use Function::*;
        [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Sech, Exp, Ln, Sqrt, Abs, Sign, Erf]
    };

    pub fn name(self) -> &'static str {
        [
            "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "sech", "exp", "ln", "sqrt", "abs",
            "sign", "erf",
        ][self as usize]
    }

    #[inline]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tan => x.tan(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Tanh => x.tanh(),
            Self::Sech => x.cosh().recip(),
            Self::Exp => x.exp(),
            Self::Ln => x.ln(),
            Self::Sqrt => x.sqrt(),
            Self::Abs => x.abs(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Erf => libm::erf(x),
        }
    }
}

/// A derivative of one of the problem's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InputCall {
    pub input: usize,
    pub orders: MultiIndex,
    pub arity: usize,
}

/// One operation. Booleans are represented as 1 and 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// The bits of an `f64`.
    Const(u64),
    Pi,
    Var(Var),
    Neg,
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Powi(i32),
    Atan2,
    Min,
    Max,
    Less,
    LessEq,
    /// The second operand where the first is true, else the third. A NaN in the other does not leak.
    Select,
    Function(Function),
    Input(InputCall),
    /// The integral over space. Becomes a state variable before any tape is made.
    Integral,
    /// The jump across a split. Becomes a difference before any tape is made.
    Jump,
}

impl Op {
    pub fn constant(value: f64) -> Self {
        Self::Const(value.to_bits())
    }

    pub fn arity(self) -> usize {
        match self {
            Self::Const(_) | Self::Pi | Self::Var(_) => 0,
            Self::Neg | Self::Powi(_) | Self::Function(_) | Self::Integral | Self::Jump => 1,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Pow | Self::Atan2 => 2,
            Self::Min | Self::Max | Self::Less | Self::LessEq => 2,
            Self::Select => 3,
            Self::Input(call) => call.arity,
        }
    }

    /// The result, unless it needs more than the operands.
    #[inline]
    pub fn apply(self, [a, b, c, _]: Point) -> Option<f64> {
        Some(match self {
            Self::Const(bits) => f64::from_bits(bits),
            Self::Pi => std::f64::consts::PI,
            Self::Neg => -a,
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::Powi(n) => a.powi(n),
            Self::Atan2 => a.atan2(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Less => f64::from(a < b),
            Self::LessEq => f64::from(a <= b),
            Self::Select if a != 0.0 => b,
            Self::Select => c,
            Self::Function(function) => function.apply(a),
            Self::Var(_) | Self::Input(_) | Self::Integral | Self::Jump => return None,
        })
    }

    /// Whether the result jumps as its operands move.
    pub(crate) fn is_switch(self) -> bool {
        matches!(self, Self::Less | Self::LessEq | Self::Function(Function::Sign))
    }
}
