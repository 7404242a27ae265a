//! Evaluation of a Fourier solution at arbitrary points.

use std::f64::consts::TAU;

use nalgebra::Complex;
use raphson_dsl::Point;
use rayon::prelude::*;

use super::Spectrum;
use super::splitting::{AxisInterval, Splitting};

/// The spectra of a solution at equally spaced times.
pub(crate) struct Trajectory {
    space: AxisInterval,
    time: AxisInterval,
    component_count: usize,
    /// From the start time to the end time. The number of modes never decreases.
    snapshots: Vec<Spectrum>,
    /// The snapshots that one interpolation in time uses.
    stencil_size: usize,
}

impl Trajectory {
    pub(super) fn new(splitting: &Splitting, snapshots: Vec<Spectrum>, stencil_size: usize) -> Self {
        let component_count = splitting.component_count();
        Self { space: splitting.space, time: splitting.time, component_count, snapshots, stencil_size }
    }

    /// Returns `[points, components]` in row-major order.
    pub fn evaluate(&self, points: &[Point]) -> Vec<f64> {
        let get_time = |index: usize| points[index][self.time.axis];
        let mut indices: Vec<_> = (0..points.len()).collect();
        indices.sort_by(|&left, &right| get_time(left).total_cmp(&get_time(right)));
        // Points at the same time share one interpolated spectrum.
        let evaluate_group = |group: &[usize]| {
            let spectrum = self.interpolate_spectrum(get_time(group[0]));
            let mut values = Vec::with_capacity(group.len() * self.component_count);
            for &index in group {
                let phase = Complex::cis(TAU * (points[index][self.space.axis] - self.space.start) / self.space.length);
                values.extend(self.split_components(&spectrum).map(|modes| sum_real_series(modes, phase)));
            }
            values
        };
        let groups = indices.par_chunk_by(|&left, &right| get_time(left) == get_time(right));
        let sorted_values: Vec<f64> = groups.flat_map_iter(evaluate_group).collect();

        let mut values = vec![0.0; sorted_values.len()];
        for (index, components) in indices.iter().zip(sorted_values.chunks(self.component_count)) {
            values[index * self.component_count..][..self.component_count].copy_from_slice(components);
        }
        values
    }

    /// Lagrange interpolation between the nearest snapshots.
    fn interpolate_spectrum(&self, time: f64) -> Spectrum {
        let position = (time - self.time.start) / self.time.length * (self.snapshots.len() - 1) as f64;
        let centred_start = (position as usize + 1).saturating_sub(self.stencil_size / 2);
        let start = centred_start.min(self.snapshots.len() - self.stencil_size);
        let nodes = start..start + self.stencil_size;
        let mut spectrum = vec![Complex::ZERO; self.snapshots[nodes.end - 1].len()];
        let mode_count = spectrum.len() / self.component_count;
        for node in nodes.clone() {
            let other_nodes = nodes.clone().filter(|&other| other != node).map(|other| other as f64);
            let weight: f64 = other_nodes.map(|other| (position - other) / (node as f64 - other)).product();
            for (sums, modes) in spectrum.chunks_mut(mode_count).zip(self.split_components(&self.snapshots[node])) {
                for (sum, mode) in sums.iter_mut().zip(modes) {
                    *sum += mode * weight;
                }
            }
        }
        spectrum
    }

    fn split_components<'s>(&self, spectrum: &'s Spectrum) -> std::slice::Chunks<'s, Complex<f64>> {
        spectrum.chunks(spectrum.len() / self.component_count)
    }
}

/// Evaluates a real function from its non-negative `modes` by Horner's rule, at the point with `phase = exp(i·θ)`.
fn sum_real_series(modes: &[Complex<f64>], phase: Complex<f64>) -> f64 {
    let sum = modes.iter().rev().fold(Complex::ZERO, |sum: Complex<f64>, mode| sum * phase + mode);
    2.0 * sum.re - modes[0].re
}
