//! Gauss-Newton on the modes' coefficients `c`, for one task in each SIMD lane.
//!
//! It minimises `‖r(c)‖² + Σₖ wₖ·(cₖ − ĉₖ)²`. The rows `r` are divided by the size that they have on the projections of
//! true solutions. `ĉ` is a polynomial in the params, and `w` the inverse square of its error. So each source counts
//! as far as it is accurate, and the minimum is about the same for every task that the modes resolve.
//!
//! Every decision is made per lane, so a result does not depend on which tasks are solved with it.

use raphson_dsl::Inputs;

use super::ReducedModel;
use super::sampled_tape::TapeBuffers;
use crate::backend::{LANES, Real, dispatch_simd, select};
use crate::linalg::{LaneCholesky, PANEL, PanelColumn, compute_dot_product};

/// The Jacobian is assembled in chunks of this many rows, which stay in cache.
const CHUNK_ROW_COUNT: usize = 32;

/// A model file does not record these, and its calibration depends on them.
struct SolverOptions {
    max_iterations: usize,
    /// The iteration ends when its remaining error is this fraction of the model's tolerance.
    tolerance_fraction: f64,
    /// The least contraction that is assumed of a step.
    min_contraction: f64,
    /// Chord method: the factorization is reused while each step is at most this fraction of the one before...
    max_contraction: f64,
    /// ...and while the iterate is this close to where it was computed, relative to the solution's variation. Further
    /// away, a direction may converge so slowly that its steps look converged.
    max_chord_distance: f64,
    /// The truncation indicator is the change in the solution when this fraction of the modes is dropped.
    dropped_mode_fraction: f64,
}

const OPTIONS: SolverOptions = SolverOptions {
    max_iterations: 16,
    tolerance_fraction: 0.01,
    min_contraction: 0.02,
    max_contraction: 0.2,
    max_chord_distance: 0.02,
    dropped_mode_fraction: 0.2,
};

/// Two quantities that are each about proportional to a task's relative error. Infinite if its solve failed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Indicators {
    /// The root mean square of the weighted rows.
    pub residual: f64,
    /// The change in the solution without its last modes.
    pub truncation: f64,
}

/// The state of one lane's iteration, and its result.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LaneStatus {
    pub indicators: Indicators,
    pub iteration_count: usize,
    /// The smallest variation of a judged field, in the units of the coefficients.
    pub size: f64,
    step_norm: f64,
    /// The length of the steps since the last factorization.
    chord_distance: f64,
    is_active: bool,
    needs_factorization: bool,
}

/// The buffers for one group of [`LANES`] tasks.
pub(crate) struct Workspace {
    pub params: Vec<Real>,
    pub geometry: Vec<Real>,
    pub coefficients: Vec<Real>,
    pub statuses: [LaneStatus; LANES],
    pub guess: Vec<Real>,
    pub blocks: Vec<TapeBuffers>,
    pub factorization: LaneCholesky,
    pub step: Vec<Real>,
    pub jacobian_chunk: Vec<PanelColumn>,
    new_factorization: LaneCholesky,
    product: Vec<Real>,
    adjoint: Vec<Real>,
    pub expansion_scratch: Vec<Real>,
}

impl ReducedModel {
    pub fn create_workspace(&self) -> Workspace {
        let size = self.prior_weights.len();
        let allocate = |length| vec![Real::default(); length];
        let blocks: Vec<_> = self.blocks.iter().map(|block| block.tape.allocate_buffers()).collect();
        Workspace {
            params: allocate(self.parameters.ranges.len()),
            geometry: allocate(self.parameters.geometry.padded_length()),
            coefficients: allocate(size),
            statuses: Default::default(),
            guess: allocate(size),
            adjoint: allocate(blocks.iter().map(|buffers| buffers.fields.len()).max().unwrap_or(0)),
            blocks,
            factorization: LaneCholesky::new(size),
            new_factorization: LaneCholesky::new(size),
            step: allocate(size),
            product: allocate(size),
            jacobian_chunk: vec![Default::default(); size / PANEL * CHUNK_ROW_COUNT],
            expansion_scratch: Vec::new(),
        }
    }

