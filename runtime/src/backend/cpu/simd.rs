//! A SIMD vector of eight `f64`. The interpreter and generated code both compute with it, so they agree bit for bit.

use std::ops::{Add, Div, Mul, Neg, Sub};

use pulp::bytemuck;
use raphson_dsl::Function;

use super::math;

pub(crate) const LANES: usize = 8;

/// Runs `operation` compiled for the widest SIMD that this processor supports. Only code inlined into it is affected.
#[inline(always)]
pub(crate) fn dispatch_simd<R>(operation: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(operation)
}

/// Applies `tanh` to each value.
pub(crate) fn tanh_all(mut values: Vec<f64>) -> Vec<f64> {
    dispatch_simd(
        #[inline(always)]
        || {
            for chunk in values.chunks_mut(LANES) {
                Real::load(chunk).tanh().store(chunk);
            }
        },
    );
    values
}

/// The values of one quantity at eight points.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct Real(pub [f64; LANES]);

// SAFETY: a `Real` is 64 bytes of `f64` with no padding, so every bit pattern is valid.
unsafe impl bytemuck::Zeroable for Real {}
unsafe impl bytemuck::Pod for Real {}

/// All lanes of `vectors`, in order.
pub(crate) fn flatten_lanes(vectors: &[Real]) -> &[f64] {
    bytemuck::cast_slice(vectors)
}

pub(crate) fn flatten_lanes_mut(vectors: &mut [Real]) -> &mut [f64] {
    bytemuck::cast_slice_mut(vectors)
}

impl From<f64> for Real {
    #[inline(always)]
    fn from(value: f64) -> Self {
        Self([value; LANES])
    }
}

/// A `Real` with `$value` in each lane `$i`. A closure would not always be inlined into the vectorised caller.
macro_rules! lanewise {
    ($i:ident => $value:expr) => {{
        let mut result = [0.0; LANES];
        for ($i, lane) in result.iter_mut().enumerate() {
            *lane = $value;
        }
        Real(result)
    }};
}

macro_rules! impl_binary_operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<B: Into<Real>> $operator<B> for Real {
            type Output = Real;
            #[inline(always)]
            fn $method(self, other: B) -> Real {
                let other = other.into();
                lanewise!(i => self.0[i].$method(other.0[i]))
            }
        }

        impl $operator<Real> for f64 {
            type Output = Real;
            #[inline(always)]
            fn $method(self, other: Real) -> Real {
                Real::from(self).$method(other)
            }
        }
    )*};
}
impl_binary_operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Real {
    type Output = Real;
    #[inline(always)]
    fn neg(self) -> Real {
        lanewise!(i => -self.0[i])
    }
}

/// A `fast` function uses [`math`] if every lane is within its range. All other cases use the standard library.
macro_rules! define_math_methods {
    (fast: $($fast:ident $range:expr),*; unary: $($unary:ident),*; binary: $($binary:ident),*) => {
        $(#[inline(always)]
        pub fn $fast(self) -> Self {
            let mut in_range = true;
            for lane in self.0 {
                in_range &= lane.abs() <= $range;
            }
            if in_range { lanewise!(i => math::$fast(self.0[i])) } else { lanewise!(i => self.0[i].$fast()) }
        })*
        $(#[inline(always)]
        pub fn $unary(self) -> Self {
            lanewise!(i => self.0[i].$unary())
        })*
        $(#[inline(always)]
        pub fn $binary(self, other: Self) -> Self {
            lanewise!(i => self.0[i].$binary(other.0[i]))
        })*
    };
}

impl Real {
    define_math_methods! {
        fast: sin math::MAX_TRIG_ARGUMENT, cos math::MAX_TRIG_ARGUMENT, exp math::MAX_EXP_ARGUMENT,
            sinh math::MAX_EXP_ARGUMENT, cosh math::MAX_EXP_ARGUMENT, tanh f64::MAX;
        unary: asin, acos, atan, ln, sqrt, abs;
        binary: powf, atan2, min, max
    }

    /// `self*factor + addend`, with one rounding.
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        lanewise!(i => self.0[i].mul_add(factor.0[i], addend.0[i]))
    }

    #[inline(always)]
    pub fn tan(self) -> Self {
        self.sin() / self.cos()
    }

    #[inline(always)]
    pub fn powi(self, exponent: i32) -> Self {
        let mut result = Self::from(1.0);
        let mut square = self;
        let mut exponent_bits = exponent.unsigned_abs();
        while exponent_bits > 0 {
            if exponent_bits & 1 == 1 {
                result = result * square;
            }
            square = square * square;
            exponent_bits >>= 1;
        }
        if exponent < 0 { 1.0 / result } else { result }
    }

    /// Loads up to `LANES` values. Missing lanes repeat the first value, so that they pass the same range checks.
    #[inline(always)]
    pub(super) fn load(values: &[f64]) -> Self {
        match values.first_chunk() {
            Some(lanes) => Self(*lanes),
            None => lanewise!(i => *values.get(i).unwrap_or(&values[0])),
        }
    }

    /// Stores as many lanes as `values` has room for.
    #[inline(always)]
    pub(super) fn store(self, values: &mut [f64]) {
        match values.first_chunk_mut() {
            Some(lanes) => *lanes = self.0,
            None => values.copy_from_slice(&self.0[..values.len()]),
        }
    }
}

#[inline(always)]
pub fn less(a: Real, b: Real) -> Real {
    lanewise!(i => f64::from(a.0[i] < b.0[i]))
}

#[inline(always)]
pub fn less_eq(a: Real, b: Real) -> Real {
    lanewise!(i => f64::from(a.0[i] <= b.0[i]))
}

#[inline(always)]
pub fn select(condition: Real, a: Real, b: Real) -> Real {
    lanewise!(i => if condition.0[i] != 0.0 { a.0[i] } else { b.0[i] })
}

#[inline(always)]
pub fn sech(x: Real) -> Real {
    1.0 / x.cosh()
}

#[inline(always)]
pub fn sign(x: Real) -> Real {
    lanewise!(i => Function::Sign.apply(x.0[i]))
}

#[inline(always)]
pub fn erf(x: Real) -> Real {
    lanewise!(i => Function::Erf.apply(x.0[i]))
}
