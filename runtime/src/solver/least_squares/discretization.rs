//! The two levels of a solve, and the assembly of a slab's least-squares system at either.

use std::sync::Arc;

use raphson_dsl::{Constraint, ConstraintFeatures, Domain, MAX_AXES, Program, StateVariable, Support};
use rayon::prelude::*;

use super::boundary_dynamics::list_dynamic_conditions;
use super::leak::may_have_singular_corner;
use super::options::LeastSquaresOptions;
use super::scale_history::ScaleHistory;
use crate::assembly::{AssemblyContext, PatchSystem, ResidualBlock, RowWeighting, required_derivatives};
use crate::backend::Kernel;
use crate::error::Result;
use crate::mesh::{Cell, ConstraintPoints, ConstraintSampler, Mesh, QuadraturePoints, QuadratureRule};
use crate::problem::{ObservationData, Task, check_point_in_domain};
use crate::solver::hidden_features::is_event;
use crate::solver::poles::PoleGuard;
use crate::space::{Basis, DofLayout, LegendreBasis, Projector, TimeSlab};

/// The quadrature weights of a face that no region cuts sum to 1, up to rounding.
const MIN_UNCUT_FACE_WEIGHT: f64 = 1.0 - 1e-12;

#[derive(Clone, Copy, Debug)]
pub(super) struct DiscretizationOptions {
    /// The coarse degree at a tolerance of 1, for one to four axes.
    pub base_degree: [f64; MAX_AXES],
    /// The degrees added per digit of the tolerance. Fewer with more axes, where a degree costs more.
    pub degree_per_digit: [f64; MAX_AXES],
    /// Further digits add no degree, since rounding errors dominate.
    pub max_digits: f64,
    /// Added to the coarse degree in a retry.
    pub extra_degree: usize,
    /// The fine degree minus the coarse one. Two, so that both even and odd functions gain a term.
    pub fine_degree_increment: usize,
    /// The Gauss points per axis minus the degree, for one to four axes. With one axis, `degree + 1` points would be
    /// interpolated exactly, and leave no residual for the indicator.
    pub extra_points: [usize; MAX_AXES],
    /// See [`RowWeighting::sharpness`].
    pub sharpness: f64,
    /// See [`RowWeighting::weight_by_patch_size`].
    pub weight_by_patch_size: bool,
    /// The levels have different weights, so that their difference shows any dependence on the weights.
    pub coarse_weights: LevelWeights,
    pub fine_weights: LevelWeights,
    /// The estimated memory of one slab's factorization.
    pub max_slab_bytes: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LevelWeights {
    /// The weight of the equations against the conditions and the continuity rows.
    pub equations: f64,
    /// The weight of the observations over the root of the pass's target. It is small, so that noisy data leave the equations satisfied.
    pub observations: f64,
}

impl Default for DiscretizationOptions {
    fn default() -> Self {
        Self {
            base_degree: [8.0, 4.0, 4.0, 5.0],
            degree_per_digit: [1.0, 1.0, 0.7, 0.5],
            max_digits: 13.0,
            extra_degree: 0,
            fine_degree_increment: 2,
            extra_points: [4, 1, 1, 1],
            sharpness: 4.0,
            weight_by_patch_size: false,
            coarse_weights: LevelWeights { equations: 1.0, observations: 0.1 },
            fine_weights: LevelWeights { equations: 2.0, observations: 0.03 },
            max_slab_bytes: 2.6e9,
        }
    }
}

impl DiscretizationOptions {
    /// Each derivative order above the second adds one degree.
    fn choose_coarse_degree(&self, program: &Program, tol: f64) -> usize {
        let index = program.axes.len() - 1;
        let digits = (-tol.log10()).min(self.max_digits);
        let max_order = program.components.iter().flat_map(|component| component.orders.0).max().map_or(0, usize::from);
        let degree = (self.base_degree[index] + self.degree_per_digit[index] * digits).round() as usize;
        degree + max_order.saturating_sub(2) + self.extra_degree
    }
}

/// The basis, the collocation points and the row weights of one level.
pub(super) struct Level {
    pub basis: Arc<LegendreBasis>,
    pub rule: QuadratureRule,
    points_per_axis: usize,
    pub row_weighting: RowWeighting,
    observation_weight: f64,
    /// Whether the error indicator also samples the residual between the collocation points.
    pub uses_probes: bool,
    pub tests_leak: bool,
}

/// The data of an `observe` statement, and the constraint that evaluates the observed component.
struct Observation<'a> {
    data: &'a ObservationData,
    constraint: Constraint,
    kernel: Kernel,
}

