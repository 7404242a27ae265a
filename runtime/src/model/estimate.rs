//! A model's solve with its error estimate.
//!
//! The calibrated residual gives the estimate where it applies and is within the tolerance. Otherwise the prediction is
//! compared with an adaptive solve, which shares neither its basis nor its points and needs to be only as accurate as
//! the tolerance.

use std::time::Instant;

use raphson_dsl::{Domain, Point};

use super::parameters::ModelParameters;
use super::residual_estimate::ResidualCalibration;
use super::trained::NetworkModel;
use crate::error::{Error, Result};
use crate::mesh::{QuadraturePoints, QuadratureRule, sample_cells};
use crate::metrics::{FieldErrors, VanishingFieldRule};
use crate::monitor::{NO_PROGRESS, Progress, Stage};
use crate::problem::Task;
use crate::solver::{Solution, SolveOptions, check_prediction, solve_task};
use crate::space::DiscreteFunction;

/// The tuning constants of the error estimate.
struct EstimateOptions {
    /// The default tolerance over the worst validation error.
    default_tol_factor: f64,
    min_default_tol: f64,
    max_default_tol: f64,
    /// The fraction of the tolerance that the reference solve's error may take.
    reference_tol_fraction: f64,
    /// The same for the solves that calibrate the residual.
    calibration_tol_fraction: f64,
    /// The number of points to compare the two solutions at, as far as the next two bounds allow.
    target_point_count: f64,
    /// The bounds on the Gauss nodes along each axis of a patch.
    min_nodes_per_axis: usize,
    max_nodes_per_axis: usize,
}

const ESTIMATE_OPTIONS: EstimateOptions = EstimateOptions {
    default_tol_factor: 3.0,
    min_default_tol: 1e-10,
    max_default_tol: 1e-2,
    reference_tol_fraction: 0.5,
    calibration_tol_fraction: 0.1,
    target_point_count: 2000.0,
    min_nodes_per_axis: 5,
    max_nodes_per_axis: 200,
};

/// The model's solution of one task, before its error is estimated.
struct Prediction {
    function: DiscreteFunction,
    newton_steps: usize,
    seconds: f64,
    /// The result of [`NetworkModel::compute_indicators`], or infinity if it was not computed.
    indicator: f64,
    indicator_seconds: f64,
}

impl Prediction {
    fn into_solution(self, task: &Task, tol: f64, error_estimate: f64) -> Solution {
        Solution {
            task: task.clone(),
            function: self.function,
            tol,
            error_estimate,
            shortfall: None,
            newton_steps: self.newton_steps,
            seconds: self.seconds,
            estimate_seconds: self.indicator_seconds,
            levels: None,
            outputs: Default::default(),
        }
    }
}

/// The difference between a prediction and a reference solution.
#[derive(Default)]
struct Difference {
    /// The L2 norm over the variation, for the worst judged field.
    relative_norm: f64,
    /// Where the absolute difference is largest.
    worst_point: Point,
}

impl NetworkModel {
    /// The tolerance when none is stated: three times the worst validation error, and at most 1e-2.
    pub fn tol(&self) -> f64 {
        let tol = ESTIMATE_OPTIONS.default_tol_factor * self.worst_validation_error();
        tol.clamp(ESTIMATE_OPTIONS.min_default_tol, ESTIMATE_OPTIONS.max_default_tol)
    }

    /// The tasks must belong to this model's problem.
    pub fn solve_all(&self, tasks: &[Task], options: SolveOptions) -> Result<Vec<Result<Solution>>> {
        let predictions = self.predict_functions(tasks, self.get_calibration().is_some())?;
        let estimate = |(task, prediction): (&Task, Result<Prediction>), options: SolveOptions| {
            check_prediction(self.estimate_error(task, prediction?, options), options)
        };
        Ok(options.map_tasks(tasks.iter().zip(predictions).collect(), Stage::EstimatingErrors, estimate))
    }

    fn get_calibration(&self) -> Option<&ResidualCalibration> {
        self.parameters.calibrations.get(usize::from(self.is_bare))
    }

