//! Training of the methods that give each task a separate network: a plain PINN, its adaptation, and hypernetworks.
//!
//! Every method is a sequence of stages. A base network learns one task. Then L-BFGS refines it, or each training task
//! adapts it to obtain a teacher. Last, a hypernetwork learns the weight delta of each task. [`MethodDescription`] says
//! which stages a method has and how they differ; no other code here branches on the method.

mod base;
mod batch;
mod context;
mod correction;
mod description;
mod hypernetwork;
mod initialisation;
mod label_loss;
mod lbfgs;
mod memory;
mod options;
mod teachers;
#[cfg(test)]
mod tests;
mod validation;

use context::TrainingContext;
use description::{MethodDescription, StageKind, StageStep};
use hypernetwork::HypernetworkStage;
use options::HypernetOptions;
use serde::{Deserialize, Serialize};
use validation::Validator;

use super::dataset::Dataset;
use super::family::Family;
use super::run::{TrainOptions, Trainer, ValidatedModel};
use crate::backend::Stored;
use crate::comm::Communicator;
use crate::error::Result;
use crate::model::{Adaptation, NetworkModel};
use crate::monitor::Progress;
use crate::nn::{Matrices, Optimiser};
use crate::random::RandomStream;

/// Dispatches each step to its stage.
pub(crate) struct HypernetTrainer {
    context: TrainingContext,
    hypernetwork: Option<HypernetworkStage>,
    validator: Validator,
    seed: u64,
}

/// The mutable state of a run, which a checkpoint stores.
#[derive(Serialize, Deserialize)]
pub(crate) struct HypernetState {
    /// The base network's layers, followed by the hypernetwork's.
    #[serde(with = "serde_with::As::<Vec<Stored>>")]
    layers: Matrices,
    /// The current stage's optimiser. The base and hypernetwork stages replace it in their first step.
    optimiser: Optimiser,
    /// One per training task, from the teacher stage on.
    teachers: Vec<Adaptation>,
}

impl HypernetTrainer {
    pub fn prepare(family: &Family, train_options: &TrainOptions) -> Result<Self> {
        let options = HypernetOptions::from_settings(family.base.program(), train_options.steps);
        let description = MethodDescription::new(train_options.method, &options);
        tracing::debug!(?description, "derived the training stages from the method");

        let (tasks, validation_tasks) = family.split_tasks(train_options.seed, train_options.method)?;
        let task_counts = [tasks.len(), validation_tasks.len()];
        memory::check_training_memory(family.base.program(), &description, &options, task_counts)?;

        let mut dataset = Dataset::new(family, train_options)?;
        let base_task = family.select_typical_task(&dataset.training_tasks);
        if description.is_single_task {
            dataset.validation_tasks = vec![base_task.clone()];
        }
        let context = TrainingContext::new(description, options, base_task, &dataset, train_options)?;
        let hypernetwork = HypernetworkStage::new(&context, &dataset)?;
        let validator = Validator::new(&context, &dataset)?;
        Ok(Self { context, hypernetwork, validator, seed: train_options.seed })
    }
}

impl Trainer for HypernetTrainer {
    type State = HypernetState;

    fn get_schedule(&self) -> (usize, usize) {
        let step_count = self.context.description.step_count();
        let validation_interval = (step_count / self.context.options.validation_count).max(1);
        (step_count, validation_interval)
    }

    fn create_state(&self) -> Result<HypernetState> {
        let context = &self.context;
        let mut rng = RandomStream::Weights.create_rng(self.seed);
        let mut layers = context.base_init.draw_layers(&context.layout, &context.options.network, &mut rng);
        if let Some(hypernetwork) = &context.description.hypernetwork {
            let initial_delta = context.description.delta_form.create_initial_delta(&layers);
            let input_count = context.embedding.scaling.len();
            let widths = &hypernetwork.hidden_widths;
            layers.extend(initialisation::draw_hypernetwork_layers(input_count, widths, &initial_delta, &mut rng));
        }
        Ok(HypernetState { layers, optimiser: Optimiser::new(std::iter::empty(), 0, 0), teachers: Vec::new() })
    }

    fn step(&self, state: &mut HypernetState, index: usize, communicator: Communicator) -> Result<f64> {
        let context = &self.context;
        let (kind, step) = context.description.locate_step(index);
        if step.is_first() {
            tracing::debug!(stage = ?kind, first_step = index, step_count = step.count, "starting a training stage");
        }
        match kind {
            StageKind::Base => base::take_step(context, state, step),
            StageKind::Lbfgs => lbfgs::run_round(context, &mut state.layers, step),
            StageKind::Teachers => teachers::take_step(context, state, step),
            StageKind::Hypernetwork => {
                let stage = self.hypernetwork.as_ref().expect("a method with a hypernetwork stage has a hypernetwork");
                stage.take_step(context, state, step, communicator)
            }
        }
    }

    fn validate(&self, state: &mut HypernetState) -> Result<ValidatedModel> {
        self.validator.validate(&self.context, &state.layers)
    }

    fn finish(&self, [_, best]: [ValidatedModel; 2], progress: Progress) -> Result<(NetworkModel, f64)> {
        let selected = correction::select_correction(&self.context, self.validator.validation_set(), best, progress)?;
        Ok((self.context.layout.build_model(selected.parameters), selected.mse))
    }
}
