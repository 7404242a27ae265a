//! A model's collocation points.
//!
//! The network spans a whole time slab. The mesh only sets the density of the points: each cell gets the same number.
//! Points are stored in reference coordinates, so their tables serve every task and every slab.

use std::ops::Range;

use raphson_dsl::{Constraint, Domain, MAX_AXES, MultiIndex, Point, PointWithNormal, Program, Support, quasi_random};

use super::slabs::{previous_slab_box, slab_bounding_box};
use crate::assembly::variables::required_derivatives;
use crate::error::{Error, Result};
use crate::mesh::{
    Cell, ConstraintPoints, ConstraintSampler, Mesh, PreorderNode, QuadraturePoints, QuadratureRule, sample_cells,
};
use crate::nn::Warp;
use crate::problem::Task;

/// The points along each axis of a cell, for one to four axes. Faces get twice as many.
const POINTS_PER_AXIS: [usize; MAX_AXES] = [6, 3, 2, 2];
/// A pin has moved if its position, as a fraction of its axis, differs by more than this.
const PIN_TOLERANCE: f64 = 1e-12;

pub(crate) fn points_per_cell(axis_count: usize) -> usize {
    POINTS_PER_AXIS[axis_count - 1].pow(axis_count as u32)
}

/// Evenly spaced nodes, with an offset that depends on `cell`, so that neighbours do not line up, and on `shift`.
///
/// A model file stores only its mesh, so stored models depend on every constant here.
fn build_lattice_rule(slab_box: &Cell, cell: &Cell, shift: usize) -> QuadratureRule {
    const AXIS_PRIMES: [f64; MAX_AXES] = [7919.0, 104_729.0, 1_299_709.0, 15_485_863.0];
    const HASH_MODULUS: usize = 10_007;
    // It exceeds the modulus, so no two shifts share an offset.
    const SHIFT_STRIDE: usize = 10_009;
    let axis_count = slab_box.free_axes().count();
    let is_face = cell.free_axes().count() < axis_count;
    let node_count = POINTS_PER_AXIS[axis_count - 1] * if is_face { 2 } else { 1 };
    let mut hash = 0;
    for (coordinate, prime) in slab_box.to_reference(cell.centre()).into_iter().zip(AXIS_PRIMES) {
        hash += ((coordinate + 1.0) * prime + 0.123) as usize;
    }
    QuadratureRule::uniform([node_count; MAX_AXES], quasi_random(hash % HASH_MODULUS + shift * SHIFT_STRIDE))
}

