//! The Gauss-Newton loop on scalar equations with analytic derivatives.

use std::convert::Infallible;
use std::f64::consts::SQRT_2;

use super::gauss_newton::*;

const TOLERANCE: f64 = 1e-12;

/// The equation `residual(x) = 0`, and the iterates so far.
#[derive(Clone)]
struct ScalarEquation {
    residual: fn(f64) -> f64,
    derivative: fn(f64) -> f64,
    iterates: Vec<f64>,
    jacobian: f64,
    /// Not finite if the Jacobian and the ridge are zero.
    step: f64,
    trial_iterate: f64,
}

impl ScalarEquation {
    fn new(residual: fn(f64) -> f64, derivative: fn(f64) -> f64, start: f64) -> Self {
        Self { residual, derivative, iterates: vec![start], jacobian: 0.0, step: 0.0, trial_iterate: start }
    }

    /// `x² = 2`, whose Jacobian is singular at zero.
    fn square_root(start: f64) -> Self {
        Self::new(|x| x * x - 2.0, |x| 2.0 * x, start)
    }

    /// `atan(x) = 0`, on which undamped steps diverge from `|x| > 1.4`.
    fn arctangent(start: f64) -> Self {
        Self::new(f64::atan, |x| 1.0 / (1.0 + x * x), start)
    }

    /// `x² + 1 = 0`, started near the minimum of the residual.
    fn rootless() -> Self {
        Self::new(|x| x * x + 1.0, |x| 2.0 * x, 1e-3)
    }

    /// `x² = 0`, on which each step halves the error.
    fn double_root() -> Self {
        Self::new(|x| x * x, |x| 2.0 * x, 1.0)
    }

    fn iterate(&self) -> f64 {
        self.iterates[self.iterates.len() - 1]
    }
}

#[derive(Default)]
struct ScalarBatch {
    equations: Vec<ScalarEquation>,
    /// A Jacobian for a chord step in the first iteration.
    stale_jacobian: Option<f64>,
    estimates_contraction: bool,
}

impl ScalarBatch {
    fn new(equations: &[ScalarEquation]) -> Self {
        Self { equations: equations.to_vec(), ..Self::default() }
    }

    fn solve(&mut self, options: NewtonOptions) -> Vec<NewtonResult> {
        let Ok(results) = run_gauss_newton(self, &options);
        results
    }
}

impl NewtonSystem for ScalarBatch {
    type Error = Infallible;

    fn task_count(&self) -> usize {
        self.equations.len()
    }

    fn compute_steps(&mut self, tasks: &[NewtonTaskState]) -> Result<StepKind, Infallible> {
        let stale_jacobian = self.stale_jacobian.take();
        for (equation, task) in self.equations.iter_mut().zip(tasks) {
            let x = equation.iterate();
            let jacobian = stale_jacobian.unwrap_or((equation.derivative)(x));
            equation.jacobian = jacobian;
            equation.step = -jacobian * (equation.residual)(x) / (jacobian * jacobian + task.ridge);
        }
        Ok(if stale_jacobian.is_some() { StepKind::Chord } else { StepKind::Newton })
    }

    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>, Infallible> {
        let mut trials = Vec::new();
        for (equation, task) in self.equations.iter_mut().zip(tasks) {
            let change = task.step_length * equation.step;
            equation.trial_iterate = equation.iterate() + change;
            let objective = |x: f64| (equation.residual)(x).abs();
            trials.push(Trial {
                is_singular: !equation.step.is_finite(),
                lowers_objective: objective(equation.trial_iterate) < objective(equation.iterate()),
                step_size: change.abs(),
                tolerance: TOLERANCE,
            });
        }
        Ok(trials)
    }

    fn estimate_contraction(&mut self, task: usize) -> Option<f64> {
        let equation = &self.equations[task];
        let next_step = (equation.residual)(equation.trial_iterate) / equation.jacobian;
        self.estimates_contraction.then_some((next_step / equation.step).abs())
    }

    fn accept_trials(&mut self, tasks: &[NewtonTaskState], _trials: &[Trial]) {
        for (equation, task) in self.equations.iter_mut().zip(tasks) {
            if task.step_length > 0.0 {
                equation.iterates.push(equation.trial_iterate);
            }
        }
    }
}

/// Returns the result and the iterates of a batch of one.
fn solve_equation(equation: ScalarEquation, options: NewtonOptions) -> (NewtonResult, Vec<f64>) {
    let mut batch = ScalarBatch::new(&[equation]);
    let result = batch.solve(options)[0];
    (result, batch.equations.remove(0).iterates)
}

#[test]
fn simple_root_converges_quadratically() {
    let (result, iterates) = solve_equation(ScalarEquation::square_root(2.0), NewtonOptions::default());
    assert_eq!(result.status, NewtonStatus::Converged);
    assert_eq!((result.iteration_count, result.step_count), (5, 5));
    let errors: Vec<f64> = iterates.iter().map(|x| (x - SQRT_2).abs()).collect();
    // The error after a step from x is exactly its square over 2x.
    assert!(errors.windows(2).all(|pair| pair[1] <= 0.36 * pair[0] * pair[0] + 1e-15), "{errors:?}");
    assert!(errors[5] < 1e-15 && result.remaining_error <= TOLERANCE);
}

#[test]
fn line_search_converges_where_full_steps_diverge() {
    let solve = |damping| {
        let options = NewtonOptions { damping, max_iterations: 8, ..Default::default() };
        solve_equation(ScalarEquation::arctangent(2.0), options)
    };
    let (result, iterates) = solve(Damping::LineSearch);
    assert_eq!(result.status, NewtonStatus::Converged);
    assert!(iterates.windows(2).all(|pair| pair[1].abs() <= pair[0].abs()), "{iterates:?}");

    let (result, iterates) = solve(Damping::None);
    assert!(!result.status.is_success() && iterates[4].abs() > 1e4, "{iterates:?}");

    let (_, iterates) = solve(Damping::LineSearchAfterFirstStep);
    assert!(iterates[1].abs() > iterates[0].abs() && iterates[2].abs() < iterates[1].abs(), "{iterates:?}");
}

