//! Newton-PINet: trains the hidden layers, so that Newton steps on the output layer solve any task of the family.
//!
//! Each training example keeps its Newton iterate from one optimiser step to the next, and takes one Newton step from
//! it. Only that step is differentiated.
//!
//! | module | job |
//! |---|---|
//! | `data` | Minibatches and the validation set |
//! | `probe`, `search` | The search for initial weights, and the examples that it uses |
//! | `slab_count` | The choice of the number of time slabs |
//! | `gradient` | One Newton step, its loss and its gradient |
//! | `state` | The optimiser step |
//! | `mixing`, `finish` | The final model |

mod data;
mod finish;
mod gradient;
mod mixing;
mod probe;
mod search;
mod slab_count;
mod state;
#[cfg(test)]
mod tests;

use data::{DataOptions, TrainingData, partition_examples};
use finish::{FinishOptions, finish_model};
use probe::{ProbeOptions, build_probe_minibatch};
use search::{InitialWeightSearch, SearchOptions};
use slab_count::{SlabCandidate, SlabCountOptions, select_slab_count};
use state::{OptimiserOptions, PinetState};

use super::dataset::{Dataset, compute_approximate_solutions, solve_with_model};
use super::examples::SolvedTask;
use super::family::Family;
use super::initial_weights::{InitialWeightOptions, InitialWeights};
use super::layout::{ModelLayout, ModelSize, supports_time_slabs};
use super::run::{TrainOptions, Trainer, ValidatedModel};
use crate::comm::Communicator;
use crate::error::Result;
use crate::memory::check_memory;
use crate::model::NetworkModel;
use crate::monitor::{NO_PROGRESS, Progress, Stage};

/// The tuning constants of the method.
#[derive(Clone, Debug, Default)]
struct PinetOptions {
    data: DataOptions,
    initial_weights: InitialWeightOptions,
    probe: ProbeOptions,
    search: SearchOptions,
    slab_count: SlabCountOptions,
    optimiser: OptimiserOptions,
    finish: FinishOptions,
}

pub(super) struct PinetTrainer {
    layout: ModelLayout,
    data: TrainingData,
    initial_weights: InitialWeights,
    seed: u64,
    options: PinetOptions,
}

impl PinetTrainer {
    /// Computes the labels, and selects the initial weights and, unless the problem sets it, the number of time slabs.
    pub fn prepare(family: &Family, train_options: &TrainOptions) -> Result<Self> {
        let program = family.base.program();
        let mut options = PinetOptions::default();
        if let Some(step_count) = train_options.steps {
            options.optimiser.step_count = step_count;
        }
        if let Some(learning_rate) = program.settings.learning_rate {
            options.optimiser.learning_rate = learning_rate;
        }
        let size = ModelSize::from_settings(program)?;
        let (tasks, validation_tasks) = family.split_tasks(train_options.seed, train_options.method)?;
        check_memory(
            size.estimate_training_bytes(program, tasks.len() + validation_tasks.len()),
            &format!("training {} features at {} points", size.width * size.depth, size.point_count),
            "lower `width`, `depth`, `points` or `train_tasks`, or use fewer threads",
        )?;
        let dataset = Dataset::new(family, train_options)?;
        if program.settings.time_blocks.is_some() || !supports_time_slabs(program) {
            return Self::with_size(&dataset, size, train_options, &options);
        }
        select_slab_count(&options.slab_count, |slab_count| {
            let trainer = Self::with_size(&dataset, ModelSize { slab_count, ..size }, train_options, &options)?;
            // Unlike the training loss, validation reveals a Newton iteration that diverges.
            let validated = trainer.validate(&mut trainer.create_state()?)?;
            Ok(SlabCandidate {
                squared_error: validated.parameters.worst_validation_error.powi(2).min(f64::MAX),
                is_single_layer: trainer.initial_weights.is_single_layer(),
                value: trainer,
            })
        })
    }

