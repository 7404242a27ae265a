//! Branch-free elementary functions, so that loops over them vectorize. Each is accurate to a few ulps.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, PI};

/// Adding this rounds a number to the nearest integer, which is then in the low bits of the mantissa.
const ROUNDING_SHIFT: f64 = 1.5 * (1u64 << 52) as f64;
/// The rounding errors of `PI` and `LN_2`, for range reduction in extended precision.
const PI_LOW: f64 = 1.224_646_799_147_353_2e-16;
const LN_2_LOW: f64 = 2.319_046_813_846_299_6e-17;

/// The largest magnitude at which `sin` and `cos` are accurate.
pub const MAX_TRIG_ARGUMENT: f64 = 1e9;
/// The largest magnitude at which `exp`, `sinh` and `cosh` are accurate.
pub const MAX_EXP_ARGUMENT: f64 = 700.0;

const INVERSE_FACTORIALS: [f64; 22] = {
    let mut table = [1.0; 22];
    let mut factorial = 1.0;
    let mut n = 1;
    while n < table.len() {
        factorial *= n as f64;
        table[n] = 1.0 / factorial;
        n += 1;
    }
    table
};

/// `sin(r)` for `r = x - pi_multiple*pi` in `[-pi/2, pi/2]`, negated if the lowest bit of `parity` is set.
#[inline(always)]
fn sin_reduced(x: f64, pi_multiple: f64, parity: f64) -> f64 {
    let r = pi_multiple.mul_add(-PI_LOW, pi_multiple.mul_add(-PI, x));
    let negative_square = -r * r;
    let mut series = INVERSE_FACTORIALS[21];
    for k in (1..10).rev() {
        series = series.mul_add(negative_square, INVERSE_FACTORIALS[2 * k + 1]);
    }
    f64::from_bits((r * negative_square).mul_add(series, r).to_bits() ^ (parity.to_bits() << 63))
}

#[inline(always)]
pub fn sin(x: f64) -> f64 {
    let rounded = x.mul_add(FRAC_1_PI, ROUNDING_SHIFT);
    sin_reduced(x, rounded - ROUNDING_SHIFT, rounded)
}

#[inline(always)]
pub fn cos(x: f64) -> f64 {
    let rounded = x.mul_add(FRAC_1_PI, 0.5) + ROUNDING_SHIFT;
    sin_reduced(x, rounded - ROUNDING_SHIFT - 0.5, rounded)
}

/// Returns `(fraction, scale)` such that `exp(x) = (1 + fraction)*scale`, where `scale` is a power of two.
#[inline(always)]
fn decompose_exp(x: f64) -> (f64, f64) {
    let rounded = x.mul_add(LOG2_E, ROUNDING_SHIFT);
    let exponent = rounded - ROUNDING_SHIFT;
    let r = exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2, x));
    let mut series = INVERSE_FACTORIALS[13];
    for k in (2..13).rev() {
        series = series.mul_add(r, INVERSE_FACTORIALS[k]);
    }
    ((r * r).mul_add(series, r), f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52))
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (fraction, scale) = decompose_exp(x);
    fraction.mul_add(scale, scale)
}

#[inline(always)]
fn exp_m1(x: f64) -> f64 {
    let (fraction, scale) = decompose_exp(x);
    fraction.mul_add(scale, scale - 1.0)
}

#[inline(always)]
pub fn sinh(x: f64) -> f64 {
    let exp_minus_one = exp_m1(x.abs());
    (0.5 * (exp_minus_one + exp_minus_one / (exp_minus_one + 1.0))).copysign(x)
}

#[inline(always)]
pub fn cosh(x: f64) -> f64 {
    let exponential = exp(x.abs());
    0.5 * (exponential + 1.0 / exponential)
}

#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let exp_minus_one = exp_m1(2.0 * x.abs().min(20.0));
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}
