//! Interval arithmetic on tapes: bounds on a function over a whole cell, so that no feature hides between samples.

use std::f64::consts::{FRAC_PI_2, PI, TAU};

use crate::{Function, Inputs, MAX_AXES, Op, Tape, Var};

/// A closed interval. Its ends are not rounded outwards, so it may miss values within rounding of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub const ENTIRE: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY };

    /// The smallest interval that holds `values`. With a NaN among them, nothing is known.
    pub fn hull<const N: usize>(values: [f64; N]) -> Self {
        if values.iter().any(|value| value.is_nan()) {
            return Self::ENTIRE;
        }
        Self {
            low: values.into_iter().fold(f64::INFINITY, f64::min),
            high: values.into_iter().fold(f64::NEG_INFINITY, f64::max),
        }
    }

    /// The smallest interval that holds the finite ones among `values`. With none, nothing is known.
    pub fn hull_of_finite(values: impl IntoIterator<Item = f64>) -> Self {
        let points = values.into_iter().filter(|value| value.is_finite()).map(|value| Self { low: value, high: value });
        points.reduce(Self::union).unwrap_or(Self::ENTIRE)
    }

    pub fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    pub fn scale(self, factor: f64) -> Self {
        self.map_monotonic(|value| factor * value)
    }

    pub fn width(self) -> f64 {
        self.high - self.low
    }

    /// Whether it holds numbers of both signs.
    pub fn straddles_zero(self) -> bool {
        self.low < 0.0 && self.high > 0.0
    }

    pub fn abs(self) -> Self {
        let ends = Self::hull([self.low.abs(), self.high.abs()]);
        if self.straddles_zero() { Self { low: 0.0, ..ends } } else { ends }
    }

    fn map_monotonic(self, function: impl Fn(f64) -> f64) -> Self {
        Self::hull([function(self.low), function(self.high)])
    }

    fn clamp(self, low: f64, high: f64) -> Self {
        self.map_monotonic(|value| value.clamp(low, high))
    }

    /// For a function that is monotonic in each argument while the other is fixed.
    fn map_corners(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Self {
        Self::hull([
            function(self.low, other.low),
            function(self.low, other.high),
            function(self.high, other.low),
            function(self.high, other.high),
        ])
    }

    /// Whether it holds `offset + k*period` for some integer `k`.
    fn contains_periodic(self, offset: f64, period: f64) -> bool {
        ((self.low - offset) / period).ceil() <= (self.high - offset) / period
    }

    /// For a sine wave with a maximum at `peak`.
    fn map_wave(self, function: fn(f64) -> f64, peak: f64) -> Self {
        let ends = self.map_monotonic(function);
        Self {
            low: if self.contains_periodic(peak + PI, TAU) { -1.0 } else { ends.low },
            high: if self.contains_periodic(peak, TAU) { 1.0 } else { ends.high },
        }
    }
}

impl Tape {
    /// Bounds on each output, given bounds on the variables.
    pub fn compute_bounds(&self, variable_bounds: impl Fn(Var) -> Interval, inputs: &dyn Inputs) -> Vec<Interval> {
        let mut bounds: Vec<Interval> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let mut operands = [Interval::ENTIRE; MAX_AXES];
            for (operand, index) in operands.iter_mut().zip(step.args()) {
                *operand = bounds[index];
            }
            bounds.push(match step.op {
                Op::Var(var) => variable_bounds(var),
                Op::Input(call) => inputs.compute_bounds(call, operands[0]),
                op => bound_op(op, operands),
            });
        }
        self.outputs.iter().map(|&output| bounds[output]).collect()
    }
}

fn bound_op(op: Op, [a, b, c, _]: [Interval; MAX_AXES]) -> Interval {
    let binary = |first: f64, second: f64| op.apply([first, second, 0.0, 0.0]).unwrap_or(f64::NAN);
    let unary = |value: f64| binary(value, 0.0);
    let holds_zero = |interval: Interval| interval.low <= 0.0 && interval.high >= 0.0;
    match op {
        Op::Const(_) | Op::Pi => Interval::hull([unary(0.0)]),
        Op::Var(_) | Op::Input(_) | Op::Integral | Op::Jump => Interval::ENTIRE,
        Op::Neg => a.map_monotonic(unary),
        Op::Div if holds_zero(b) => Interval::ENTIRE,
        Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Min | Op::Max | Op::Less | Op::LessEq => a.map_corners(b, binary),
        Op::Powi(exponent) if exponent % 2 == 0 => a.abs().map_monotonic(unary),
        Op::Powi(exponent) if exponent < 0 && holds_zero(a) => Interval::ENTIRE,
        Op::Powi(_) => a.map_monotonic(unary),
        Op::Pow => a.clamp(0.0, f64::INFINITY).map_corners(b, binary),
        // The cell may touch the branch cut.
        Op::Atan2 if holds_zero(a) && b.low <= 0.0 => Interval { low: -PI, high: PI },
        Op::Atan2 => a.map_corners(b, binary),
        Op::Select if !holds_zero(a) => b,
        Op::Select if a.width() == 0.0 => c,
        Op::Select => Interval::hull([b.low, b.high, c.low, c.high]),
        Op::Function(function) => match function {
            Function::Sin => a.map_wave(f64::sin, FRAC_PI_2),
            Function::Cos => a.map_wave(f64::cos, 0.0),
            Function::Tan if a.contains_periodic(FRAC_PI_2, PI) => Interval::ENTIRE,
            Function::Asin | Function::Acos => a.clamp(-1.0, 1.0).map_monotonic(unary),
            Function::Ln | Function::Sqrt => a.clamp(0.0, f64::INFINITY).map_monotonic(unary),
            Function::Abs | Function::Cosh | Function::Sech => a.abs().map_monotonic(unary),
            Function::Tan
            | Function::Atan
            | Function::Sinh
            | Function::Tanh
            | Function::Exp
            | Function::Sign
            | Function::Erf => a.map_monotonic(unary),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quasi_random;

    #[test]
    fn every_operation_stays_within_its_bounds() {
        let binary = [Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Min, Op::Max, Op::Less, Op::LessEq, Op::Pow, Op::Atan2];
        let powers = [-3, -2, 2, 3].map(Op::Powi);
        for op in binary.into_iter().chain(powers).chain([Op::Neg]).chain(Function::ALL.map(Op::Function)) {
            for trial in 0..300 {
                let [start, length, other_start, other_length] = quasi_random(trial);
                let first = Interval::hull([8.0 * start - 4.0, 8.0 * start - 4.0 + 5.0 * length * length]);
                let second = Interval::hull([4.0 * other_start - 2.0, 4.0 * other_start - 2.0 + other_length]);
                let bounds = bound_op(op, [first, second, second, second]);
                for [s, t, ..] in (0..30).map(quasi_random) {
                    let operands = [first.low + s * first.width(), second.low + t * second.width(), 0.0, 0.0];
                    let value = op.apply(operands).unwrap();
                    assert!(value.is_nan() || (bounds.low..=bounds.high).contains(&value), "{op:?} of {operands:?}");
                }
            }
        }
    }
}
