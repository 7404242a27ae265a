//! Nonlinear iterations, independent of any discretization.

mod continuation;
mod gauss_newton;
#[cfg(test)]
mod gauss_newton_tests;

pub(crate) use continuation::*;
pub(crate) use gauss_newton::*;
