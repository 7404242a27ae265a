//! A discrete function as plain data, for another process or a checkpoint.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::basis::SerializedBasis;
use super::function::{DiscreteFunction, TimeSlab};
use super::layout::DofLayout;
use crate::mesh::Mesh;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SerializedFunction {
    component_count: usize,
    time_axis: Option<usize>,
    /// The basis of every slab. `None` if there is no slab.
    basis: Option<SerializedBasis>,
    slabs: Vec<SerializedSlab>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SerializedSlab {
    mesh: Mesh,
    layout: DofLayout,
    coefficients: Vec<f64>,
}

impl From<DiscreteFunction> for SerializedFunction {
    fn from(function: DiscreteFunction) -> Self {
        let serialize_slab = |slab: TimeSlab| SerializedSlab {
            mesh: Arc::unwrap_or_clone(slab.mesh),
            layout: slab.layout,
            coefficients: slab.coefficients,
        };
        Self {
            component_count: function.component_count,
            time_axis: function.time,
            basis: function.slabs.first().map(|slab| slab.basis.to_serialized()),
            slabs: function.slabs.into_iter().map(serialize_slab).collect(),
        }
    }
}

impl From<SerializedFunction> for DiscreteFunction {
    fn from(serialized: SerializedFunction) -> Self {
        let mut slabs = Vec::new();
        if let Some(basis) = serialized.basis.map(SerializedBasis::into_basis) {
            for SerializedSlab { mesh, layout, coefficients } in serialized.slabs {
                slabs.push(TimeSlab { mesh: Arc::new(mesh), basis: basis.clone(), layout, coefficients });
            }
        }
        Self { component_count: serialized.component_count, time: serialized.time_axis, slabs }
    }
}
