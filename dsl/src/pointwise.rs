//! Tapes from plain Rust arithmetic, for the runtime's own work at each point.
//!
//! Written once as a closure over [`Value`]s, such work runs on any device that runs tapes.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::expr::{Graph, Id};
use crate::{Function, Op, Tape, Var};

thread_local! {
    /// The tape being traced. Keeping it here lets values be plain numbers that mix with `f64`.
    static GRAPH: RefCell<Graph> = RefCell::new(Graph::new(None));
}

/// A number at one point. It means something only within the call of [`trace`] that made it.
#[derive(Clone, Copy, Default)]
pub struct Value(Id);

/// The tape of `function`, whose argument `k` becomes `Var::Param(k)`.
pub fn trace(arguments: usize, function: impl FnOnce(&[Value]) -> Vec<Value>) -> Tape {
    let argument = |index| Value(GRAPH.with_borrow_mut(|graph| graph.var(Var::Param(index))));
    let outputs = function(&(0..arguments).map(argument).collect::<Vec<_>>());
    let outputs: Vec<_> = outputs.into_iter().map(|value| value.0).collect();
    Tape::lower(&mut GRAPH.replace(Graph::new(None)), &outputs)
}

fn apply<const N: usize>(op: Op, operands: [Value; N]) -> Value {
    Value(GRAPH.with_borrow_mut(|graph| graph.apply(op, &operands.map(|value| value.0))))
}

impl Value {
    pub fn abs(self) -> Self {
        apply(Op::Function(Function::Abs), [self])
    }

    pub fn sqrt(self) -> Self {
        apply(Op::Function(Function::Sqrt), [self])
    }

    pub fn max(self, other: impl Into<Self>) -> Self {
        apply(Op::Max, [self, other.into()])
    }

    /// `then` where this is not zero, and else `otherwise`. A NaN in the other does not leak.
    pub fn select(self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        apply(Op::Select, [self, then.into(), otherwise.into()])
    }

    /// One or zero.
    pub fn is_finite(self) -> Self {
        apply(Op::LessEq, [self.abs(), f64::MAX.into()])
    }

    pub fn finite_or_zero(self) -> Self {
        self.is_finite().select(self, 0.0)
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self(GRAPH.with_borrow_mut(|graph| graph.constant(number)))
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<B: Into<Value>> $operator<B> for Value {
            type Output = Value;

            fn $method(self, other: B) -> Value {
                apply(Op::$operator, [self, other.into()])
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Value {
    type Output = Value;

    fn neg(self) -> Value {
        apply(Op::Neg, [self])
    }
}

impl std::iter::Sum for Value {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), Add::add)
    }
}
