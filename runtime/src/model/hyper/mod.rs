//! Models that give each task a separate network.

mod adaptation;
mod adapter;
mod delta;
mod embedding;
mod loss;
mod tiles;

pub(crate) use adaptation::{Adaptation, create_optimiser};
pub(crate) use adapter::{Adapter, DEFAULT_ADAPT_STEP_COUNT, solve_with_layers};
pub(crate) use delta::{DeltaForm, draw_random_layers};
pub(crate) use embedding::Embedding;
pub(crate) use loss::{LossAndGradient, POINT_SET_COUNT, PhysicsLoss, evaluate_in_batches, get_training_dtype};
