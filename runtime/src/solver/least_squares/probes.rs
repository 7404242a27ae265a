//! The residual between the collocation points: on a uniform grid, and inside each feature that both could miss.

use raphson_dsl::{Constraint, MAX_AXES, Point, Support, Var};
use rayon::prelude::*;

use super::discretization::{Discretization, RowSelection};
use super::indicator::sum_squared_residuals;
use super::linear_solver::PatchLinearSolver;
use crate::assembly::{AssemblyContext, PatchSystem, ResidualBlock, RowWeighting, SystemState, compute_row_scales};
use crate::mesh::{Cell, ConstraintPoints, ConstraintSampler, QuadratureRule};
use crate::solver::hidden_features::{FeatureSearch, is_event};
use crate::space::TimeSlab;

#[derive(Clone, Copy, Debug)]
pub(super) struct ProbeOptions {
    /// The grid's points per axis of the whole domain, on supports of one to four dimensions. They find what is narrow
    /// though none of its parts is, such as a sum of many sines.
    pub points_per_axis: [f64; MAX_AXES],
    /// The fewest points per axis of one patch or one feature.
    pub min_point_count: usize,
    /// The position of a probe within its grid cell. It is off centre, so that probes avoid points of symmetry.
    pub offset: f64,
}

impl Default for ProbeOptions {
    fn default() -> Self {
        Self { points_per_axis: [2048.0, 128.0, 26.0, 12.0], min_point_count: 3, offset: 0.43 }
    }
}

/// What the probes of one slab show.
pub(super) struct ProbeResiduals {
    /// For each patch and axis, as [`sum_squared_residuals`] gives them.
    pub squares: Vec<Point>,
    pub crosses_jump: bool,
    /// The relative error that the features between the collocation points would leave in the whole solution.
    pub missed_error: f64,
}

