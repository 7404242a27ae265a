//! The derivative of each output in each param.
//!
//! With the discrete equations `R(U, p) = 0`, the tangent `U' = dU/dp` solves `J·U' = -∂R/∂p`. One factorization of the
//! Jacobian `J` serves all params. `∂R/∂p` is a central difference of the assembled residual at a fixed `U`, on a mesh
//! that moves with the geometry, so bounds, splits and regions need no formulas of their own. The derivative of an output
//! is the same difference of its values at `(U ± δ·U', p ± δ)`. Nothing is solved again, so no solve's error is divided
//! by `δ`. The coarse level repeats this with a longer `δ`, and the difference between the levels estimates the error.
//!
//! Where the tangent problem is not available, whole solves of neighbouring tasks are differenced.

mod stencil;

use std::iter::zip;

use raphson_dsl::{ParamRange, ReductionKind};
use stencil::StencilBuilder;
pub(super) use stencil::{Neighbour, Stencil};
use tracing::trace;

use super::levels::{Approximation, Levels};
use super::outputs::{Estimate, EvaluatedOutputs};
use crate::error::Result;
use crate::problem::Task;

/// The steps of the differences, relative to a param's scale.
struct StepOptions {
    /// The first difference has two points, and this step times the root of the tolerance, up to `max_step`.
    step_per_root_tol: f64,
    max_step: f64,
    /// It is this much shorter if the geometry of a problem with regions moves, since a thin cut element is very sensitive to that.
    geometric_step_factor: f64,
    /// Below this tolerance, the rounding errors of so short a step would be too large.
    min_two_point_tol: f64,
    /// The steps of the differences of four points that are tried next. The first is long, against rounding errors. The
    /// second is short, for narrow features and for boundaries that pass close to a vertex of the mesh.
    four_point_steps: [f64; 2],
    /// An extremum's position is known to the root of the rounding error. Below this tolerance it is found anew for each
    /// neighbour, since the derivative at a fixed position would inherit that error.
    min_fixed_extremum_tol: f64,
    /// The coarse level's step over the fine level's.
    coarse_step_factor: f64,
    /// A difference of whole solves has this step times the root of the tolerance, up to `max_solve_step`.
    solve_step_per_root_tol: f64,
    max_solve_step: f64,
    /// Its error as a share of the difference between its two-point and four-point formulas.
    truncation_share: f64,
}

const STEP_OPTIONS: StepOptions = StepOptions {
    step_per_root_tol: 0.15,
    max_step: 3e-4,
    geometric_step_factor: 1.0 / 16.0,
    min_two_point_tol: 1e-8,
    four_point_steps: [4e-4, 1e-5],
    min_fixed_extremum_tol: 1e-7,
    coarse_step_factor: 2.0,
    solve_step_per_root_tol: 1.0,
    max_solve_step: 0.01,
    truncation_share: 0.5,
};

/// The offsets of central differences in steps, each with its weight.
const TWO_POINTS: [(f64, f64); 2] = [(-1.0, -0.5), (1.0, 0.5)];
const FOUR_POINTS: [(f64, f64); 4] = [(-1.0, -2.0 / 3.0), (1.0, 2.0 / 3.0), (-2.0, 1.0 / 12.0), (2.0, -1.0 / 12.0)];

/// Solves the tangent problems of one discretization.
pub(super) trait TangentSolver: Send + Sync {
    /// `solution` and `stencils` hold the fine level and then the coarse one. The result holds, for each level, stencil
    /// and neighbour, the solution moved along the tangent. A stencil that this solver cannot follow has `None`.
    fn solve_tangents(
        &self,
        task: &Task,
        solution: [&Approximation; 2],
        stencils: &[Vec<Stencil>; 2],
    ) -> [Vec<Option<Vec<Approximation>>>; 2];
}

/// The derivatives of all outputs in one param, each with its error.
pub(super) type Derivatives = Vec<Estimate>;

/// A solution with all that its tangent problems need.
pub(super) struct TangentProblems {
    pub task: Task,
    pub fine: Approximation,
    pub levels: Levels,
    pub outputs: EvaluatedOutputs,
    /// The fine level's error as a share of its difference from the coarse one.
    pub difference_share: f64,
    pub tol: f64,
}