    /// Loads up to [`LANES`] tasks. Spare lanes repeat the first.
    pub fn load_tasks<'a>(&self, tasks: impl Iterator<Item = &'a [f64]>, workspace: &mut Workspace) {
        for (lane, params) in tasks.enumerate() {
            for (Real(lanes), &value) in workspace.params.iter_mut().zip(params) {
                lanes[lane..].fill(value);
            }
        }
        self.load_params(workspace);
    }

    /// Computes all that depends on `workspace.params` alone.
    pub fn load_params(&self, workspace: &mut Workspace) {
        let parameters = &self.parameters;
        parameters.guess.evaluate(&workspace.params, &mut workspace.expansion_scratch, &mut workspace.guess);
        parameters.geometry.evaluate(&workspace.params, &mut workspace.expansion_scratch, &mut workspace.geometry);
        for (block, buffers) in self.blocks.iter().zip(&mut workspace.blocks) {
            block.tape.load_task(&workspace.params, &workspace.geometry, buffers);
        }
    }

    /// Evaluates the rows and their Jacobian entries at `workspace.coefficients`.
    pub fn linearize(&self, inputs: &dyn Inputs, workspace: &mut Workspace) {
        for (block, buffers) in self.blocks.iter().zip(&mut workspace.blocks) {
            block.tape.load_fields(&workspace.coefficients, buffers);
            block.linearize(inputs, buffers);
        }
    }

    /// Factors `JᵀJ + diag(w)` in the lanes that `mask` selects, or with `None` in all.
    pub fn factor_normal_equations(&self, mask: Option<Real>, workspace: &mut Workspace) {
        let Workspace { factorization, new_factorization, jacobian_chunk, blocks, .. } = workspace;
        new_factorization.set_diagonal_matrix(&self.prior_weights);
        let mut filled_count = 0;
        for (block, buffers) in self.blocks.iter().zip(blocks) {
            let mut first_row = 0;
            while first_row < block.row_count() {
                let rows = first_row..block.row_count().min(first_row + CHUNK_ROW_COUNT - filled_count);
                block.assemble_rows(&buffers.outputs, rows.clone(), jacobian_chunk, CHUNK_ROW_COUNT, filled_count);
                first_row = rows.end;
                filled_count = (filled_count + rows.len()) % CHUNK_ROW_COUNT;
                if filled_count == 0 {
                    new_factorization.add_gram_matrix(jacobian_chunk, CHUNK_ROW_COUNT, CHUNK_ROW_COUNT);
                }
            }
        }
        new_factorization.add_gram_matrix(jacobian_chunk, CHUNK_ROW_COUNT, filled_count);
        new_factorization.factor();
        match mask {
            Some(mask) => factorization.copy_lanes(new_factorization, mask),
            None => std::mem::swap(factorization, new_factorization),
        }
    }

    /// Sets `workspace.step` to the Gauss-Newton step, which is to be subtracted. Returns the objective that the
    /// linearization predicts after it.
    pub fn compute_step(&self, workspace: &mut Workspace) -> Real {
        let Workspace { coefficients, guess, step, product, adjoint, blocks, factorization, .. } = workspace;
        let mut objective = Real::default();
        dispatch_simd(
            #[inline(always)]
            || {
                for (index, entry) in step.iter_mut().enumerate() {
                    let deviation = coefficients[index] - guess[index];
                    *entry = deviation * self.prior_weights[index];
                    objective = entry.mul_add(deviation, objective);
                }
                for (block, buffers) in self.blocks.iter().zip(blocks) {
                    let residuals = &buffers.outputs[..block.row_count()];
                    objective = objective + compute_dot_product(residuals, residuals);
                    block.multiply_transposed(
                        &buffers.outputs,
                        residuals,
                        &mut adjoint[..buffers.fields.len()],
                        product,
                    );
                    for (entry, &term) in step.iter_mut().zip(&*product) {
                        *entry = *entry + term;
                    }
                }
            },
        );
        factorization.solve_lower(step);
        let decrease = compute_dot_product(step, step);
        let size = step.len();
        factorization.solve_upper(step, size);
        objective - decrease
    }

    /// The smallest variation of a judged field, in the units of the coefficients.
    pub fn compute_size(&self, workspace: &mut Workspace) -> Real {
        let mut squared_size = Real::from(f64::INFINITY);
        for gram in &self.variation_grams {
            gram.multiply(&workspace.coefficients, &mut workspace.product);
            squared_size = squared_size.min(compute_dot_product(&workspace.coefficients, &workspace.product));
        }
        squared_size.sqrt()
    }

    /// Solves the loaded tasks, and sets `workspace.coefficients` and `workspace.statuses`.
    pub fn solve_lanes(&self, inputs: &dyn Inputs, workspace: &mut Workspace) {
        workspace.coefficients.copy_from_slice(&workspace.guess);
        workspace.statuses =
            [LaneStatus { is_active: true, needs_factorization: true, ..LaneStatus::default() }; LANES];
        let Real(initial_sizes) = self.compute_size(workspace);
        for iteration in 0..OPTIONS.max_iterations {
            self.linearize(inputs, workspace);
            let needs_factorization = workspace.statuses.map(|status| status.is_active && status.needs_factorization);
            if needs_factorization.contains(&true) {
                let mask = (iteration > 0).then(|| Real(needs_factorization.map(f64::from)));
                self.factor_normal_equations(mask, workspace);
            }
            let Real(objectives) = self.compute_step(workspace);
            let Real(step_norms) = compute_dot_product(&workspace.step, &workspace.step).sqrt();
            let active_mask = Real(workspace.statuses.map(|status| status.is_active.into()));
            dispatch_simd(
                #[inline(always)]
                || {
                    for (coefficient, &step) in workspace.coefficients.iter_mut().zip(&workspace.step) {
                        *coefficient = select(active_mask, *coefficient - step, *coefficient);
                    }
                },
            );
            for (lane, status) in workspace.statuses.iter_mut().enumerate().filter(|(_, status)| status.is_active) {
                status.record_step(step_norms[lane], objectives[lane], initial_sizes[lane], self.parameters.tol);
            }
            if workspace.statuses.iter().all(|status| !status.is_active) {
                break;
            }
        }
        self.compute_indicators(workspace);
        let Workspace { params, expansion_scratch, product, coefficients, .. } = workspace;
        self.parameters.correction.evaluate(params, expansion_scratch, product);
        for (coefficient, &correction) in coefficients.iter_mut().zip(&*product) {
            *coefficient = *coefficient + correction;
        }
    }

    fn compute_indicators(&self, workspace: &mut Workspace) {
        let Real(sizes) = self.compute_size(workspace);
        // The leading block of the factor is that of the smaller problem, so its solution costs one substitution.
        let mode_count = self.parameters.basis.mode_count();
        let kept_count = ((1.0 - OPTIONS.dropped_mode_fraction) * mode_count as f64) as usize;
        workspace.step.copy_from_slice(&workspace.coefficients);
        workspace.step[..kept_count].fill(Real::default());
        workspace.factorization.solve_upper(&mut workspace.step, kept_count);
        let Real(changes) = compute_dot_product(&workspace.step, &workspace.step).sqrt();
        let row_count: usize = self.blocks.iter().map(|block| block.row_count()).sum();
        for (lane, status) in workspace.statuses.iter_mut().enumerate() {
            let normalize = |value: f64| {
                let relative = value / sizes[lane];
                if status.is_active || relative.is_nan() { f64::INFINITY } else { relative }
            };
            let residual = normalize((status.indicators.residual / row_count.max(1) as f64).sqrt());
            status.indicators = Indicators { residual, truncation: normalize(changes[lane]) };
            status.size = sizes[lane];
        }
    }
}

impl LaneStatus {
    fn record_step(&mut self, step_norm: f64, objective: f64, size: f64, tol: f64) {
        let measured_contraction = if self.iteration_count == 0 { 0.0 } else { step_norm / self.step_norm };
        let contraction = measured_contraction.max(OPTIONS.min_contraction);
        self.chord_distance = step_norm + if self.needs_factorization { 0.0 } else { self.chord_distance };
        self.needs_factorization =
            contraction > OPTIONS.max_contraction || self.chord_distance > OPTIONS.max_chord_distance * size;
        self.iteration_count += 1;
        self.step_norm = step_norm;
        // The subtraction that predicts the objective can round to a small negative number.
        self.indicators.residual = objective.abs();
        let remaining_error = step_norm * (2.0 * contraction).min(1.0);
        // A step that is not finite ends the iteration too, and makes the coefficients and so the indicators NaN.
        self.is_active = remaining_error > OPTIONS.tolerance_fraction * tol * size && step_norm.is_finite();
    }
}
