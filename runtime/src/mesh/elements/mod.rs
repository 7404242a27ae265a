//! A mesh of elements for a Galerkin method: boxes, each with a polynomial degree, which regions may cut.

mod cut_quadrature;
mod faces;
mod implicit;
#[cfg(test)]
mod tests;

pub(crate) use cut_quadrature::CutQuadrature;
pub(crate) use faces::{Face, FacePoints};
pub(crate) use implicit::{ActiveSets, ImplicitGeometry, find_sign_change};
use raphson_dsl::{Point, with_coordinate};

use super::{Cell, CellTree, Mesh, QuadraturePoints, QuadratureRule};

/// A cell with more active level sets is halved without further tests.
const MAX_LEVEL_SETS_PER_ELEMENT: usize = 4;
/// The most bisections of one cell to resolve the geometry. A singular point of a level set is never resolved.
const MAX_GEOMETRY_DEPTH: usize = 60;
/// The most elements. Past it, the geometry is taken to be unresolvable.
const MAX_ELEMENT_COUNT: usize = 100_000;
/// A solution is singular inside a hole, so a polynomial converges slowly on an element much wider than the hole.
const MAX_WIDTH_OVER_HOLE_RADIUS: f64 = 1.5;
/// A boundary whose normal changes by less along an axis is too short or too flat to tell its radius.
const MIN_NORMAL_CHANGE: f64 = 0.3;
/// A cell of which the regions keep a smaller share is dropped.
const MIN_VOLUME_FRACTION: f64 = 1e-12;
/// Gauss nodes per line when a cell is classified, and the margin that then turns their hull into a bounding box.
const PROBE_NODE_COUNT: usize = 3;
const HULL_MARGIN: f64 = 0.15;

#[derive(Clone, Debug)]
pub(crate) struct Element {
    pub degree: usize,
    pub active: ActiveSets,
    /// Whether the regions exclude part of its cell.
    pub is_cut: bool,
    /// The boxes that its quadrature is mapped from.
    pub piece_count: usize,
}

pub(crate) struct ElementMesh {
    /// Its patches are the elements.
    pub mesh: Mesh,
    pub elements: Vec<Element>,
    pub faces: Vec<Face>,
}

/// What replaces an element.
#[derive(Clone, Debug)]
pub(crate) enum Subdivision {
    Element { degree: usize },
    Cut { axis: usize, position: f64, sides: Box<[Subdivision; 2]> },
}

impl Subdivision {
    /// `cell`, halved along each of `axes`.
    pub fn bisect(cell: &Cell, axes: &[usize], degree: usize) -> Self {
        let centre = cell.centre();
        let get_cuts = |axis: usize| &centre[axis..axis + usize::from(axes.contains(&axis))];
        Self::from_grid(&(0..centre.len()).map(get_cuts).collect::<Vec<_>>(), degree)
    }

    /// The product grid with the sorted positions `cuts[axis]`.
    pub fn from_grid(cuts: &[&[f64]], degree: usize) -> Self {
        let longest = (0..cuts.len()).max_by_key(|&axis| cuts[axis].len());
        let Some(axis) = longest.filter(|&axis| !cuts[axis].is_empty()) else { return Self::Element { degree } };
        let middle = cuts[axis].len() / 2;
        let sides = [&cuts[axis][..middle], &cuts[axis][middle + 1..]].map(|half| {
            let mut cuts = cuts.to_vec();
            cuts[axis] = half;
            Self::from_grid(&cuts, degree)
        });
        Self::Cut { axis, position: cuts[axis][middle], sides: Box::new(sides) }
    }
}

impl ElementMesh {
    /// Subdivides the box as `subdivision` says, and further where the geometry needs it. `None` if that leaves no
    /// element, or too many.
    pub fn new(geometry: &ImplicitGeometry, subdivision: &Subdivision) -> Option<Self> {
        let mut builder = MeshBuilder::new(geometry);
        let tree = builder.subdivide(Cell::bounding_box(&geometry.domain), &geometry.list_all_sets(), subdivision);
        builder.finish(tree)
    }

    /// The mesh in which each element is replaced by its subdivision.
    pub fn refine(&self, geometry: &ImplicitGeometry, subdivisions: &[Subdivision]) -> Option<Self> {
        let mut builder = MeshBuilder::new(geometry);
        let tree = builder.rebuild(self, &self.mesh.tree, subdivisions);
        builder.finish(tree)
    }

    /// Points in an element, and on the curved boundaries within it, each with its region.
    pub fn sample_element(
        &self,
        geometry: &ImplicitGeometry,
        index: usize,
        rule: &QuadratureRule,
    ) -> (QuadraturePoints, Vec<(usize, QuadraturePoints)>) {
        let active = &self.elements[index].active;
        let quadrature = CutQuadrature::new(geometry, active, rule);
        let cell = &self.mesh.cells[index];
        (quadrature.fill(cell, |point| geometry.contains(&active.regions, point)), quadrature.cover_boundaries(cell))
    }
}

struct MeshBuilder<'a> {
    geometry: &'a ImplicitGeometry<'a>,
    probe_rule: QuadratureRule,
    cells: Vec<Cell>,
    bounding_boxes: Vec<Cell>,
    elements: Vec<Element>,
}

