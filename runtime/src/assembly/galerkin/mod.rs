//! Galerkin assembly of a weak form, by the hybridized symmetric interior penalty method.
//!
//! Each element has polynomials `u`, and each face between elements has a trace `û` of the primary components. With the
//! gap `d = û - u`, the derivative `A = ∂F/∂∇u` and a penalty `σ`, an element adds to the residual
//!
//! ```text
//! ∫ S·v + F·∇v  +  ∮ (A·(n ⊗ d))·∇v  -  ∮ F̂·(v - v̂),      F̂ = F·n + σ·(n·A·n)·d
//! ```
//!
//! and upwind terms. Elements meet only through traces, so their unknowns are condensed. On the boundary and at a split,
//! the gap is the one that satisfies the conditions to first order, which for a Dirichlet condition is Nitsche's method.

mod bilinear;
mod conditions;
mod corners;
mod cost;
mod integrands;
mod layout;
mod linearization;
mod problem;
mod space;
mod surface;
mod system;
mod transfer;

pub(crate) use linearization::Linearization;
pub(crate) use problem::WeakProblem;
pub(crate) use space::GalerkinSpace;
pub(crate) use system::GalerkinSystem;
