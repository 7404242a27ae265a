//! The initial iterate of Newton's method on a slab.

use raphson_dsl::{Constraint, MultiIndex, Point, Side, Span, StateVariable, Support, with_coordinate};
use rayon::prelude::*;

use super::discretization::{Discretization, RowSelection};
use super::linear_solver::PatchLinearSolver;
use crate::assembly::{PatchSystem, SystemState};
use crate::backend::Kernel;
use crate::mesh::{Cell, ConstraintPoints, Mesh, QuadraturePoints};
use crate::space::{DiscreteFunction, DofLayout, TimeSlab};

#[derive(Clone, Copy, Debug)]
pub(super) struct InitialGuessOptions {
    /// The weight of the smoothness rows against the conditions in the default guess. It is small, so that the
    /// conditions nearly hold.
    pub smoothness_weight: f64,
    /// Coefficients below this fraction of their scale are set to zero. Otherwise the rounding errors in a field with
    /// zero data would become its scale.
    pub rounding_threshold: f64,
    /// The constants that are added in turn, relative to each field's norm, if the residual is not finite at the guess.
    pub shifts: [f64; 6],
}

impl Default for InitialGuessOptions {
    fn default() -> Self {
        Self { smoothness_weight: 3e-2, rounding_threshold: 1e-11, shifts: [1e-3, 0.3, 1.0, 10.0, -0.3, -1.0] }
    }
}

/// The known approximations of the current slab, in order of preference.
pub(super) struct GuessSources<'a> {
    /// A coarse iterate on this slab or a longer one.
    pub last_attempt: Option<TimeSlab>,
    /// The caller's guess, such as a model's prediction. It is discarded after a Newton failure.
    pub external: Option<&'a DiscreteFunction>,
}

impl GuessSources<'_> {
    /// The coarse coefficients on `mesh` of the best available guess.
    pub fn compute_guess(
        &self,
        discretization: &Discretization,
        mesh: &Mesh,
        previous_slab: Option<&TimeSlab>,
    ) -> Vec<f64> {
        if let Some(slab) = &self.last_attempt {
            discretization.transfer_slab(mesh, slab)
        } else if let Some(function) = self.external {
            discretization.project_function(mesh, function)
        } else if let Some((slab, time)) = previous_slab.zip(discretization.stepping_axis) {
            discretization.extrapolate_slab(mesh, slab, time)
        } else {
            discretization.compute_default_guess(mesh)
        }
    }
}

