//! The selection of tasks and points for each step of the hypernetwork stage.

use raphson_dsl::quasi_random;

use super::description::LossSource;
use super::{StageStep, TrainingContext};
use crate::model::POINT_SET_COUNT;
use crate::problem::sort_by_distance;

pub(super) struct Batch {
    /// Indices of training tasks.
    pub task_indices: Vec<usize>,
    pub point_set_index: usize,
}

pub(super) struct BatchSelector {
    task_count: usize,
    batch_size: usize,
    /// Without one, batches are consecutive tasks, whose labels are contiguous on the device.
    curriculum: Option<Curriculum>,
}

/// Expands the pool of tasks from the base task outwards. For a wave that is far out of phase, the gradient of the
/// residual leads to the zero function rather than to that wave.
struct Curriculum {
    /// Indices of the training tasks, nearest to the base task first.
    tasks_by_distance: Vec<usize>,
    /// The pool grows as the radius to this power.
    dimension: i32,
    /// The fraction of the stage after which the pool holds all tasks.
    fraction: f64,
}

impl BatchSelector {
    pub fn new(context: &TrainingContext, loss_source: LossSource) -> Self {
        let task_count = context.training_tasks.len();
        Self {
            task_count,
            batch_size: context.options.batch.size.min(task_count),
            curriculum: (loss_source == LossSource::Physics).then(|| Curriculum::new(context)),
        }
    }

    pub fn select_batch(&self, step: StageStep) -> Batch {
        match &self.curriculum {
            Some(curriculum) => curriculum.select_batch(self.batch_size, step),
            None => self.select_consecutive_batch(step.index),
        }
    }

    /// The last batch of an epoch overlaps the previous one if the batch size does not divide the task count.
    fn select_consecutive_batch(&self, step_index: usize) -> Batch {
        let batches_per_epoch = self.task_count.div_ceil(self.batch_size);
        let epoch = step_index / batches_per_epoch;
        let batch_index = step_index % batches_per_epoch;
        let start = (batch_index * self.batch_size).min(self.task_count - self.batch_size);
        Batch {
            task_indices: (start..start + self.batch_size).collect(),
            point_set_index: (epoch + batch_index) % POINT_SET_COUNT,
        }
    }
}

impl Curriculum {
    fn new(context: &TrainingContext) -> Self {
        let options = context.options.batch;
        let base_params = &context.base_task.params;
        let params: Vec<_> = context.training_tasks.iter().map(|task| task.params.clone()).collect();
        let is_varying = |&index: &usize| params.iter().any(|values| values[index] != params[0][index]);
        let varying_count = (0..base_params.len()).filter(is_varying).count();
        Self {
            tasks_by_distance: sort_by_distance(&params, base_params),
            dimension: varying_count.min(options.max_curriculum_dimension) as i32,
            fraction: options.curriculum_fraction,
        }
    }

    /// Systematic sampling of the pool: evenly spaced ranks with a quasi-random offset.
    fn select_batch(&self, batch_size: usize, step: StageStep) -> Batch {
        let task_count = self.tasks_by_distance.len();
        let radius = (step.index as f64 / (self.fraction * step.count as f64)).min(1.0);
        let pool_size = (task_count as f64 * radius.powi(self.dimension)).max(batch_size as f64).floor();
        let offset = quasi_random(step.index)[0];
        let select_task = |slot: usize| {
            let rank = ((slot as f64 + offset) * pool_size / batch_size as f64) as usize;
            self.tasks_by_distance[rank % task_count]
        };
        Batch {
            task_indices: (0..batch_size).map(select_task).collect(),
            point_set_index: step.index % POINT_SET_COUNT,
        }
    }
}
