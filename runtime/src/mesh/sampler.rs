//! Generates points: those of each constraint, with the patches that it reads there, and those that sample the domain.

use raphson_dsl::{Constraint, Domain, Point, Support, with_coordinate};

use super::cell::Cell;
use super::quadrature::{QuadraturePoints, QuadratureRule};
use super::tree::Mesh;

/// A set of points in the reference coordinates of one patch.
#[derive(Clone, Debug)]
pub(crate) struct PatchView {
    pub patch: usize,
    /// Whether the patch belongs to the previous time slab, whose coefficients are known.
    pub is_previous_slab: bool,
    pub bounding_box: Cell,
    /// From -1 to 1 across `bounding_box`.
    pub reference_points: Vec<Point>,
}

impl PatchView {
    fn new(mesh: &Mesh, patch: usize, points: impl Iterator<Item = Point>) -> Self {
        let bounding_box = mesh.bounding_boxes[patch];
        let reference_points = points.map(|point| bounding_box.to_reference(point)).collect();
        Self { patch, is_previous_slab: false, bounding_box, reference_points }
    }
}

/// The points of one constraint on one cell or face.
#[derive(Clone, Debug)]
pub(crate) struct ConstraintPoints {
    pub constraint: usize,
    /// The cell, or face of one, that the points cover.
    pub cell: Cell,
    pub quadrature: QuadraturePoints,
    /// At each point, the local length along each axis, by which the row scaling measures derivatives.
    pub lengths: Vec<Point>,
    /// One view, or at an interface the upper side and then the lower.
    pub views: Vec<PatchView>,
    /// An index into [`Mesh::slabs`].
    pub slab: usize,
}

impl ConstraintPoints {
    /// Points within one patch.
    pub fn within_patch(
        mesh: &Mesh,
        patch: usize,
        constraint: usize,
        cell: Cell,
        quadrature: QuadraturePoints,
    ) -> Self {
        let lengths = vec![mesh.bounding_boxes[patch].widths(); quadrature.len()];
        let view = PatchView::new(mesh, patch, quadrature.points());
        Self { constraint, cell, quadrature, lengths, views: vec![view], slab: 0 }
    }
}

pub(crate) struct ConstraintSampler<'a> {
    pub domain: &'a Domain<'a>,
    pub mesh: &'a Mesh,
    /// The mesh of the previous time slab.
    pub previous_mesh: Option<&'a Mesh>,
    /// The result of [`Mesh::slabs`].
    pub slabs: Vec<usize>,
    /// Gives the rule for a cell or face.
    pub rule: &'a (dyn Fn(&Cell) -> QuadratureRule + Sync),
}

/// A patch's face along `axis`, and where to look for the patches on its other side.
struct Interface<'a> {
    face: Cell,
    axis: usize,
    neighbour_mesh: &'a Mesh,
    /// Where the neighbours end along `axis`. It differs from the face's position across a periodic boundary.
    neighbour_position: f64,
    is_previous_slab: bool,
}

