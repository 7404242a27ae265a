//! Applies the [row scaling](crate::assembly::scaling) to a patch system.

use raphson_dsl::{Domain, MultiIndex, Point, Support};
use rayon::prelude::*;

use super::block::ResidualBlock;
use super::evaluation::BlockEvaluation;
use super::system::{MIN_BLOCKS_PER_JOB, PatchSystem, RowScales, SystemState};
use crate::assembly::scaling::{RowScalingOptions, compute_row_scale, compute_term_size};

/// The relative weights of a system's rows. The solution should not depend on them, which the error estimate tests.
#[derive(Clone, Copy)]
pub(crate) struct RowWeighting {
    /// How many times a field is assumed to change by its scale across a patch.
    pub sharpness: f64,
    /// The weight of the equations, relative to conditions and joins.
    pub equation_weight: f64,
    /// Whether a patch's rows are weighted by its relative length. A singular corner then pollutes the bending of a
    /// slender body less, but mass is conserved less accurately.
    pub weight_by_patch_size: bool,
}

/// The parameters of a patch system's row scaling that are the same for every [`RowWeighting`].
struct PatchWeightOptions {
    /// The lower bound on the weight that [`RowWeighting::weight_by_patch_size`] gives a small patch. Default: 1e-4.
    min_patch_weight: f64,
}

impl Default for PatchWeightOptions {
    fn default() -> Self {
        Self { min_patch_weight: 1e-4 }
    }
}

/// The factor of every row at `state`, given the scale of each quantity.
pub(crate) fn compute_row_scales(
    system: &PatchSystem,
    state: &SystemState,
    quantity_scales: &[f64],
    weighting: RowWeighting,
) -> RowScales {
    let options = RowScalingOptions { sharpness: weighting.sharpness, ..RowScalingOptions::default() };
    let blocks = system.blocks.par_iter().zip(&state.blocks).with_min_len(MIN_BLOCKS_PER_JOB);
    let row_sizes: Vec<_> =
        blocks.map(|(block, evaluation)| compute_row_sizes(block, evaluation, quantity_scales, &options)).collect();
    let integral_sizes = compute_integral_sizes(system, &row_sizes);

    // Each size is overwritten by its row's scale.
    let mut scales = row_sizes;
    for (block, block_scales) in system.blocks.iter().zip(&mut scales) {
        let row_weight = compute_row_weight(block, &system.context.domain, weighting, &PatchWeightOptions::default());
        let constraint_weights = options.compute_constraint_weights(block.constraint);
        for (sizes, constraint_weight) in block_scales.chunks_exact_mut(block.point_count()).zip(constraint_weights) {
            for (size, &quadrature_weight) in sizes.iter_mut().zip(&block.points.quadrature.weights) {
                *size = match block.constraint.support {
                    Support::Integrand(index) => {
                        quadrature_weight * (block.row_count as f64).sqrt() / integral_sizes[index]
                    }
                    _ => compute_row_scale(*size, quadrature_weight, row_weight, constraint_weight),
                };
            }
        }
    }
    scales
}

/// The size of each row's terms, with the floor applied: `[residuals, points]`.
fn compute_row_sizes(
    block: &ResidualBlock,
    evaluation: &BlockEvaluation,
    quantity_scales: &[f64],
    options: &RowScalingOptions,
) -> Vec<f64> {
    let point_count = block.point_count();
    let mut sizes = vec![0.0; block.constraint.residuals.len() * point_count];
    for (index, entry) in block.constraint.jacobian.iter().enumerate() {
        let access = &block.accesses[entry.variable];
        let unit_factor = if access.orders == MultiIndex::NONE { access.factor } else { 1.0 };
        let scale = quantity_scales[access.quantity] * unit_factor;
        let entry_values = block.jacobian_entry(evaluation, index);
        let residual_sizes = &mut sizes[entry.residual * point_count..][..point_count];
        // Consecutive points usually have the same lengths, so the variable's size is cached.
        let mut cached_lengths = Point::default();
        let mut variable_size = 0.0;
        for (point, lengths) in block.points.lengths.iter().enumerate() {
            if *lengths != cached_lengths {
                cached_lengths = *lengths;
                variable_size = scale * options.compute_derivative_gain(access.orders, lengths);
            }
            residual_sizes[point] += compute_term_size(entry_values[point], variable_size);
        }
    }
    for (residual, residual_sizes) in sizes.chunks_exact_mut(point_count).enumerate() {
        let mut floor = options.compute_size_floor(sum_magnitudes(residual_sizes), point_count);
        if !floor.is_normal() {
            // The Jacobian vanishes at every point, so only the residual itself has a size.
            let mean_residual = sum_magnitudes(evaluation.residual(residual)) / point_count as f64;
            floor = if mean_residual.is_normal() { mean_residual } else { 1.0 };
        }
        for size in residual_sizes {
            *size = size.max(floor);
        }
    }
    sizes
}

fn sum_magnitudes(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).sum()
}

/// The points of an integral are summed into the same rows, so they share one size: the integral of `row_sizes`.
fn compute_integral_sizes(system: &PatchSystem, row_sizes: &[Vec<f64>]) -> Vec<f64> {
    let mut integral_sizes = vec![0.0; system.context.layout.integral_count];
    for (block, sizes) in system.blocks.iter().zip(row_sizes) {
        if let Support::Integrand(index) = block.constraint.support {
            let weights = &block.points.quadrature.weights;
            integral_sizes[index] += sizes.iter().zip(weights).map(|(size, weight)| size * weight).sum::<f64>();
        }
    }
    integral_sizes
}

/// The weight that all rows of `block` share.
fn compute_row_weight(
    block: &ResidualBlock,
    domain: &Domain,
    weighting: RowWeighting,
    options: &PatchWeightOptions,
) -> f64 {
    let mut row_weight = block.row_weight;
    if block.constraint.is_equations() {
        row_weight *= weighting.equation_weight;
    }
    if weighting.weight_by_patch_size {
        let volume_fractions = block.points.views.iter().map(|view| view.bounding_box.volume_fraction(domain));
        let relative_length = volume_fractions.fold(1.0, f64::min).powf(1.0 / domain.program.axes.len() as f64);
        row_weight *= relative_length.max(options.min_patch_weight);
    }
    row_weight
}
