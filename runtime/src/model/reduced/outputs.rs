//! A reduced model's outputs and their gradients.
//!
//! An output is a function of the modes' coefficients `c`, plus a polynomial in the params. That function is the output's
//! own expression where [quadrature](super::reductions) applies, and else a fitted linear form, or zero. A derivative is
//! that function's derivative along the tangent `dc/dp`, plus another polynomial.

use faer::Mat;
use raphson_dsl::Inputs;

use super::reductions::ReductionBuffers;
use super::{Expansion, ReducedModel, Workspace};
use crate::backend::Real;
use crate::linalg::PackedMatrix;

/// The step of the central difference that gives `∂r/∂p`, relative to the param's scale.
const DIFFERENCE_STEP: f64 = 1e-5;
/// As in a solve with no model, a derivative may have this multiple of the tolerance as its error...
pub(crate) const GRADIENT_TOL_FACTOR: f64 = 10.0;
/// ...and is held to at least this fraction of the output over the param's scale.
const MIN_SENSITIVITY: f64 = 1e-3;

/// What is computed of each task besides its fields.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum OutputRequest {
    None,
    Values,
    Gradients,
}

/// The validated error of an output or a derivative: at most `relative` times the larger of its size and `min_size`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ErrorBound {
    pub relative: f64,
    pub min_size: f64,
}

/// Its *entries* are the outputs, and then their derivatives as `[outputs, params]`.
#[derive(Clone)]
pub(crate) struct OutputModel {
    /// [`Problem::compute_output_hash`](crate::problem::Problem::compute_output_hash) at training.
    pub hash: String,
    /// `[outputs, modes]`.
    pub forms: Mat<f64>,
    /// For each output, whether its own expression is evaluated.
    pub is_direct: Vec<bool>,
    /// One polynomial per entry.
    pub polynomials: Expansion,
    /// One per entry.
    pub bounds: Vec<ErrorBound>,
    packed_forms: PackedMatrix,
}

#[derive(Default)]
pub(crate) struct OutputBuffers {
    pub entries: Vec<Real>,
    /// The outputs less their polynomials, at the task and at one that differs slightly.
    base: Vec<Real>,
    shifted: Vec<Real>,
    /// The solution less what [`ReducedModel::compute_offset`] gives at the task.
    anchor: Vec<Real>,
    coefficients: Vec<Real>,
    reductions: ReductionBuffers,
}

impl OutputModel {
    pub fn new(
        hash: String,
        forms: Mat<f64>,
        is_direct: Vec<bool>,
        polynomials: Expansion,
        bounds: Vec<ErrorBound>,
    ) -> Self {
        let packed_forms = PackedMatrix::new(forms.as_ref());
        Self { hash, forms, is_direct, polynomials, bounds, packed_forms }
    }

    pub fn output_count(&self) -> usize {
        self.forms.nrows()
    }

    /// The number of entries that `request` covers.
    pub fn count_entries(&self, request: OutputRequest) -> usize {
        match request {
            OutputRequest::None => 0,
            OutputRequest::Values => self.output_count(),
            OutputRequest::Gradients => self.bounds.len(),
        }
    }
}

impl ReducedModel {
    /// The width of a param's range, or else its size.
    pub fn get_param_scale(&self, param: usize) -> f64 {
        let range = &self.parameters.ranges[param];
        [range.high - range.low, range.high.abs(), 1.0].into_iter().find(|&scale| scale > 0.0).unwrap_or(1.0)
    }

