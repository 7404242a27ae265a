//! The output layers of a batch of tasks in one time slab, as a [`NewtonSystem`].

use candle_core::{Result, Tensor};

use super::least_squares::{FactorizationCache, Iterate, LeastSquaresProblem, Step, TrialIterate};
use crate::backend::GraphCache;
use crate::nonlinear::{NewtonOptions, NewtonResult, NewtonSystem, NewtonTaskState, StepKind, Trial, run_gauss_newton};

/// How one time slab is solved.
#[derive(Clone, Copy)]
pub(super) struct SlabOptions {
    pub newton: NewtonOptions,
    /// The remaining error at which a task has converged, relative to each component's scale.
    pub tolerance: f64,
    /// Whether the initial jets are those of the initial coefficients.
    pub starts_in_basis: bool,
    /// Whether a step tries the previous factorization as a preconditioner.
    pub reuses_factorization: bool,
}

pub(super) struct SlabSolution {
    pub iterate: Iterate,
    /// One per task.
    pub results: Vec<NewtonResult>,
    /// For each task, the quadrature weight of the rows whose residuals are not finite at `iterate`.
    pub non_finite_weights: Vec<f64>,
    /// Summed over the tasks.
    pub factorization_count: usize,
}

pub(super) fn solve_slab(
    problem: LeastSquaresProblem,
    initial_guess: Iterate,
    options: &SlabOptions,
    graphs: &GraphCache,
) -> Result<SlabSolution> {
    let mut system = SlabSystem {
        problem,
        options,
        graphs,
        iterate: initial_guess,
        is_in_basis: options.starts_in_basis,
        factorization: FactorizationCache::default(),
        factorization_count: 0,
        line_search: None,
        non_finite_weights: vec![0.0; problem.system.task_count()],
    };
    let results = run_gauss_newton(&mut system, &options.newton)?;
    Ok(SlabSolution {
        iterate: system.iterate,
        results,
        non_finite_weights: system.non_finite_weights,
        factorization_count: system.factorization_count,
    })
}

struct SlabSystem<'a> {
    problem: LeastSquaresProblem<'a>,
    options: &'a SlabOptions,
    graphs: &'a GraphCache,
    iterate: Iterate,
    /// Whether the jets of `iterate` are those of its coefficients.
    is_in_basis: bool,
    factorization: FactorizationCache,
    factorization_count: usize,
    line_search: Option<LineSearch>,
    /// Of the latest trials. The last trial of a line search becomes the iterate.
    non_finite_weights: Vec<f64>,
}

/// The current step and its latest trial.
struct LineSearch {
    step: Step,
    trial: TrialIterate,
    /// The first trial is computed with the step, so that a GPU runs both as one captured graph.
    is_trial_unread: bool,
}

impl LineSearch {
    /// Computes the step from `iterate`, and the trial at its full length.
    fn start(
        problem: &LeastSquaresProblem,
        iterate: &Iterate,
        controls: &Tensor,
        cache: &mut FactorizationCache,
    ) -> Result<Self> {
        let step = problem.compute_step(iterate, controls, cache)?;
        let trial = problem.compute_trial(iterate, &step, controls)?;
        Ok(Self { step, trial, is_trial_unread: true })
    }

    fn into_tensors(self) -> Vec<Tensor> {
        let Step { change, scaled_rows } = self.step;
        let TrialIterate { iterate, metrics } = self.trial;
        let mut tensors = vec![change.coefficients, change.jets, iterate.coefficients, iterate.jets, metrics];
        tensors.extend(scaled_rows);
        tensors
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Self {
        let mut tensors = tensors.into_iter();
        let mut take_next = || tensors.next().expect("`into_tensors` gives at least five tensors");
        let change = Iterate { coefficients: take_next(), jets: take_next() };
        let iterate = Iterate { coefficients: take_next(), jets: take_next() };
        let trial = TrialIterate { iterate, metrics: take_next() };
        Self { step: Step { change, scaled_rows: tensors.collect() }, trial, is_trial_unread: true }
    }
}

impl SlabSystem<'_> {
    /// [`LineSearch::start`] with a new factorization. That is a fixed sequence of kernels, so it can be captured.
    fn start_line_search_as_graph(&self, controls: Tensor) -> Result<LineSearch> {
        let system = self.problem.system;
        let byte_count = system.task_count() * system.assembler.bytes_per_task(self.problem.table.dims()[1]);
        let mut arguments = vec![self.iterate.coefficients.clone(), self.iterate.jets.clone(), controls];
        arguments.extend(system.tensors());
        let outputs = self.graphs.run(&system.input_source, byte_count, &arguments, |arguments| {
            let ([coefficients, jets, controls], system_tensors) =
                arguments.split_first_chunk().expect("the iterate and the controls come first");
            let problem = LeastSquaresProblem { system: &system.with_tensors(system_tensors), ..self.problem };
            let iterate = Iterate { coefficients: coefficients.clone(), jets: jets.clone() };
            Ok(LineSearch::start(&problem, &iterate, controls, &mut FactorizationCache::default())?.into_tensors())
        })?;
        Ok(LineSearch::from_tensors(outputs))
    }
}

impl NewtonSystem for SlabSystem<'_> {
    type Error = candle_core::Error;

    fn task_count(&self) -> usize {
        self.problem.system.task_count()
    }

    fn compute_steps(&mut self, tasks: &[NewtonTaskState]) -> Result<StepKind> {
        let controls = self.problem.upload_controls(tasks, !self.is_in_basis)?;
        self.line_search = Some(if self.options.reuses_factorization {
            LineSearch::start(&self.problem, &self.iterate, &controls, &mut self.factorization)?
        } else {
            self.start_line_search_as_graph(controls)?
        });
        if !self.factorization.is_reused {
            self.factorization_count += tasks.iter().filter(|task| task.is_active()).count();
        }
        // A reused factorization only preconditions: the step still solves the current Jacobian's equations.
        Ok(StepKind::Newton)
    }

    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>> {
        let search = self.line_search.as_mut().expect("a step precedes its trials");
        if !std::mem::take(&mut search.is_trial_unread) {
            let controls = self.problem.upload_controls(tasks, false)?;
            search.trial = self.problem.compute_trial(&self.iterate, &search.step, &controls)?;
        }
        let metrics = self.problem.download_metrics(&search.trial.metrics)?;
        self.non_finite_weights = metrics.iter().map(|metrics| metrics.non_finite_weight).collect();
        let trials = tasks.iter().zip(&metrics).map(|(task, metrics)| Trial {
            is_singular: !metrics.trial.squared_coefficient_norm.is_finite(),
            lowers_objective: metrics.trial.evaluate(task.ridge) < metrics.current.evaluate(task.ridge)
                && metrics.newly_non_finite_weight <= self.problem.options.max_non_finite_weight,
            step_size: metrics.step_size,
            tolerance: self.options.tolerance,
        });
        Ok(trials.collect())
    }

    fn accept_trials(&mut self, _tasks: &[NewtonTaskState], _trials: &[Trial]) {
        self.iterate = self.line_search.take().expect("a step precedes its trials").trial.iterate;
        self.is_in_basis = true;
    }
}
