//! Cells, the tree that they form, quadrature, and the sampler that generates each constraint's points.

mod cell;
mod cut_cells;
mod elements;
mod morph;
mod preorder;
mod quadrature;
mod sampler;
mod tree;

pub(crate) use cell::Cell;
pub(crate) use elements::{
    ActiveSets, CutQuadrature, Element, ElementMesh, Face, FacePoints, ImplicitGeometry, Subdivision, find_sign_change,
    fit_hull,
};
pub(crate) use morph::{Knot, Morph};
pub(crate) use preorder::PreorderNode;
pub(crate) use quadrature::{QuadraturePoints, QuadratureRule};
pub(crate) use sampler::{ConstraintPoints, ConstraintSampler, sample_cells, sample_domain};
pub(crate) use tree::{CellTree, Mesh};
