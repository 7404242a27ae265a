//! The initial mesh: its patches end at discontinuities in the data, and every condition has collocation points.

use raphson_dsl::{Constraint, MAX_AXES, PointWithNormal, Support, with_coordinate};

use super::discretization::Discretization;
use crate::mesh::{ConstraintSampler, Mesh};
use crate::solver::waves::mark_unresolved_waves;

#[derive(Clone, Copy, Debug)]
pub(super) struct InitialMeshOptions {
    /// The cuts along one axis, when one to four axes are cut. They multiply, so further ones are left to refinement.
    pub max_cuts: [usize; MAX_AXES],
    /// The same for the breakpoints of time stepping, which only add slabs.
    pub max_time_cuts: usize,
    /// The radians by which a wave that the equations carry may turn across a patch, per degree of the coarse level.
    pub max_phase_per_degree: f64,
    /// Cuts closer than this many position tolerances count as one, which avoids degenerate patches.
    pub min_cut_spacing: f64,
    /// The bisections around one small hole, or around one condition that has no points.
    pub max_bisections: usize,
    /// The quasi-random samples that are drawn to find one point of a condition's support.
    pub support_sample_count: usize,
    /// A region's boundary is resolved if the points at these depths behind it, relative to the patch's width, all lie
    /// outside the domain. The patch's quadrature lines then intersect the boundary.
    pub boundary_depths: [f64; 3],
    /// If the point at this relative depth is inside the domain, the normal runs along the boundary, as at a corner.
    pub corner_depth: f64,
}

impl Default for InitialMeshOptions {
    fn default() -> Self {
        Self {
            max_cuts: [400, 24, 8, 4],
            max_time_cuts: 100_000,
            max_phase_per_degree: 0.6,
            min_cut_spacing: 1e3,
            max_bisections: 24,
            support_sample_count: 20_000,
            boundary_depths: [0.01, 0.05, 0.25],
            corner_depth: 1e-7,
        }
    }
}

