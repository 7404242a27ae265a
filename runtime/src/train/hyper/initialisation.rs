//! The initial weights of the base network and of the hypernetwork.

use faer::Mat;
use rand::Rng;
use raphson_dsl::{Activation, MAX_AXES, Point};

use super::options::{InitialisationOptions, NetworkOptions};
use crate::error::Result;
use crate::model::draw_random_layers;
use crate::nn::{Matrices, WeightInit, flatten_matrices};
use crate::problem::Task;
use crate::train::forcing::estimate_wave_numbers;
use crate::train::layout::ModelLayout;

/// Initialises the base network. Gradient steps are slow to learn a frequency that the first layer lacks, so a sine
/// network starts with the wave numbers of the tasks.
pub(super) struct BaseInit {
    options: InitialisationOptions,
    /// The first layer's maximum wave number along each axis. `None` unless the activation is the sine.
    max_wave_numbers: Option<Point>,
}

impl BaseInit {
    pub fn new(network: &NetworkOptions, options: InitialisationOptions, tasks: &[Task]) -> Result<Self> {
        let axis_count = tasks[0].program().axes.len();
        let units_per_axis = (network.width as f64).powf((axis_count as f64).recip());
        let lower_bound = options.min_wave_number.max(options.wave_number_per_unit * units_per_axis);
        let mut max_wave_numbers = [lower_bound; MAX_AXES];
        for task in tasks.iter().step_by(tasks.len().div_ceil(options.max_task_count)) {
            for (max, wave_number) in max_wave_numbers.iter_mut().zip(estimate_wave_numbers(task)?) {
                *max = max.max(options.wave_number_margin * wave_number);
            }
        }
        Ok(Self { options, max_wave_numbers: (network.activation == Activation::Sin).then_some(max_wave_numbers) })
    }

    /// Draws the hidden layers, followed by the output layer.
    pub fn draw_layers(&self, layout: &ModelLayout, network: &NetworkOptions, rng: &mut impl Rng) -> Matrices {
        let NetworkOptions { width, depth, .. } = *network;
        let mut widths = vec![layout.encoding.input_count()];
        widths.extend(std::iter::repeat_n(width, depth));
        widths.push(layout.assembler.scales.len());
        let mut layers = draw_random_layers(&widths, rng);
        if let Some(max_wave_numbers) = self.max_wave_numbers {
            let first_layer_init = WeightInit {
                coordinate_scales: max_wave_numbers,
                warp_scales: Point::default(),
                singularity_scale: 0.0,
                hidden_gain: 1.0,
                is_harmonic: [false; MAX_AXES],
            };
            layers[0] = first_layer_init.draw_layers(&layout.encoding, [width, 1], rng).remove(0);
            for layer in &mut layers[1..depth] {
                *layer *= self.options.hidden_gain;
            }
            layers[depth] *= self.options.output_gain;
        }
        layers
    }

    /// The learning-rate multiplier of a layer. That of the first is proportional to its maximum wave number.
    pub fn rate_multiplier(&self, layer_index: usize) -> f64 {
        match self.max_wave_numbers {
            Some(wave_numbers) if layer_index == 0 => {
                wave_numbers.into_iter().fold(0.0, f64::max) / self.options.min_wave_number
            }
            _ => 1.0,
        }
    }
}

/// Draws a hypernetwork that outputs `initial_delta` for every task: its output layer has only a bias.
pub(super) fn draw_hypernetwork_layers(
    input_count: usize,
    hidden_widths: &[usize],
    initial_delta: &[Mat<f64>],
    rng: &mut impl Rng,
) -> Matrices {
    let mut layers = draw_random_layers(&[&[input_count], hidden_widths].concat(), rng);
    let bias_column = hidden_widths.last().copied().unwrap_or(input_count);
    let bias = flatten_matrices(initial_delta);
    let mut output_layer = Mat::zeros(bias.len(), bias_column + 1);
    output_layer.col_as_slice_mut(bias_column).copy_from_slice(&bias);
    layers.push(output_layer);
    layers
}
