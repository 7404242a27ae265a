//! Tasks with their solutions, and the training examples that are cut from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use raphson_dsl::{Domain, Labels, Point, quasi_random, with_coordinate};
use rayon::prelude::*;

use super::reference::ReferenceSolution;
use crate::assembly::{BatchAssembler, BatchSystem, slab_bounding_box};
use crate::error::Result;
use crate::mesh::{Cell, sample_domain};
use crate::monitor::{Progress, Stage};
use crate::problem::Task;

/// The step of finite differences, in reference coordinates of a time slab.
const DIFFERENCE_STEP: f64 = 1e-3;
/// The limit on the number of examples when tasks have several time slabs.
const MAX_EXAMPLE_COUNT: usize = 256;
/// When that limit applies, at most this many examples are first slabs.
const MAX_FIRST_SLAB_COUNT: usize = MAX_EXAMPLE_COUNT / 8;
/// The points per task at which component scales are measured, and the candidates that are drawn to find them.
const SCALE_POINT_COUNT: usize = 200;
const SCALE_CANDIDATE_COUNT: usize = 2000;
/// A component counts as zero if its mean square is below this fraction of the largest component's.
const MIN_RELATIVE_MEAN_SQUARE: f64 = 1e-20;

/// A task with its reference solution or, when there are no labels, an approximate solution.
pub(crate) struct SolvedTask {
    pub task: Task,
    pub solution: ReferenceSolution,
}

impl SolvedTask {
    /// Computes the reference solutions of `tasks` in parallel.
    pub fn solve_all(tasks: &[Task], label_source: Option<Labels>, progress: Progress) -> Result<Vec<Self>> {
        let completed_count = AtomicUsize::new(0);
        let solve_task = |task: &Task| {
            let solution = ReferenceSolution::compute(task, label_source)?;
            let completed = 1 + completed_count.fetch_add(1, Ordering::Relaxed);
            progress(Stage::ComputingLabels, completed as f64 / tasks.len() as f64);
            Ok(Self { task: task.clone(), solution })
        };
        tasks.par_iter().with_max_len(1).map(solve_task).collect()
    }

    pub fn domain(&self) -> Domain<'_> {
        self.task.domain().expect("a solved task has a valid domain")
    }

    /// The example for time slab `slab_index` out of `slab_count`.
    pub fn to_example(&self, slab_index: usize, slab_count: usize) -> TrainingExample<'_> {
        let bounding_box = slab_bounding_box(&self.domain(), slab_index, slab_count);
        TrainingExample { solved_task: self, slab_index, bounding_box }
    }
}

/// One time slab of one task. Its initial values come from the task's solution and not from the model's previous slab,
/// so examples are independent of each other.
#[derive(Clone, Copy)]
pub(crate) struct TrainingExample<'a> {
    pub solved_task: &'a SolvedTask,
    pub slab_index: usize,
    pub bounding_box: Cell,
}

impl<'a> TrainingExample<'a> {
    pub fn task(&self) -> &'a Task {
        &self.solved_task.task
    }

    /// Every component of the solution at each point, given in reference coordinates of the slab.
    pub fn evaluate_solution(&self, reference_points: &[Point]) -> Vec<f64> {
        let points: Vec<_> = reference_points.iter().map(|&point| self.bounding_box.to_physical(point)).collect();
        self.solved_task.solution.evaluate(&points)
    }

    /// The solution's derivative along `axis` in reference coordinates, by fourth-order central differences.
    fn evaluate_derivative(&self, reference_points: &[Point], axis: usize, order: u8) -> Vec<f64> {
        if order == 0 {
            return self.evaluate_solution(reference_points);
        }
        let evaluate_at_offset = |offset: f64| {
            let shift = |&point: &Point| with_coordinate(point, axis, point[axis] + offset * DIFFERENCE_STEP);
            let shifted_points: Vec<_> = reference_points.iter().map(shift).collect();
            self.evaluate_derivative(&shifted_points, axis, order - 1)
        };
        let [far_left, left, right, far_right] = [-2.0, -1.0, 1.0, 2.0].map(evaluate_at_offset);
        (0..left.len())
            .map(|i| (far_left[i] - 8.0 * left[i] + 8.0 * right[i] - far_right[i]) / (12.0 * DIFFERENCE_STEP))
            .collect()
    }
}

/// Cuts the tasks into examples, with the first slabs at the front. If there are more than [`MAX_EXAMPLE_COUNT`] slabs
/// in total, the later ones are subsampled over tasks and times.
pub(super) fn select_examples(tasks: &[SolvedTask], slab_count: usize) -> Vec<TrainingExample<'_>> {
    let mut examples = Vec::new();
    if tasks.len() * slab_count <= MAX_EXAMPLE_COUNT || slab_count == 1 {
        for slab_index in 0..slab_count {
            examples.extend(tasks.iter().map(|task| task.to_example(slab_index, slab_count)));
        }
        return examples;
    }
    examples.extend(tasks.iter().take(MAX_FIRST_SLAB_COUNT).map(|task| task.to_example(0, slab_count)));
    for index in 0..MAX_EXAMPLE_COUNT - examples.len() {
        let slab_index = 1 + (quasi_random(index)[0] * (slab_count - 1) as f64) as usize;
        examples.push(tasks[index % tasks.len()].to_example(slab_index, slab_count));
    }
    examples
}

/// Each component's root mean square over the tasks. A component that is zero gets the largest scale.
pub(super) fn compute_component_scales(tasks: &[SolvedTask]) -> Vec<f64> {
    let component_count = tasks[0].task.program().components.len();
    let mut mean_squares = vec![0.0; component_count];
    for solved in tasks {
        let domain = solved.domain();
        let candidates = (0..SCALE_CANDIDATE_COUNT).map(quasi_random);
        let points: Vec<_> = sample_domain(&domain, candidates).take(SCALE_POINT_COUNT).collect();
        for (index, value) in solved.solution.evaluate(&points).into_iter().enumerate() {
            if value.is_finite() {
                mean_squares[index % component_count] += value * value / (points.len() * tasks.len()) as f64;
            }
        }
    }
    let max_square = mean_squares.iter().copied().fold(0.0, f64::max);
    let max_square = if max_square.is_normal() { max_square } else { 1.0 };
    let replace_zero = |square| if square > MIN_RELATIVE_MEAN_SQUARE * max_square { square } else { max_square };
    mean_squares.into_iter().map(replace_zero).map(f64::sqrt).collect()
}

/// Builds the batched system of `examples`. A later slab takes its initial values from the example's solution.
pub(super) fn build_system(assembler: &Arc<BatchAssembler>, examples: &[TrainingExample]) -> Result<BatchSystem> {
    let tasks: Vec<_> = examples.iter().map(|example| example.task().clone()).collect();
    let slab_indices: Vec<_> = examples.iter().map(|example| example.slab_index).collect();
    let time_axis = assembler.problem.program().time.unwrap_or_default();
    BatchSystem::with_known_history(assembler, &tasks, &slab_indices, |index, points, order| {
        examples[index].evaluate_derivative(points, time_axis, order)
    })
}
