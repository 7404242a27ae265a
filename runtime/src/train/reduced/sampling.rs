//! Draws tasks from the trained ranges.

use std::f64::consts::PI;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::model::TrainedRange;
use crate::random::RandomStream;

/// Angles are drawn this far beyond [0, π] and clamped, so that some tasks lie on the faces of the box.
const ANGLE_MARGIN: f64 = 0.15;
/// One task in this many is a corner of the box.
const TASKS_PER_CORNER: usize = 8;

/// Draws params that are densest at the ends of each range, where polynomials and modes are least accurate.
pub(super) struct ParamSampler<'a> {
    ranges: &'a [TrainedRange],
    rng: ChaCha8Rng,
}

impl<'a> ParamSampler<'a> {
    pub fn new(ranges: &'a [TrainedRange], stream: RandomStream, seed: u64) -> Self {
        Self { ranges, rng: stream.create_rng(seed) }
    }

    pub fn draw_tasks(&mut self, task_count: usize) -> Vec<Vec<f64>> {
        let mut draw_task = |index: usize| {
            let draw_value = |range: &TrainedRange| {
                let angle: f64 = self.rng.random_range(-ANGLE_MARGIN..PI + ANGLE_MARGIN);
                let unit = angle.clamp(0.0, PI).cos();
                range.select_value(if (index + 1).is_multiple_of(TASKS_PER_CORNER) { unit.signum() } else { unit })
            };
            self.ranges.iter().map(draw_value).collect()
        };
        (0..task_count).map(&mut draw_task).collect()
    }

    /// Params that are uniform in each range, as those of a sweep are.
    pub fn draw_uniform_tasks(&mut self, task_count: usize) -> Vec<Vec<f64>> {
        let mut draw_value = |range: &TrainedRange| {
            TrainedRange { is_logarithmic: false, ..range.clone() }.select_value(self.rng.random_range(-1.0..1.0))
        };
        (0..task_count).map(|_| self.ranges.iter().map(&mut draw_value).collect()).collect()
    }
}

/// Picks `count` of the `candidates`, each time the one whose score times its distance from all `known` and picked
/// tasks is largest.
pub(super) fn select_distant_tasks(
    ranges: &[TrainedRange],
    known: &[&[f64]],
    candidates: &[Vec<f64>],
    scores: &[f64],
    count: usize,
) -> Vec<Vec<f64>> {
    let to_angles = |params: &[f64]| -> Vec<_> {
        ranges.iter().zip(params).map(|(range, &value)| range.to_unit(value).clamp(-1.0, 1.0).acos()).collect()
    };
    let angles: Vec<_> = candidates.iter().map(|params| to_angles(params)).collect();
    let mut distances = vec![f64::MAX.sqrt(); candidates.len()];
    let update_distances = |distances: &mut [f64], params: &[f64]| {
        let origin = to_angles(params);
        for (distance, angles) in distances.iter_mut().zip(&angles) {
            let square: f64 = angles.iter().zip(&origin).map(|(angle, origin)| (angle - origin).powi(2)).sum();
            *distance = distance.min(square.sqrt());
        }
    };
    known.iter().for_each(|params| update_distances(&mut distances, params));
    let mut selected = Vec::new();
    for _ in 0..count {
        let priority = |index: usize| scores[index] * distances[index];
        let Some(best) = (0..candidates.len()).max_by(|&first, &second| priority(first).total_cmp(&priority(second)))
        else {
            break;
        };
        update_distances(&mut distances, &candidates[best]);
        selected.push(candidates[best].clone());
    }
    selected
}
