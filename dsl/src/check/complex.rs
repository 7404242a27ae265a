//! Complex arithmetic as pairs of real expressions. With no imaginary part it builds just the real one.

use crate::expr::{Graph, Id, ONE, ZERO};
use crate::{Function, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Complex {
    pub re: Id,
    pub im: Id,
}

impl From<Id> for Complex {
    fn from(re: Id) -> Self {
        Self { re, im: ZERO }
    }
}

impl Complex {
    /// Applies a linear operation to both parts.
    pub fn each(self, mut transform: impl FnMut(Id) -> Id) -> Self {
        Self { re: transform(self.re), im: transform(self.im) }
    }

    /// Applies `op` to the real parts and to the imaginary parts, after any `first` operands.
    pub fn pairwise(self, g: &mut Graph, op: Op, first: &[Id], other: Self) -> Self {
        let mut apply = |a, b| g.apply(op, &[first, &[a, b]].concat());
        Self { re: apply(self.re, other.re), im: apply(self.im, other.im) }
    }

    pub fn conj(self, g: &mut Graph) -> Self {
        Self { re: self.re, im: g.neg(self.im) }
    }

    pub fn mul(self, g: &mut Graph, other: Self) -> Self {
        if self.im == ZERO {
            return other.each(|part| g.mul(self.re, part));
        }
        let minus_im = g.neg(self.im);
        Self {
            re: g.inner_product(&[self.re, minus_im], &[other.re, other.im]),
            im: g.inner_product(&[self.re, self.im], &[other.im, other.re]),
        }
    }

    pub fn div(self, g: &mut Graph, other: Self) -> Self {
        if other.im == ZERO {
            return Self {
                re: g.div(self.re, other.re),
                im: if self.im == ZERO { ZERO } else { g.div(self.im, other.re) },
            };
        }
        let (conjugate, norm) = (other.conj(g), g.sum_of_squares(other.re, other.im));
        self.mul(g, conjugate).each(|part| g.div(part, norm))
    }

    pub fn abs(self, g: &mut Graph) -> Id {
        if self.im == ZERO {
            return g.call(Function::Abs, self.re);
        }
        let square = g.sum_of_squares(self.re, self.im);
        g.call(Function::Sqrt, square)
    }

    pub fn pow(self, g: &mut Graph, exponent: Self) -> Self {
        if self.im == ZERO && exponent.im == ZERO {
            return g.apply(Op::Pow, &[self.re, exponent.re]).into();
        }
        match g.value(exponent.re).filter(|n| exponent.im == ZERO && n.fract() == 0.0 && n.abs() <= 64.0) {
            Some(n) => {
                let product = (0..n.abs() as usize).fold(Self::from(ONE), |product, _| product.mul(g, self));
                if n < 0.0 { Self::from(ONE).div(g, product) } else { product }
            }
            None => self.ln(g).mul(g, exponent).exp(g),
        }
    }

    fn ln(self, g: &mut Graph) -> Self {
        let modulus = self.abs(g);
        Self { re: g.call(Function::Ln, modulus), im: g.apply(Op::Atan2, &[self.im, self.re]) }
    }

    fn exp(self, g: &mut Graph) -> Self {
        self.products(g, [Function::Exp, Function::Cos], [Function::Exp, Function::Sin])
    }

    /// `f(re)*g(im) + i*h(re)*k(im)`, the form of the exponential and its relatives.
    fn products(self, g: &mut Graph, re: [Function; 2], im: [Function; 2]) -> Self {
        let [re, im] = [re, im].map(|[of_re, of_im]| {
            let factors = [g.call(of_re, self.re), g.call(of_im, self.im)];
            g.apply(Op::Mul, &factors)
        });
        Self { re, im }
    }

    /// `None` for a function that takes only real numbers.
    pub fn call(self, g: &mut Graph, function: Function) -> Option<Self> {
        use Function::*;
        let ratio = |g: &mut Graph, numerator, denominator| {
            let (numerator, denominator) = (self.call(g, numerator)?, self.call(g, denominator)?);
            Some(numerator.div(g, denominator))
        };
        Some(match function {
            _ if self.im == ZERO => g.call(function, self.re).into(),
            Exp => self.exp(g),
            Sin => self.products(g, [Sin, Cosh], [Cos, Sinh]),
            Cos => self.products(g, [Cos, Cosh], [Sin, Sinh]).conj(g),
            Sinh => self.products(g, [Sinh, Cos], [Cosh, Sin]),
            Cosh => self.products(g, [Cosh, Cos], [Sinh, Sin]),
            Tan => ratio(g, Sin, Cos)?,
            Tanh => ratio(g, Sinh, Cosh)?,
            Sech => {
                let cosh = self.call(g, Cosh)?;
                Self::from(ONE).div(g, cosh)
            }
            Ln => self.ln(g),
            Sqrt => self.ln(g).each(|part| g.scale(0.5, part)).exp(g),
            Abs => self.abs(g).into(),
            Asin | Acos | Atan | Sign | Erf => return None,
        })
    }
}
