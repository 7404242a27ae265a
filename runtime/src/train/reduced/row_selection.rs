//! Chooses the few points at which a reduced model evaluates its constraints, and weights their rows.
//!
//! A row's *noise* is its typical residual on the projection of a true solution. Dividing by it gives the best linear
//! estimate of the coefficients, needs no units, and discounts the points near a singularity. The points are then
//! drawn by their leverage, so that the few rows stand for all candidates.

use raphson_dsl::{Constraint, Domain, MAX_AXES, Support};

use super::options::RowOptions;
use super::projection::Decomposition;
use super::snapshots::Snapshot;
use crate::backend::{LANES, Real};
use crate::linalg::{PANEL, compute_dot_product};
use crate::mesh::{ConstraintSampler, Mesh, QuadratureRule};
use crate::model::{ReducedModel, RowSet, SamplePoint, Workspace, locate_variable};

/// Where the candidates lie within their subintervals. It is not the middle, so that symmetry makes no duplicates.
const CANDIDATE_OFFSETS: [f64; MAX_AXES] = [0.43, 0.58, 0.47, 0.55];
const MAX_CANDIDATES_PER_AXIS: usize = 64;
/// The leverage is averaged over this many groups of tasks.
const LEVERAGE_GROUP_COUNT: usize = 2;

/// Every constraint's candidate points, with unit weights.
pub(super) fn list_candidates(domain: &Domain, mesh: &Mesh, options: &RowOptions) -> Vec<RowSet> {
    let program = domain.program;
    let points_per_patch = options.candidate_count as f64 / mesh.cells.len() as f64;
    let node_count =
        (points_per_patch.powf(1.0 / program.axes.len() as f64).ceil() as usize).clamp(2, MAX_CANDIDATES_PER_AXIS);
    let rule = |_: &_| QuadratureRule::uniform([node_count; MAX_AXES], CANDIDATE_OFFSETS);
    let sampler = ConstraintSampler { domain, mesh, previous_mesh: None, slabs: mesh.slabs(program), rule: &rule };
    // The modes are smooth between patches. An integral is one of their channels.
    let is_selected = |constraint: &Constraint| match constraint.support {
        Support::Join(axis) => program.axes[axis].periodic,
        Support::Integrand(_) => false,
        _ => true,
    };
    let create_set = |constraint| RowSet { constraint, points: Vec::new(), weights: Vec::new() };
    let mut row_sets: Vec<_> = (0..program.constraints.len()).map(create_set).collect();
    for points in (0..mesh.cells.len()).flat_map(|patch| sampler.sample_patch(patch, is_selected)) {
        let constraint = &program.constraints[points.constraint];
        if matches!(constraint.support, Support::Join(axis) if points.cell.low[axis] != domain.low[axis]) {
            continue;
        }
        let patch = points.views[0].patch;
        let lower_patch = points.views.get(1).map_or(patch, |view| view.patch);
        let locations =
            points.quadrature.nodes.into_iter().filter(|&location| domain.passes_filter(constraint, location));
        row_sets[points.constraint].points.extend(locations.map(|location| SamplePoint {
            location,
            patch,
            lower_patch,
        }));
    }
    row_sets.retain(|rows| !rows.points.is_empty());
    for rows in &mut row_sets {
        rows.weights = vec![1.0; rows.points.len() * program.constraints[rows.constraint].residuals.len()];
    }
    row_sets
}

pub(super) struct RowSelector<'a> {
    /// The model with all candidate rows.
    pub model: ReducedModel,
    pub snapshots: &'a [Snapshot],
    pub decomposition: &'a Decomposition,
    /// The scale of each channel.
    pub scales: &'a [f64],
    pub options: &'a RowOptions,
}

