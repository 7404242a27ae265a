//! Reference solutions for training and scoring, from methods that are independent of the model.

mod fourier;
#[cfg(test)]
mod tests;

use fourier::{FourierOptions, Trajectory};
use raphson_dsl::{Component, Labels, MAX_AXES, Point, Tape, Var};

use crate::backend::{Column, Kernel};
use crate::error::{Error, Result};
use crate::monitor::NO_PROGRESS;
use crate::problem::Task;
use crate::solver::solve_task;
use crate::space::DiscreteFunction;

struct ReferenceOptions {
    /// The relative error to reach, unless the problem sets `tol`.
    tolerance: f64,
    /// An adaptive solve that misses its tolerance is still accepted if its error estimate is at most this.
    max_error_estimate: f64,
    /// The Fourier solver gains digits cheaply, so it aims at this fraction of `tol`, but not below `tolerance`.
    fourier_tolerance_ratio: f64,
    fourier: FourierOptions,
}

impl Default for ReferenceOptions {
    fn default() -> Self {
        Self {
            tolerance: 1e-7,
            max_error_estimate: 3e-3,
            fourier_tolerance_ratio: 1e-2,
            fourier: FourierOptions::default(),
        }
    }
}

pub(crate) enum ReferenceSolution {
    /// Closed forms, one kernel per component.
    Formulas(Task, Vec<Kernel>),
    Fourier {
        trajectory: Trajectory,
        error_estimate: f64,
    },
    Solved {
        function: DiscreteFunction,
        error_estimate: f64,
    },
}

impl ReferenceSolution {
    /// Computes the solution from `requested_source`. If that is `None`, uses the first that applies of: the `exact`
    /// formulas, the Fourier solver, and the adaptive solver.
    pub fn compute(task: &Task, requested_source: Option<Labels>) -> Result<Self> {
        let options = ReferenceOptions::default();
        let domain = task.checked_domain()?;
        let is_allowed = |source| requested_source.is_none_or(|requested| requested == source);
        let problem_tolerance = task.program().settings.tol;

        let exact = Self::from_formulas(task, |component| &component.exact);
        if let (Some(exact), None) = (exact, requested_source) {
            let diagnostics = domain.exact_diagnostics();
            if !diagnostics.is_empty() {
                return Err(task.problem.render_diagnostics(&diagnostics));
            }
            tracing::debug!(task = %task.format_params(), "reference solution from the `exact` formulas");
            return Ok(exact);
        }
        if is_allowed(Labels::Fourier) {
            let tolerance = options.tolerance.max(options.fourier_tolerance_ratio * problem_tolerance.unwrap_or(0.0));
            if let Some((trajectory, error_estimate)) = fourier::solve(task, &domain, tolerance, &options.fourier) {
                tracing::debug!(task = %task.format_params(), tolerance, "reference solution from the Fourier solver");
                return Ok(Self::Fourier { trajectory, error_estimate });
            }
        }
        if !is_allowed(Labels::Solve) {
            let requirement =
                "`labels = fourier` needs a smooth periodic problem in one dimension, of first order in time";
            return Err(Error::Input(format!("{requirement}; leave `labels` out to have a source chosen")));
        }
        Self::solve_adaptively(task, problem_tolerance.unwrap_or(options.tolerance), options.max_error_estimate)
    }

    fn solve_adaptively(task: &Task, tolerance: f64, max_error_estimate: f64) -> Result<Self> {
        let solution = solve_task(task, tolerance, None, NO_PROGRESS)?;
        let error_estimate = solution.error_estimate();
        if let Some(reason) = solution.shortfall().filter(|_| error_estimate > max_error_estimate) {
            let params = task.format_params();
            return Err(Error::Failed(format!("there is no reference solution for the task {params}: {reason}")));
        }
        tracing::debug!(task = %task.format_params(), error_estimate, "reference solution from the adaptive solver");
        Ok(Self::Solved { function: solution.function, error_estimate })
    }

    /// The problem's `guess`, if every field has one. It is an initial iterate, not a solution.
    pub fn from_guess(task: &Task) -> Option<Self> {
        Self::from_formulas(task, |component| &component.guess)
    }

    /// The zero function in every component.
    pub fn zero(task: &Task) -> Self {
        let kernel = Kernel::interpreted(&raphson_dsl::pointwise::trace(0, |_| vec![0.0.into()]));
        Self::Formulas(task.clone(), vec![kernel; task.program().components.len()])
    }

    /// Returns `None` unless `get_tape` finds a formula for every component.
    fn from_formulas(task: &Task, get_tape: fn(&Component) -> &Option<Tape>) -> Option<Self> {
        let mut kernels = Vec::new();
        for component in &task.program().components {
            kernels.push(Kernel::interpreted(get_tape(component).as_ref()?));
        }
        Some(Self::Formulas(task.clone(), kernels))
    }

    /// The estimated relative L2 error. Zero for closed forms.
    pub fn get_error_estimate(&self) -> f64 {
        match self {
            Self::Formulas(..) => 0.0,
            Self::Fourier { error_estimate, .. } | Self::Solved { error_estimate, .. } => *error_estimate,
        }
    }

    /// Returns `[points, components]` in row-major order.
    pub fn evaluate(&self, points: &[Point]) -> Vec<f64> {
        match self {
            Self::Formulas(task, kernels) => evaluate_formulas(task, kernels, points),
            Self::Fourier { trajectory, .. } => trajectory.evaluate(points),
            Self::Solved { function, .. } => function.values(points),
        }
    }
}

fn evaluate_formulas(task: &Task, kernels: &[Kernel], points: &[Point]) -> Vec<f64> {
    let coordinates: [Vec<f64>; MAX_AXES] =
        std::array::from_fn(|axis| points.iter().map(|point| point[axis]).collect());
    let get_column = |var| match var {
        Var::Coordinate(axis) => Column::PerPoint(&coordinates[axis]),
        Var::Param(index) => Column::Constant(task.params[index]),
        Var::Normal(_) | Var::State(_) => unreachable!("a formula reads only coordinates and parameters"),
    };
    let components: Vec<_> = kernels.iter().map(|kernel| kernel.run(points.len(), task, get_column)).collect();
    let mut values = Vec::with_capacity(points.len() * components.len());
    for index in 0..points.len() {
        values.extend(components.iter().map(|component| component[index]));
    }
    values
}