/// Points in the reference coordinates of `slab_box`, which differ from the collocation points unless `shift` is 0.
/// They are weighted as by [`sample_cells`].
pub(crate) fn sample_held_out_points(
    domain: &Domain,
    mesh: &Mesh,
    slab_box: &Cell,
    shift: usize,
    volume_exponent: f64,
) -> QuadraturePoints {
    let rule = |cell: &Cell| build_lattice_rule(slab_box, cell, shift);
    sample_cells(domain, &mesh.bounding_boxes, rule, volume_exponent).into_reference(slab_box)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConstraintRole {
    Equations,
    /// Applies to the first slab only.
    InitialCondition,
    /// Joins each later slab to the previous one, which is its second view.
    SlabJoin,
    Other,
}

impl ConstraintRole {
    fn classify(program: &Program, constraint: &Constraint, slab_count: usize) -> Self {
        if constraint.is_equations() {
            return Self::Equations;
        }
        let Some(time) = program.time else { return Self::Other };
        let is_time_join = constraint.support == Support::Join(time);
        if is_time_join && slab_count > 1 {
            Self::SlabJoin
        } else if is_time_join || constraint.pin(time).is_some() {
            Self::InitialCondition
        } else {
            Self::Other
        }
    }
}

/// The collocation points of one constraint.
#[derive(Clone)]
pub(crate) struct ConstraintGroup {
    pub constraint: usize,
    pub role: ConstraintRole,
    /// The number of points in each view.
    pub point_count: usize,
    /// The index of each view's first point. An interface has two views: the upper side, then the lower.
    pub view_offsets: Vec<usize>,
}

impl ConstraintGroup {
    /// The indices of the first view's points, which carry the rows.
    pub fn point_indices(&self) -> Range<usize> {
        self.view_offsets[0]..self.view_offsets[0] + self.point_count
    }
}

pub(crate) struct Collocation {
    /// The equations come first.
    pub groups: Vec<ConstraintGroup>,
    /// In the reference coordinates of a time slab.
    pub points: QuadraturePoints,
    /// For each point, the index of its cell.
    pub cell_indices: Vec<usize>,
    /// For each point, the widths of its cell as fractions of the slab's.
    pub cell_sizes: Vec<Point>,
    /// The derivatives that any group reads.
    pub orders: Vec<MultiIndex>,
    pub slab_count: usize,
    mesh_preorder: Vec<PreorderNode>,
    /// The position of each pin, as a fraction of its axis. A task that moves one would need other points.
    pin_fractions: Vec<f64>,
}

fn compute_pin_fractions(domain: &Domain) -> Vec<f64> {
    let pins = domain.program.constraints.iter().flat_map(|constraint| &constraint.pins);
    pins.map(|pin| (domain.position(pin) - domain.low[pin.axis]) / domain.extent(pin.axis)).collect()
}

/// Whether `points` join two cells of one slab. The network is smooth there, so such a join needs no rows.
fn is_interior_join(domain: &Domain, points: &ConstraintPoints) -> bool {
    let Support::Join(axis) = domain.program.constraints[points.constraint].support else { return false };
    let is_periodic_face = domain.program.axes[axis].periodic && points.cell.low[axis] == domain.low[axis];
    !points.views[1].is_previous_slab && !is_periodic_face
}

/// Returns an error if the problem uses a feature that models do not support.
pub(crate) fn check_learnable(task: &Task) -> Result<()> {
    let program = task.program();
    let integral = program.constraints.iter().find(|constraint| matches!(constraint.support, Support::Integrand(_)));
    let box_varies = program.axes.iter().any(|axis| axis.bounds.varies_by_task());
    let moving_region = program.regions.iter().find(|region| box_varies || region.level.varies_by_task());
    let unsupported_features = [
        (program.unknowns.first().map(|unknown| unknown.span), "an `unknown`"),
        (program.observations.first().map(|observation| observation.span), "observations"),
        (integral.map(|constraint| constraint.residuals[0]), "an `integral`"),
        (moving_region.map(|region| region.span), "a region that moves from task to task"),
    ];
    for (span, feature) in unsupported_features {
        if let Some(span) = span {
            let message = format!("a model cannot yet learn a family with {feature}");
            return Err(task.problem.diagnostic_error(span, message, "`solve` handles it with no model"));
        }
    }
    Ok(())
}

impl Collocation {
    /// `mesh` covers the first slab of `domain`.
    pub fn new(domain: &Domain, mesh: &Mesh, slab_count: usize) -> Self {
        Self::with_shift(domain, mesh, slab_count, 0)
    }

    /// Other points in the same cells. Each `shift` gives a different set.
    pub fn resample(&self, domain: &Domain, shift: usize) -> Self {
        let slab_box = slab_bounding_box(domain, 0, self.slab_count);
        let mesh = Mesh::from_preorder(domain, slab_box, &mut self.mesh_preorder.iter().copied())
            .expect("`mesh_preorder` was written by `Mesh::to_preorder`");
        Self::with_shift(domain, &mesh, self.slab_count, shift)
    }

    fn with_shift(domain: &Domain, mesh: &Mesh, slab_count: usize, shift: usize) -> Self {
        let program = domain.program;
        let slab_box = slab_bounding_box(domain, 0, slab_count);
        let previous_mesh = match program.time {
            Some(time) if slab_count > 1 => Some(Mesh::single(previous_slab_box(program, time, &slab_box))),
            _ => None,
        };
        let sampler = ConstraintSampler {
            domain,
            mesh,
            previous_mesh: previous_mesh.as_ref(),
            slabs: vec![0],
            rule: &|cell| build_lattice_rule(&slab_box, cell, shift),
        };
        let cell_count = mesh.cells.len();
        let mut point_sets: Vec<_> = (0..cell_count).flat_map(|cell| sampler.sample_patch(cell, |_| true)).collect();
        point_sets.retain(|points| !is_interior_join(domain, points));
        point_sets.sort_by_key(|points| points.constraint);

        let mut collocation = Self {
            groups: Vec::new(),
            points: QuadraturePoints::default(),
            cell_indices: Vec::new(),
            cell_sizes: Vec::new(),
            orders: Vec::new(),
            slab_count,
            mesh_preorder: mesh.to_preorder(&slab_box),
            pin_fractions: compute_pin_fractions(domain),
        };
        for group in point_sets.chunk_by(|first, second| first.constraint == second.constraint) {
            collocation.add_group(program, &slab_box, cell_count, group);
        }
        collocation
    }

    /// Adds `point_sets`, which all belong to one constraint.
    fn add_group(&mut self, program: &Program, slab_box: &Cell, cell_count: usize, point_sets: &[ConstraintPoints]) {
        let mut view_offsets = Vec::new();
        for view_index in 0..point_sets[0].views.len() {
            view_offsets.push(self.points.len());
            for points in point_sets {
                self.add_view(program, slab_box, cell_count, points, view_index);
            }
        }
        let constraint_index = point_sets[0].constraint;
        let constraint = &program.constraints[constraint_index];
        self.groups.push(ConstraintGroup {
            constraint: constraint_index,
            role: ConstraintRole::classify(program, constraint, self.slab_count),
            point_count: point_sets.iter().map(|points| points.quadrature.len()).sum(),
            view_offsets,
        });
        self.orders.extend(required_derivatives(constraint));
    }

    /// Adds one view of `points`, in the reference coordinates of its slab.
    fn add_view(
        &mut self,
        program: &Program,
        slab_box: &Cell,
        cell_count: usize,
        points: &ConstraintPoints,
        view_index: usize,
    ) {
        let view = &points.views[view_index];
        for (index, (node, weight)) in points.quadrature.iter().enumerate() {
            let mut point = view.reference_points[index];
            // The previous slab is a single patch, so its reference coordinates are already the slab's.
            if !view.is_previous_slab {
                point = slab_box.to_reference(view.bounding_box.to_physical(point));
            }
            // The network jumps at a split, so the lower side is read just below it.
            if let Support::Split(split) = program.constraints[points.constraint].support
                && view_index == 1
            {
                point[program.splits[split].axis] -= Warp::JUMP_OFFSET;
            }
            self.points.push(PointWithNormal { point, normal: node.normal }, weight / cell_count as f64);
            self.cell_indices.push(points.views[0].patch);
            self.cell_sizes.push(std::array::from_fn(|axis| {
                if axis < program.axes.len() { points.lengths[index][axis] / slab_box.width(axis) } else { 0.0 }
            }));
        }
    }

    pub fn reference_points(&self) -> Vec<Point> {
        self.points.points().collect()
    }

    /// Returns the domain of `task`, or an error if its conditions do not lie on the collocation points.
    pub fn check_task<'a>(&self, task: &'a Task) -> Result<Domain<'a>> {
        let domain = task.checked_domain()?;
        for (actual, expected) in compute_pin_fractions(&domain).into_iter().zip(&self.pin_fractions) {
            if (actual - expected).abs() > PIN_TOLERANCE {
                let message =
                    "a condition's position moves within the box from task to task, which a model cannot follow yet";
                return Err(Error::Input(format!("{message}; solve with no model")));
            }
        }
        Ok(domain)
    }
}
