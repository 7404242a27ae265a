//! Support for the code that the macros generate. Not a stable API.

pub use crate::backend::{Generated, Input, Job, Real, erf, less, less_eq, run, sech, select, sign};

use crate::operator::{Evaluate, Operator};
use crate::problem::{Origin, Pde, Problem, Task};

pub fn problem(program: &[u8], kernels: &[Generated], source: &str, name: &str, directory: &str) -> Problem {
    let origin =
        Origin { source: source.to_owned(), name: name.to_owned(), directory: directory.into(), aliases: Vec::new() };
    Problem::from_generated(raphson_dsl::Program::from_bytes(program), kernels, origin)
}

pub fn task(problem: &Problem, params: &[f64]) -> Task {
    Task { params: params.to_vec(), ..problem.task() }
}

pub fn operator<const C: usize, const P: usize, const J: usize, const E: usize>(
    coordinates: [&'static str; C],
    params: [&'static str; P],
    jet: [&'static str; J],
    evaluate: Evaluate<C, P, J, E>,
) -> Operator<C, P, J, E> {
    Operator { coordinates, params, jet, evaluate }
}
