//! Scales for the quantities of a patch system that vanish, from the terms that they are coupled to.

use std::collections::BTreeMap;

use raphson_dsl::{Program, Support};

use super::system::{PatchSystem, SystemState};
use crate::assembly::scaling::RowScalingOptions;
use crate::mesh::Cell;

/// How a quantity that vanishes gets a scale from the quantities that its equations couple it to.
struct QuantityScalingOptions {
    /// A quantity vanishes if its norm is below this fraction of its coupled scale. Default: 1e-4.
    vanishing_ratio: f64,
    /// How many times a field is assumed to change by its scale across the domain. Default: 2.
    sharpness: f64,
    /// The number of passes. The second reaches quantities that are coupled only through a vanishing one. Default: 2.
    pass_count: usize,
}

impl Default for QuantityScalingOptions {
    fn default() -> Self {
        Self { vanishing_ratio: 1e-4, sharpness: 2.0, pass_count: 2 }
    }
}

/// The magnitudes in one residual of one constraint, integrated over its points.
struct ResidualMagnitudes {
    /// For each quantity, the size of its terms at unit scale.
    sensitivities: Vec<f64>,
    residual: f64,
}

/// The scale of each quantity: its entry in `norms`, unless that vanishes. It then takes its scale from the others, or is
/// zero if none is coupled to it. A quantity that `keeps_norm` vanishes only at zero.
pub(crate) fn complete_quantity_scales(
    system: &PatchSystem,
    state: &SystemState,
    norms: &[f64],
    keeps_norm: &[bool],
) -> Vec<f64> {
    let options = QuantityScalingOptions::default();
    let max_norm = norms.iter().copied().fold(0.0, f64::max);
    if norms.iter().all(|&norm| norm > options.vanishing_ratio * max_norm) {
        return norms.to_vec();
    }

    let magnitudes = integrate_magnitudes(system, state, options.sharpness);
    let mut scales = norms.to_vec();
    for _ in 0..options.pass_count {
        let coupled_scales = compute_coupled_scales(&magnitudes, &scales);
        for (quantity, coupled_scale) in coupled_scales.into_iter().enumerate() {
            if !coupled_scale.is_finite() {
                continue;
            }
            let norm = norms[quantity];
            let bounded_scale = coupled_scale.min(max_norm);
            if norm == 0.0 && scales[quantity] == 0.0 {
                scales[quantity] = coupled_scale;
            } else if norm > 0.0 && !keeps_norm[quantity] && norm < options.vanishing_ratio * bounded_scale {
                scales[quantity] = bounded_scale;
            }
        }
    }
    scales
}

/// The magnitudes of every residual that depends on the solution, except those of joins.
fn integrate_magnitudes(system: &PatchSystem, state: &SystemState, sharpness: f64) -> Vec<ResidualMagnitudes> {
    let domain = &system.context.domain;
    let domain_widths = Cell::bounding_box(domain).widths();
    let row_scaling = RowScalingOptions { sharpness, ..RowScalingOptions::default() };
    let quantity_count = system.context.layout.quantity_count();
    let mut by_residual = BTreeMap::new();
    for (block, evaluation) in system.zip_blocks(state) {
        if matches!(block.constraint.support, Support::Join(_)) {
            continue;
        }
        let volume_fraction = block.points.cell.volume_fraction(domain);
        let weights = &block.points.quadrature.weights;
        let integrate_magnitude = |values: &[f64]| {
            volume_fraction * values.iter().zip(weights).map(|(value, weight)| value.abs() * weight).sum::<f64>()
        };
        let entries = &block.constraint.jacobian;
        for (index, entry) in entries.iter().enumerate() {
            let magnitudes = by_residual
                .entry((block.points.constraint, entry.residual))
                .or_insert_with(|| ResidualMagnitudes { sensitivities: vec![0.0; quantity_count], residual: 0.0 });
            let access = &block.accesses[entry.variable];
            let gain = row_scaling.compute_derivative_gain(access.orders, &domain_widths);
            magnitudes.sensitivities[access.quantity] +=
                integrate_magnitude(block.jacobian_entry(evaluation, index)) * gain;
            let is_first_of_residual = index == 0 || entries[index - 1].residual != entry.residual;
            if is_first_of_residual {
                magnitudes.residual += integrate_magnitude(evaluation.residual(entry.residual));
            }
        }
    }
    by_residual.into_values().collect()
}

/// For each quantity, the smallest scale at which its terms balance the rest of some residual, or infinity.
fn compute_coupled_scales(magnitudes: &[ResidualMagnitudes], scales: &[f64]) -> Vec<f64> {
    let mut coupled_scales = vec![f64::INFINITY; scales.len()];
    for ResidualMagnitudes { sensitivities, residual } in magnitudes {
        for quantity in (0..scales.len()).filter(|&quantity| sensitivities[quantity] > 0.0) {
            let others = (0..scales.len()).filter(|&other| other != quantity);
            let mut remainder: f64 = others.map(|other| sensitivities[other] * scales[other]).sum();
            if scales[quantity] == 0.0 {
                remainder += residual;
            }
            if remainder > 0.0 {
                coupled_scales[quantity] = coupled_scales[quantity].min(remainder / sensitivities[quantity]);
            }
        }
    }
    coupled_scales
}

/// The components' `scales`, with infinity for fields that are not judged, so that their relative errors are zero.
pub(crate) fn mask_unjudged_scales(program: &Program, scales: &[f64]) -> Vec<f64> {
    let components = program.components.iter().zip(scales);
    components
        .map(|(component, &scale)| if program.fields[component.field].judged { scale } else { f64::INFINITY })
        .collect()
}
