//! Training and scoring of models.
//!
//! `driver` selects `reduced`, or else `pinet` or `hyper` for the loop in `run`. The trainers share the other
//! modules and do not import each other.

mod break_even;
mod checkpoint;
mod dataset;
mod driver;
mod evaluate;
mod examples;
mod family;
mod forcing;
mod hyper;
mod initial_weights;
mod labels;
mod layout;
mod mesh_design;
mod pinet;
mod reduced;
mod reference;
mod run;
mod singularities;
mod validation;

pub use driver::{train, train_with};
pub use evaluate::{Scores, evaluate};
pub use family::Family;
pub use run::{Record, StopReason, TrainOptions, Training};
