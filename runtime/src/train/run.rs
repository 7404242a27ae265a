//! The training loop that all methods share: steps, validation, selection of the best model, and checkpoints.

use std::path::Path;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::family::Family;
use crate::backend::Device;
use crate::comm::{Communicator, Ranks};
use crate::error::{Error, Result};
use crate::model::{Method, Model, ModelParameters, NetworkModel};
use crate::monitor::{CancellationToken, NO_PROGRESS, Progress, Stage};

/// The worst validation error at which training stops, because rounding errors dominate.
const CONVERGED_ERROR: f64 = 3e-8;
/// The largest acceptable error of a model, unless a `tol` is stated.
pub(super) const DEFAULT_MAX_ERROR: f64 = 1e-2;
/// A task's loss is capped at this value, which marks a failed step.
const MAX_LOSS: f64 = 1e3;
/// Added to a loss to keep its logarithm and its inverse square root finite.
const LOSS_OFFSET: f64 = 1e-30;

/// The options of [`train_with`](super::train_with).
#[derive(Clone, Copy, Default)]
pub struct TrainOptions<'a> {
    /// The same seed gives the same model.
    pub seed: u64,
    /// Optimiser steps. This overrides the problem's `method { steps = ... }`.
    pub steps: Option<usize>,
    pub method: Method,
    /// The worst validation error to reach. This overrides the problem's `method { tol = ... }`.
    pub tol: Option<f64>,
    pub device: Device,
    /// A file in which the run keeps its state. If it holds the state of this same run, the run resumes from there and
    /// gives the same model as an uninterrupted run. Remove it once the model is saved.
    pub checkpoint: Option<&'a Path>,
    /// Once this is cancelled, training ends after its current step, with the best model so far.
    pub cancellation: Option<&'a CancellationToken>,
    /// The processes that share each step. All must call with the same family and options, on the same kind of machine.
    pub ranks: Option<&'a dyn Ranks>,
    pub progress: Option<Progress<'a>>,
}

/// A trained model and its metrics.
#[non_exhaustive]
pub struct Training {
    pub model: Model,
    /// Optimiser steps, or for a reduced model the tasks that were solved.
    pub steps: usize,
    pub seconds: f64,
    pub validation_mse: f64,
    /// The relative L2 error of the worst validation task.
    pub worst_validation_error: f64,
    /// The same error with no Newton correction, if the model applies one.
    pub bare_validation_error: Option<f64>,
    /// The bound on `worst_validation_error`: the stated `tol`, or else 1e-2.
    pub tol: f64,
    /// The number of tasks from which training and then solving with the model is faster than solving alone at the
    /// model's tolerance, both measured. `None` if there is none, or if the run was cancelled.
    pub break_even_tasks: Option<u64>,
    /// One record per validation.
    pub history: Vec<Record>,
    /// The step at which this run resumed from a checkpoint, or zero.
    pub resumed_at: usize,
    pub stop_reason: StopReason,
}

impl Training {
    /// Whether the worst validation error is within [`Training::tol`].
    pub fn is_within_tol(&self) -> bool {
        self.worst_validation_error <= self.tol
    }
}

/// Why training ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// All the steps were taken, or a reduced model stopped improving.
    StepLimit,
    /// The validation error reached the level of rounding errors, or the tolerance of a reduced model.
    Converged,
    /// By [`TrainOptions::cancellation`]. The checkpoint lets the run resume.
    Cancelled,
}

/// The metrics at one validation. The field names are also the keys of the JSON report.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    pub step: usize,
    /// The time since the start of the run, including the computation of labels.
    pub seconds: f64,
    pub loss: f64,
    /// With no labels, this is the mean squared scaled residual.
    pub validation_mse: f64,
}

/// Model parameters with their mean squared validation error.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ValidatedModel {
    pub parameters: ModelParameters,
    pub mse: f64,
}

/// A training method.
pub(crate) trait Trainer: Sync {
    /// Everything that changes during training. A checkpoint stores it.
    type State: Serialize + DeserializeOwned + Send;

    /// The step count, and the number of steps between validations.
    fn get_schedule(&self) -> (usize, usize);

    /// Creates the initial state.
    fn create_state(&self) -> Result<Self::State>;

    /// Takes one optimiser step, and returns the loss before it.
    fn step(&self, state: &mut Self::State, step_index: usize, communicator: Communicator) -> Result<f64>;

    fn validate(&self, state: &mut Self::State) -> Result<ValidatedModel>;

    /// Builds the final model and its mean squared validation error from `[initial, best]`.
    fn finish(&self, models: [ValidatedModel; 2], progress: Progress) -> Result<(NetworkModel, f64)>;
}

/// Limits a task's loss to a finite, positive range.
pub(super) fn clamp_loss(loss: f64) -> f64 {
    loss.min(MAX_LOSS) + LOSS_OFFSET
}