impl<'a> MeshBuilder<'a> {
    fn new(geometry: &'a ImplicitGeometry<'a>) -> Self {
        let probe_rule = QuadratureRule::gauss(PROBE_NODE_COUNT);
        Self { geometry, probe_rule, cells: Vec::new(), bounding_boxes: Vec::new(), elements: Vec::new() }
    }

    fn finish(self, tree: CellTree) -> Option<ElementMesh> {
        if !(1..MAX_ELEMENT_COUNT).contains(&self.elements.len()) {
            return None;
        }
        let mesh = Mesh { tree, cells: self.cells, bounding_boxes: self.bounding_boxes };
        let faces = faces::list_faces(&self.geometry.domain, &mesh);
        Some(ElementMesh { mesh, elements: self.elements, faces })
    }

    fn push(&mut self, cell: Cell, bounding_box: Cell, element: Element) -> CellTree {
        self.cells.push(cell);
        self.bounding_boxes.push(bounding_box);
        self.elements.push(element);
        CellTree::Patch(self.elements.len() - 1)
    }

    fn rebuild(&mut self, old: &ElementMesh, tree: &CellTree, subdivisions: &[Subdivision]) -> CellTree {
        match *tree {
            CellTree::Empty => CellTree::Empty,
            CellTree::Cut { axis, position: at, children: ref sides, .. } => {
                join_sides(axis, at, sides.each_ref().map(|side| self.rebuild(old, side, subdivisions)))
            }
            CellTree::Patch(index) => {
                let cell = old.mesh.cells[index];
                let element = &old.elements[index];
                match subdivisions[index] {
                    Subdivision::Element { degree } => {
                        self.push(cell, old.mesh.bounding_boxes[index], Element { degree, ..element.clone() })
                    }
                    ref subdivision => self.subdivide(cell, &element.active, subdivision),
                }
            }
        }
    }

    fn subdivide(&mut self, cell: Cell, candidates: &ActiveSets, subdivision: &Subdivision) -> CellTree {
        match *subdivision {
            Subdivision::Element { degree } => self.fit_geometry(cell, candidates, degree, 0),
            Subdivision::Cut { axis, position, ref sides } => {
                let halves = cell.cut(axis, position);
                join_sides(axis, position, [0, 1].map(|side| self.subdivide(halves[side], candidates, &sides[side])))
            }
        }
    }

    /// Cuts a cell along the level sets that are planes across an axis, and halves it until the others are resolved.
    fn fit_geometry(&mut self, cell: Cell, candidates: &ActiveSets, degree: usize, depth: usize) -> CellTree {
        let geometry = self.geometry;
        let is_full = self.elements.len() >= MAX_ELEMENT_COUNT;
        let Some(active) = geometry.find_active_sets(&cell, candidates).filter(|_| !is_full) else {
            return CellTree::Empty;
        };
        if active.regions.is_empty() && active.level_sets.is_empty() {
            return self.push(cell, cell, Element { degree, active, is_cut: false, piece_count: 1 });
        }
        let rule = self.probe_rule.clone();
        let quadrature = CutQuadrature::new(geometry, &active, &rule);
        let cut = |builder: &mut Self, axis: usize, position: f64, depth: usize| {
            let sides = cell.cut(axis, position).map(|half| builder.fit_geometry(half, &active, degree, depth));
            join_sides(axis, position, sides)
        };
        if let Some((axis, position)) = find_plane(geometry, &cell, &active, &rule) {
            return cut(self, axis, position, depth);
        }
        let axis = quadrature.choose_bisection_axis(&cell, active.level_sets.iter().map(|&index| (index, cell)));
        let can_bisect =
            depth < MAX_GEOMETRY_DEPTH && cell.width(axis) > 1e4 * geometry.domain.position_tolerance(axis);
        // Planes through one point, as at a vertex of a polyhedron, never separate.
        if can_bisect && depth < MAX_GEOMETRY_DEPTH / 3 && active.level_sets.len() > MAX_LEVEL_SETS_PER_ELEMENT {
            return cut(self, axis, cell.interpolate(axis, 0.5), depth + 1);
        }
        let volume = quadrature.fill(&cell, |point| geometry.contains(&active.regions, point));
        let boundaries = quadrature.cover_boundaries(&cell);
        if can_bisect && (!quadrature.is_resolved() || depth < MAX_GEOMETRY_DEPTH / 3 && spans_void(&cell, &boundaries))
        {
            return cut(self, axis, cell.interpolate(axis, 0.5), depth + 1);
        }
        // Two level sets may meet in a corner, whose curvature no bisection resolves.
        if can_bisect
            && active.level_sets.len() == 1
            && let Some(axis) = find_axis_wider_than_hole(&cell, &boundaries)
        {
            return cut(self, axis, cell.interpolate(axis, 0.5), depth + 1);
        }
        let fraction =
            volume.weights.iter().sum::<f64>() / cell.free_axes().map(|axis| cell.width(axis)).product::<f64>();
        if fraction < MIN_VOLUME_FRACTION {
            return CellTree::Empty;
        }
        let is_cut = !boundaries.is_empty();
        let boundary_points = boundaries.iter().flat_map(|(_, points)| points.points());
        let bounding_box = if is_cut { fit_hull(&cell, volume.points().chain(boundary_points)) } else { cell };
        let piece_count = volume.len().div_ceil(PROBE_NODE_COUNT.pow(cell.free_axes().count() as u32));
        self.push(cell, bounding_box, Element { degree, active, is_cut, piece_count })
    }
}

