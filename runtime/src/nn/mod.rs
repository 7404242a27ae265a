//! Networks on device tensors, and their optimisers.

mod encoding;
mod layers;
mod matrices;
mod mlp;
mod network;
mod optimiser;
mod singularity;
mod warp;
mod weight_init;

pub(crate) use encoding::{EncodedPoints, Encoding};
pub(crate) use layers::{ForwardPass, Layer};
pub(crate) use matrices::{Matrices, flatten_matrices, normalize_gradient, unflatten_matrices};
pub(crate) use mlp::{MlpBatch, MlpPass, run_hypernetwork};
pub(crate) use network::Network;
pub(crate) use optimiser::{MAX_PRECONDITIONED_DIMENSION, Optimiser};
pub(crate) use singularity::Singularity;
pub(crate) use warp::Warp;
pub(crate) use weight_init::WeightInit;
