//! Sparse least-squares assembly on polynomial patches.

mod block;
mod evaluation;
mod quantity_scales;
mod row_scales;
mod system;

pub(crate) use block::{AssemblyContext, ResidualBlock};
pub(crate) use quantity_scales::{complete_quantity_scales, mask_unjudged_scales};
pub(crate) use row_scales::{RowWeighting, compute_row_scales};
pub(crate) use system::{PatchSystem, RowScales, SystemState};