impl ConstraintSampler<'_> {
    /// The non-empty point sets that belong to `patch`, for the constraints that `is_selected` accepts.
    pub fn sample_patch(&self, patch: usize, is_selected: impl Fn(&Constraint) -> bool) -> Vec<ConstraintPoints> {
        let mut point_sets = Vec::new();
        for (index, constraint) in self.domain.program.constraints.iter().enumerate() {
            if is_selected(constraint) {
                point_sets.extend(self.sample_part(index, patch, self.mesh.bounding_boxes[patch]));
            }
        }
        point_sets
    }

    /// The non-empty point sets of one constraint in `part` of a patch. A join ignores `part`.
    pub fn sample_part(&self, constraint_index: usize, patch: usize, part: Cell) -> Vec<ConstraintPoints> {
        let slab = self.find_slab(patch);
        let mut point_sets = self.sample_constraint(constraint_index, patch, part, slab);
        point_sets.retain(|points| !points.quadrature.nodes.is_empty());
        for points in &mut point_sets {
            points.slab = slab;
        }
        point_sets
    }

    fn find_slab(&self, patch: usize) -> usize {
        let start_time = |patch: usize| self.domain.program.time.map(|time| self.mesh.cells[patch].low[time]);
        self.slabs.iter().position(|&first_patch| start_time(first_patch) == start_time(patch)).unwrap_or(0)
    }

    /// The points of an initial condition, or of the join in time, that lie on the support of `condition`.
    pub fn sample_start_on(&self, constraint_index: usize, condition: usize, patch: usize) -> Vec<ConstraintPoints> {
        let mut point_sets = Vec::new();
        for start in self.sample_part(constraint_index, patch, self.mesh.bounding_boxes[patch]) {
            for mut points in self.sample_part(condition, patch, start.cell) {
                let is_active = |node| self.domain.passes_filter(&self.domain.program.constraints[condition], node);
                for (weight, &node) in points.quadrature.weights.iter_mut().zip(&points.quadrature.nodes) {
                    *weight *= f64::from(is_active(node));
                }
                points.constraint = constraint_index;
                if let (Some(earlier), Some(time)) = (start.views.get(1), self.domain.program.time) {
                    // Across a periodic boundary the earlier patch ends at another time.
                    let to_reference = |point| {
                        with_coordinate(
                            earlier.bounding_box.to_reference(point),
                            time,
                            earlier.reference_points[0][time],
                        )
                    };
                    let reference_points = points.quadrature.points().map(to_reference).collect();
                    points.views.push(PatchView { reference_points, ..*earlier });
                }
                point_sets.push(points);
            }
        }
        point_sets
    }

    fn sample_constraint(
        &self,
        constraint_index: usize,
        patch: usize,
        part: Cell,
        slab: usize,
    ) -> Vec<ConstraintPoints> {
        let program = self.domain.program;
        let constraint = &program.constraints[constraint_index];
        let bounding_box = self.mesh.bounding_boxes[patch];
        let Some(cell) = self.restrict_to_pins(constraint, part) else { return Vec::new() };
        let within_patch =
            |cell, quadrature| ConstraintPoints::within_patch(self.mesh, patch, constraint_index, cell, quadrature);
        match constraint.support {
            Support::Domain => vec![within_patch(cell, self.sample_cell(&cell, self.domain.pinned_normal(constraint)))],
            Support::Integrand(_) => {
                let mut quadrature = self.sample_cell(&cell, Point::default());
                let volume: f64 = program.space_axes().map(|axis| cell.width(axis)).product();
                for weight in &mut quadrature.weights {
                    *weight *= volume;
                }
                vec![within_patch(cell, quadrature)]
            }
            // A global constraint does not depend on space, so only the first patch of each slab gets it.
            Support::Global if self.slabs[slab] == patch => {
                let time_line = program.space_axes().fold(cell, |line, axis| line.flattened(axis, cell.low[axis]));
                vec![within_patch(time_line, QuadraturePoints::grid(&time_line, &(self.rule)(&time_line)))]
            }
            Support::Global => Vec::new(),
            Support::Boundary | Support::BoxFaces | Support::Region(_) => {
                let boundaries = self.sample_boundaries(constraint.support, cell);
                boundaries.into_iter().map(|(cell, quadrature)| within_patch(cell, quadrature)).collect()
            }
            Support::Split(split) => {
                // The patch above a split owns its rows.
                let axis = program.splits[split].axis;
                if cell.low[axis] != bounding_box.low[axis] {
                    return Vec::new();
                }
                let interface = Interface {
                    face: cell,
                    axis,
                    neighbour_mesh: self.mesh,
                    neighbour_position: cell.low[axis],
                    is_previous_slab: false,
                };
                self.sample_interface(constraint_index, patch, &interface)
            }
            Support::Join(axis) => match self.find_join(patch, axis) {
                Some(interface) => self.sample_interface(constraint_index, patch, &interface),
                None => Vec::new(),
            },
        }
    }

    /// Points in the part of `cell` that lies in the domain, all with the same `normal`.
    fn sample_cell(&self, cell: &Cell, normal: Point) -> QuadraturePoints {
        let mut quadrature = QuadraturePoints::in_domain(self.domain, cell, &(self.rule)(cell));
        for node in &mut quadrature.nodes {
            node.normal = normal;
        }
        quadrature
    }

    /// The points on each boundary in `cell` that `support` covers, with the face or cell that they lie in.
    fn sample_boundaries(&self, support: Support, cell: Cell) -> Vec<(Cell, QuadraturePoints)> {
        let domain = self.domain;
        let mut boundaries = Vec::new();
        for axis in domain.program.space_axes().filter(|&axis| domain.covers(support, Support::BoxFaces, axis)) {
            for (cell_corner, domain_corner, sign) in [(cell.low, domain.low, -1.0), (cell.high, domain.high, 1.0)] {
                if cell_corner[axis] == domain_corner[axis] {
                    let face = cell.flattened(axis, domain_corner[axis]);
                    let normal = with_coordinate(Point::default(), axis, sign);
                    boundaries.push((face, self.sample_cell(&face, normal)));
                }
            }
        }
        if !domain.program.regions.is_empty() {
            let is_covered = |region| domain.covers(support, Support::Region(region), 0);
            let rule = (self.rule)(&cell);
            boundaries.push((cell, QuadraturePoints::on_region_boundaries(domain, &cell, &rule, is_covered)));
        }
        boundaries
    }

    /// The part of `cell` at the positions of all the constraint's pins. `None` if a pin lies outside it.
    fn restrict_to_pins(&self, constraint: &Constraint, mut cell: Cell) -> Option<Cell> {
        for pin in &constraint.pins {
            let position = self.domain.position(pin);
            if !(cell.low[pin.axis]..=cell.high[pin.axis]).contains(&position) {
                return None;
            }
            cell = cell.flattened(pin.axis, position);
        }
        Some(cell)
    }

    /// The interface that joins `patch` along `axis` to the patches below it, across a periodic boundary, or to the
    /// previous time slab. `None` at a split, where the fields may jump.
    fn find_join(&self, patch: usize, axis: usize) -> Option<Interface<'_>> {
        let domain = self.domain;
        let bounding_box = self.mesh.bounding_boxes[patch];
        if let Some(previous_mesh) = self.previous_mesh
            && domain.program.time == Some(axis)
        {
            let start_time = if domain.program.backwards { bounding_box.high[axis] } else { bounding_box.low[axis] };
            return Some(Interface {
                face: bounding_box.flattened(axis, start_time),
                axis,
                neighbour_mesh: previous_mesh,
                neighbour_position: start_time,
                is_previous_slab: true,
            });
        }
        let position = bounding_box.low[axis];
        if domain.splits(axis).contains(&position) {
            return None;
        }
        let is_periodic_face = position == domain.low[axis] && domain.program.axes[axis].periodic;
        Some(Interface {
            face: bounding_box.flattened(axis, position),
            axis,
            neighbour_mesh: self.mesh,
            neighbour_position: if is_periodic_face { domain.high[axis] } else { position },
            is_previous_slab: false,
        })
    }

    /// One point set for each neighbour that shares part of the face.
    fn sample_interface(&self, constraint_index: usize, patch: usize, interface: &Interface) -> Vec<ConstraintPoints> {
        let &Interface { face, axis, neighbour_mesh, neighbour_position, is_previous_slab } = interface;
        let is_neighbour_above = is_previous_slab && self.domain.program.backwards;
        let mut point_sets = Vec::new();
        for neighbour in neighbour_mesh.find_touching_patches(&face.flattened(axis, neighbour_position)) {
            let neighbour_box = neighbour_mesh.bounding_boxes[neighbour];
            let neighbour_end = if is_neighbour_above { neighbour_box.low[axis] } else { neighbour_box.high[axis] };
            if neighbour_end != neighbour_position {
                continue;
            }
            let Some(shared_face) = face.intersect(&neighbour_box) else { continue };
            let quadrature = self.sample_cell(&shared_face, Point::default());
            let neighbour_points = quadrature.points().map(|point| with_coordinate(point, axis, neighbour_position));
            let neighbour_view = PatchView::new(neighbour_mesh, neighbour, neighbour_points);
            let mut points =
                ConstraintPoints::within_patch(self.mesh, patch, constraint_index, shared_face, quadrature);
            points.views.push(PatchView { is_previous_slab, ..neighbour_view });
            for lengths in &mut points.lengths {
                lengths[axis] = lengths[axis].min(neighbour_box.width(axis));
            }
            point_sets.push(points);
        }
        point_sets
    }
}

/// Points in the part of each cell that lies in the domain, with weights that sum to one. A cell's weight is its volume
/// to the power `volume_exponent`: at 1, a weighted sum is the mean over the cells.
pub(crate) fn sample_cells(
    domain: &Domain,
    cells: &[Cell],
    rule: impl Fn(&Cell) -> QuadratureRule,
    volume_exponent: f64,
) -> QuadraturePoints {
    let mut points = QuadraturePoints::default();
    for cell in cells {
        let cell_weight = cell.volume_fraction(domain).powf(volume_exponent);
        for (node, weight) in QuadraturePoints::in_domain(domain, cell, &rule(cell)).iter() {
            points.push(node, weight * cell_weight);
        }
    }
    let total_weight: f64 = points.weights.iter().sum();
    for weight in &mut points.weights {
        *weight /= total_weight;
    }
    points
}

/// Rejection sampling: maps points of the unit box to the domain's box, and keeps those that lie in the domain.
pub(crate) fn sample_domain(domain: &Domain, unit_points: impl Iterator<Item = Point>) -> impl Iterator<Item = Point> {
    unit_points.map(|fractions| domain.point_at(fractions)).filter(|&point| domain.in_regions(point))
}
