//! The damped Gauss-Newton iteration, for a batch of independent problems in lockstep.
//!
//! At coefficients `w` the scaled residual is `R` and its Jacobian is `A`. The step `δ` minimises `‖Aδ + R‖²` plus a
//! ridge term. `R` is evaluated anew in each iteration, so a step also corrects the rounding errors of the previous
//! one.
//!
//! The loop owns the line search, the stopping test and the status. A [`NewtonSystem`] owns the iterates and the linear
//! algebra, so it may be sparse or dense, and on any device.

/// The limits and safeguards of the iteration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewtonOptions {
    pub max_iterations: usize,
    /// The line search halves the step length, and fails below this value.
    pub min_step_length: f64,
    pub damping: Damping,
    /// Whether one full step counts as converged, as it does for a linear problem.
    pub stops_after_full_step: bool,
    /// A task that cannot reach its tolerance is [`NewtonStatus::Acceptable`] if its remaining error is at most this.
    pub acceptable_error: f64,
    /// The initial ridge.
    pub ridge: f64,
    /// The factor on the ridge after a failed factorization. With `None`, that failure is final.
    pub ridge_growth: Option<f64>,
}

impl Default for NewtonOptions {
    fn default() -> Self {
        Self {
            max_iterations: 20,
            min_step_length: 0.03,
            damping: Damping::LineSearch,
            stops_after_full_step: false,
            acceptable_error: 0.0,
            ridge: 0.0,
            ridge_growth: None,
        }
    }
}

/// Which steps the line search may shorten.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Damping {
    LineSearch,
    /// For an initial iterate that the basis cannot represent, whose objective is not comparable with later ones.
    LineSearchAfterFirstStep,
    /// For steps that need not lower the objective, such as Picard's.
    None,
}

/// Why a task's iteration ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewtonStatus {
    Converged,
    /// The iteration ended short of its tolerance, but within [`NewtonOptions::acceptable_error`].
    Acceptable,
    /// No step length down to [`NewtonOptions::min_step_length`] was accepted.
    LineSearchFailed,
    /// The Jacobian could not be factored.
    Singular,
    MaxIterations,
}

impl NewtonStatus {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Converged | Self::Acceptable)
    }
}

impl std::fmt::Display for NewtonStatus {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Converged => "converged",
            Self::Acceptable => "reached an acceptable error",
            Self::LineSearchFailed => "found no step that lowers the residual",
            Self::Singular => "could not factor the Jacobian",
            Self::MaxIterations => "reached the iteration limit",
        })
    }
}

/// The outcome of one task's iteration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewtonResult {
    pub status: NewtonStatus,
    /// The linear solves, including those whose step was rejected.
    pub iteration_count: usize,
    /// The accepted steps.
    pub step_count: usize,
    /// The estimated distance from the last iterate to the limit, in the units of [`Trial::step_size`].
    pub remaining_error: f64,
}

/// Gauss-Newton state of one task.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewtonTaskState {
    /// The fraction of the step that the next trial takes. At zero the task keeps its iterate.
    pub step_length: f64,
    pub ridge: f64,
    /// `None` while the task iterates.
    status: Option<NewtonStatus>,
    iteration_count: usize,
    step_count: usize,
    /// The size of the previous step if it was a full one, and else infinity.
    previous_step_size: f64,
    remaining_error: f64,
}

/// How a step was computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StepKind {
    /// From the Jacobian at the current iterate.
    Newton,
    /// From an earlier Jacobian. Such a step is taken in full or discarded, and discarding it is no failure.
    Chord,
}

/// The effect of a trial step on one task.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trial {
    /// Whether the factorization failed, so that there is no step.
    pub is_singular: bool,
    /// Whether the trial iterate is valid, and has a lower objective than the current one.
    pub lowers_objective: bool,
    /// The change in the solution, relative to its scale.
    pub step_size: f64,
    /// The remaining error at which the task has converged.
    pub tolerance: f64,
}

/// A batch of nonlinear least-squares problems, each with a current iterate.
pub(crate) trait NewtonSystem {
    type Error;

    fn task_count(&self) -> usize;

    /// Linearizes at the current iterates, and solves for the step of each active task.
    fn compute_steps(&mut self, tasks: &[NewtonTaskState]) -> Result<StepKind, Self::Error>;

    /// Evaluates each iterate plus its step length times its step. Returns one entry per task.
    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>, Self::Error>;

    /// The norm of the step from the last trial iterate, by the current factorization, over that of the current step.
    /// `None` if the system does not compute it.
    fn estimate_contraction(&mut self, _task: usize) -> Option<f64> {
        None
    }

    /// Makes the last trial iterates the current ones. A task whose step length is zero keeps its iterate.
    fn accept_trials(&mut self, tasks: &[NewtonTaskState], trials: &[Trial]);
}