impl Discretization<'_> {
    /// The coarse coefficients of `source` on `mesh`. Its unknowns are copied, and the integrals are zero.
    pub fn transfer_slab(&self, mesh: &Mesh, source: &TimeSlab) -> Vec<f64> {
        self.transfer_mapped_slab(mesh, source, |point| point)
    }

    /// Constant extrapolation in time from the end of `previous_slab`.
    fn extrapolate_slab(&self, mesh: &Mesh, previous_slab: &TimeSlab, time: usize) -> Vec<f64> {
        let cell = previous_slab.mesh.cells[0];
        let end = if self.domain.program.backwards { cell.low[time] } else { cell.high[time] };
        self.transfer_mapped_slab(mesh, previous_slab, |point| with_coordinate(point, time, end))
    }

    /// For a problem in time alone: the Taylor polynomials that hold the state at the end of `previous_slab`, in its basis.
    pub fn continue_slab(&self, mesh: &Mesh, previous_slab: &TimeSlab) -> Vec<f64> {
        let program = self.domain.program;
        let cell = previous_slab.mesh.cells[0];
        let end = if program.backwards { cell.low } else { cell.high };
        let mut coefficients = vec![0.0; previous_slab.layout.len()];
        for (index, component) in program.components.iter().enumerate() {
            let get_derivative =
                |order: u8| previous_slab.evaluate_component(0, index, MultiIndex::along(0, order), &[end])[0];
            let derivatives: Vec<_> = (1..component.orders.0[0]).map(get_derivative).collect();
            let evaluate_change = |point: &Point| {
                let terms = derivatives.iter().enumerate().rev();
                terms
                    .fold(0.0, |sum, (order, derivative)| (sum + derivative) * (point[0] - end[0]) / (order + 1) as f64)
            };
            // The value is added afterwards, so that its rounding errors do not swamp the derivatives of a short slab.
            let change = self.projector.project(&mesh.cells[0], |points| points.iter().map(evaluate_change).collect());
            let start = previous_slab.layout.component_offset(0, index);
            coefficients[start..][..change.len()].copy_from_slice(&change);
            coefficients[start] += get_derivative(0);
        }
        coefficients
    }

    /// Evaluates `source` at `map_point` of each point. A patch that both meshes share is copied.
    fn transfer_mapped_slab(
        &self,
        mesh: &Mesh,
        source: &TimeSlab,
        map_point: impl Fn(Point) -> Point + Sync,
    ) -> Vec<f64> {
        let layout = &source.layout;
        let evaluate = |points: &[Point]| {
            let mapped: Vec<_> = points.iter().map(|&point| map_point(point)).collect();
            source.values(&mapped)
        };
        let transfer_patch = |bounding_box: &Cell| {
            let Some(patch) = source.mesh.bounding_boxes.iter().position(|candidate| candidate == bounding_box) else {
                return self.projector.project(bounding_box, evaluate);
            };
            source.coefficients[layout.component_offset(patch, 0)..layout.component_offset(patch + 1, 0)].to_vec()
        };
        let mut coefficients: Vec<_> = mesh.bounding_boxes.par_iter().flat_map_iter(transfer_patch).collect();
        coefficients.extend(&source.coefficients[layout.unknown_offset(0)..layout.integral_offset(0, 0)]);
        coefficients.resize(self.dof_layout(&self.coarse, mesh).len(), 0.0);
        coefficients
    }

    fn project_function(&self, mesh: &Mesh, function: &DiscreteFunction) -> Vec<f64> {
        let project_patch = |bounding_box| self.projector.project(bounding_box, |points| function.values(points));
        let mut coefficients: Vec<_> = mesh.bounding_boxes.par_iter().flat_map_iter(project_patch).collect();
        coefficients.extend((0..self.domain.program.unknowns.len()).map(|index| function.unknown_value(index)));
        coefficients.resize(self.dof_layout(&self.coarse, mesh).len(), 0.0);
        coefficients
    }

    /// The problem's `guess` for each component that has one. In a nonlinear problem the others are the smoothest
    /// fields that meet the linear conditions, and in a linear one they are zero.
    pub fn compute_default_guess(&self, mesh: &Mesh) -> Vec<f64> {
        let program = self.domain.program;
        let layout = self.dof_layout(&self.coarse, mesh);
        let mut coefficients = vec![0.0; layout.len()];
        for (index, unknown) in program.unknowns.iter().enumerate() {
            coefficients[layout.unknown_offset(index)] = self.domain.value(&unknown.first_guess, Default::default());
        }
        let is_linear = program.constraints.iter().all(Constraint::is_linear);
        if !is_linear
            && program.components.iter().any(|component| component.guess.is_none())
            && let Some(smooth) = self.fit_smooth_fields(mesh, coefficients.clone())
        {
            let field_column_count = layout.unknown_offset(0);
            coefficients[..field_column_count].copy_from_slice(&smooth[..field_column_count]);
        }
        for (index, component) in program.components.iter().enumerate() {
            let Some(guess) = &component.guess else { continue };
            let evaluate = |point: &Point| {
                let value = self.domain.value(guess, (*point).into());
                if value.is_finite() { value } else { 0.0 }
            };
            for (patch, bounding_box) in mesh.bounding_boxes.iter().enumerate() {
                let projected = self.projector.project(bounding_box, |points| points.iter().map(evaluate).collect());
                coefficients[layout.component_offset(patch, index)..][..layout.function_count]
                    .copy_from_slice(&projected);
            }
        }
        coefficients
    }

    /// Fits the linear conditions and the observations, with a penalty on derivatives. In time stepping this extends
    /// the initial data as a constant. The fields of `coefficients` must be zero. `None` if the linear solve fails.
    fn fit_smooth_fields(&self, mesh: &Mesh, coefficients: Vec<f64>) -> Option<Vec<f64>> {
        let options = &self.options.initial_guess;
        let level = &self.coarse;
        let penalty = self.build_smoothness_penalty();
        let kernel = Kernel::interpreted(&penalty.tape);
        let is_fitted = |constraint: &Constraint| match self.stepping_axis {
            Some(time) => constraint.pin(time).is_some() && constraint.is_linear(),
            None => !constraint.is_equations() && constraint.is_linear(),
        };
        let selection = RowSelection { rule: &|_| level.rule.clone(), includes: &is_fitted, volume: None };
        let (context, mut blocks) = self.assemble_blocks(level, mesh, None, &selection);
        blocks.extend(self.assemble_observations(&context, level, mesh, 1.0));
        for (patch, bounding_box) in mesh.bounding_boxes.iter().enumerate() {
            let quadrature = QuadraturePoints::grid(bounding_box, &level.rule);
            let points = ConstraintPoints::within_patch(mesh, patch, 0, *bounding_box, quadrature);
            let mut block = level.build_block(&context, &penalty, &kernel, points);
            block.row_weight = options.smoothness_weight;
            blocks.push(block);
        }

        let layout = context.layout;
        let system = PatchSystem::new(context, blocks);
        let state = system.evaluate(coefficients);
        let history = self.create_scale_history();
        let mut linear_solver = PatchLinearSolver::new(mesh, level, &history, self.options.linear_solver);
        if !linear_solver.factor(&system, &state) {
            return None;
        }
        let mut fitted = linear_solver.compute_step(&system, &state);
        if !fitted.iter().all(|coefficient| coefficient.is_finite()) {
            return None;
        }
        let component_scales = linear_solver.scales[..layout.component_count].iter().cycle();
        for (chunk, scale) in fitted.chunks_mut(layout.function_count).zip(component_scales) {
            if chunk.iter().all(|coefficient| coefficient.abs() < options.rounding_threshold * scale) {
                chunk.fill(0.0);
            }
        }
        Some(fitted)
    }

    /// The penalized derivatives: the first in time if stepping, and else along each axis one order below the
    /// equation's.
    fn build_smoothness_penalty(&self) -> Constraint {
        let program = self.domain.program;
        let axes = self.stepping_axis.map_or(0..program.axes.len(), |time| time..time + 1);
        let mut variables = Vec::new();
        for (index, component) in program.components.iter().enumerate() {
            for axis in axes.clone().rev() {
                let order = if self.stepping_axis.is_some() { 1 } else { component.orders.0[axis].max(2) - 1 };
                let orders = MultiIndex::along(axis, order);
                variables.push(StateVariable::Jet { component: index, orders, side: Side::Here });
            }
        }
        Constraint::identity(Support::Domain, variables)
    }
}

