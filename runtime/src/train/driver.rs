//! The entry points of training, which select the trainer for a method.

use std::time::Instant;

use super::break_even::measure_break_even;
use super::checkpoint::Checkpoint;
use super::family::Family;
use super::hyper::HypernetTrainer;
use super::pinet::PinetTrainer;
use super::reduced::train_reduced;
use super::run::{StopReason, TrainOptions, Training, run_training};
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::model::Method;
use crate::problem::Pde;
use crate::solver::SolveOptions;

/// Learns the family that a problem's ranges and samplers span.
pub fn train(pde: &impl Pde) -> Result<Training> {
    train_with(&Family::new(pde), TrainOptions::default())
}

/// [`train`], with a choice of tasks and options.
pub fn train_with(family: &Family, options: TrainOptions) -> Result<Training> {
    let start_time = Instant::now();
    let device = options.device.resolve()?;
    let steps = options.steps.or(family.base.program().settings.steps);
    let tol = SolveOptions { tol: options.tol, ..SolveOptions::default() }.requested_tol(&family.base)?;
    let options = TrainOptions { device, steps, tol, ..options };
    // Inside the thread pool, each of the many small parallel sections starts without waking a sleeping worker.
    rayon::scope(|_| {
        let mut training = match options.method {
            Method::Auto => train_by_default_method(family, &options, start_time)?,
            method => train_by_method(method, family, &options, start_time)?,
        };
        if training.stop_reason != StopReason::Cancelled {
            training.break_even_tasks = measure_break_even(&training.model, family, options.seed, training.seconds)?;
        }
        Ok(training)
    })
}

fn train_by_method(method: Method, family: &Family, options: &TrainOptions, start_time: Instant) -> Result<Training> {
    let options = &TrainOptions { method, ..*options };
    let checkpoint = create_checkpoint(family, options)?;
    match method {
        Method::Reduced => train_reduced(family, options, checkpoint, start_time),
        Method::Newton => {
            run_training(&PinetTrainer::prepare(family, options)?, family, options, checkpoint, start_time)
        }
        _ => run_training(&HypernetTrainer::prepare(family, options)?, family, options, checkpoint, start_time),
    }
}

/// `reduced`, unless the family or the options call for a network, or it misses its tolerance. Then `newton`.
fn train_by_default_method(family: &Family, options: &TrainOptions, start_time: Instant) -> Result<Training> {
    let train_newton = || train_by_method(Method::Newton, family, options, start_time);
    let has_network_setting = options.steps.is_some() || family.base.program().settings.has_network_setting();
    if has_network_setting || family.find_reduced_obstacle().is_some() {
        return train_newton();
    }
    let reduced = train_by_method(Method::Reduced, family, options, start_time);
    match &reduced {
        Ok(training) if training.stop_reason == StopReason::StepLimit => {
            tracing::debug!(
                error = training.worst_validation_error,
                "`reduced` misses its tolerance; training `newton`"
            );
        }
        Err(Error::Failed(reason)) => tracing::debug!(reason, "training `newton`"),
        _ => return reduced,
    }
    match train_newton() {
        // A network cannot learn this kind of family, so the reduced model or its failure is the result.
        Err(Error::Problem(_) | Error::Input(_)) => reduced,
        newton => newton,
    }
}

/// The checkpoint of this run. Only the root rank reads and writes the file.
///
/// The run's identity includes the `Debug` output of the family and of the problem's data. That output must therefore
/// be deterministic and show every value that affects training. Renaming a field in it changes the identity, so
/// checkpoints of an earlier build are not resumed.
fn create_checkpoint<'a>(family: &Family, options: &TrainOptions<'a>) -> Result<Checkpoint<'a>> {
    let data = family.base.problem.data()?;
    let tol = options.tol.filter(|_| options.method == Method::Reduced);
    let identity = format!("{family:?} {data:?} {} {:?} {} {tol:?}", options.seed, options.steps, options.method);
    let path = options.checkpoint.filter(|_| Communicator(options.ranks).is_root());
    Ok(Checkpoint::new(path, &[&family.base.program().to_bytes(), identity.as_bytes()]))
}