/// Which rows [`Discretization::assemble_blocks`] builds.
pub(super) struct RowSelection<'r> {
    /// The points on each cell.
    pub rule: &'r (dyn Fn(&Cell) -> QuadratureRule + Sync),
    pub includes: &'r (dyn Fn(&Constraint) -> bool + Sync),
    /// The volume of space. With `None` it is measured on the points of the first integrand.
    pub volume: Option<f64>,
}

/// What stays constant during the passes of a solve.
pub(super) struct Discretization<'a> {
    pub task: &'a Task,
    pub domain: Domain<'a>,
    pub tol: f64,
    pub options: LeastSquaresOptions,
    /// The time axis, if slabs are solved in sequence along it. Otherwise time is meshed like space.
    pub stepping_axis: Option<usize>,
    pub coarse: Level,
    pub fine: Level,
    /// Projects onto the coarse basis.
    pub projector: Projector,
    observations: Vec<Observation<'a>>,
    /// For each constraint.
    pub features: Vec<ConstraintFeatures>,
    pub pole_guard: PoleGuard<'a>,
    /// See [`list_dynamic_conditions`].
    pub dynamic_conditions: Vec<usize>,
}

impl<'a> Discretization<'a> {
    pub fn new(task: &'a Task, tol: f64, options: LeastSquaresOptions) -> Result<Self> {
        let domain = task.checked_domain()?;
        let program = task.program();
        let is_coupled_in_time = !program.unknowns.is_empty() || !program.observations.is_empty();
        let stepping_axis = program.time.filter(|&time| !is_coupled_in_time && !program.axes[time].periodic);
        if Mesh::new(&domain, &[]).cells.is_empty() {
            let message = "the regions keep too small a part of the box to be found";
            return Err(task.problem.diagnostic_error(program.regions[0].span, message, "shrink the box to fit them"));
        }
        let observations = load_observations(task, &domain)?;

        let axis_count = program.axes.len();
        let settings = &options.discretization;
        let build_level = |degree: usize, weights: LevelWeights, is_fine: bool| {
            let points_per_axis = degree + settings.extra_points[axis_count - 1];
            Level {
                basis: Arc::new(LegendreBasis::new(0..axis_count, degree)),
                rule: QuadratureRule::gauss(points_per_axis),
                points_per_axis,
                row_weighting: RowWeighting {
                    sharpness: settings.sharpness,
                    equation_weight: weights.equations,
                    weight_by_patch_size: settings.weight_by_patch_size,
                },
                observation_weight: weights.observations,
                uses_probes: is_fine,
                tests_leak: is_fine && may_have_singular_corner(program),
            }
        };
        let degree = settings.choose_coarse_degree(program, tol);
        let coarse = build_level(degree, settings.coarse_weights, false);
        let fine = build_level(degree + settings.fine_degree_increment, settings.fine_weights, true);
        let projector = Projector::new(axis_count, &coarse.basis);
        let features = task.find_features();
        Ok(Self {
            task,
            domain,
            tol,
            options,
            stepping_axis,
            coarse,
            fine,
            projector,
            observations,
            pole_guard: PoleGuard::new(domain, &features),
            features,
            dynamic_conditions: list_dynamic_conditions(program),
        })
    }

    /// The axes along which the mesh is cut: all but the stepping axis.
    pub fn mesh_axes(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let stepping_axis = self.stepping_axis;
        (0..self.domain.program.axes.len()).filter(move |&axis| Some(axis) != stepping_axis)
    }

    /// Whether the problem is one in time alone whose equations jump with the solution.
    pub fn has_events(&self) -> bool {
        self.mesh_axes().next().is_none() && self.features[0].detectors.iter().any(is_event)
    }

    pub fn can_bisect(&self, cell: &Cell, axis: usize) -> bool {
        cell.width(axis) > self.options.refinement.min_patch_width * self.domain.position_tolerance(axis)
    }

    /// The history of a solve that has not started.
    pub fn create_scale_history(&self) -> ScaleHistory {
        ScaleHistory::new(self.options.scales, &self.domain, self.stepping_axis)
    }

