//! Divides a reduction's support into parts on which the solution and the data are smooth.

use raphson_dsl::{Constraint, Domain, LevelSet, Pin, PointWithNormal, Reduction, Support, Tape};

use super::Samples;
use crate::error::Result;
use crate::mesh::{
    ActiveSets, Cell, CellTree, CutQuadrature, ElementMesh, Face, ImplicitGeometry, Mesh, QuadraturePoints,
    QuadratureRule, Subdivision,
};
use crate::problem::Task;
use crate::solver::expression::may_read_param;

/// A box, and what the support has in it.
#[derive(Clone)]
pub(super) struct Part {
    pub cell: Cell,
    shape: Shape,
}

#[derive(Clone)]
enum Shape {
    Volume(ActiveSets),
    CurvedBoundary(ActiveSets),
    /// The part of the face with this index.
    Face(usize),
}

impl Part {
    /// Halves it along every axis.
    pub fn bisect(&self) -> Vec<Self> {
        let halve = |cells: Vec<Cell>, axis| {
            cells.into_iter().flat_map(|cell| cell.cut(axis, cell.interpolate(axis, 0.5))).collect()
        };
        let cells = self.cell.free_axes().fold(vec![self.cell], halve);
        cells.into_iter().map(|cell| Self { cell, shape: self.shape.clone() }).collect()
    }
}

pub(super) struct SupportMesh<'a> {
    /// Its box is flat in time, and along every pinned axis but that of `plane`.
    geometry: ImplicitGeometry<'a>,
    constraint: &'a Constraint,
    mesh: ElementMesh,
    /// The first pin in space. It is meshed as a face, which also finds its parts that lie on a region's boundary.
    plane: Option<Plane>,
}

#[derive(Clone, Copy)]
struct Plane {
    axis: usize,
    position: f64,
}

impl<'a> SupportMesh<'a> {
    /// `patches` is the solution's mesh at the support's time.
    pub fn new(
        task: &Task,
        domain: &Domain<'a>,
        constraint: &'a Constraint,
        patches: &Mesh,
        level_sets: &'a [LevelSet],
    ) -> Result<Self> {
        let plane = list_spatial_pins(domain, constraint).next();
        let plane = plane.map(|pin| Plane { axis: pin.axis, position: domain.position(pin) });
        let mut cell = flatten_to_pins(domain, constraint);
        if let Some(Plane { axis, .. }) = plane {
            cell = cell.with_interval(axis, [domain.low[axis], domain.high[axis]]);
        }
        let geometry = ImplicitGeometry { domain: Domain { low: cell.low, high: cell.high, ..*domain }, level_sets };
        let mesh = ElementMesh::new(&geometry, &subdivide(domain, &patches.tree, cell, plane)).ok_or_else(|| {
            let message = "the support of this output cannot be resolved";
            task.problem.diagnostic_error(constraint.residuals[0], message, "simplify the regions or its `where`")
        })?;
        Ok(Self { geometry, constraint, mesh, plane })
    }

    pub fn list_parts(&self) -> Vec<Part> {
        let is_on_boundary = self.constraint.support != Support::Domain;
        let mut parts = Vec::new();
        for (index, face) in self.mesh.faces.iter().enumerate() {
            let is_selected = match self.plane {
                Some(plane) => face.axis == plane.axis && face.positions.contains(&plane.position),
                None => is_on_boundary,
            };
            parts.extend(is_selected.then_some(Part { cell: face.cell, shape: Shape::Face(index) }));
        }
        for (element, &cell) in self.mesh.elements.iter().zip(&self.mesh.mesh.cells) {
            if self.plane.is_none() && !is_on_boundary {
                parts.push(Part { cell, shape: Shape::Volume(element.active.clone()) });
            } else if self.plane.is_none() && element.is_cut {
                parts.push(Part { cell, shape: Shape::CurvedBoundary(element.active.clone()) });
            }
        }
        parts
    }

    /// The points of `rule` in a part, before the filter. Their weights are lengths, areas or volumes.
    pub fn sample(&self, part: &Part, rule: &QuadratureRule) -> Vec<Samples> {
        let geometry = &self.geometry;
        let mut samples = match &part.shape {
            Shape::Volume(active) => {
                let quadrature = CutQuadrature::new(geometry, active, rule);
                let points = quadrature.fill(&part.cell, |point| geometry.domain.in_regions(point));
                vec![Samples { boundary: Support::Domain, points }]
            }
            Shape::CurvedBoundary(active) => {
                let boundaries = CutQuadrature::new(geometry, active, rule).cover_boundaries(&part.cell).into_iter();
                boundaries.map(|(region, points)| Samples { boundary: Support::Region(region), points }).collect()
            }
            Shape::Face(index) => self.sample_face(&Face { cell: part.cell, ..self.mesh.faces[*index].clone() }, rule),
        };
        let is_covered = |boundary: Support| match self.constraint.support {
            Support::Domain | Support::Split(_) => true,
            stated => boundary != Support::Domain && (stated == Support::Boundary || stated == boundary),
        };
        samples.retain(|samples| samples.points.len() > 0 && is_covered(samples.boundary));
        samples
    }

