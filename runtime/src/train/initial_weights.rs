//! The hyperparameters from which an untrained feature network and its row weights are generated.

use raphson_dsl::{Activation, Features, MAX_AXES, Point};

use super::layout::{ModelLayout, ModelSize};
use crate::assembly::RowWeights;
use crate::model::ModelParameters;
use crate::nn::{Network, WeightInit};
use crate::random::RandomStream;

/// The scales of the weights before any search. Frequencies are in radians per unit of a reference coordinate.
#[derive(Clone, Debug)]
pub(super) struct InitialWeightOptions {
    /// Deep network: the first layer's frequency along each coordinate.
    pub deep_coordinate_frequency: f64,
    /// Deep network: the first layer's frequency along each warped coordinate.
    pub deep_warp_frequency: f64,
    /// Deep network: the gain of the layers after the first.
    pub deep_hidden_gain: f64,
    /// Single layer: a warped coordinate's frequency, relative to that of the coordinate.
    pub warp_frequency_ratio: f64,
    /// Single layer: the factor on the frequency along a periodic axis, where the units are Fourier modes.
    pub harmonic_axis_factor: f64,
    /// Single layer with Fourier modes: the factor along the other axes, where low frequencies act as polynomials.
    pub non_harmonic_axis_factor: f64,
    /// The first layer's scale on the inputs that describe a singularity.
    pub singularity_scale: f64,
    /// The Tikhonov regularization of the output-layer solve.
    pub ridge: f64,
}

impl Default for InitialWeightOptions {
    fn default() -> Self {
        Self {
            deep_coordinate_frequency: 1.0,
            deep_warp_frequency: 2.0,
            deep_hidden_gain: 0.7,
            warp_frequency_ratio: 0.1,
            harmonic_axis_factor: 1.4,
            non_harmonic_axis_factor: 0.25,
            singularity_scale: 0.5,
            ridge: 1e-11,
        }
    }
}

/// With a seed, these determine an untrained model.
#[derive(Clone, Copy, Debug)]
pub(super) struct InitialWeights {
    pub width: usize,
    pub depth: usize,
    pub scales: WeightInit,
    /// The weight of the equations' rows, relative to the conditions'.
    pub equation_weight: f64,
    pub ridge: f64,
}

impl InitialWeights {
    pub fn new(layout: &ModelLayout, size: ModelSize, options: &InitialWeightOptions) -> Self {
        let scales = if size.depth > 1 {
            WeightInit {
                coordinate_scales: [options.deep_coordinate_frequency; MAX_AXES],
                warp_scales: [options.deep_warp_frequency; MAX_AXES],
                singularity_scale: options.singularity_scale,
                hidden_gain: options.deep_hidden_gain,
                is_harmonic: [false; MAX_AXES],
            }
        } else {
            compute_single_layer_scales(layout, size.width, options)
        };
        Self { width: size.width, depth: size.depth, scales, equation_weight: 1.0, ridge: options.ridge }
    }

    pub fn is_single_layer(&self) -> bool {
        self.depth == 1
    }

    pub fn build_row_weights(&self, layout: &ModelLayout) -> RowWeights {
        RowWeights {
            equations: self.equation_weight,
            cells: vec![[1.0; 3]; layout.mesh.cells.len()],
            ..RowWeights::uniform(self.ridge)
        }
    }

    pub fn build_network(&self, layout: &ModelLayout, seed: u64) -> Network {
        let settings = &layout.assembler.problem.program().settings;
        let mut rng = RandomStream::Weights.create_rng(seed);
        Network {
            layers: self.scales.draw_layers(&layout.encoding, [self.width, self.depth], &mut rng),
            encoding: layout.encoding.clone(),
            activation: settings.activation.unwrap_or(Activation::Sin),
            features: settings.features.unwrap_or(Features::AllLayers),
        }
    }

    pub fn build_parameters(&self, layout: &ModelLayout, seed: u64) -> ModelParameters {
        layout.build_parameters(self.build_network(layout, seed), self.build_row_weights(layout))
    }

    /// The first layer's columns that training must not change, because its Fourier modes must stay periodic.
    pub fn list_frozen_columns(&self, axis_count: usize) -> Vec<usize> {
        // The first layer reads each coordinate, and then each warped coordinate.
        (0..2 * axis_count).filter(|column| self.scales.is_harmonic[column % axis_count]).collect()
    }

    /// The factor on the first layer's learning rate. In a deep network it is the highest initial frequency.
    pub fn first_layer_rate_factor(&self) -> f64 {
        let WeightInit { coordinate_scales: coordinates, warp_scales: warps, .. } = self.scales;
        if self.is_single_layer() { 1.0 } else { coordinates.into_iter().chain(warps).fold(1.0, f64::max) }
    }
}

/// A single layer's frequency along an axis is the mesh resolution along it, times the units per cell and axis.
fn compute_single_layer_scales(layout: &ModelLayout, width: usize, options: &InitialWeightOptions) -> WeightInit {
    let program = layout.assembler.problem.program();
    let has_sine_units = program.settings.activation.is_none_or(|activation| activation == Activation::Sin);
    let harmonic: [bool; MAX_AXES] =
        std::array::from_fn(|index| has_sine_units && program.axes.get(index).is_some_and(|axis| axis.periodic));

    let cells = &layout.mesh.cells;
    let units_per_cell_axis = (width as f64 / cells.len() as f64).powf(1.0 / layout.encoding.axis_count as f64);
    let coordinates: Point = std::array::from_fn(|axis| {
        let log_resolutions = cells.iter().map(|cell| (layout.bounding_box.width(axis) / cell.width(axis)).ln());
        let mean_resolution = (log_resolutions.sum::<f64>() / cells.len() as f64).exp();
        let factor = if harmonic[axis] {
            options.harmonic_axis_factor
        } else if harmonic.contains(&true) {
            options.non_harmonic_axis_factor
        } else {
            1.0
        };
        factor * (units_per_cell_axis * mean_resolution)
    });
    WeightInit {
        coordinate_scales: coordinates,
        warp_scales: coordinates.map(|frequency| options.warp_frequency_ratio * frequency),
        singularity_scale: options.singularity_scale,
        hidden_gain: 1.0,
        is_harmonic: harmonic,
    }
}