/// A statement whose residual is not finite at a point.
#[derive(Clone, Copy)]
pub(super) struct NonFiniteResidual {
    pub span: Span,
    pub point: Point,
}

/// The state at `coefficients`, with its integrals computed. If a residual is not finite, as that of `ln(u)` at zero,
/// the fields are shifted by a constant. Fails with the unshifted residual if no shift helps.
pub(super) fn find_finite_state(
    system: &PatchSystem,
    coefficients: Vec<f64>,
    options: &InitialGuessOptions,
) -> Result<SystemState, NonFiniteResidual> {
    let layout = system.context.layout;
    let unshifted = evaluate_with_integrals(system, coefficients);
    let Some(non_finite) = find_non_finite_residual(system, &unshifted) else { return Ok(unshifted) };
    let norms = system.rms_norms(&unshifted, None);
    for shift in options.shifts {
        let mut coefficients = unshifted.coefficients.clone();
        for (component, &norm) in norms[..layout.component_count].iter().enumerate() {
            let scale = if norm.is_normal() { norm } else { 1.0 };
            for patch in 0..layout.patch_count {
                // The first basis function is the constant.
                coefficients[layout.component_offset(patch, component)] += shift * scale;
            }
        }
        coefficients[layout.integral_offset(0, 0)..].fill(0.0);
        let shifted = evaluate_with_integrals(system, coefficients);
        if find_non_finite_residual(system, &shifted).is_none() {
            return Ok(shifted);
        }
    }
    Err(non_finite)
}

/// Updates the integrals in order, since an integrand may contain an earlier integral.
fn evaluate_with_integrals(system: &PatchSystem, coefficients: Vec<f64>) -> SystemState {
    let context = &system.context;
    let mut state = system.evaluate(coefficients);
    for integral in 0..context.layout.integral_count {
        for (block, evaluation) in system.blocks.iter().zip(&state.blocks) {
            if block.constraint.support != Support::Integrand(integral) {
                continue;
            }
            let samples = evaluation.residual(0).iter().zip(&block.points.quadrature.weights);
            let total: f64 = samples.map(|(value, weight)| value * weight).sum();
            state.coefficients[context.layout.integral_offset(integral, block.points.slab)] += total / context.volume;
        }
        state = system.evaluate(state.coefficients);
    }
    state
}

fn find_non_finite_residual(system: &PatchSystem, state: &SystemState) -> Option<NonFiniteResidual> {
    for (block, evaluation) in system.zip_blocks(state) {
        for (residual, &span) in block.constraint.residuals.iter().enumerate() {
            if let Some(index) = evaluation.residual(residual).iter().position(|value| !value.is_finite()) {
                return Some(NonFiniteResidual { span, point: block.points.quadrature.nodes[index].point });
            }
        }
    }
    None
}

/// The coefficients of `coarse` in the layout `fine`. The fine basis begins with the coarse one, so zeros are appended.
pub(super) fn prolong_coefficients(coarse: &TimeSlab, fine: &DofLayout) -> Vec<f64> {
    let layout = &coarse.layout;
    let (fields, remainder) = coarse.coefficients.split_at(layout.unknown_offset(0));
    let (unknowns, integrals) = remainder.split_at(layout.unknown_count);
    let mut prolonged = Vec::with_capacity(fine.len());
    let mut append_padded = |chunk: &[f64], length: usize| {
        prolonged.extend(chunk);
        prolonged.extend(std::iter::repeat_n(0.0, length - chunk.len()));
    };
    for chunk in fields.chunks(layout.function_count) {
        append_padded(chunk, fine.function_count);
    }
    append_padded(unknowns, fine.unknown_count);
    for chunk in integrals.chunks(layout.integral_function_count) {
        append_padded(chunk, fine.integral_function_count);
    }
    prolonged
}