    fn sample_face(&self, face: &Face, rule: &QuadratureRule) -> Vec<Samples> {
        let mut points = self.mesh.sample_face(&self.geometry, face, rule);
        if let Some(plane) = self.plane {
            // A periodic face has two positions.
            points.interior.nodes.iter_mut().for_each(|node| node.point[plane.axis] = plane.position);
        }
        let mut samples = vec![Samples { boundary: Support::Domain, points: points.interior }];
        for (side, boundary, mut points) in points.boundary {
            points.nodes.iter_mut().for_each(|node| *node = face.view_from(side, node.point));
            samples.push(Samples { boundary, points });
        }
        samples
    }
}

/// The cuts of `tree` within `cell`, and one along `plane`.
fn subdivide(domain: &Domain, tree: &CellTree, cell: Cell, plane: Option<Plane>) -> Subdivision {
    let leaf = || Subdivision::Element { degree: 0 };
    match (tree, plane) {
        (&CellTree::Cut { axis, position, ref children, .. }, _) if cell.width(axis) == 0.0 => {
            subdivide(domain, &children[usize::from(cell.low[axis] >= position)], cell, plane)
        }
        (&CellTree::Cut { axis, position, ref children, .. }, _) => {
            let is_same = |plane: &Plane| (plane.position - position).abs() <= domain.position_tolerance(axis);
            let position = plane.filter(|plane| plane.axis == axis).filter(is_same).map_or(position, |p| p.position);
            let halves = cell.cut(axis, position);
            let sides = [0, 1].map(|side| subdivide(domain, &children[side], halves[side], plane));
            Subdivision::Cut { axis, position, sides: Box::new(sides) }
        }
        (_, Some(Plane { axis, position })) if cell.low[axis] < position && position < cell.high[axis] => {
            Subdivision::Cut { axis, position, sides: Box::new([leaf(), leaf()]) }
        }
        _ => leaf(),
    }
}

fn list_spatial_pins<'c>(domain: &Domain, constraint: &'c Constraint) -> impl Iterator<Item = &'c Pin> + use<'c> {
    let time = domain.program.time;
    constraint.pins.iter().filter(move |pin| Some(pin.axis) != time)
}

/// The domain's box at the positions of the pins.
pub(super) fn flatten_to_pins(domain: &Domain, constraint: &Constraint) -> Cell {
    constraint.pins.iter().fold(Cell::bounding_box(domain), |cell, pin| cell.flattened(pin.axis, domain.position(pin)))
}

/// The support, if the pins fix every coordinate.
pub(super) fn find_single_point(domain: &Domain, constraint: &Constraint) -> Option<PointWithNormal> {
    let node =
        PointWithNormal { point: flatten_to_pins(domain, constraint).low, normal: domain.pinned_normal(constraint) };
    (constraint.pins.len() == domain.program.axes.len()).then_some(node)
}

pub(super) fn find_time(domain: &Domain, reduction: &Reduction) -> Option<f64> {
    Some(domain.position(reduction.constraint.pin(domain.program.time?)?))
}

pub(super) fn find_level_sets(task: &Task, reduction: &Reduction) -> Result<Vec<LevelSet>> {
    let constraint = &reduction.constraint;
    let tapes: Vec<_> = constraint.filter.iter().chain([&constraint.tape]).collect();
    task.program().find_level_sets(&tapes, &task.list_formulas()).ok_or_else(|| {
        let message = "an output cannot range over a domain whose region has a jump or reads a table";
        let hint = "describe the region by smooth formulas, joined by `and` and `or`";
        task.problem.diagnostic_error(constraint.residuals[0], message, hint)
    })
}

/// Whether the support, or a jump or kink in it, may move when `param` or the solution changes.
pub(super) fn may_move(task: &Task, reduction: &Reduction, param: usize) -> bool {
    let constraint = &reduction.constraint;
    let reads_param = |tape: &Tape| may_read_param(tape, param);
    !reduction.level_sets.outputs.is_empty()
        || constraint.pins.iter().any(|pin| reads_param(&pin.position))
        || find_level_sets(task, reduction).is_ok_and(|sets| sets.iter().any(|set| reads_param(&set.value)))
}

impl Samples {
    /// Drops the points that the filter of `constraint` excludes.
    pub(super) fn apply_filter(&mut self, domain: &Domain, constraint: &Constraint) {
        if constraint.filter.is_some() {
            let (nodes, weights) =
                self.points.iter().filter(|&(node, _)| domain.passes_filter(constraint, node)).unzip();
            self.points = QuadraturePoints { nodes, weights };
        }
    }
}