impl TangentProblems {
    /// For each param, its derivatives, or `None` if it has no tangent problem. Other steps are tried for as long as
    /// `measure_excess` gives a param's derivatives more than 1.
    pub fn differentiate(&self, measure_excess: impl Fn(usize, &Derivatives) -> f64) -> Vec<Option<Derivatives>> {
        let options = &STEP_OPTIONS;
        let mut by_param: Vec<Option<Derivatives>> = vec![None; self.task.params.len()];
        let Some(builder) = StencilBuilder::new(&self.task, &self.fine.function) else { return by_param };
        let first_step = (options.step_per_root_tol * self.tol.sqrt()).min(options.max_step);
        let first = (self.tol >= options.min_two_point_tol).then_some((&TWO_POINTS[..], first_step));
        for (formula, step) in first.into_iter().chain(options.four_point_steps.map(|step| (&FOUR_POINTS[..], step))) {
            let measure = |param, derivatives: &Option<Derivatives>| {
                derivatives.as_ref().map_or(f64::INFINITY, |derivatives| measure_excess(param, derivatives))
            };
            let mut stencils = [Vec::new(), Vec::new()];
            for param in (0..by_param.len()).filter(|&param| measure(param, &by_param[param]) > 1.0) {
                let build = |step: f64| builder.build(param, formula, step * measure_param_scale(&self.task, param));
                let has_regions = !self.task.program().regions.is_empty();
                let is_shortened = formula.len() == TWO_POINTS.len()
                    && has_regions
                    && build(step).is_none_or(|stencil| stencil.moves_geometry);
                let step = if is_shortened { options.geometric_step_factor * step } else { step };
                if let [Some(fine), Some(coarse)] = [step, options.coarse_step_factor * step].map(build) {
                    stencils[0].push(fine);
                    stencils[1].push(coarse);
                }
            }
            if stencils[0].is_empty() {
                continue;
            }
            let moved = self.levels.tangents.solve_tangents(&self.task, [&self.fine, &self.levels.coarse], &stencils);
            for (index, &Stencil { param, .. }) in stencils[0].iter().enumerate() {
                let [fine, coarse] = [0, 1].map(|level| {
                    self.difference_outputs(&stencils[level][index], moved[level][index].as_ref()?, self.tol * step)
                });
                trace!(param, point_count = formula.len(), ?fine, ?coarse, "derivatives of the outputs");
                let to_estimate = |(value, coarse): (f64, f64)| {
                    let error = self.difference_share * (value - coarse).abs();
                    Estimate { value, error, term_size: 0.0 }
                };
                let derivatives = fine.zip(coarse).map(|(fine, coarse)| zip(fine, coarse).map(to_estimate).collect());
                if measure(param, &derivatives) < measure(param, &by_param[param]) {
                    by_param[param] = derivatives;
                }
            }
        }
        by_param
    }

    /// `moved` holds the solution of each neighbour.
    fn difference_outputs(&self, stencil: &Stencil, moved: &[Approximation], quadrature_tol: f64) -> Option<Vec<f64>> {
        let outputs = &self.outputs;
        let mut kinds = self.task.program().reductions.iter().map(|reduction| reduction.kind);
        let has_extremum = kinds.any(|kind| matches!(kind, ReductionKind::Maximum | ReductionKind::Minimum));
        let keeps_points =
            !stencil.moves_geometry && (!has_extremum || self.tol >= STEP_OPTIONS.min_fixed_extremum_tol);
        let mut derivatives = vec![0.0; outputs.values.len()];
        for (Neighbour { task, weight, .. }, moved) in zip(&stencil.neighbours, moved) {
            let values = outputs.evaluate_neighbour(task, moved, stencil.param, keeps_points, quadrature_tol);
            for (derivative, (value, centre)) in zip(&mut derivatives, zip(values.ok()?, &outputs.values)) {
                *derivative += weight * (value - centre);
            }
        }
        Some(derivatives)
    }
}

/// The derivatives in `param` from four solves. `solve` returns a task's outputs at a tolerance.
pub(super) fn differentiate_by_solves(
    task: &Task,
    param: usize,
    tol: f64,
    solve: impl Fn(&Task, f64) -> Result<Vec<Estimate>>,
) -> Derivatives {
    let relative_step = (STEP_OPTIONS.solve_step_per_root_tol * tol.sqrt()).min(STEP_OPTIONS.max_solve_step);
    let step = relative_step * measure_param_scale(task, param);
    let output_count = task.program().outputs.len();
    let mut derivatives = vec![Estimate::default(); output_count];
    let mut two_point_values = vec![0.0; output_count];
    for (index, (offset, weight)) in FOUR_POINTS.into_iter().enumerate() {
        let mut neighbour = task.clone();
        neighbour.params[param] += offset * step;
        let Ok(outputs) = solve(&neighbour, tol * relative_step) else {
            return vec![Estimate { value: f64::NAN, ..Estimate::default() }; output_count];
        };
        let two_point_weight = TWO_POINTS.get(index).map_or(0.0, |&(_, weight)| weight);
        for ((derivative, two_point_value), output) in derivatives.iter_mut().zip(&mut two_point_values).zip(outputs) {
            derivative.value += weight * output.value / step;
            derivative.error += weight.abs() * output.error / step;
            *two_point_value += two_point_weight * output.value / step;
        }
    }
    for (derivative, two_point_value) in derivatives.iter_mut().zip(two_point_values) {
        derivative.error += STEP_OPTIONS.truncation_share * (derivative.value - two_point_value).abs();
    }
    derivatives
}

/// A change in `param` that is expected to change the solution substantially.
pub(super) fn measure_param_scale(task: &Task, param: usize) -> f64 {
    let magnitude = task.params[param].abs();
    let scale = match task.program().params[param].range {
        // A range that reaches zero shows that small values are not special.
        Some(ParamRange::Linear(low, high)) if low <= 0.0 && 0.0 <= high => {
            magnitude.clamp(0.1 * (high - low), high - low)
        }
        Some(ParamRange::Linear(low, high)) if low < high => magnitude.min(high - low),
        _ => magnitude,
    };
    if scale > 0.0 { scale } else { 1.0 }
}