impl Discretization<'_> {
    /// `system` and `linear_solver` are those that gave `slab`, at the fine level.
    pub fn probe_residuals(
        &self,
        slab: &TimeSlab,
        system: &PatchSystem,
        state: &SystemState,
        linear_solver: &PatchLinearSolver,
    ) -> ProbeResiduals {
        let options = &self.options.probes;
        let depends_on_position = |constraint: &Constraint| {
            constraint.is_user_defined() && (constraint.filter.is_some() || reads_coordinate(constraint))
        };
        let build_rule = |cell: &Cell| {
            let density = options.points_per_axis[cell.free_axes().count().max(1) - 1];
            let counts = std::array::from_fn(|axis| {
                let count = (density * cell.width(axis) / self.domain.extent(axis)).ceil() as usize;
                count.max(options.min_point_count)
            });
            QuadratureRule::uniform(counts, [options.offset; MAX_AXES])
        };
        let selection =
            RowSelection { rule: &build_rule, includes: &depends_on_position, volume: Some(system.context.volume) };
        let (context, mut blocks) = self.assemble_blocks(&self.fine, &slab.mesh, None, &selection);

        // An integral has no pointwise residual, so its quadrature is compared with another rule.
        let is_integrand_with_data = |constraint: &Constraint| {
            matches!(constraint.support, Support::Integrand(_)) && reads_coordinate(constraint)
        };
        let selection =
            RowSelection { rule: &|_| self.coarse.rule.clone(), includes: &is_integrand_with_data, ..selection };
        if self.domain.program.constraints.iter().any(is_integrand_with_data) {
            blocks.extend(self.assemble_blocks(&self.fine, &slab.mesh, None, &selection).1);
        }

        let sampler = ConstraintSampler {
            domain: &self.domain,
            mesh: &slab.mesh,
            previous_mesh: None,
            slabs: slab.mesh.slabs(self.domain.program),
            rule: &build_rule,
        };
        let has_detectors = |block: &&ResidualBlock| {
            let is_probed = block.constraint.is_user_defined() || is_integrand_with_data(block.constraint);
            is_probed
                && self.features.get(block.points.constraint).is_some_and(|features| !features.detectors.is_empty())
        };
        let searched: Vec<_> = system.blocks.iter().filter(has_detectors).collect();
        let sample_features = |block: &&ResidualBlock| self.sample_features(&sampler, slab, &block.points);
        let found: Vec<_> = searched.par_iter().with_min_len(4).map(sample_features).collect();
        let crosses_jump = found.iter().any(|&(_, crosses_jump)| crosses_jump);
        let feature_points: Vec<_> = found.into_iter().flat_map(|(point_sets, _)| point_sets).collect();
        blocks.extend(feature_points.iter().map(|points| self.build_probe_block(&context, points.clone())));

        let probe_system = PatchSystem::new(context, blocks);
        let probe_state = probe_system.evaluate(slab.coefficients.clone());
        let row_scales =
            compute_row_scales(&probe_system, &probe_state, &linear_solver.scales, self.fine.row_weighting);
        let mut squares = sum_squared_residuals(&probe_system, &probe_state, &row_scales, true);
        let mut global_squares = self.sum_missed_sources(context, feature_points, slab, &linear_solver.scales);
        let missed_error = global_squares.iter().flatten().sum::<f64>().sqrt();
        let differences = sum_integrands(&probe_system, &probe_state).into_iter().zip(sum_integrands(system, state));
        for (index, (probed, collocated)) in differences.enumerate() {
            let layout = &system.context.layout;
            let (patch, integral) = (index / layout.integral_count, index % layout.integral_count);
            let Some(probed) = probed else { continue };
            let error = (probed - collocated.unwrap_or(0.0))
                / linear_solver.scales[layout.quantity(layout.integral_offset(integral, 0))];
            self.domain.program.space_axes().for_each(|axis| global_squares[patch][axis] += error * error);
        }
        for (patch, squares) in squares.iter_mut().enumerate() {
            // The indicator weights a patch by its volume, but these errors are those of the whole domain.
            let bounding_box = slab.mesh.bounding_boxes[patch];
            let volume_fraction = self
                .stepping_axis
                .map_or(bounding_box, |time| bounding_box.flattened(time, 0.0))
                .volume_fraction(&self.domain);
            squares
                .iter_mut()
                .zip(global_squares[patch])
                .for_each(|(square, global)| *square += global / volume_fraction);
        }
        ProbeResiduals { squares, crosses_jump, missed_error }
    }

    fn build_probe_block(&self, context: &AssemblyContext, points: ConstraintPoints) -> ResidualBlock<'_> {
        let constraint = &self.domain.program.constraints[points.constraint];
        self.fine.build_block(context, constraint, &self.task.problem.kernels()[points.constraint], points)
    }

    /// The squared error that each patch's missed sources would leave in the whole domain. A small patch's own rows are
    /// divided by large derivatives, and would hide it.
    fn sum_missed_sources(
        &self,
        context: AssemblyContext,
        point_sets: Vec<ConstraintPoints>,
        slab: &TimeSlab,
        scales: &[f64],
    ) -> Vec<Point> {
        let to_block = |mut points: ConstraintPoints| {
            let patch_box = points.views[0].bounding_box;
            let whole_fraction: f64 =
                points.cell.free_axes().map(|axis| patch_box.width(axis) / self.domain.extent(axis)).product();
            // The weights sum to the feature's fraction of its patch. A source acts by its integral, not by its L2 norm.
            let fraction: f64 = points.quadrature.weights.iter().sum();
            points.quadrature.weights.iter_mut().for_each(|weight| *weight *= fraction * whole_fraction.powi(2));
            points.lengths.fill(Cell::bounding_box(&self.domain).widths());
            self.build_probe_block(&context, points)
        };
        let system = PatchSystem::new(context, point_sets.into_iter().map(to_block).collect());
        let state = system.evaluate(slab.coefficients.clone());
        let row_scales =
            compute_row_scales(&system, &state, scales, RowWeighting { sharpness: 1.0, ..self.fine.row_weighting });
        sum_squared_residuals(&system, &state, &row_scales, false)
    }

    /// Points in each feature that `points` miss, weighted as parts of their cell, and whether the solution passes a jump.
    fn sample_features(
        &self,
        sampler: &ConstraintSampler,
        slab: &TimeSlab,
        points: &ConstraintPoints,
    ) -> (Vec<ConstraintPoints>, bool) {
        let mut point_sets = Vec::new();
        let mut crosses_jump = false;
        for detector in &self.features[points.constraint].detectors {
            let detection = FeatureSearch { domain: &self.domain, solution: slab, points, detector }.run();
            crosses_jump |= is_event(detector) && detection.varies();
            for feature in detection.features {
                let is_integrand =
                    matches!(self.domain.program.constraints[points.constraint].support, Support::Integrand(_));
                let cell = &points.cell;
                let fraction: f64 = cell.free_axes().map(|axis| feature.cell.width(axis) / cell.width(axis)).product();
                for mut probes in sampler.sample_part(points.constraint, points.views[0].patch, feature.cell) {
                    // An integrand's weights are volumes already.
                    probes
                        .quadrature
                        .weights
                        .iter_mut()
                        .for_each(|weight| *weight *= if is_integrand { 1.0 } else { fraction });
                    point_sets.extend((fraction > 0.0).then_some(probes));
                }
            }
        }
        (point_sets, crosses_jump)
    }
}

fn reads_coordinate(constraint: &Constraint) -> bool {
    constraint.tape.inputs.iter().any(|input| matches!(input, Var::Coordinate(_)))
}

/// `[patches, integrals]`: what each patch adds to the mean of each integrand's residual. `None` if it has no points.
fn sum_integrands(system: &PatchSystem, state: &SystemState) -> Vec<Option<f64>> {
    let layout = &system.context.layout;
    let mut sums = vec![None; layout.patch_count * layout.integral_count];
    for (block, evaluation) in system.zip_blocks(state) {
        let Support::Integrand(integral) = block.constraint.support else { continue };
        let terms = evaluation.residual(0).iter().zip(&block.points.quadrature.weights);
        let sum = sums[block.points.views[0].patch * layout.integral_count + integral].get_or_insert(0.0);
        *sum += terms.map(|(value, weight)| value * weight).sum::<f64>() / system.context.volume;
    }
    sums
}