    /// Sets `buffers.entries` for the solved tasks in `workspace`, whose rows and geometry a gradient overwrites.
    pub fn compute_outputs(
        &self,
        outputs: &OutputModel,
        request: OutputRequest,
        inputs: &(dyn Inputs + Sync),
        workspace: &mut Workspace,
        buffers: &mut OutputBuffers,
    ) {
        let OutputBuffers { entries, base, shifted, anchor, coefficients, reductions } = buffers;
        let mut evaluate_terms = |workspace: &Workspace, coefficients: &[Real], terms: &mut Vec<Real>| {
            terms.resize(outputs.packed_forms.padded_row_count(), Real::default());
            outputs.packed_forms.multiply(coefficients, terms);
            self.add_direct_outputs(
                &outputs.is_direct,
                inputs,
                [&workspace.params, &workspace.geometry, coefficients],
                reductions,
                terms,
            );
        };
        entries.resize(outputs.polynomials.padded_length(), Real::default());
        outputs.polynomials.evaluate(&workspace.params, &mut workspace.expansion_scratch, entries);
        evaluate_terms(workspace, &workspace.coefficients, base);
        let (values, gradients) = entries.split_at_mut(outputs.output_count());
        values.iter_mut().zip(&*base).for_each(|(value, &term)| *value = *value + term);
        if request != OutputRequest::Gradients {
            return;
        }

        // The tangent solves `H·dc/dp = -∂g/∂p`, where `g` is the objective's gradient and `H` its normal matrix.
        self.linearize(inputs, workspace);
        self.factor_normal_equations(None, workspace);
        self.compute_offset(workspace, anchor);
        anchor
            .iter_mut()
            .zip(&workspace.coefficients)
            .for_each(|(offset, &coefficient)| *offset = coefficient - *offset);
        let param_count = workspace.params.len();
        for param in 0..param_count {
            let original = workspace.params[param];
            let step = DIFFERENCE_STEP * self.get_param_scale(param);
            for shift in [step, -step] {
                workspace.params[param] = original + shift;
                self.load_params(workspace);
                for (block, block_buffers) in self.blocks.iter().zip(&mut workspace.blocks) {
                    block.linearize(inputs, block_buffers);
                }
                self.compute_offset(workspace, coefficients);
                coefficients.iter_mut().zip(&*anchor).for_each(|(offset, &anchor)| *offset = *offset + anchor);
                evaluate_terms(workspace, coefficients, shifted);
                for output in 0..outputs.output_count() {
                    let derivative = &mut gradients[output * param_count + param];
                    *derivative = *derivative + (shifted[output] - base[output]) / (2.0 * shift);
                }
            }
            workspace.params[param] = original;
        }
    }

    /// The change that a Gauss-Newton step and the correction would make to the coefficients, at the loaded params.
    fn compute_offset(&self, workspace: &mut Workspace, offset: &mut Vec<Real>) {
        self.compute_step(workspace);
        offset.resize(workspace.step.len(), Real::default());
        self.parameters.correction.evaluate(&workspace.params, &mut workspace.expansion_scratch, offset);
        offset.iter_mut().zip(&workspace.step).for_each(|(entry, &step)| *entry = *entry - step);
    }

    /// The size that the error of entry `index` of one task's `entries` is relative to.
    pub fn measure_entry(&self, output_count: usize, entries: impl Iterator<Item = f64> + Clone, index: usize) -> f64 {
        let get_size = |index: usize| entries.clone().nth(index).unwrap_or_default().abs();
        let Some(offset) = index.checked_sub(output_count) else { return get_size(index) };
        let param_count = self.parameters.ranges.len();
        get_size(index)
            .max(MIN_SENSITIVITY * get_size(offset / param_count) / self.get_param_scale(offset % param_count))
    }

    /// The largest relative error of the `entries` of one task. A derivative's counts less, as its tolerance is larger.
    pub fn estimate_output_error(&self, outputs: &OutputModel, entries: impl Iterator<Item = f64> + Clone) -> f64 {
        let mut max_error: f64 = 0.0;
        for (index, (value, bound)) in entries.clone().zip(&outputs.bounds).enumerate() {
            let size = self.measure_entry(outputs.output_count(), entries.clone(), index);
            let tol_factor = if index < outputs.output_count() { 1.0 } else { GRADIENT_TOL_FACTOR };
            let error = bound.relative * size.max(bound.min_size) / (tol_factor * size);
            max_error = max_error.max(if (error + value).is_finite() { error } else { f64::INFINITY });
        }
        max_error
    }
}
