//! Residuals and Jacobians of a problem on a basis.

mod batch;
mod galerkin;
mod patch;
mod scaling;
mod variables;

pub(crate) use batch::{
    BatchAssembler, BatchSystem, Collocation, ConstraintGroup, ConstraintKernels, RowWeights, check_learnable,
    locate_in_slab, points_per_cell, sample_held_out_points, slab_bounding_box,
};
pub(crate) use galerkin::{GalerkinSpace, GalerkinSystem, Linearization, WeakProblem};
pub(crate) use patch::{
    AssemblyContext, PatchSystem, ResidualBlock, RowScales, RowWeighting, SystemState, complete_quantity_scales,
    compute_row_scales, mask_unjudged_scales,
};
pub(crate) use variables::required_derivatives;
