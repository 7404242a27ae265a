//! Progress events and cancellation: how a caller observes and interrupts long work.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

/// The operation that a progress event refers to. `Display` gives a line for a progress bar.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Stage {
    /// Advancing one task in time.
    TimeStepping,
    /// Refining the mesh of one steady task.
    Refining,
    /// Continuation from a more diffusive problem, after Newton's method failed.
    Continuation,
    /// Solving the tasks of a sweep.
    SolvingTasks,
    /// Estimating the errors of a model's solutions.
    EstimatingErrors,
    /// Scoring a model on test tasks.
    Scoring,
    /// Computing reference solutions for training or validation.
    ComputingLabels,
    /// Choosing a model's collocation points.
    PlacingPoints,
    /// Searching for a network's initial weights.
    SearchingInitialWeights,
    /// Taking optimiser steps. From the first such event on, a cancelled run returns a model.
    Training { loss: f64, validation_mse: f64 },
    /// Choosing the Newton correction of a hypernetwork's predictions.
    SelectingCorrection,
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::TimeStepping => "solving",
            Self::Refining => "refining",
            Self::Continuation => "solving by continuation",
            Self::SolvingTasks => "solving tasks",
            Self::EstimatingErrors => "estimating errors",
            Self::Scoring => "scoring",
            Self::ComputingLabels => "computing reference solutions",
            Self::PlacingPoints => "placing collocation points",
            Self::SearchingInitialWeights => "searching for initial weights",
            Self::SelectingCorrection => "selecting the Newton correction",
            Self::Training { loss, validation_mse } => {
                return write!(formatter, "training: loss {loss:.1e}, validation {validation_mse:.1e}");
            }
        })
    }
}

/// A callback that receives the current stage, and the completed fraction of that stage.
pub type Progress<'a> = &'a (dyn Fn(Stage, f64) + Sync);

/// The callback that ignores every event.
pub(crate) const NO_PROGRESS: Progress<'static> = &|_, _| ();

/// A flag by which another thread, or a signal handler, asks running work to stop.
#[derive(Debug, Default)]
pub struct CancellationToken(AtomicBool);

impl CancellationToken {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
