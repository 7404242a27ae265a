//! The faces between elements, and the flat parts of the boundary.

use raphson_dsl::{Domain, Point, PointWithNormal, Support, with_coordinate};

use super::{ActiveSets, CutQuadrature, ElementMesh, ImplicitGeometry};
use crate::mesh::{Cell, CellTree, Mesh, QuadraturePoints, QuadratureRule};

/// Two cuts that differ only by rounding leave an overlap too narrow for distinct nodes. This is relative to the position.
const MIN_RELATIVE_OVERLAP: f64 = 1e4 * f64::EPSILON;

/// Where two cells of the tree meet, or one meets a face of the box.
#[derive(Clone, Debug)]
pub(crate) struct Face {
    pub axis: usize,
    /// Flat along `axis`, at `positions[0]`.
    pub cell: Cell,
    /// The elements below and above it. There is none outside the box, or in a cell that the regions exclude.
    pub elements: [Option<usize>; 2],
    /// Its position as each side sees it. They differ across a periodic axis.
    pub positions: [f64; 2],
    pub is_on_box: bool,
}

/// The quadrature points of a face, as its lower side sees them.
#[derive(Default)]
pub(crate) struct FacePoints {
    /// Those with the domain on both sides.
    pub interior: QuadraturePoints,
    /// Those with the domain on one side: that side, the part of the boundary, and the points.
    pub boundary: Vec<(usize, Support, QuadraturePoints)>,
}

impl Face {
    /// A point of the face as one side sees it, with that side's outward normal.
    pub fn view_from(&self, side: usize, point: Point) -> PointWithNormal {
        PointWithNormal {
            point: with_coordinate(point, self.axis, self.positions[side]),
            normal: with_coordinate(Point::default(), self.axis, [1.0, -1.0][side]),
        }
    }

    /// A point just off the face, in the cell of one side.
    pub fn offset_into(&self, domain: &Domain, side: usize, point: Point) -> Point {
        let offset = [-2.0, 2.0][side] * domain.position_tolerance(self.axis);
        with_coordinate(point, self.axis, self.positions[side] + offset)
    }
}

pub(super) fn list_faces(domain: &Domain, mesh: &Mesh) -> Vec<Face> {
    let whole = Cell::bounding_box(domain);
    let mut faces = Vec::new();
    for (element, cell) in mesh.cells.iter().enumerate() {
        for (axis, side) in cell.free_axes().flat_map(|axis| [(axis, 0), (axis, 1)]) {
            let position = [cell.high, cell.low][side][axis];
            let is_on_box = position == [whole.high, whole.low][side][axis];
            let mut face = Face {
                axis,
                cell: cell.flattened(axis, position),
                elements: [None; 2],
                positions: [position; 2],
                is_on_box,
            };
            face.elements[side] = Some(element);
            if is_on_box && !domain.program.axes[axis].periodic {
                faces.push(face);
                continue;
            }
            face.is_on_box = false;
            if is_on_box {
                face.positions = [whole.high[axis], whole.low[axis]];
            }
            let mut neighbours = Vec::new();
            collect_neighbours(&mesh.tree, face.cell, axis, face.positions[1 - side], 1 - side, &mut neighbours);
            // The lower element lists a face that two share.
            for (overlap, neighbour) in neighbours.into_iter().filter(|(_, neighbour)| side == 0 || neighbour.is_none())
            {
                face.elements[1 - side] = neighbour;
                faces.push(Face { cell: overlap.flattened(axis, face.positions[0]), ..face.clone() });
            }
        }
    }
    faces
}

/// The leaves on one `side` of the plane at `position` along `normal_axis`, each with its overlap with `face`.
fn collect_neighbours(
    tree: &CellTree,
    face: Cell,
    normal_axis: usize,
    position: f64,
    side: usize,
    found: &mut Vec<(Cell, Option<usize>)>,
) {
    match *tree {
        CellTree::Empty => found.push((face, None)),
        CellTree::Patch(element) => found.push((face, Some(element))),
        CellTree::Cut { axis, position: at, children: ref sides, .. } if axis == normal_axis => {
            let branch = if at == position { side } else { usize::from(position > at) };
            collect_neighbours(&sides[branch], face, normal_axis, position, side, found);
        }
        CellTree::Cut { axis, position: at, children: ref sides, .. } => {
            let halves = face.cut(axis, at.clamp(face.low[axis], face.high[axis]));
            let min_width = MIN_RELATIVE_OVERLAP * at.abs();
            for (half, branch) in halves.into_iter().zip(sides.iter()).filter(|(half, _)| half.width(axis) > min_width)
            {
                collect_neighbours(branch, half, normal_axis, position, side, found);
            }
        }
    }
}

impl ElementMesh {
    pub fn sample_face(&self, geometry: &ImplicitGeometry, face: &Face, rule: &QuadratureRule) -> FacePoints {
        let domain = &geometry.domain;
        let mut active = ActiveSets::default();
        active
            .level_sets
            .extend(face.elements.iter().flatten().flat_map(|&element| &self.elements[element].active.level_sets));
        active.level_sets.sort_unstable();
        active.level_sets.dedup();
        let is_inside = |side: usize, point: Point| {
            face.elements[side].is_some_and(|element| {
                geometry.contains(&self.elements[element].active.regions, face.offset_into(domain, side, point))
            })
        };
        let mut points = FacePoints::default();
        for (node, weight) in CutQuadrature::new(geometry, &active, rule).fill(&face.cell, |_| true).iter() {
            let side = match [0, 1].map(|side| is_inside(side, node.point)) {
                [false, false] => continue,
                [true, true] => {
                    points.interior.push(node, weight);
                    continue;
                }
                [_, is_upper_inside] => usize::from(is_upper_inside),
            };
            let support = match face.is_on_box {
                true => Support::BoxFaces,
                false => {
                    Support::Region(geometry.find_excluding_region(face.offset_into(domain, 1 - side, node.point)))
                }
            };
            let known = points.boundary.iter().position(|part| (part.0, part.1) == (side, support));
            let index = known.unwrap_or_else(|| {
                points.boundary.push((side, support, QuadraturePoints::default()));
                points.boundary.len() - 1
            });
            points.boundary[index].2.push(node, weight);
        }
        // A part with area has a whole grid of nodes. A single node or line of them lies where a region is tangent.
        let line_length = face.cell.free_axes().skip(1).map(|axis| rule.nodes(axis).len()).product::<usize>();
        let has_area = |part: &QuadraturePoints| part.len() > line_length || face.cell.free_axes().next().is_none();
        points.boundary.retain(|(_, _, part)| has_area(part));
        if !has_area(&points.interior) {
            points.interior = QuadraturePoints::default();
        }
        points
    }
}
