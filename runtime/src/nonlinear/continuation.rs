//! Natural-parameter continuation with geometric steps.
//!
//! A positive parameter starts at a large value, where the problem is easy, and is divided by a ratio until it reaches
//! its target. Each solution is the initial guess for the next. The ratio grows after a success and shrinks after a
//! failure. The caller defines the parameter and the solution type.

use tracing::debug;

/// The parameter range and the ratio control.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ContinuationOptions {
    /// The parameter values that are tried in order, with no initial guess, for the first solution.
    pub initial_parameters: &'static [f64],
    /// The parameter value of the original problem. It must be positive.
    pub target_parameter: f64,
    /// The divisor of the first step. A success raises the ratio to the power 1.5, and a failure takes its square root.
    pub initial_ratio: f64,
    /// Bounds the step, since a failed step costs many more Newton iterations than a successful one.
    pub max_ratio: f64,
    /// Continuation fails below this ratio: such short steps indicate a fold, which this method cannot pass.
    pub min_ratio: f64,
}

impl Default for ContinuationOptions {
    fn default() -> Self {
        Self {
            initial_parameters: &[30.0, 1e3, 1e6],
            target_parameter: 1.0,
            initial_ratio: 3.0,
            max_ratio: 10.0,
            min_ratio: 1.1,
        }
    }
}

/// The result of the solve at one parameter value.
pub(crate) enum ContinuationStep<S> {
    Solved(S),
    /// The solve failed, and another parameter value may be tried.
    Failed,
    /// The caller ends the continuation, for example because its work budget is exhausted.
    Aborted,
}

/// Why continuation did not reach the target parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ContinuationError {
    /// The solve failed at each of [`ContinuationOptions::initial_parameters`].
    NoInitialSolution,
    /// The ratio fell below [`ContinuationOptions::min_ratio`].
    StepTooSmall,
    Aborted,
}

/// Returns the solution at the target parameter.
///
/// `solve` receives a parameter value and the last solution, which is `None` until the first success.
pub(crate) fn run_continuation<S>(
    options: &ContinuationOptions,
    mut solve: impl FnMut(f64, Option<&S>) -> ContinuationStep<S>,
) -> Result<S, ContinuationError> {
    let (mut parameter, mut solution) = find_initial_solution(options, &mut solve)?;
    let mut ratio = options.initial_ratio;
    while parameter > options.target_parameter {
        let next_parameter = (parameter / ratio).max(options.target_parameter);
        match solve(next_parameter, Some(&solution)) {
            ContinuationStep::Solved(next_solution) => {
                debug!(parameter = next_parameter, "continuation step accepted");
                parameter = next_parameter;
                solution = next_solution;
                ratio = (ratio * ratio.sqrt()).min(options.max_ratio);
            }
            ContinuationStep::Failed => {
                ratio = (parameter / next_parameter).sqrt();
                debug!(parameter = next_parameter, next_ratio = ratio, "continuation step rejected");
                if ratio < options.min_ratio {
                    return Err(ContinuationError::StepTooSmall);
                }
            }
            ContinuationStep::Aborted => return Err(ContinuationError::Aborted),
        }
    }
    Ok(solution)
}

/// Returns the first initial parameter at which `solve` succeeds, and its solution.
fn find_initial_solution<S>(
    options: &ContinuationOptions,
    solve: &mut impl FnMut(f64, Option<&S>) -> ContinuationStep<S>,
) -> Result<(f64, S), ContinuationError> {
    for &parameter in options.initial_parameters {
        match solve(parameter, None) {
            ContinuationStep::Solved(solution) => {
                debug!(parameter, "continuation started");
                return Ok((parameter, solution));
            }
            ContinuationStep::Failed => debug!(parameter, "continuation found no initial solution"),
            ContinuationStep::Aborted => return Err(ContinuationError::Aborted),
        }
    }
    Err(ContinuationError::NoInitialSolution)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Run {
        result: Result<f64, ContinuationError>,
        /// The parameter of each solve, in order.
        parameters: Vec<f64>,
    }

    /// Runs continuation on a problem whose solution equals its parameter, and which converges where `converges` holds.
    fn run_with(options: &ContinuationOptions, converges: impl Fn(f64, Option<f64>) -> bool) -> Run {
        let mut parameters = Vec::new();
        let mut last_solution = None;
        let result = run_continuation(options, |parameter, guess: Option<&f64>| {
            assert_eq!(guess.copied(), last_solution, "the guess must be the last solution");
            parameters.push(parameter);
            if !converges(parameter, last_solution) {
                return ContinuationStep::Failed;
            }
            last_solution = Some(parameter);
            ContinuationStep::Solved(parameter)
        });
        Run { result, parameters }
    }

    #[test]
    fn ratio_grows_up_to_its_maximum_and_the_last_step_ends_on_the_target() {
        let options = ContinuationOptions { initial_parameters: &[1e4], target_parameter: 2.0, ..Default::default() };
        let run = run_with(&options, |_, _| true);
        assert_eq!(run.result, Ok(2.0));
        let ratios: Vec<f64> = run.parameters.windows(2).map(|pair| pair[0] / pair[1]).collect();
        assert_eq!(ratios.len(), 5, "{ratios:?}");
        for (ratio, expected) in ratios.iter().zip([3.0, 3f64.powf(1.5), 10.0, 10.0]) {
            assert!((ratio - expected).abs() < 1e-12, "{ratios:?}");
        }
    }

    #[test]
    fn failed_step_is_retried_with_the_square_root_of_its_ratio() {
        let run = run_with(&Default::default(), |parameter, guess| guess.is_none_or(|guess| guess / parameter < 2.0));
        assert_eq!(run.result, Ok(1.0));
        assert_eq!(run.parameters[..3], [30.0, 10.0, 30.0 / 3f64.sqrt()]);
    }

    #[test]
    fn initial_parameters_are_tried_in_order() {
        let run = run_with(&Default::default(), |parameter, guess| guess.is_some() || parameter > 100.0);
        assert_eq!(run.result, Ok(1.0));
        assert_eq!(run.parameters[..3], [30.0, 1e3, 1e3 / 3.0]);

        let run = run_with(&Default::default(), |_, _| false);
        assert_eq!(run.result, Err(ContinuationError::NoInitialSolution));
        assert_eq!(run.parameters, [30.0, 1e3, 1e6]);
    }

    #[test]
    fn fold_ends_continuation_near_its_parameter() {
        let fold = 5.0;
        let options = ContinuationOptions::default();
        let run = run_with(&options, |parameter, _| parameter > fold);
        assert_eq!(run.result, Err(ContinuationError::StepTooSmall));
        let closest = run.parameters.iter().copied().filter(|&parameter| parameter > fold).fold(f64::MAX, f64::min);
        assert!(closest < fold * options.min_ratio.powi(2), "{:?}", run.parameters);
    }

    #[test]
    fn abort_prevents_further_solves() {
        for abort_at in [1, 3] {
            let mut solve_count = 0;
            let result = run_continuation(&Default::default(), |_, _| {
                solve_count += 1;
                if solve_count == abort_at { ContinuationStep::Aborted } else { ContinuationStep::Solved(()) }
            });
            assert_eq!(result, Err(ContinuationError::Aborted));
            assert_eq!(solve_count, abort_at);
        }
    }
}
