//! The data that is constant during training: the minibatches and the validation set.

use std::ops::Range;

use candle_core::DType;
use rand::seq::SliceRandom;

use super::gradient::{HeldOutSystem, LossDefinition, LossInputs};
use crate::assembly::BatchSystem;
use crate::error::Result;
use crate::model::HeldOutResidual;
use crate::random::RandomStream;
use crate::train::dataset::{Dataset, LOSS_VOLUME_EXPONENT};
use crate::train::examples::{SolvedTask, TrainingExample, build_system, select_examples};
use crate::train::labels::LabelledPoints;
use crate::train::layout::ModelLayout;
use crate::train::validation::ValidationSet;

#[derive(Clone, Debug)]
pub(super) struct DataOptions {
    /// The largest number of examples in one optimiser step.
    pub max_minibatch_size: usize,
    /// The number of held-out point sets for the loss. They are divided among the minibatches, rounding up.
    pub point_set_count: usize,
    /// The largest number of training tasks whose coefficients a model stores as warm starts.
    pub max_warm_start_count: usize,
    /// The ridge of the least-squares fit that gives the initial Newton iterates.
    pub fit_ridge: f64,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self { max_minibatch_size: 20, point_set_count: 7, max_warm_start_count: 64, fit_ridge: 1e-11 }
    }
}

/// Divides the examples into one group per minibatch. They are assigned round-robin, with the first slabs in order and
/// then the later slabs shuffled, so that each group has a mix of tasks and times.
pub(super) fn partition_examples<'a>(
    solutions: &'a [SolvedTask],
    slab_count: usize,
    seed: u64,
    options: &DataOptions,
) -> Vec<Vec<TrainingExample<'a>>> {
    let mut examples = select_examples(solutions, slab_count);
    let first_slab_count = examples.partition_point(|example| example.slab_index == 0);
    examples[first_slab_count..].shuffle(&mut RandomStream::Points.create_rng(seed));
    let group_count = examples.len().div_ceil(options.max_minibatch_size);
    (0..group_count).map(|index| examples.iter().copied().skip(index).step_by(group_count).collect()).collect()
}

pub(super) struct TrainingData {
    pub minibatches: Vec<Minibatch>,
    pub validation_set: ValidationSet,
    pub loss: LossDefinition,
}

impl TrainingData {
    /// `example_groups` comes from [`partition_examples`].
    pub fn new(
        layout: &ModelLayout,
        dataset: &Dataset,
        example_groups: &[Vec<TrainingExample>],
        options: &DataOptions,
    ) -> Result<Self> {
        let minibatch_count = example_groups.len();
        let point_sets_per_minibatch = options.point_set_count.div_ceil(minibatch_count);
        let mut minibatches = Vec::with_capacity(minibatch_count);
        for (minibatch_index, examples) in example_groups.iter().enumerate() {
            let first_point_set = 1 + minibatch_index * options.point_set_count;
            let point_sets = first_point_set..first_point_set + point_sets_per_minibatch;
            let mut minibatch = Minibatch::new(layout, dataset, examples, point_sets)?;
            for (index, example) in examples.iter().enumerate() {
                let index_before_partition = minibatch_index + index * minibatch_count;
                if example.slab_index == 0 && index_before_partition < options.max_warm_start_count {
                    minibatch.warm_starts.push(WarmStart { index, params: example.task().params.clone() });
                }
            }
            minibatches.push(minibatch);
        }
        let validation_set = dataset.build_validation_set(layout)?;
        let loss = LossDefinition {
            collocation_points: layout.encode_collocation_points()?,
            component_weights: layout.component_weights(),
            physics_weight: dataset.physics_weight(),
            fit_ridge: options.fit_ridge,
        };
        Ok(Self { minibatches, validation_set, loss })
    }
}

/// An example whose coefficients the model stores, as a starting point for Newton's method.
pub(super) struct WarmStart {
    /// The example's index in its minibatch.
    pub index: usize,
    pub params: Vec<f64>,
}

/// The examples of one optimiser step.
pub(super) struct Minibatch {
    system: BatchSystem,
    /// The values to which the initial Newton iterates are fitted.
    pub initial_values: LabelledPoints,
    /// One entry per point set. Empty if there are no labels.
    label_sets: Vec<LabelledPoints>,
    /// One entry per point set. Empty if the residual is not part of the loss.
    held_out_systems: Vec<HeldOutSystem>,
    pub warm_starts: Vec<WarmStart>,
}

impl Minibatch {
    /// Builds a minibatch with no warm starts.
    pub fn new(
        layout: &ModelLayout,
        dataset: &Dataset,
        examples: &[TrainingExample],
        point_sets: Range<usize>,
    ) -> Result<Self> {
        let system = build_system(&layout.assembler, examples)?;
        let initial_values =
            layout.upload_labels(layout.compute_labels(examples, 0, LOSS_VOLUME_EXPONENT)?, DType::F64)?;
        let mut label_sets = Vec::new();
        let mut held_out_systems = Vec::new();
        for point_set in point_sets {
            if let Some(labels) = dataset.compute_labels(layout, examples, point_set)? {
                label_sets.push(layout.upload_labels(labels, DType::F64)?);
            }
            if dataset.physics_weight() > 0.0 {
                let HeldOutResidual { assembler, points, row_weights } = layout.create_held_out_residual(point_set)?;
                held_out_systems.push(HeldOutSystem {
                    system: build_system(&assembler, examples)?,
                    points,
                    row_weights,
                });
            }
        }
        Ok(Self { system, initial_values, label_sets, held_out_systems, warm_starts: Vec::new() })
    }

    /// The inputs of the loss in `epoch`. Successive epochs cycle through the point sets.
    pub fn select_inputs(&self, epoch: usize) -> LossInputs<'_> {
        LossInputs {
            system: &self.system,
            labels: self.label_sets.get(epoch % self.label_sets.len().max(1)),
            held_out: self.held_out_systems.get(epoch % self.held_out_systems.len().max(1)),
        }
    }
}