    fn with_size(
        dataset: &Dataset,
        size: ModelSize,
        train_options: &TrainOptions,
        options: &PinetOptions,
    ) -> Result<Self> {
        let build_trainer = |solutions: &[SolvedTask]| Self::new(dataset, solutions, size, train_options, options);
        if let Some(solutions) = dataset.solutions() {
            return build_trainer(solutions);
        }
        // Without reference solutions, the weights that a first search finds give better approximate solutions.
        let preliminary = build_trainer(&compute_approximate_solutions(&dataset.training_tasks, size, train_options)?)?;
        let parameters = preliminary.create_state()?.export_parameters(
            &preliminary.layout,
            &preliminary.data,
            &options.optimiser,
        )?;
        build_trainer(&solve_with_model(&preliminary.layout, parameters, &dataset.training_tasks)?)
    }

    /// `solutions` has a reference solution or an approximate solution for each training task.
    fn new(
        dataset: &Dataset,
        solutions: &[SolvedTask],
        size: ModelSize,
        train_options: &TrainOptions,
        options: &PinetOptions,
    ) -> Result<Self> {
        let progress = train_options.progress.unwrap_or(NO_PROGRESS);
        let seed = train_options.seed;
        progress(Stage::PlacingPoints, 0.0);
        let layout = ModelLayout::new(&solutions[0].task, solutions, true, size, &train_options.device.open()?)?;
        let example_groups = partition_examples(solutions, size.slab_count, seed, &options.data);
        let data = TrainingData::new(&layout, dataset, &example_groups, &options.data)?;

        let default_weights = InitialWeights::new(&layout, size, &options.initial_weights);
        let compute_losses = |index: usize| {
            search::compute_initial_losses(&layout, &data.loss, &data.minibatches[index], &default_weights, seed)
        };
        let probe = build_probe_minibatch(&layout, dataset, &example_groups, compute_losses, &options.probe)?;
        let search = InitialWeightSearch {
            layout: &layout,
            loss: &data.loss,
            minibatch: probe.as_ref().unwrap_or(&data.minibatches[0]),
            seed,
            defaults: &options.initial_weights,
            options: &options.search,
        };
        let initial_weights = search.find_best_weights(size, progress)?;
        Ok(Self { layout, data, initial_weights, seed, options: options.clone() })
    }
}

impl Trainer for PinetTrainer {
    type State = PinetState;

    fn get_schedule(&self) -> (usize, usize) {
        let options = &self.options.optimiser;
        let interval_count = self.layout.slab_count().div_ceil(options.slabs_per_validation_interval);
        (options.step_count, options.validation_interval * interval_count)
    }

    fn create_state(&self) -> Result<PinetState> {
        PinetState::new(&self.layout, &self.data, &self.initial_weights, self.seed, &self.options.optimiser)
    }

    fn step(&self, state: &mut PinetState, step_index: usize, communicator: Communicator) -> Result<f64> {
        let (loss, gradient) = state.compute_gradient(&self.data, step_index, communicator, &self.options.optimiser)?;
        let frozen_columns = self.initial_weights.list_frozen_columns(self.layout.encoding.axis_count);
        state.apply_gradient(gradient, &frozen_columns, step_index);
        Ok(loss)
    }

    fn validate(&self, state: &mut PinetState) -> Result<ValidatedModel> {
        let parameters = state.export_parameters(&self.layout, &self.data, &self.options.optimiser)?;
        self.data.validation_set.validate_model(&self.layout, parameters)
    }

    fn finish(&self, [initial, best]: [ValidatedModel; 2], progress: Progress) -> Result<(NetworkModel, f64)> {
        let validation_set = &self.data.validation_set;
        let validated = finish_model(&self.layout, validation_set, initial, best, &self.options.finish, progress)?;
        Ok((self.layout.build_model(validated.parameters), validated.mse))
    }
}