#[test]
fn failed_line_search_keeps_the_iterate() {
    let (result, iterates) = solve_equation(ScalarEquation::rootless(), NewtonOptions::default());
    assert_eq!(result.status, NewtonStatus::LineSearchFailed);
    assert_eq!((result.iteration_count, result.step_count), (1, 0));
    assert_eq!(iterates, [1e-3]);
}

#[test]
fn singular_jacobian_is_final_without_ridge_growth() {
    let options = NewtonOptions { acceptable_error: f64::INFINITY, ..Default::default() };
    let (result, iterates) = solve_equation(ScalarEquation::square_root(0.0), options);
    assert_eq!(result.status, NewtonStatus::Singular);
    assert_eq!(result.iteration_count, 1);
    assert_eq!(iterates, [0.0]);
}

#[test]
fn iteration_limit_is_a_failure_unless_the_error_is_acceptable() {
    for (acceptable_error, expected) in [(1e-4, NewtonStatus::MaxIterations), (1e-2, NewtonStatus::Acceptable)] {
        let options = NewtonOptions { max_iterations: 10, acceptable_error, ..Default::default() };
        let (result, iterates) = solve_equation(ScalarEquation::double_root(), options);
        assert_eq!(result.status, expected);
        assert_eq!(result.iteration_count, 10);
        assert_eq!(result.remaining_error, iterates[10]);
    }
}

#[test]
fn linear_problem_stops_after_one_full_step() {
    let options = NewtonOptions { stops_after_full_step: true, ..Default::default() };
    let (result, iterates) = solve_equation(ScalarEquation::new(|x| 2.0 * x - 6.0, |_| 2.0, 0.0), options);
    assert_eq!(result.status, NewtonStatus::Converged);
    assert_eq!(iterates, [0.0, 3.0]);
}

#[test]
fn contraction_sharpens_the_error_estimate_of_a_single_step() {
    let solve = |estimates_contraction| {
        let mut batch = ScalarBatch::new(&[ScalarEquation::square_root(1.5)]);
        batch.estimates_contraction = estimates_contraction;
        let result = batch.solve(NewtonOptions { stops_after_full_step: true, ..Default::default() })[0];
        result.remaining_error / (batch.equations[0].iterate() - SQRT_2)
    };
    assert!(solve(false) > 30.0);
    assert!((solve(true) - 1.0).abs() < 0.05);
}

#[test]
fn rejected_chord_step_costs_one_iteration_and_is_no_failure() {
    let (expected, expected_iterates) = solve_equation(ScalarEquation::square_root(2.0), NewtonOptions::default());
    let mut batch = ScalarBatch::new(&[ScalarEquation::square_root(2.0)]);
    batch.stale_jacobian = Some(-1.0);
    let result = batch.solve(NewtonOptions::default())[0];
    assert_eq!(result.status, NewtonStatus::Converged);
    assert_eq!(result.iteration_count, expected.iteration_count + 1);
    assert_eq!(result.step_count, expected.step_count);
    assert_eq!(batch.equations[0].iterates, expected_iterates);
}

#[test]
fn tasks_of_a_batch_end_as_they_do_alone() {
    let equations = [
        ScalarEquation::square_root(2.0),
        ScalarEquation::rootless(),
        ScalarEquation::square_root(0.0),
        ScalarEquation::double_root(),
        ScalarEquation::arctangent(2.0),
    ];
    let mut batch = ScalarBatch::new(&equations);
    let results = batch.solve(NewtonOptions::default());
    let statuses: Vec<_> = results.iter().map(|result| result.status).collect();
    use NewtonStatus::{Converged, LineSearchFailed, MaxIterations, Singular};
    assert_eq!(statuses, [Converged, LineSearchFailed, Singular, MaxIterations, Converged]);
    for (index, equation) in equations.into_iter().enumerate() {
        let (expected, expected_iterates) = solve_equation(equation, NewtonOptions::default());
        assert_eq!(batch.equations[index].iterates, expected_iterates, "task {index}");
        assert_eq!(results[index].iteration_count, expected.iteration_count, "task {index}");
    }
}

/// A system whose factorization fails below a given ridge, and which is otherwise converged.
struct RankDeficientSystem {
    min_ridge: f64,
}

impl NewtonSystem for RankDeficientSystem {
    type Error = Infallible;

    fn task_count(&self) -> usize {
        1
    }

    fn compute_steps(&mut self, _tasks: &[NewtonTaskState]) -> Result<StepKind, Infallible> {
        Ok(StepKind::Newton)
    }

    fn evaluate_trials(&mut self, tasks: &[NewtonTaskState]) -> Result<Vec<Trial>, Infallible> {
        Ok(vec![Trial { is_singular: tasks[0].ridge < self.min_ridge, ..Trial::default() }])
    }

    fn accept_trials(&mut self, _tasks: &[NewtonTaskState], _trials: &[Trial]) {}
}

#[test]
fn ridge_grows_until_the_factorization_succeeds() {
    let options = NewtonOptions { ridge: 1.0, ridge_growth: Some(10.0), ..Default::default() };
    let Ok(results) = run_gauss_newton(&mut RankDeficientSystem { min_ridge: 500.0 }, &options);
    assert_eq!(results[0].status, NewtonStatus::Converged);
    assert_eq!((results[0].iteration_count, results[0].step_count), (4, 1));
}
