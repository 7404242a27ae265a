//! The local error indicator: in which patches a slab's error arises, and along which axes.
//!
//! It combines two measures per patch: the scaled residual, and the spectral tail, which is the energy of the two
//! highest degrees. Both are squares, split by axis.

use raphson_dsl::{MAX_AXES, Point, Support};

use super::discretization::{Discretization, Level};
use super::linear_solver::PatchLinearSolver;
use super::shocks::{estimate_shock_error, may_form_shock};
use crate::assembly::{PatchSystem, RowScales, SystemState, mask_unjudged_scales};
use crate::mesh::QuadraturePoints;
use crate::space::TimeSlab;

#[derive(Clone, Copy, Debug)]
pub(super) struct IndicatorOptions {
    /// A patch's squared error as a fraction of its tail energy, since the truncated degrees are smaller than the last.
    pub tail_fraction: f64,
    /// If the squared residual exceeds the tail by this factor, the tail is not its cause and does not set its
    /// direction.
    pub max_residual_to_tail: f64,
    /// A patch whose quadrature weights sum to less than this is cut by a region.
    pub min_uncut_weight: f64,
    /// A residual is pollution where its ratio to the tail exceeds this multiple of the ratio in the least smooth
    /// patch.
    pub pollution_factor: f64,
    /// A polluted patch retains at least this fraction of its squared indicator, so that it is refined eventually.
    pub min_retained_fraction: f64,
}

impl Default for IndicatorOptions {
    fn default() -> Self {
        Self {
            tail_fraction: 0.1,
            max_residual_to_tail: 1e3,
            min_uncut_weight: 0.999,
            pollution_factor: 3.0,
            min_retained_fraction: 1e-4,
        }
    }
}

fn sum_axes(squares: &Point) -> f64 {
    squares.iter().sum()
}

/// The two measures on one patch.
struct PatchIndicator {
    /// The patch's fraction of the slab's volume.
    volume_fraction: f64,
    /// `None` if a region cuts the patch. Its high degrees then cancel each other, and do not measure the error.
    tail: Option<Point>,
    residual: Point,
    can_bisect: bool,
}

impl PatchIndicator {
    /// The larger measure gives the magnitude, and the tail gives the direction unless it is negligible.
    fn combine(&self, options: &IndicatorOptions) -> Point {
        let tail = self.tail.unwrap_or_default();
        let ratio = sum_axes(&self.residual) / sum_axes(&tail);
        let uses_tail_direction = ratio < options.max_residual_to_tail;
        std::array::from_fn(|axis| {
            let square =
                if uses_tail_direction { tail[axis] * ratio.max(1.0) } else { tail[axis] + self.residual[axis] };
            self.volume_fraction * square
        })
    }

    /// The tail, or zero if there is none or if bisection cannot reduce it.
    fn reducible_tail(&self) -> Point {
        self.tail.filter(|_| self.can_bisect).unwrap_or_default()
    }

    /// The tail that bisection can reduce. For a cut patch it is inferred from the residual.
    fn infer_tail(&self, residual_to_tail: f64) -> Point {
        if self.tail.is_none() && self.can_bisect {
            self.residual.map(|square| square / residual_to_tail)
        } else {
            self.reducible_tail()
        }
    }
}

/// The error indicator of a slab.
#[derive(Default)]
pub(super) struct PatchErrors {
    /// For each patch and axis, the squared relative error times the patch's fraction of the slab's volume.
    pub squares: Vec<Point>,
    /// If the solution of a problem in time alone passes through a jump of its equations, the error that this leaves.
    pub jump_error: Option<f64>,
    /// See [`ProbeResiduals::missed_error`](super::probes::ProbeResiduals::missed_error).
    pub missed_error: f64,
    /// See [`estimate_shock_error`].
    pub shock_error: f64,
    /// The residual's norm over the tails'. It is large where a smooth solution misses the equations, and zero if unknown.
    pub residual_to_tail: f64,
}

impl PatchErrors {
    pub fn total(&self) -> f64 {
        self.total_along(0..MAX_AXES)
    }

    pub fn total_along(&self, axes: impl Iterator<Item = usize> + Clone) -> f64 {
        let sum_patch = |squares: &Point| axes.clone().map(|axis| squares[axis]).sum::<f64>();
        self.squares.iter().map(sum_patch).sum::<f64>().sqrt()
    }

