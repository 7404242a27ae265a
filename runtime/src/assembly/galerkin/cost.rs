//! The memory and the work of a mesh, estimated before any of it is spent.

use super::WeakProblem;
use crate::mesh::ElementMesh;
use crate::space::{Basis, get_legendre_basis};

/// Sums over the elements, at their own degrees.
#[derive(Clone, Copy, Default)]
pub(crate) struct MeshCost {
    pub table_bytes: f64,
    pub matrix_bytes: f64,
    pub assembly_flops: f64,
    /// Of eliminating each element's interior.
    pub matrix_flops: f64,
}

impl MeshCost {
    pub fn get_bytes(&self) -> f64 {
        self.table_bytes + self.matrix_bytes
    }

    pub fn get_flops(&self) -> f64 {
        self.assembly_flops + self.matrix_flops
    }
}

impl WeakProblem<'_> {
    pub fn estimate_cost(&self, mesh: &ElementMesh) -> MeshCost {
        const NUMBER_BYTES: f64 = size_of::<f64>() as f64;
        let channel_count = self.channel_count() as f64;
        let axis_count = self.channel_count() as i32 - 1;
        let face_count = f64::from(2 * axis_count);
        let mut cost = MeshCost::default();
        for (cell, element) in mesh.mesh.cells.iter().zip(&mesh.elements) {
            let function_count = get_legendre_basis(cell, element.degree).len() as f64;
            let trace_count = face_count * get_legendre_basis(&cell.flattened(0, 0.0), element.degree).len() as f64;
            let node_count = element.degree as f64 + 2.0;
            // Boxes share their volume tables, and the products of those.
            let piece_count = if element.active.level_sets.is_empty() { 0.0 } else { element.piece_count as f64 };
            let surface_point_count = face_count * node_count.powi(axis_count - 1);
            let point_count = piece_count * node_count.powi(axis_count) + surface_point_count;
            // The coarse space's tables exist at the same time.
            cost.table_bytes += 1.3 * NUMBER_BYTES * channel_count * point_count * function_count;
            for group in &self.groups {
                let row_count = group.fields.components.len() as f64;
                let size = row_count * (function_count + trace_count);
                cost.matrix_bytes += NUMBER_BYTES * size * size;
                cost.matrix_flops += 2.0 * row_count * function_count * size * size;
                cost.assembly_flops += 2.0 * channel_count * point_count * row_count * function_count.powi(2);
                // A condition inverts a matrix of the rows at each point.
                cost.assembly_flops += surface_point_count * row_count.powi(3);
            }
        }
        cost
    }
}
