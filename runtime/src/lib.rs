//! Solves nonlinear PDEs as they are written on paper, and learns whole families of them.
//!
//! ```
//! raphson::pde! {
//!     pub struct Burgers;
//!     domain x in [-1, 1], t in [0, 1];
//!     field u;
//!     param g = 0.01 in [0.001, 0.05];
//!     u_t + u*u_x - g*u_xx = 0;
//!     u = -sin(pi*x) at t = 0;
//!     periodic x;
//! }
//!
//! let solution = raphson::solve(&Burgers { g: 0.02 })?;
//! let u = solution.value("u", &[0.5, 0.3])?;
//! assert!(solution.error_estimate() < 1e-6 && u < 0.0);
//! # Ok::<(), raphson::Error>(())
//! ```
//!
//! [`Problem::parse`] does at run time what the macro does at build time. [`train`] learns a family, and its
//! [`Model`] then solves any member of it in milliseconds.

// The macros name this crate, and its own tests use them.
#[cfg(test)]
extern crate self as raphson;

mod assembly;
mod backend;
mod comm;
mod error;
mod export;
mod fs;
#[doc(hidden)]
pub mod generated;
mod linalg;
mod memory;
mod mesh;
mod metrics;
mod model;
mod monitor;
mod nn;
mod nonlinear;
mod operator;
mod plot;
mod problem;
mod random;
mod reference;
mod solver;
mod space;
mod sweep;
mod table;
mod train;

pub use backend::Device;
#[cfg(feature = "mpi")]
pub use comm::Mpi;
pub use comm::Ranks;
pub use error::{Error, Result};
pub use export::{Export, OutputRow, OutputTable, Results, TableColumn, TableWriter};
pub use fs::{AtomicFile, remove_temporary_files};
pub use model::{Batch, BatchOptions, BatchSolver, Method, Model, Predictor};
pub use monitor::{CancellationToken, Progress, Stage};
pub use nalgebra;
pub use operator::Operator;
pub use plot::Plot;
pub use problem::{Pde, Points, Problem, Task, TaskList};
pub use raphson_dsl::{Linearisation, Notation};
/// Compiles a `.pde` file at build time: `include_pde!(pub struct Cavity, "cavity.pde");`.
///
/// The path is relative to the crate's `Cargo.toml`. The struct is as [`pde!`] makes it.
pub use raphson_macros::include_pde;
/// Compiles a problem at build time, to Rust that computes its residuals and Newton rows.
///
/// After a first line `pub struct Name;` it defines that struct, with one `f64` field per param. The struct implements
/// [`Pde`], and its `Default` holds the params' defaults. Statements end in `;`.
///
/// With equations alone it is an expression: an [`Operator`].
pub use raphson_macros::pde;
pub use reference::{Deviation, Reference};
pub use solver::{Quantities, Solution, SolveOptions, solve, solve_all, solve_with};
pub use sweep::shared_sweep;
pub use train::{Family, Record, Scores, StopReason, TrainOptions, Training, evaluate, train, train_with};