    pub fn worst_patch(&self) -> usize {
        let sum_patch = |patch: usize| sum_axes(&self.squares[patch]);
        (0..self.squares.len()).max_by(|&left, &right| sum_patch(left).total_cmp(&sum_patch(right))).unwrap_or(0)
    }

    /// Least squares spreads the residual of an unresolved layer or corner over smooth patches. Bisecting those does
    /// not help, so their excess moves to the other patches in proportion to their tails.
    fn redistribute_pollution_error(&mut self, indicators: &[PatchIndicator], options: &IndicatorOptions) {
        let total_tail = |indicator: &PatchIndicator| sum_axes(&indicator.reducible_tail());
        let least_smooth = indicators.iter().max_by(|left, right| total_tail(left).total_cmp(&total_tail(right)));
        let Some(least_smooth) = least_smooth else { return };
        let residual_to_tail =
            options.pollution_factor * (sum_axes(&least_smooth.residual) / total_tail(least_smooth)).max(1.0);
        if !residual_to_tail.is_finite() {
            return;
        }
        let tails: Vec<Point> = indicators.iter().map(|indicator| indicator.infer_tail(residual_to_tail)).collect();

        let mut excess = 0.0;
        for (patch, squares) in self.squares.iter_mut().enumerate() {
            let local_error = residual_to_tail * indicators[patch].volume_fraction * sum_axes(&tails[patch]);
            let retained_fraction = (local_error / sum_axes(squares)).clamp(options.min_retained_fraction, 1.0);
            if retained_fraction < 1.0 {
                excess += (1.0 - retained_fraction) * sum_axes(squares);
                *squares = squares.map(|square| retained_fraction * square);
            }
        }
        let sum_of_tails: f64 = tails.iter().map(sum_axes).sum();
        for (squares, tail) in self.squares.iter_mut().zip(tails) {
            for (square, tail) in squares.iter_mut().zip(tail) {
                *square += excess * tail / sum_of_tails;
            }
        }
    }
}

/// The squared scaled residual of each patch and axis. A block's is split evenly among its patches. If `finds_direction`,
/// it is split among the axes by how much it varies along each, and else evenly.
pub(super) fn sum_squared_residuals(
    system: &PatchSystem,
    state: &SystemState,
    row_scales: &RowScales,
    finds_direction: bool,
) -> Vec<Point> {
    let axis_count = system.context.domain.program.axes.len();
    let mut squares = vec![Point::default(); system.context.layout.patch_count];
    for ((block, evaluation), block_scales) in system.zip_blocks(state).zip(row_scales) {
        let is_observation = !block.targets.is_empty();
        if is_observation || matches!(block.constraint.support, Support::Integrand(_)) {
            continue;
        }
        let mut axes: Vec<_> = block.points.cell.free_axes().collect();
        let measures_roughness = finds_direction && axes.len() > 1 && block.constraint.is_user_defined();
        let mut block_square = 0.0;
        let mut roughness = Point::default();
        for (index, scales) in block_scales.chunks_exact(block.point_count()).enumerate() {
            let scale_row =
                |(scale, residual): (&f64, &f64)| Some(scale * residual).filter(|row| row.is_finite()).unwrap_or(0.0);
            let rows = scales.iter().zip(evaluation.residual(index)).map(scale_row);
            block_square += rows.clone().map(|row| row * row).sum::<f64>();
            if measures_roughness {
                add_roughness(&block.points.quadrature, &rows.collect::<Vec<_>>(), &axes, &mut roughness);
            }
        }
        if axes.is_empty() {
            axes.extend(0..axis_count);
        }
        let views = block.points.views.iter().filter(|view| !view.is_previous_slab);
        let portion = block_square / views.clone().count() as f64;
        for view in views {
            for &axis in &axes {
                let fraction = roughness[axis] / sum_axes(&roughness);
                squares[view.patch][axis] +=
                    portion * if fraction.is_finite() { fraction } else { 1.0 / axes.len() as f64 };
            }
        }
    }
    squares
}