fn join_sides(axis: usize, at: f64, sides: [CellTree; 2]) -> CellTree {
    CellTree::Cut { axis, position: at, is_fixed: true, children: Box::new(sides) }
}

/// Of the zero sets that are planes across one axis, the nearest to the middle of the cell.
fn find_plane(
    geometry: &ImplicitGeometry,
    cell: &Cell,
    active: &ActiveSets,
    rule: &QuadratureRule,
) -> Option<(usize, f64)> {
    let mut planes = Vec::new();
    for axis in cell.free_axes() {
        let is_plane = |&index: &usize| {
            cell.free_axes().all(|other| geometry.level_sets[index].depends_on(other) == (other == axis))
        };
        let along_axis = ActiveSets {
            regions: Vec::new(),
            level_sets: active.level_sets.iter().copied().filter(is_plane).collect(),
        };
        let line = Cell { low: cell.low, high: with_coordinate(cell.low, axis, cell.high[axis]) };
        let margin = geometry.domain.position_tolerance(axis);
        let roots = CutQuadrature::new(geometry, &along_axis, rule).find_roots(&line).into_iter();
        planes.extend(
            roots.filter(|&at| cell.low[axis] + margin < at && at < cell.high[axis] - margin).map(|at| (axis, at)),
        );
    }
    let offset = |&(axis, position): &(usize, f64)| (position - cell.interpolate(axis, 0.5)).abs() / cell.width(axis);
    planes.into_iter().min_by(|a, b| offset(a).total_cmp(&offset(b)))
}

/// The boundary's points and unit normals in the cell's reference coordinates, which do not depend on units.
fn list_reference_nodes(cell: &Cell, boundaries: &[(usize, QuadraturePoints)]) -> Vec<(Point, Point)> {
    let to_reference = |node: &raphson_dsl::PointWithNormal| {
        let normal: Point = std::array::from_fn(|axis| node.normal[axis] * cell.width(axis));
        (cell.to_reference(node.point), normal.map(|entry| entry / dot(normal, normal).sqrt()))
    };
    boundaries.iter().flat_map(|(_, points)| &points.nodes).map(to_reference).collect()
}

/// Whether two parts of the boundary face each other across a hole or a slot. One polynomial would couple its sides.
fn spans_void(cell: &Cell, boundaries: &[(usize, QuadraturePoints)]) -> bool {
    let nodes = list_reference_nodes(cell, boundaries);
    nodes.iter().any(|&(point, normal)| {
        let faces = |&(other, other_normal): &(Point, Point)| {
            dot(normal, other_normal) < -0.5 && dot(other, normal) > dot(point, normal)
        };
        nodes.iter().any(faces)
    })
}

/// The axis along which the cell most exceeds the limit on its width over a hole's radius. The radius is measured between
/// the two nodes whose normals differ most.
fn find_axis_wider_than_hole(cell: &Cell, boundaries: &[(usize, QuadraturePoints)]) -> Option<usize> {
    let nodes = list_reference_nodes(cell, boundaries);
    let pairs = nodes.iter().flat_map(|first| nodes.iter().map(move |second| (first, second)));
    let ((start, start_normal), (end, end_normal)) =
        pairs.min_by(|a, b| dot(a.0.1, a.1.1).total_cmp(&dot(b.0.1, b.1.1)))?;
    let turn = |axis: usize| start_normal[axis] - end_normal[axis];
    // The ratio is positive on a hole. The reference cell is 2 wide.
    let ratios = cell
        .free_axes()
        .filter(|&axis| turn(axis).abs() > MIN_NORMAL_CHANGE)
        .map(|axis| (axis, 2.0 * turn(axis) / (end[axis] - start[axis])));
    ratios
        .filter(|&(_, ratio)| ratio > MAX_WIDTH_OVER_HOLE_RADIUS)
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(axis, _)| axis)
}

fn dot(left: Point, right: Point) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// A box within `cell` around some quadrature nodes, with a margin for what lies beyond the outermost ones.
pub(crate) fn fit_hull(cell: &Cell, points: impl Iterator<Item = Point> + Clone) -> Cell {
    cell.free_axes().fold(*cell, |hull, axis| {
        let low = points.clone().map(|point| point[axis]).fold(f64::INFINITY, f64::min);
        let high = points.clone().map(|point| point[axis]).fold(f64::NEG_INFINITY, f64::max);
        let margin = HULL_MARGIN * (high - low) + f64::EPSILON * (cell.width(axis) + high.abs());
        hull.with_interval(axis, [(low - margin).max(cell.low[axis]), (high + margin).min(cell.high[axis])])
    })
}