/// Returns the batch loss `mean(sqrt(losses))²`, and the derivative of its logarithm with respect to each task's loss.
///
/// The square roots let the hardest tasks dominate without masking the others. A task whose step failed has the loss
/// [`MAX_LOSS`] and a derivative of zero.
pub(crate) fn combine_losses(losses: &[f64]) -> (f64, Vec<f64>) {
    let roots: Vec<f64> = losses.iter().map(|&loss| clamp_loss(loss).sqrt()).collect();
    let root_sum: f64 = roots.iter().sum();
    let mut derivatives = Vec::with_capacity(losses.len());
    for (root, &loss) in roots.iter().zip(losses) {
        derivatives.push(if loss < MAX_LOSS { 1.0 / (root * root_sum) } else { 0.0 });
    }
    ((root_sum / losses.len() as f64).powi(2), derivatives)
}

/// The contents of a checkpoint.
#[derive(Serialize, Deserialize)]
struct RunState<S> {
    trainer_state: S,
    completed_steps: usize,
    seconds: f64,
    initial: ValidatedModel,
    best: ValidatedModel,
    history: Vec<Record>,
}

impl<S> RunState<S> {
    /// Creates and validates the trainer's initial state.
    fn new(trainer: &impl Trainer<State = S>, start_time: Instant) -> Result<Self> {
        let mut trainer_state = trainer.create_state()?;
        let initial = trainer.validate(&mut trainer_state)?;
        let seconds = start_time.elapsed().as_secs_f64();
        let history = vec![Record { step: 0, seconds, loss: f64::NAN, validation_mse: initial.mse }];
        Ok(Self { trainer_state, completed_steps: 0, seconds: 0.0, best: initial.clone(), initial, history })
    }

    /// Even initial weights that reach [`CONVERGED_ERROR`] are trained for one validation interval.
    fn has_converged(&self) -> bool {
        self.history.len() > 1 && self.best.parameters.worst_validation_error <= CONVERGED_ERROR
    }

    fn record_validation(&mut self, validated: ValidatedModel, loss: f64) {
        let step = self.completed_steps;
        self.history.push(Record { step, seconds: self.seconds, loss, validation_mse: validated.mse });
        if validated.mse < self.best.mse {
            self.best = validated;
        }
    }
}

/// Trains from the checkpoint, or else from the initial state, until there is a [`StopReason`].
pub(super) fn run_training<T: Trainer>(
    trainer: &T,
    family: &Family,
    options: &TrainOptions,
    mut checkpoint: Checkpoint,
    start_time: Instant,
) -> Result<Training> {
    let progress = options.progress.unwrap_or(NO_PROGRESS);
    let communicator = Communicator(options.ranks);
    let (step_count, validation_interval) = trainer.get_schedule();
    let mut run = communicator.broadcast_from_root(|| match checkpoint.load::<RunState<T::State>>()? {
        Some(run) => {
            tracing::debug!(step = run.completed_steps, validation_mse = run.best.mse, "resumed from the checkpoint");
            Ok(run)
        }
        None => RunState::new(trainer, start_time),
    })?;
    let resumed_at = run.completed_steps;
    let seconds_before_resume = run.seconds;
    let total_seconds = || seconds_before_resume + start_time.elapsed().as_secs_f64();

    let stop_reason = loop {
        if run.completed_steps >= step_count {
            break StopReason::StepLimit;
        }
        if run.has_converged() {
            break StopReason::Converged;
        }
        let loss = trainer.step(&mut run.trainer_state, run.completed_steps, communicator)?;
        run.completed_steps += 1;
        let is_last_step = run.completed_steps == step_count;
        let is_validation_due = is_last_step || run.completed_steps % validation_interval == 0;
        let validated = is_validation_due.then(|| trainer.validate(&mut run.trainer_state)).transpose()?;
        run.seconds = total_seconds();
        if let Some(validated) = validated {
            run.record_validation(validated, loss);
        }
        let fraction = run.completed_steps as f64 / step_count as f64;
        progress(Stage::Training { loss, validation_mse: run.best.mse }, fraction);
        if !is_last_step && communicator.any(options.cancellation.is_some_and(CancellationToken::is_cancelled)) {
            checkpoint.save(&run)?;
            break StopReason::Cancelled;
        }
        if checkpoint.is_due() {
            checkpoint.save(&run)?;
        }
    };
    tracing::debug!(?stop_reason, step = run.completed_steps, validation_mse = run.best.mse, "training stopped");

    if !run.best.mse.is_finite() {
        let message =
            "training found no model that solves its validation tasks; try more `time_blocks`, or narrower ranges";
        return Err(Error::Failed(message.to_owned()));
    }
    let (mut model, validation_mse) = trainer.finish([run.initial, run.best], progress)?;
    if stop_reason != StopReason::Cancelled && family.find_reduced_obstacle().is_none() {
        let tasks = family.list_calibration_tasks(options.seed, &model.parameters.warm_start_params)?;
        model = model.on(options.device)?.calibrate(&tasks, progress)?;
    }
    let corrected_adapter = model.parameters.adapter.as_ref().filter(|adapter| adapter.applies_newton_correction);
    Ok(Training {
        bare_validation_error: corrected_adapter.map(|adapter| adapter.bare_error),
        tol: options.tol.unwrap_or(DEFAULT_MAX_ERROR),
        worst_validation_error: model.parameters.worst_validation_error,
        model: model.on(options.device)?.into(),
        break_even_tasks: None,
        steps: run.completed_steps,
        seconds: total_seconds(),
        validation_mse,
        history: run.history,
        resumed_at,
        stop_reason,
    })
}
