//! Dense least-squares assembly for a batch of tasks on a model's points, on any device.
//!
//! An iterate is represented by its *jets*: a tensor `[tasks, components × derivatives, points]`, with each component
//! in units of its scale and each derivative in reference coordinates. Its second dimension indexes the *channels*.

mod assembler;
mod collocation;
mod kernels;
mod row_weights;
mod slabs;
mod system;

pub(crate) use assembler::BatchAssembler;
pub(crate) use collocation::{Collocation, ConstraintGroup, check_learnable, points_per_cell, sample_held_out_points};
pub(crate) use kernels::ConstraintKernels;
pub(crate) use row_weights::RowWeights;
pub(crate) use slabs::{locate_in_slab, slab_bounding_box};
pub(crate) use system::BatchSystem;