/// Adds the squared differences of neighbouring `rows` along each of `axes`, if the points are a tensor grid.
fn add_roughness(points: &QuadraturePoints, rows: &[f64], axes: &[usize], roughness: &mut Point) {
    let nodes = &points.nodes;
    // The rows hold the roots of their weights.
    let values: Vec<_> = rows.iter().zip(&points.weights).map(|(row, weight)| row / weight.sqrt()).collect();
    let mut sums = Point::default();
    let mut grid_size = 1;
    for &axis in axes {
        let get_position = |index: usize| nodes[index].point[axis];
        let Some(stride) = (1..nodes.len()).find(|&index| get_position(index) != get_position(0)) else { return };
        let period = (stride..nodes.len())
            .step_by(stride)
            .find(|&index| get_position(index) == get_position(0))
            .unwrap_or(nodes.len());
        grid_size *= period / stride;
        for (values, weights) in values.chunks_exact(period).zip(points.weights.chunks_exact(period)) {
            let steps = values.iter().zip(&values[stride..]).zip(weights);
            sums[axis] += steps.map(|((value, next), weight)| weight * (next - value).powi(2)).sum::<f64>();
        }
    }
    if grid_size == nodes.len() {
        roughness.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
}

impl Discretization<'_> {
    /// The squared relative error of the judged fields that one patch's `coefficients` indicate, split by axis.
    pub fn estimate_tail_error(&self, level: &Level, coefficients: &[f64], scales: &[f64]) -> Point {
        let energy = level.basis.tail_energy(coefficients, &mask_unjudged_scales(self.domain.program, scales));
        energy.map(|energy| self.options.indicator.tail_fraction * energy)
    }

    /// The error indicator of `slab`, whose iterate is `state`, with the scales of `linear_solver`.
    pub fn compute_patch_errors(
        &self,
        level: &Level,
        slab: &TimeSlab,
        system: &PatchSystem,
        state: &SystemState,
        linear_solver: &PatchLinearSolver,
    ) -> PatchErrors {
        let options = &self.options.indicator;
        let layout = &system.context.layout;
        let residuals = sum_squared_residuals(system, state, &linear_solver.row_scales, true);
        let probes = level.uses_probes.then(|| self.probe_residuals(slab, system, state, linear_solver));
        let get_probe_square =
            |patch: usize, axis: usize| probes.as_ref().map_or(0.0, |probes| probes.squares[patch][axis]);
        let mut is_cut = vec![true; layout.patch_count];
        for block in system.blocks.iter().filter(|block| block.constraint.is_equations()) {
            let total_weight: f64 = block.points.quadrature.weights.iter().sum();
            is_cut[block.points.views[0].patch] = total_weight < options.min_uncut_weight;
        }

        let mut indicators = Vec::with_capacity(layout.patch_count);
        for (patch, bounding_box) in linear_solver.mesh.bounding_boxes.iter().enumerate() {
            let spatial_cell = self.stepping_axis.map_or(*bounding_box, |time| bounding_box.flattened(time, 0.0));
            let columns = layout.component_offset(patch, 0)..layout.component_offset(patch + 1, 0);
            let coefficients = &state.coefficients[columns];
            indicators.push(PatchIndicator {
                volume_fraction: spatial_cell.volume_fraction(&self.domain),
                tail: (!is_cut[patch]).then(|| self.estimate_tail_error(level, coefficients, &linear_solver.scales)),
                residual: std::array::from_fn(|axis| residuals[patch][axis].max(get_probe_square(patch, axis))),
                can_bisect: bounding_box.free_axes().all(|axis| self.can_bisect(bounding_box, axis)),
            });
        }
        let sum_residuals: f64 = residuals.iter().map(sum_axes).sum();
        let sum_tails: f64 =
            indicators.iter().map(|indicator| indicator.tail.as_ref().map_or(f64::INFINITY, sum_axes)).sum();
        let mut errors = PatchErrors {
            residual_to_tail: (sum_residuals / sum_tails).sqrt(),
            squares: indicators.iter().map(|indicator| indicator.combine(options)).collect(),
            missed_error: probes.as_ref().map_or(0.0, |probes| probes.missed_error),
            jump_error: None,
            shock_error: if may_form_shock(self.domain.program) { estimate_shock_error(&residuals) } else { 0.0 },
        };
        if self.stepping_axis.is_none() && !level.uses_probes {
            errors.redistribute_pollution_error(&indicators, options);
        }
        if let Some(probes) = probes.filter(|_| self.has_events()) {
            errors.jump_error =
                self.estimate_jump_error(slab, &linear_solver.scales, errors.total(), probes.crosses_jump);
        }
        errors
    }
}