impl RowSelector<'_> {
    pub fn select_rows(mut self) -> Vec<RowSet> {
        let mut workspace = self.model.create_workspace();
        for (index, noises) in self.measure_noises(&mut workspace).into_iter().enumerate() {
            let to_weight = |noise: &f64| if noise.is_normal() { noise.recip() } else { 0.0 };
            self.model.blocks[index].weights = noises.iter().map(to_weight).collect();
        }
        let leverages = self.compute_leverages(&mut workspace);
        self.draw_rows(&leverages)
    }

    /// Evaluates the rows on the projections of up to [`LANES`] snapshots.
    fn linearize_snapshots(&self, indices: &[usize], workspace: &mut Workspace) {
        self.model.load_tasks(indices.iter().map(|&index| self.snapshots[index].task.params()), workspace);
        for (mode, Real(lanes)) in
            workspace.coefficients.iter_mut().enumerate().take(self.model.parameters.basis.mode_count())
        {
            *lanes = std::array::from_fn(|lane| {
                self.decomposition.coefficients[(indices[lane.min(indices.len() - 1)], mode)]
            });
        }
        self.model.linearize(&self.snapshots[0].task, workspace);
    }

    /// For each block, the root mean square of each row over the snapshots, each relative to its size.
    fn measure_noises(&self, workspace: &mut Workspace) -> Vec<Vec<f64>> {
        let model = &self.model;
        let bounding_box = model.parameters.map.get_bounding_box();
        let truncation_error = self.decomposition.truncation_errors[model.parameters.basis.mode_count()];
        let smooth_error = self.options.noise_floor_fraction * truncation_error.max(1e-3 * model.parameters.tol);
        let mut sums: Vec<_> = model.blocks.iter().map(|block| vec![0.0; block.row_count()]).collect();
        let indices: Vec<_> = (0..self.snapshots.len()).collect();
        for group in indices.chunks(LANES) {
            self.linearize_snapshots(group, workspace);
            for ((block, buffers), sums) in model.blocks.iter().zip(&workspace.blocks).zip(&mut sums) {
                let point_count = block.tape.point_count;
                for (sum, Real(residuals)) in sums.iter_mut().zip(&buffers.outputs) {
                    *sum += group
                        .iter()
                        .zip(residuals)
                        .map(|(&index, residual)| (residual * self.decomposition.weights[index]).powi(2))
                        .sum::<f64>();
                }
                let jacobian_entries = buffers.outputs[block.row_count()..].chunks(point_count);
                for (entry, values) in block.constraint.jacobian.iter().zip(jacobian_entries) {
                    let (channel, orders) = locate_variable(&model.program, block.constraint.variables[entry.variable]);
                    let variable_error = smooth_error * self.scales[channel] * bounding_box.derivative_scale(orders);
                    for (sum, Real(lanes)) in sums[entry.residual * point_count..].iter_mut().zip(values) {
                        *sum += lanes[..group.len()].iter().map(|value| (value * variable_error).powi(2)).sum::<f64>();
                    }
                }
            }
        }
        sums.iter_mut().flatten().for_each(|sum| *sum = (*sum / indices.len() as f64).sqrt());
        sums
    }

    /// For each block, the leverage of each point's rows, summed over some tasks.
    fn compute_leverages(&self, workspace: &mut Workspace) -> Vec<Vec<f64>> {
        let model = &self.model;
        let mut leverages: Vec<_> = model.blocks.iter().map(|block| vec![0.0; block.tape.point_count]).collect();
        let task_count = LANES * LEVERAGE_GROUP_COUNT;
        let indices: Vec<_> = (0..task_count).map(|index| index * self.snapshots.len() / task_count).collect();
        let mut row = vec![[Real::default(); PANEL]; workspace.coefficients.len() / PANEL];
        for group in indices.chunks(LANES) {
            self.linearize_snapshots(group, workspace);
            model.factor_normal_equations(None, workspace);
            for ((block, buffers), leverages) in model.blocks.iter().zip(&workspace.blocks).zip(&mut leverages) {
                for index in 0..block.row_count() {
                    block.assemble_rows(&buffers.outputs, index..index + 1, &mut row, 1, 0);
                    let row = row.as_flattened_mut();
                    workspace.factorization.solve_lower(row);
                    let Real(lanes) = compute_dot_product(row, row);
                    leverages[index % block.tape.point_count] +=
                        lanes.into_iter().filter(|value| value.is_finite()).sum::<f64>();
                }
            }
        }
        leverages
    }

    /// Systematic sampling along the candidates' order, which spreads the points over the patches.
    fn draw_rows(&self, leverages: &[Vec<f64>]) -> Vec<RowSet> {
        let RowOptions { rows_per_mode, extra_row_count, uniform_fraction, min_points_per_constraint, .. } =
            *self.options;
        let model = &self.model;
        let row_count = rows_per_mode * model.parameters.basis.mode_count() as f64 + extra_row_count as f64;
        let candidate_count = model.blocks.iter().map(|block| block.row_count()).sum::<usize>() as f64;
        let total_leverage = leverages.iter().flatten().sum::<f64>().max(f64::MIN_POSITIVE);
        let mut row_sets = Vec::new();
        for ((candidates, block), leverages) in model.parameters.rows.iter().zip(&model.blocks).zip(leverages) {
            let residual_count = block.constraint.residuals.len();
            let to_probability = |leverage: &f64| {
                let by_leverage = leverage / total_leverage / residual_count as f64;
                row_count * ((1.0 - uniform_fraction) * by_leverage + uniform_fraction / candidate_count)
            };
            let boost = (min_points_per_constraint / leverages.iter().map(to_probability).sum::<f64>()).max(1.0);
            let mut cumulative: f64 = 0.5;
            let mut drawn = Vec::new();
            for (index, leverage) in leverages.iter().enumerate() {
                let probability = (boost * to_probability(leverage)).min(1.0);
                cumulative += probability;
                if cumulative >= 1.0 {
                    cumulative -= 1.0;
                    drawn.push((index, (row_count.min(candidate_count) / candidate_count / probability).sqrt()));
                }
            }
            let weights = block
                .weights
                .chunks(leverages.len())
                .flat_map(|weights| drawn.iter().map(|&(index, factor)| weights[index] * factor));
            let points = drawn.iter().map(|&(index, _)| candidates.points[index]).collect();
            row_sets.push(RowSet { constraint: candidates.constraint, points, weights: weights.collect() });
        }
        row_sets.retain(|rows| !rows.points.is_empty());
        row_sets
    }
}
