//! Orthonormalizes a trained model's features, which lowers the error caused by the ridge.
//!
//! A network's features are nearly linearly dependent, and the normal equations square the condition number. The ridge
//! that they then need limits the error to about 1e-6. In an orthonormal basis the same ridge has far less effect.

use faer::{ColRef, Mat};

use crate::assembly::RowWeights;
use crate::backend::{download, to_matrix};
use crate::error::Result;
use crate::model::{ModelParameters, NewtonSettings};
use crate::nn::Network;
use crate::space::Basis;
use crate::train::layout::ModelLayout;
use crate::train::run::ValidatedModel;
use crate::train::validation::ValidationSet;

#[derive(Clone, Debug)]
pub(super) struct MixingOptions {
    /// Directions with a singular value below the floor are not amplified further. Each floor is tried in order, until
    /// one is rejected.
    pub singular_value_floors: Vec<f64>,
    /// A floor is accepted if it multiplies the mean squared validation error by less than this ratio.
    pub max_mse_ratio: f64,
    /// The smallest ridge of a mixed model.
    pub min_ridge: f64,
    /// The expected error with the next floor, relative to the current error. It selects the Newton settings.
    pub expected_error_ratio: f64,
}

impl Default for MixingOptions {
    fn default() -> Self {
        Self {
            singular_value_floors: vec![1e-2, 1e-4, 1e-6],
            max_mse_ratio: 0.7,
            min_ridge: 10.0 * RowWeights::MIN_RIDGE,
            expected_error_ratio: 1e-2,
        }
    }
}

/// Returns `unmixed`, or the same features with a mixing matrix if that lowers the validation error.
pub(super) fn select_mixing(
    layout: &ModelLayout,
    validation_set: &ValidationSet,
    unmixed: ValidatedModel,
    options: &MixingOptions,
) -> Result<ValidatedModel> {
    let feature_count = unmixed.parameters.network.len();
    let r_factor = factor_features(layout, &unmixed.parameters.network)?;
    let mut best = unmixed.clone();
    for &floor in &options.singular_value_floors {
        let stacked = faer::concat![[&r_factor], [Mat::<f64>::identity(feature_count, feature_count) * floor]];
        let mut parameters = mix_features(unmixed.parameters.clone(), &stacked.qr().thin_R().to_owned());
        parameters.row_weights.ridge = parameters.row_weights.ridge.max(options.min_ridge);
        let expected_error = options.expected_error_ratio * best.parameters.worst_validation_error;
        parameters.newton = NewtonSettings::for_error(expected_error);
        let mixed = validation_set.validate_model(layout, parameters)?;
        let is_kept = mixed.mse < options.max_mse_ratio * best.mse;
        tracing::debug!(floor, mse = mixed.mse, previous_mse = best.mse, is_kept, "tried feature mixing");
        if !is_kept {
            break;
        }
        best = mixed;
    }
    Ok(best)
}

/// The `R` of the QR factorization of the features and their derivatives, weighted at the equations' collocation points.
fn factor_features(layout: &ModelLayout, network: &Network) -> Result<Mat<f64>> {
    let assembler = &layout.assembler;
    let table = to_matrix(&network.tabulate(&layout.encode_collocation_points()?)?)?;
    let derivative_scales = download(&assembler.derivative_gains)?;
    let points = &assembler.collocation.points;
    let interior_point_count = assembler.constraints[0].group.point_count;
    let matrix = Mat::from_fn(assembler.jet.len() * interior_point_count, network.len(), |row, feature| {
        let derivative_index = row / interior_point_count;
        let point_index = row % interior_point_count;
        let column = derivative_index * points.len() + point_index;
        table[(feature, column)] * points.weights[point_index].sqrt() / derivative_scales[column]
    });
    Ok(matrix.qr().thin_R().to_owned())
}

/// Sets the mixing matrix to `R⁻ᵀ`, and transforms the warm-start coefficients to that basis.
fn mix_features(mut parameters: ModelParameters, r_factor: &Mat<f64>) -> ModelParameters {
    let feature_count = r_factor.ncols();
    let mut mixing = Mat::identity(feature_count, feature_count);
    r_factor.transpose().solve_lower_triangular_in_place(&mut mixing);
    parameters.mixing = Some(mixing);
    for slab_coefficients in parameters.warm_start_coefficients.iter_mut().flatten() {
        for coefficients in slab_coefficients.chunks_mut(feature_count) {
            let transformed = r_factor * ColRef::from_slice(coefficients);
            for (coefficient, &value) in coefficients.iter_mut().zip(transformed.iter()) {
                *coefficient = value;
            }
        }
    }
    parameters
}
