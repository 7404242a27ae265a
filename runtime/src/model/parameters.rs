//! What training produces, and a model file holds.

use faer::Mat;
use serde::{Deserialize, Serialize};

use super::hyper::Adapter;
use super::residual_estimate::ResidualCalibration;
use crate::assembly::RowWeights;
use crate::backend::Stored;
use crate::nn::Network;
use crate::space::Basis;

// Files of format 3 derive their settings from these four values, so changing one changes how those files solve.
const TOLERANCE_PER_EXPECTED_ERROR: f64 = 0.01;
const MIN_TOLERANCE: f64 = 1e-10;
const MAX_TOLERANCE: f64 = 1e-4;
/// Above this expected error, the rounding errors of one linear solve are negligible.
const MAX_REFINED_ERROR: f64 = 1e-5;

/// Rounding in the normal equations, or Picard's linear convergence, can keep a correct solve above a tight tolerance.
/// On small accurate models, tasks in the trained range end below 1e-7, and tasks with no solution above 0.1.
const MIN_ACCEPTABLE_ERROR: f64 = 1e-5;

/// Everything in a model but its problem.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelParameters {
    pub network: Network,
    /// `None` for a Newton-PINet, whose tasks all share `network`.
    pub adapter: Option<Adapter>,
    /// The solve's basis is this matrix times the column vector of the features. `None` is the identity.
    #[serde(with = "serde_with::As::<Option<Stored>>")]
    pub mixing: Option<Mat<f64>>,
    pub row_weights: RowWeights,
    /// The root mean square of each component.
    pub scales: Vec<f64>,
    /// The cell tree of the collocation points, as [`Mesh::from_preorder`](crate::mesh::Mesh::from_preorder) reads it.
    pub mesh_preorder: Vec<Option<(usize, f64)>>,
    pub slab_count: usize,
    /// The params of each training task.
    pub warm_start_params: Vec<Vec<f64>>,
    /// The coefficients of each training task in its first time slabs: the initial guesses of Newton's method.
    pub warm_start_coefficients: Vec<Vec<Vec<f64>>>,
    /// The settings that the model was validated with.
    pub newton: NewtonSettings,
    /// The largest relative error of any validation task. A metric only: it configures no solve.
    pub worst_validation_error: f64,
    /// Of the model, and then of its bare predictions. A missing one means that a solve with no model checks each answer.
    pub calibrations: Vec<ResidualCalibration>,
    /// [`Task::compute_input_hash`](crate::problem::Task::compute_input_hash) of the tasks that those hold for.
    pub input_hash: Option<String>,
}

/// The stopping rule of a model's Newton iteration.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NewtonSettings {
    /// The remaining error, relative to each component's scale, at which the iteration has converged.
    pub tolerance: f64,
    /// Whether a linear problem takes further steps, which correct the rounding errors of the normal equations.
    pub refines_linear_solves: bool,
}

impl NewtonSettings {
    /// The settings that suit a model whose relative error is about `expected_error`.
    pub fn for_error(expected_error: f64) -> Self {
        Self {
            tolerance: (TOLERANCE_PER_EXPECTED_ERROR * expected_error).clamp(MIN_TOLERANCE, MAX_TOLERANCE),
            refines_linear_solves: expected_error <= MAX_REFINED_ERROR,
        }
    }

    /// The remaining error below which an iteration that misses `tolerance` has still succeeded.
    ///
    /// That is the error that the model is expected to have anyway, but at least [`MIN_ACCEPTABLE_ERROR`].
    pub fn acceptable_error(&self) -> f64 {
        (self.tolerance / TOLERANCE_PER_EXPECTED_ERROR).max(MIN_ACCEPTABLE_ERROR)
    }
}

impl ModelParameters {
    /// The unknowns of one task in one time slab.
    pub fn column_count(&self) -> usize {
        self.scales.len() * self.network.len()
    }

    /// Converts one task's coefficients in one slab from the user's units to units of each component's scale.
    pub fn normalize_coefficients(&self, coefficients: &[f64]) -> impl Iterator<Item = f64> {
        let components = coefficients.chunks(self.network.len()).zip(&self.scales);
        components.flat_map(|(component, scale)| component.iter().map(move |coefficient| coefficient / scale))
    }

    /// The inverse of [`Self::normalize_coefficients`], for any number of tasks. Returns one vector per task.
    pub fn denormalize_coefficients(&self, coefficients: Vec<f64>) -> Vec<Vec<f64>> {
        denormalize_coefficients(&coefficients, &self.scales, self.network.len())
    }
}

/// Converts coefficients from units of each component's scale to the user's units. Returns one vector per task.
pub(super) fn denormalize_coefficients(coefficients: &[f64], scales: &[f64], feature_count: usize) -> Vec<Vec<f64>> {
    let denormalize_task = |coefficients: &[f64]| {
        let components = coefficients.chunks(feature_count).zip(scales);
        components.flat_map(|(component, scale)| component.iter().map(move |coefficient| coefficient * scale)).collect()
    };
    coefficients.chunks(feature_count * scales.len()).map(denormalize_task).collect()
}