    pub fn dof_layout(&self, level: &Level, mesh: &Mesh) -> DofLayout {
        let program = self.domain.program;
        DofLayout {
            patch_count: mesh.cells.len(),
            component_count: program.components.len(),
            function_count: level.basis.len(),
            unknown_count: program.unknowns.len(),
            integral_count: program.integral_count(),
            slab_count: mesh.slabs(program).len(),
            integral_function_count: if program.time.is_some() { level.basis.degree + 1 } else { 1 },
        }
    }

    /// Whether the estimated size of a fine factorization on `patch_count` patches is within the memory limit.
    pub fn fits_in_memory(&self, patch_count: usize) -> bool {
        // The separators add to the memory of the leaves with each level of the elimination tree, up to a bound.
        const FILL_PER_TREE_LEVEL: f64 = 0.3;
        const MAX_FILL_FACTOR: f64 = 3.0;
        let patch_count = patch_count as f64;
        let fill_factor = (1.0 + FILL_PER_TREE_LEVEL * patch_count.log2()).min(MAX_FILL_FACTOR);
        fill_factor * self.estimate_patch_bytes() * patch_count < self.options.discretization.max_slab_bytes
    }

    /// The operations of one factorization of a single patch at the fine level.
    pub fn estimate_patch_flops(&self) -> f64 {
        let column_count = self.domain.program.components.len() * self.fine.basis.len();
        self.estimate_patch_bytes() / size_of::<f64>() as f64 * column_count as f64
    }

    /// The memory of one patch's frontal matrix at the fine level.
    fn estimate_patch_bytes(&self) -> f64 {
        // A patch has a neighbour on one or both of its faces along an axis.
        const INTERFACES_PER_AXIS: f64 = 1.5;
        let program = self.domain.program;
        let axis_count = program.axes.len();
        let mut continuity_count = 0;
        for constraint in &program.constraints {
            if matches!(constraint.support, Support::Join(axis) if Some(axis) != self.stepping_axis) {
                continuity_count += constraint.residuals.len();
            }
        }
        let face_function_count = LegendreBasis::new(1..axis_count, self.fine.basis.degree).len();
        let interface_column_count = INTERFACES_PER_AXIS * continuity_count as f64 * face_function_count as f64;
        let column_count = (program.components.len() * self.fine.basis.len()) as f64 + interface_column_count;
        let point_count = (self.fine.points_per_axis as f64).powi(axis_count as i32);
        let equation_row_count = program.equations().residuals.len() as f64 * point_count;
        size_of::<f64>() as f64 * column_count * (column_count + equation_row_count)
    }

