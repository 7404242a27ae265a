//! Solves one task with no model, and estimates its error.

mod checked;
mod diagnoses;
mod expression;
mod fit;
mod galerkin;
mod gradient;
mod hidden_features;
mod least_squares;
mod levels;
mod outputs;
mod poles;
mod quantities;
mod route;
mod solution;
mod symbol;
mod table_ranges;
mod waves;

pub(crate) use checked::check_prediction;
pub(crate) use outputs::OutputValues;
pub use quantities::Quantities;
pub(crate) use route::solve_task;
pub use solution::{Solution, SolveOptions, solve, solve_all, solve_with};