/// Iterates until every task has a status. The system holds the last iterates.
pub(crate) fn run_gauss_newton<S: NewtonSystem>(
    system: &mut S,
    options: &NewtonOptions,
) -> Result<Vec<NewtonResult>, S::Error> {
    let mut tasks = vec![NewtonTaskState::new(options.ridge); system.task_count()];
    for _ in 0..options.max_iterations {
        if !tasks.iter().any(NewtonTaskState::is_active) {
            break;
        }
        tasks.iter_mut().for_each(NewtonTaskState::begin_iteration);
        let kind = system.compute_steps(&tasks)?;
        let trials = search_step_lengths(system, &mut tasks, kind, options)?;
        for (index, (task, trial)) in tasks.iter_mut().zip(&trials).enumerate() {
            if task.step_length > 0.0 {
                task.record_step(trial, options, || {
                    (kind == StepKind::Newton).then(|| system.estimate_contraction(index))?
                });
            }
        }
        system.accept_trials(&tasks, &trials);
    }
    Ok(tasks.iter().map(|task| task.to_result(options)).collect())
}

/// Backtracking line search. Returns the trials at the final step lengths.
fn search_step_lengths<S: NewtonSystem>(
    system: &mut S,
    tasks: &mut [NewtonTaskState],
    kind: StepKind,
    options: &NewtonOptions,
) -> Result<Vec<Trial>, S::Error> {
    loop {
        let trials = system.evaluate_trials(tasks)?;
        let mut is_final = true;
        for (index, (task, trial)) in tasks.iter_mut().zip(&trials).enumerate() {
            if task.step_length == 0.0 {
                continue;
            }
            if trial.is_singular {
                task.increase_ridge(options);
            } else if task.accepts(trial, options, || system.estimate_contraction(index)) {
                continue;
            } else {
                task.shorten_step(trial, kind, options);
            }
            is_final = false;
        }
        if is_final {
            return Ok(trials);
        }
    }
}

/// The distance to the limit after a step of `step_size`, if the steps keep contracting at their current rate.
pub(crate) fn estimate_remaining_error(step_size: f64, previous_step_size: f64) -> f64 {
    let rate = step_size / previous_step_size;
    if previous_step_size.is_finite() && rate < 0.5 { step_size * rate / (1.0 - rate) } else { step_size }
}

impl NewtonTaskState {
    fn new(ridge: f64) -> Self {
        Self {
            step_length: 0.0,
            ridge,
            status: None,
            iteration_count: 0,
            step_count: 0,
            previous_step_size: f64::INFINITY,
            remaining_error: f64::INFINITY,
        }
    }

    pub fn is_active(&self) -> bool {
        self.status.is_none()
    }

    fn begin_iteration(&mut self) {
        self.step_length = if self.is_active() { 1.0 } else { 0.0 };
        self.iteration_count += usize::from(self.is_active());
    }

    fn accepts(&self, trial: &Trial, options: &NewtonOptions, contraction: impl FnOnce() -> Option<f64>) -> bool {
        let is_undamped = match options.damping {
            Damping::LineSearch => false,
            Damping::LineSearchAfterFirstStep => self.iteration_count == 1,
            Damping::None => true,
        };
        is_undamped
            || trial.lowers_objective
            || trial.step_size <= trial.tolerance
            // Natural monotonicity test: it does not depend on the row scaling, so it passes good steps that raise the
            // objective.
            || contraction().is_some_and(|rate| rate < 1.0 - self.step_length / 2.0)
    }

    fn increase_ridge(&mut self, options: &NewtonOptions) {
        self.step_length = 0.0;
        match options.ridge_growth {
            Some(growth) => self.ridge *= growth,
            None => self.status = Some(NewtonStatus::Singular),
        }
    }

    fn shorten_step(&mut self, trial: &Trial, kind: StepKind, options: &NewtonOptions) {
        if kind == StepKind::Chord {
            self.step_length = 0.0;
            return;
        }
        if self.step_length == 1.0 {
            self.remaining_error = trial.step_size;
        }
        self.step_length /= 2.0;
        if self.step_length < options.min_step_length {
            self.step_length = 0.0;
            self.status = Some(NewtonStatus::LineSearchFailed);
        }
    }

    fn record_step(&mut self, trial: &Trial, options: &NewtonOptions, contraction: impl FnOnce() -> Option<f64>) {
        self.step_count += 1;
        if self.step_length < 1.0 {
            self.previous_step_size = f64::INFINITY;
            return;
        }
        self.remaining_error = estimate_remaining_error(trial.step_size, self.previous_step_size);
        if options.stops_after_full_step || self.remaining_error <= trial.tolerance {
            self.status = Some(NewtonStatus::Converged);
            // With no previous step, the step size only bounds the error. The step that would follow gives the rate.
            if self.previous_step_size.is_infinite()
                && let Some(rate) = contraction()
            {
                self.remaining_error = estimate_remaining_error(trial.step_size, trial.step_size / rate);
            }
        }
        self.previous_step_size = trial.step_size;
    }

    fn to_result(self, options: &NewtonOptions) -> NewtonResult {
        let status = match self.status {
            Some(status @ (NewtonStatus::Converged | NewtonStatus::Singular)) => status,
            _ if self.remaining_error < options.acceptable_error => NewtonStatus::Acceptable,
            status => status.unwrap_or(NewtonStatus::MaxIterations),
        };
        NewtonResult {
            status,
            iteration_count: self.iteration_count,
            step_count: self.step_count,
            remaining_error: self.remaining_error,
        }
    }
}
