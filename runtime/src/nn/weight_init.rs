//! Random initial weights for a network's hidden layers.

use std::f64::consts::PI;

use faer::Mat;
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;
use raphson_dsl::{MAX_AXES, Point, quasi_random};
use serde::{Deserialize, Serialize};

use super::encoding::Encoding;
use super::matrices::Matrices;

/// The seed selects a start index below this in the quasi-random sequence of wave vectors.
const MAX_SEQUENCE_OFFSET: usize = 10_000;

/// The scales of the initial weights.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct WeightInit {
    /// First layer: radians per unit of each coordinate.
    pub coordinate_scales: Point,
    /// First layer: radians per unit of each warped coordinate.
    pub warp_scales: Point,
    /// First layer: radians per unit of each input that describes a singularity.
    pub singularity_scale: f64,
    /// The gain of each later layer.
    pub hidden_gain: f64,
    /// The periodic axes along which a one-layer network has only Fourier modes: whole periods, and no warp.
    pub is_harmonic: [bool; MAX_AXES],
}

impl WeightInit {
    /// Draws `depth` random layers of `width` units each.
    pub fn draw_layers(&self, encoding: &Encoding, [width, depth]: [usize; 2], rng: &mut impl Rng) -> Matrices {
        let mut layers = vec![self.draw_first_layer(encoding, width, depth == 1, rng)];
        for _ in 1..depth {
            layers.push(self.draw_later_layer(width, rng));
        }
        layers
    }

    /// A one-layer network cannot represent a wave number that its weights omit, so with `is_only_layer` the wave
    /// vectors are quasi-random rather than Gaussian.
    fn draw_first_layer(&self, encoding: &Encoding, width: usize, is_only_layer: bool, rng: &mut impl Rng) -> Mat<f64> {
        let axis_count = encoding.axis_count;
        let bias_column = encoding.input_count();
        let wave_vectors = self.draw_wave_vectors(axis_count, width, rng);
        Mat::from_fn(width, bias_column + 1, |unit, column| {
            // The bias column consumes a sample too. Skipping it would change the weights that a seed produces.
            let sample = if is_only_layer && column < 2 * axis_count {
                wave_vectors[unit][column % axis_count]
            } else {
                rng.sample(StandardNormal)
            };
            if column == bias_column { rng.random_range(-PI..PI) } else { self.scale_sample(encoding, column, sample) }
        })
    }

    /// Quasi-random vectors that cover the unit ball evenly, and `[-1, 1]` along each harmonic axis.
    fn draw_wave_vectors(&self, axis_count: usize, count: usize, rng: &mut impl Rng) -> Vec<Point> {
        let first_index = rng.random_range(0..MAX_SEQUENCE_OFFSET);
        let candidates = (first_index..).map(|index| quasi_random(index).map(|fraction| 2.0 * fraction - 1.0));
        let is_in_ball = |vector: &Point| {
            let axes = (0..axis_count).filter(|&axis| !self.is_harmonic[axis]);
            axes.map(|axis| vector[axis].powi(2)).sum::<f64>() <= 1.0
        };
        candidates.filter(is_in_ball).take(count).collect()
    }

    /// Converts a unit-scale `sample` to a first-layer weight. The inputs are ordered as in [`Encoding`].
    fn scale_sample(&self, encoding: &Encoding, input: usize, sample: f64) -> f64 {
        let axis_count = encoding.axis_count;
        if input < axis_count {
            let wave_number = sample * self.coordinate_scales[input];
            if self.is_harmonic[input] { PI * (wave_number / PI).round() } else { wave_number }
        } else if input < 2 * axis_count {
            let axis = input - axis_count;
            if self.is_harmonic[axis] { 0.0 } else { sample * self.warp_scales[axis] }
        } else if input < axis_count + encoding.warps.len() {
            // The jump of a split.
            sample
        } else {
            sample * self.singularity_scale
        }
    }

    /// He initialisation times the gain `hidden`, with uniform biases.
    fn draw_later_layer(&self, width: usize, rng: &mut impl Rng) -> Mat<f64> {
        Mat::from_fn(width, width + 1, |_, column| {
            if column == width {
                rng.random_range(-1.0..1.0)
            } else {
                rng.sample::<f64, _>(StandardNormal) * self.hidden_gain * (2.0 / width as f64).sqrt()
            }
        })
    }
}