    /// Measures the ratio of the error to the residual on `tasks`, which must all have the same inputs.
    pub fn calibrate(mut self, tasks: &[Task], progress: Progress) -> Result<Self> {
        let options = SolveOptions { progress: Some(progress), ..SolveOptions::default() };
        let solve = |task, _: SolveOptions| {
            solve_task(task, ESTIMATE_OPTIONS.calibration_tol_fraction * self.tol(), None, NO_PROGRESS)
        };
        let references = options.map_tasks(tasks.iter().collect(), Stage::EstimatingErrors, solve);
        // A task's solve rounds differently on several threads, and a model must not depend on their number.
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build();
        let one_thread = one_thread.map_err(|cause| Error::Failed(format!("cannot start a thread: {cause}")))?;
        let mut calibrations = Vec::new();
        for is_bare in [false, true].into_iter().take(1 + usize::from(self.parameters.adapter.is_some())) {
            self.is_bare = is_bare;
            let predictions = one_thread.install(|| self.predict_functions(tasks, true))?;
            let mut samples = Vec::new();
            for ((task, prediction), reference) in tasks.iter().zip(predictions).zip(&references) {
                samples.push(match (prediction, reference) {
                    (Ok(prediction), Ok(reference)) if reference.error_estimate.is_finite() => {
                        let difference = compare_functions(&task.domain()?, &prediction.function, reference);
                        [prediction.indicator, difference.relative_norm + reference.error_estimate]
                    }
                    _ => [f64::INFINITY; 2],
                });
            }
            let calibration = ResidualCalibration::fit(&samples);
            tracing::debug!(is_bare, ?calibration, "calibrated the error estimate");
            let Some(calibration) = calibration else { break };
            calibrations.push(calibration);
        }
        let input_hash = tasks.first().map(Task::compute_input_hash);
        let parameters = ModelParameters { calibrations, input_hash, ..ModelParameters::clone(&self.parameters) };
        Ok(Self::new(&self.problem, parameters, self.collocation))
    }

    /// Solves the valid tasks together. Each invalid task gets its error.
    fn predict_functions(&self, tasks: &[Task], needs_indicators: bool) -> Result<Vec<Result<Prediction>>> {
        let mut checks = Vec::new();
        let mut valid_tasks = Vec::new();
        for task in tasks {
            let check = self.collocation.check_task(task).map(drop);
            if check.is_ok() {
                valid_tasks.push(task.clone());
            }
            checks.push(check);
        }
        // The tables serve all later solves too, so building them is not timed.
        self.device_model()?;
        if needs_indicators {
            self.get_held_out_residual()?;
        }
        let start = Instant::now();
        let predictions = self.solve_batches(&valid_tasks, 0, |batch, network, solution| {
            let functions = solution.to_functions(network, &self.parameters.scales, batch)?;
            let start = Instant::now();
            let indicators = match needs_indicators {
                true => self.compute_indicators(batch, network, &solution, &functions)?,
                false => vec![f64::INFINITY; batch.len()],
            };
            let indicator_seconds = start.elapsed().as_secs_f64() / batch.len() as f64;
            let build = |((function, newton_steps), indicator)| Prediction {
                function,
                newton_steps,
                seconds: 0.0,
                indicator,
                indicator_seconds,
            };
            Ok(functions.into_iter().zip(indicators).map(build).collect())
        })?;
        // Each thread's time, which the indicators' time is a part of.
        let thread_count = rayon::current_num_threads().min(valid_tasks.len()) as f64;
        let seconds = start.elapsed().as_secs_f64() * thread_count / valid_tasks.len() as f64;
        let set_seconds = |prediction: Prediction| Prediction {
            seconds: (seconds - prediction.indicator_seconds).max(0.0),
            ..prediction
        };
        let mut predictions = predictions.into_iter().map(set_seconds);
        let take_next = |check: Result<()>| check.map(|()| predictions.next().expect("each valid task has one"));
        Ok(checks.into_iter().map(take_next).collect())
    }