    /// All rows of a slab. `previous_slab` gives its initial data, and `target` is that of the error indicator.
    pub fn assemble_system<'s>(
        &'s self,
        level: &Level,
        mesh: &Mesh,
        previous_slab: Option<&'s TimeSlab>,
        target: f64,
    ) -> PatchSystem<'s> {
        let selection = RowSelection { rule: &|_| level.rule.clone(), includes: &|_| true, volume: None };
        let (context, mut blocks) = self.assemble_blocks(level, mesh, previous_slab, &selection);
        blocks.extend(self.assemble_observations(&context, level, mesh, level.observation_weight * target.sqrt()));
        PatchSystem::new(context, blocks)
    }

    /// The residual blocks of the selected constraints, and their shared context.
    pub fn assemble_blocks<'s>(
        &'s self,
        level: &Level,
        mesh: &Mesh,
        previous_slab: Option<&'s TimeSlab>,
        selection: &RowSelection,
    ) -> (AssemblyContext<'s>, Vec<ResidualBlock<'s>>) {
        let constraints = &self.domain.program.constraints;
        let kernels = self.task.problem.kernels();
        let sampler = ConstraintSampler {
            domain: &self.domain,
            mesh,
            slabs: mesh.slabs(self.domain.program),
            previous_mesh: previous_slab.map(|slab| &*slab.mesh),
            rule: selection.rule,
        };
        let patches = (0..mesh.cells.len()).into_par_iter();
        let sample_patch = |patch| {
            let mut starts = self.sample_boundary_starts(&sampler, patch);
            starts.retain(|points| (selection.includes)(&constraints[points.constraint]));
            sampler.sample_patch(patch, selection.includes).into_iter().chain(starts)
        };
        let point_sets: Vec<_> = patches.flat_map_iter(sample_patch).collect();
        let volume = selection.volume.unwrap_or_else(|| {
            let integrand =
                point_sets.iter().filter(|points| constraints[points.constraint].support == Support::Integrand(0));
            integrand.flat_map(|points| &points.quadrature.weights).sum::<f64>() / sampler.slabs.len() as f64
        });
        let context = AssemblyContext {
            domain: self.domain,
            layout: self.dof_layout(level, mesh),
            previous_slab: previous_slab.map(|slab| (slab.layout, slab.coefficients.as_slice())),
            volume,
            diffusion_factor: 1.0,
        };
        let build_block = |points: ConstraintPoints| {
            let index = points.constraint;
            let row_weight = self.compute_boundary_weight(&points);
            let mut block = level.build_block(&context, &constraints[index], &kernels[index], points);
            block.row_weight = row_weight;
            block
        };
        (context, point_sets.into_par_iter().with_min_len(4).map(build_block).collect())
    }

    /// One block per `observe` statement and patch. All observations have the same weight.
    pub fn assemble_observations(
        &self,
        context: &AssemblyContext,
        level: &Level,
        mesh: &Mesh,
        row_weight: f64,
    ) -> Vec<ResidualBlock<'_>> {
        let total_count: usize = self.observations.iter().map(|observation| observation.data.points.len()).sum();
        let mut blocks = Vec::new();
        for (index, Observation { data, constraint, kernel }) in self.observations.iter().enumerate() {
            let constraint_index = self.domain.program.constraints.len() + index;
            let mut rows_by_patch = vec![Vec::new(); mesh.cells.len()];
            for (row, &point) in data.points.iter().enumerate() {
                rows_by_patch[mesh.locate(point)].push(row);
            }
            for (patch, rows) in rows_by_patch.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
                let quadrature = QuadraturePoints {
                    nodes: rows.iter().map(|&row| data.points[row].into()).collect(),
                    weights: vec![1.0 / total_count as f64; rows.len()],
                };
                let points = ConstraintPoints::within_patch(
                    mesh,
                    patch,
                    constraint_index,
                    mesh.bounding_boxes[patch],
                    quadrature,
                );
                let mut block = level.build_block(context, constraint, kernel, points);
                block.targets = rows.iter().map(|&row| data.values[row]).collect();
                block.row_weight = row_weight;
                blocks.push(block);
            }
        }
        blocks
    }
}

impl Level {
    /// Tabulates the basis for `constraint` at `points`.
    pub fn build_block<'b>(
        &self,
        context: &AssemblyContext,
        constraint: &'b Constraint,
        kernel: &'b Kernel,
        points: ConstraintPoints,
    ) -> ResidualBlock<'b> {
        let derivatives = required_derivatives(constraint);
        let tables =
            points.views.iter().map(|view| self.basis.tabulate(&view.reference_points, &derivatives)).collect();
        let dimension = points.cell.free_axes().count() as u32;
        let is_uncut = points.quadrature.nodes.len() == self.points_per_axis.pow(dimension)
            && points.quadrature.weights.iter().sum::<f64>() > MIN_UNCUT_FACE_WEIGHT;
        let mut block = ResidualBlock::new(context, constraint, kernel, points, tables);
        // A face of two or more dimensions has fewer basis functions than points, so the projection saves rows.
        if matches!(constraint.support, Support::Join(_)) && dimension > 1 && is_uncut {
            block.project_onto_face_basis(self.basis.degree);
        }
        block
    }
}

/// Fails if an observation lies outside `domain`.
fn load_observations<'a>(task: &'a Task, domain: &Domain) -> Result<Vec<Observation<'a>>> {
    let mut observations = Vec::new();
    for data in &task.problem.data()?.observations {
        if let Some(point) =
            data.points.iter().find(|&&point| check_point_in_domain(domain, point, data.epsilon).is_some())
        {
            let message = format!("the observation at {} is outside the domain", domain.program.format_point(point));
            return Err(task.problem.diagnostic_error(data.span, message, "remove that row, or widen the domain"));
        }
        let constraint = Constraint::identity(Support::Global, vec![StateVariable::value(data.component)]);
        let kernel = Kernel::interpreted(&constraint.tape);
        observations.push(Observation { data, constraint, kernel });
    }
    Ok(observations)
}