impl Discretization<'_> {
    /// For each axis, the sorted positions at which patches or slabs must end.
    pub fn find_fixed_cuts(&self) -> Vec<Vec<f64>> {
        (0..self.domain.program.axes.len()).map(|axis| self.find_cuts_along(axis)).collect()
    }

    fn find_cuts_along(&self, axis: usize) -> Vec<f64> {
        let options = &self.options.initial_mesh;
        let domain = &self.domain;
        let is_time = self.stepping_axis == Some(axis);
        let max_cuts = if is_time { options.max_time_cuts } else { options.max_cuts[self.mesh_axes().count() - 1] };
        let min_spacing = if is_time { 1.0 } else { options.min_cut_spacing } * domain.position_tolerance(axis);

        let mut cuts = [vec![domain.low[axis]], domain.splits(axis), vec![domain.high[axis]]].concat();
        cuts.dedup();
        for position in self.find_nonsmooth_positions(axis) {
            let index = cuts.partition_point(|&cut| cut < position);
            let is_distinct = (1..cuts.len()).contains(&index)
                && (position - cuts[index - 1]).min(cuts[index] - position) > min_spacing;
            if is_distinct && cuts.len() < max_cuts + 2 {
                cuts.insert(index, position);
            }
        }
        cuts[1..cuts.len() - 1].to_vec()
    }

    /// Where the solution may lose smoothness along `axis`: at conditions, at jumps, kinks and layers in the data, and
    /// at the knots around the rough parts of a table.
    fn find_nonsmooth_positions(&self, axis: usize) -> impl Iterator<Item = f64> {
        let domain = &self.domain;
        let program = domain.program;
        let hyperplanes = program.constraints.iter().filter(|constraint| constraint.pins.len() == 1);
        let conditions = hyperplanes.filter_map(move |constraint| constraint.pin(axis)).map(|pin| domain.position(pin));

        let formulas = (0..program.inputs.len()).filter_map(|input| self.task.formula(input));
        let switches = program.switches.iter().chain(formulas.flat_map(|formula| &formula.switches));
        let switch_positions = domain.find_switch_positions(axis, switches);

        conditions.chain(switch_positions).chain(self.task.find_table_breakpoints(axis, self.tol))
    }

    /// Cuts the box at `cuts`, and bisects it around each wave, hole or condition that the points would miss.
    pub fn build_initial_mesh(&self, cuts: &[Vec<f64>]) -> Mesh {
        let domain = &self.domain;
        let program = domain.program;
        let mut mesh_cuts = cuts.to_vec();
        if let Some(time) = self.stepping_axis {
            mesh_cuts[time].clear();
        }
        let mut mesh = Mesh::new(domain, &mesh_cuts);
        loop {
            let max_phase = self.options.initial_mesh.max_phase_per_degree * self.coarse.basis.degree as f64;
            let refined = mesh.refine_patches(domain, &mark_unresolved_waves(domain, &mesh.bounding_boxes, max_phase));
            let patch_count = refined.cells.len();
            if patch_count <= mesh.cells.len()
                || patch_count > self.options.refinement.max_patches
                || !self.fits_in_memory(patch_count)
            {
                break;
            }
            mesh = refined;
        }
        for boundary in (0..program.regions.len()).flat_map(|region| domain.find_boundary_points(region)) {
            self.bisect_until(&mut mesh, boundary, |mesh| self.resolves_boundary(mesh, boundary));
        }
        for constraint in &program.constraints {
            let is_pointwise = matches!(
                constraint.support,
                Support::Domain | Support::Boundary | Support::BoxFaces | Support::Region(_)
            );
            let may_be_missed = is_pointwise && (constraint.filter.is_some() || !program.regions.is_empty());
            if may_be_missed
                && let Some(sample) = domain.samples(constraint, self.options.initial_mesh.support_sample_count).next()
            {
                self.bisect_until(&mut mesh, sample, |mesh| self.has_points_near(mesh, constraint, sample));
            }
        }
        mesh
    }

    /// Bisects the patch that contains `location` along every space axis, until `is_resolved` holds.
    fn bisect_until(&self, mesh: &mut Mesh, location: PointWithNormal, is_resolved: impl Fn(&Mesh) -> bool) {
        for _ in 0..self.options.initial_mesh.max_bisections {
            if is_resolved(mesh) {
                return;
            }
            let mut marks = vec![Vec::new(); mesh.cells.len()];
            marks[mesh.locate(location.point)] = self.domain.program.space_axes().collect();
            *mesh = mesh.refine_patches(&self.domain, &marks);
        }
    }

    /// Whether the patch around a point of a region's boundary is small against the part that the region removes there.
    fn resolves_boundary(&self, mesh: &Mesh, PointWithNormal { point, normal }: PointWithNormal) -> bool {
        let options = &self.options.initial_mesh;
        let bounding_box = mesh.bounding_boxes[mesh.locate(point)];
        let squared_width = |axis: usize| (normal[axis] * bounding_box.width(axis)).powi(2);
        let normal_width = self.domain.program.space_axes().map(squared_width).sum::<f64>().sqrt();
        let is_inside = |depth: f64| {
            self.domain.contains(std::array::from_fn(|axis| point[axis] + depth * normal_width * normal[axis]), 0.0)
        };
        is_inside(options.corner_depth) || !options.boundary_depths.into_iter().any(is_inside)
    }

    /// Whether the patch around `sample`, a point of the constraint's support, has collocation points for it.
    fn has_points_near(&self, mesh: &Mesh, constraint: &Constraint, sample: PointWithNormal) -> bool {
        let sampler = ConstraintSampler {
            domain: &self.domain,
            mesh,
            previous_mesh: None,
            slabs: vec![0],
            rule: &|_| self.coarse.rule.clone(),
        };
        let point_sets = sampler.sample_patch(mesh.locate(sample.point), |other| std::ptr::eq(other, constraint));
        point_sets.iter().flat_map(|points| &points.quadrature.nodes).any(|&node| {
            // The filter may depend on time, which this mesh does not resolve.
            let point = match self.domain.program.time {
                Some(time) => with_coordinate(node.point, time, sample.point[time]),
                None => node.point,
            };
            self.domain.passes_filter(constraint, PointWithNormal { point, ..node })
        })
    }
}
