//! The corners and edges at which a solution is singular whatever the data.
//!
//! A solution's coefficients do not show a weak singularity beside a large smooth part, as at the clamp of a slender
//! beam, so these are found from the geometry and the conditions.

use raphson_dsl::{MultiIndex, Point, PointWithNormal, StateVariable, Support, with_coordinate};

use super::WeakProblem;
use crate::mesh::{Cell, ElementMesh, Face};

/// The geometry is probed this share of a face's width away from its edge.
const PROBE_OFFSET: f64 = 1e-4;

impl WeakProblem<'_> {
    /// Cells that are flat along two axes: re-entrant corners, changes of the conditions along a flat boundary, corners
    /// between conditions of different kinds in a system, and crossings of splits.
    pub fn find_singular_corners(&self, mesh: &ElementMesh) -> Vec<Cell> {
        let domain = self.domain();
        let mut corners = Vec::new();
        for face in mesh.faces.iter().filter(|face| face.elements.contains(&None)) {
            for (axis, end) in face.cell.free_axes().flat_map(|axis| [(axis, 0), (axis, 1)]) {
                let edge = face.cell.flattened(axis, [face.cell.low, face.cell.high][end][axis]);
                let is_periodic = domain.program.axes[axis].periodic && domain.face_at(axis, edge.low[axis]).is_some();
                if !is_periodic && self.is_singular(mesh, face, axis, end) {
                    corners.push(edge);
                }
            }
        }
        for (first, second) in domain
            .program
            .splits
            .iter()
            .flat_map(|first| domain.program.splits.iter().map(move |second| (first, second)))
        {
            let crossing = Cell::bounding_box(domain)
                .flattened(first.axis, domain.position(first))
                .flattened(second.axis, domain.position(second));
            corners.extend((first.axis < second.axis).then_some(crossing));
        }
        corners
    }

    /// Whether the edge at one `end` of a boundary face's `axis` is singular.
    fn is_singular(&self, mesh: &ElementMesh, face: &Face, axis: usize, end: usize) -> bool {
        let side = usize::from(face.elements[0].is_none());
        let depth = face.elements[side].map_or(0.0, |element| mesh.mesh.cells[element].width(face.axis));
        let outward = [1.0, -1.0][side];
        let onward = [-1.0, 1.0][end];
        let edge = with_coordinate(face.cell.centre(), axis, [face.cell.low, face.cell.high][end][axis]);
        // `along` counts offsets past the edge, and `across` out of the domain.
        let probe = |along: f64, across: f64| {
            let point = with_coordinate(edge, axis, edge[axis] + along * onward * PROBE_OFFSET * face.cell.width(axis));
            with_coordinate(point, face.axis, face.positions[side] + across * outward * PROBE_OFFSET * depth)
        };
        let is_inside = |along, across| self.domain().contains(probe(along, across), 0.0);
        if !is_inside(-1.0, -1.0) {
            return false;
        }
        let normal = with_coordinate(Point::default(), face.axis, outward);
        let conditions = self.list_conditions(probe(-1.0, 0.0), normal, probe(-1.0, 1.0));
        if is_inside(1.0, -1.0) {
            return is_inside(1.0, 1.0) || self.list_conditions(probe(1.0, 0.0), normal, probe(1.0, 1.0)) != conditions;
        }
        // At a right angle, one equation's solution is smooth enough whatever its conditions.
        let others =
            self.list_conditions(probe(0.0, -1.0), with_coordinate(Point::default(), axis, onward), probe(1.0, -1.0));
        self.groups.iter().any(|group| group.has_coupled_fluxes())
            && self.count_essential_rows(&others) != self.count_essential_rows(&conditions)
    }

    /// The constraints that hold at a point of the boundary, given a point just outside it.
    fn list_conditions(&self, point: Point, normal: Point, outside: Point) -> Vec<usize> {
        let domain = self.domain();
        let is_in_box =
            (0..domain.program.axes.len()).all(|axis| (domain.low[axis]..=domain.high[axis]).contains(&outside[axis]));
        let support =
            if is_in_box { Support::Region(self.geometry.find_excluding_region(outside)) } else { Support::BoxFaces };
        (1..domain.program.constraints.len())
            .filter(|&index| self.holds_at(index, support, PointWithNormal { point, normal }))
            .collect()
    }

    /// The residuals of these constraints that read no derivative.
    fn count_essential_rows(&self, constraints: &[usize]) -> usize {
        let count = |&index: &usize| {
            let constraint = &self.domain().program.constraints[index];
            let reads_derivative = |variable: usize| matches!(constraint.variables[variable], StateVariable::Jet { orders, .. } if orders != MultiIndex::NONE);
            let mut natural_rows: Vec<_> = constraint
                .jacobian
                .iter()
                .filter(|entry| reads_derivative(entry.variable))
                .map(|entry| entry.residual)
                .collect();
            natural_rows.dedup();
            constraint.residuals.len() - natural_rows.len()
        };
        constraints.iter().map(count).sum()
    }
}
