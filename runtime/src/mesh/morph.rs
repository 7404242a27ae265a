//! Moves a mesh along with the planes that it must follow, such as the faces of a box that depends on a param.

use raphson_dsl::{Domain, MAX_AXES};

use super::{Cell, CellTree, Mesh};

/// A plane across one axis, before and after the move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Knot {
    pub from: f64,
    pub to: f64,
}

/// A piecewise linear map of each coordinate.
#[derive(Clone, Debug)]
pub(crate) struct Morph {
    /// In increasing order. They include the ends of the box.
    knots: [Vec<Knot>; MAX_AXES],
    /// A position this close to a knot moves exactly to that knot's new position.
    tolerances: [f64; MAX_AXES],
}

impl Morph {
    /// Maps one box to the other.
    pub fn between(from: &Domain, to: &Domain) -> Self {
        let list_ends = |axis: usize| {
            vec![Knot { from: from.low[axis], to: to.low[axis] }, Knot { from: from.high[axis], to: to.high[axis] }]
        };
        Self {
            knots: std::array::from_fn(list_ends),
            tolerances: std::array::from_fn(|axis| from.position_tolerance(axis)),
        }
    }

    /// Adds a knot inside the box. Returns false, and changes nothing, if it would separate from or cross another.
    pub fn add_knot(&mut self, axis: usize, knot: Knot) -> bool {
        let tolerance = self.tolerances[axis];
        let knots = &mut self.knots[axis];
        if let Some(same) = knots.iter().find(|other| (other.from - knot.from).abs() <= tolerance) {
            return (same.to - knot.to).abs() <= 2.0 * tolerance;
        }
        let index = knots.partition_point(|other| other.from < knot.from);
        let is_ordered =
            (1..knots.len()).contains(&index) && knots[index - 1].to < knot.to && knot.to < knots[index].to;
        if is_ordered {
            knots.insert(index, knot);
        }
        is_ordered
    }

    pub fn is_identity(&self) -> bool {
        self.knots.iter().flatten().all(|knot| knot.from == knot.to)
    }

    /// The map that fixes these knots, and moves the middle between each two by the fraction `shift` of their distance.
    pub fn to_shift_between_knots(&self, shift: f64) -> Self {
        let mut shifted = self.clone();
        shifted.knots.iter_mut().flatten().for_each(|knot| knot.to = knot.from);
        for (axis, knots) in self.knots.iter().enumerate() {
            for pair in knots.windows(2) {
                let from = 0.5 * (pair[0].from + pair[1].from);
                // The axes get different shifts, so that a diagonal does not keep passing through vertices.
                let to = from + shift * (pair[1].from - pair[0].from) / ((1 + axis) as f64).sqrt();
                shifted.add_knot(axis, Knot { from, to });
            }
        }
        shifted
    }

    pub fn map_position(&self, axis: usize, position: f64) -> f64 {
        let knots = &self.knots[axis];
        let index = knots.partition_point(|knot| knot.from < position).clamp(1, knots.len() - 1);
        let [below, above] = [knots[index - 1], knots[index]];
        if let Some(knot) = [below, above].iter().find(|knot| (knot.from - position).abs() <= self.tolerances[axis]) {
            return knot.to;
        }
        let fraction = (position - below.from) / (above.from - below.from);
        position + (1.0 - fraction) * (below.to - below.from) + fraction * (above.to - above.from)
    }

    pub fn map_cell(&self, cell: &Cell) -> Cell {
        let map_corner = |corner: [f64; MAX_AXES]| std::array::from_fn(|axis| self.map_position(axis, corner[axis]));
        Cell { low: map_corner(cell.low), high: map_corner(cell.high) }
    }

    pub fn map_mesh(&self, mesh: &Mesh) -> Mesh {
        let map_cells = |cells: &[Cell]| cells.iter().map(|cell| self.map_cell(cell)).collect();
        let mut tree = mesh.tree.clone();
        let mut pending = vec![&mut tree];
        while let Some(subtree) = pending.pop() {
            if let CellTree::Cut { axis, position, children, .. } = subtree {
                *position = self.map_position(*axis, *position);
                pending.extend(children.iter_mut());
            }
        }
        Mesh { tree, cells: map_cells(&mesh.cells), bounding_boxes: map_cells(&mesh.bounding_boxes) }
    }
}