    fn estimate_error(&self, task: &Task, prediction: Prediction, options: SolveOptions) -> Result<Solution> {
        let requested_tol = options.requested_tol(task)?;
        let domain = task.domain()?;
        let start = Instant::now();
        let tol = requested_tol.unwrap_or(self.tol());
        let range_warnings = self.describe_params_out_of_range(&task.params);
        let is_calibrated = range_warnings.is_empty() && self.parameters.input_hash == Some(task.compute_input_hash());
        let calibration = self.get_calibration().filter(|_| is_calibrated);
        if let Some(error_estimate) =
            calibration.and_then(|calibration| calibration.estimate_error(prediction.indicator))
            && error_estimate <= tol
        {
            return Ok(prediction.into_solution(task, tol, error_estimate));
        }
        // Outside the trained ranges a prediction is arbitrary, and could lead Newton's method to another solution.
        let guess = (tol < self.tol() && range_warnings.is_empty()).then_some(&prediction.function);
        let reference_tol = ESTIMATE_OPTIONS.reference_tol_fraction * tol;
        let reference = solve_task(task, reference_tol, guess, options.progress.unwrap_or(NO_PROGRESS))?;
        let difference = if reference.error_estimate.is_finite() {
            compare_functions(&domain, &prediction.function, &reference)
        } else {
            Difference::default()
        };
        let error_estimate = difference.relative_norm + reference.error_estimate;
        let estimate_seconds = start.elapsed().as_secs_f64();

        let may_take_over = requested_tol.is_some() || !range_warnings.is_empty();
        if error_estimate > tol && may_take_over && reference.error_estimate < difference.relative_norm {
            tracing::debug!(
                params = task.format_params(),
                error_estimate,
                tol,
                "the model misses the tolerance; falling back to the adaptive solve"
            );
            let solution = Solution {
                tol,
                shortfall: reference.shortfall.clone().filter(|_| reference.error_estimate > tol),
                newton_steps: prediction.newton_steps + reference.newton_steps,
                seconds: prediction.seconds + estimate_seconds,
                ..reference
            };
            return solution.into_result();
        }

        let shortfall = (error_estimate > tol).then(|| match &reference.shortfall {
            Some(reason) if reference.error_estimate > difference.relative_norm => {
                format!("the model's answer could not be checked: {reason}")
            }
            _ => format!(
                "the model's answer has an error of about {error_estimate:.1e}, above its tolerance of {tol:.1e}, most of \
                 it near {}. {range_warnings}Give a `tol` to have the solve go on until it is met, or train on tasks like \
                 this one",
                domain.program.format_point(&difference.worst_point),
            ),
        });
        let solution = prediction.into_solution(task, tol, error_estimate);
        Solution { shortfall, estimate_seconds: solution.estimate_seconds + estimate_seconds, ..solution }.into_result()
    }

    /// One sentence, followed by a space, for each param that lies outside the range of the training tasks.
    pub(super) fn describe_params_out_of_range(&self, params: &[f64]) -> String {
        let mut sentences = String::new();
        for (index, name) in self.problem.params().into_iter().enumerate() {
            let trained_values = self.parameters.warm_start_params.iter().map(|trained| trained[index]);
            let low = trained_values.clone().fold(f64::INFINITY, f64::min);
            let high = trained_values.fold(f64::NEG_INFINITY, f64::max);
            if !(low..=high).contains(&params[index]) {
                sentences += &format!("`{name}` is outside the trained range of {low} to {high}. ");
            }
        }
        sentences
    }
}

/// Gauss points on the patches of `function`, which resolve all that it does.
pub(crate) fn sample_function_cells(domain: &Domain, function: &DiscreteFunction) -> QuadraturePoints {
    let program = domain.program;
    let cells: Vec<_> = function.slabs.iter().flat_map(|slab| &slab.mesh.bounding_boxes).copied().collect();
    let points_per_cell = ESTIMATE_OPTIONS.target_point_count / cells.len() as f64;
    let node_count = points_per_cell.powf(1.0 / program.axes.len() as f64).ceil() as usize;
    let rule = QuadratureRule::gauss(
        node_count.clamp(ESTIMATE_OPTIONS.min_nodes_per_axis, ESTIMATE_OPTIONS.max_nodes_per_axis),
    );
    sample_cells(domain, &cells, |_| rule.clone(), 1.0)
}

fn compare_functions(domain: &Domain, prediction: &DiscreteFunction, reference: &Solution) -> Difference {
    let program = domain.program;
    let quadrature = sample_function_cells(domain, &reference.function);
    let points: Vec<_> = quadrature.points().collect();
    let predicted = prediction.values(&points);
    let expected = reference.function.values(&points);
    let errors = FieldErrors::from_values(program, &predicted, &expected, |point| quadrature.weights[point]);
    let absolute_error = |index: usize| (predicted[index] - expected[index]).abs();
    let worst_index =
        (0..predicted.len()).max_by(|&left, &right| absolute_error(left).total_cmp(&absolute_error(right)));
    Difference {
        relative_norm: errors.max_relative_difference(
            &VanishingFieldRule::default(),
            errors.largest_sizes(),
            reference.tol,
        ),
        worst_point: worst_index.map_or(domain.low, |index| points[index / prediction.component_count]),
    }
}
