//! Extends the tolerance from the fields to what is derived from them: outputs, their gradients and extra quantities.
//!
//! Derivatives and small differences converge more slowly than the fields. So each is compared between the solver's two
//! levels, and the solve is repeated at a tighter tolerance until all of them meet the requested one.

use std::time::Instant;

use tracing::debug;

use super::gradient::{Derivatives, TangentProblems, differentiate_by_solves, measure_param_scale};
use super::levels::Approximation;
use super::outputs::{Estimate, EvaluatedOutputs, OutputValues};
use super::route::solve_task;
use super::solution::{Solution, SolveOptions};
use crate::error::{Error, Result};
use crate::monitor::NO_PROGRESS;
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// These decide the exit code.
struct CheckOptions {
    /// The fine level's error as a share of the difference between the levels.
    difference_share: f64,
    /// Integrals are computed to this share of the solve's tolerance.
    quadrature_share: f64,
    /// A quantity has no correct digit if it is below this multiple of its error. It then counts as zero, and is held to
    /// the size of its terms, once it is below `vanishing_share` of the tolerance or below `rounding_level`, relative to
    /// those terms. The tolerance itself suffices if the solve cannot be tightened that far, or if its solution has more
    /// than `max_cheap_coefficient_count` coefficients.
    max_signal_to_error: f64,
    vanishing_share: f64,
    rounding_level: f64,
    max_cheap_coefficient_count: usize,
    /// A derivative may have this multiple of the tolerance as its estimated error.
    gradient_tol_factor: f64,
    /// If that error is more than this multiple of the fields', the step of the difference is suspected.
    max_gradient_to_field_error: f64,
    /// A derivative is held to at least this share of the output, unless that is zero, over the param's scale...
    min_sensitivity: f64,
    /// ...and to no less than an error of this share of that quotient, which rounding leaves.
    min_gradient_error: f64,
    /// A further solve aims at this share of the error that is allowed, within these bounds on the change of tolerance.
    safety_factor: f64,
    tightening_factors: [f64; 2],
    min_tol: f64,
    max_solve_count: usize,
    /// Tightening ends after this many solves that do not reduce the worst quantity's error to this share.
    max_stall_count: usize,
    min_progress: f64,
    /// It also ends if the rate of convergence cannot reach the tolerance. That rate is read from a solve that reduces
    /// the fields' error to this share.
    max_reduction_for_rate: f64,
    /// The share of a model's tolerance that the solve which checks its outputs may take.
    reference_tol_share: f64,
}

const OPTIONS: CheckOptions = CheckOptions {
    difference_share: 0.5,
    quadrature_share: 0.01,
    max_signal_to_error: 10.0,
    vanishing_share: 1e-4,
    rounding_level: 1e-12,
    max_cheap_coefficient_count: 10_000,
    gradient_tol_factor: 10.0,
    max_gradient_to_field_error: 300.0,
    min_sensitivity: 1e-3,
    min_gradient_error: 1e-10,
    safety_factor: 0.3,
    tightening_factors: [1e-3, 0.1],
    min_tol: 1e-13,
    max_solve_count: 5,
    max_stall_count: 2,
    min_progress: 0.5,
    max_reduction_for_rate: 0.01,
    reference_tol_share: 0.3,
};

/// An output, a derivative or a column, with its error.
struct Derived {
    /// How a message refers to it.
    description: String,
    estimate: Estimate,
    /// Its error is relative to its value, or to this if that is larger.
    min_size: f64,
}

impl Derived {
    /// The size that the error is relative to. `vanishing_level` is the share of its terms below which it may be zero.
    fn measure_size(&self, vanishing_level: f64) -> f64 {
        let Estimate { value, error, term_size } = self.estimate;
        let is_zero = value.abs() <= OPTIONS.max_signal_to_error * error
            && value.abs().max(error) <= vanishing_level.max(OPTIONS.rounding_level) * term_size;
        if is_zero { term_size } else { value.abs().max(self.min_size) }
    }

    /// The factor on its error that would meet `tol`, or else show it to be zero.
    fn compute_required_reduction(&self, tol: f64, vanishing_level: f64) -> f64 {
        let Estimate { value, error, term_size } = self.estimate;
        let may_vanish = value.abs() <= OPTIONS.max_signal_to_error * error;
        let to_vanish = if may_vanish { vanishing_level * term_size / value.abs().max(error) } else { 0.0 };
        to_vanish.max(tol / self.compute_relative_error(vanishing_level))
    }

    /// Infinite if the value or its error is not finite.
    fn compute_relative_error(&self, vanishing_level: f64) -> f64 {
        match self.estimate {
            Estimate { value, error, .. } if !(value + error).is_finite() => f64::INFINITY,
            Estimate { error: 0.0, .. } => 0.0,
            Estimate { error, .. } => error / self.measure_size(vanishing_level),
        }
    }
}

/// A solution with its derived quantities.
struct Assessment {
    solution: Solution,
    /// The outputs come first.
    derived: Vec<Derived>,
    /// The params whose derivatives the tangent problem did not give.
    missing_params: Vec<usize>,
    /// Set until the gradient has been computed. A solve that is repeated for its outputs needs none.
    pending_gradient: Option<TangentProblems>,
}

impl Assessment {
    fn without_quantities(solution: Solution) -> Self {
        Self { solution, derived: Vec::new(), missing_params: Vec::new(), pending_gradient: None }
    }

    /// Compares `solution` with its coarse level.
    fn new(mut solution: Solution, tol: f64, options: SolveOptions) -> Result<Self> {
        let task = &solution.task.clone();
        let levels = solution.levels.take().expect("both solvers return their levels");
        let penalty_factors = levels.coarse.penalty_factors.clone();
        let fine = Approximation { function: solution.function.clone(), penalty_factors };
        let quadrature_tol = OPTIONS.quadrature_share * solution.tol;
        let outputs = EvaluatedOutputs::new(task, &fine, quadrature_tol)?;
        let gradient_count = if options.gradient { outputs.values.len() * task.params.len() } else { 0 };
        solution.outputs = OutputValues { values: outputs.values.clone(), gradients: vec![f64::NAN; gradient_count] };
        let mut assessment = Self::without_quantities(solution);
        if !assessment.solution.error_estimate.is_finite() {
            return Ok(assessment);
        }
        let pair = [&fine, &levels.coarse];
        let estimates = outputs.estimate_errors(task, pair, OPTIONS.difference_share, quadrature_tol)?;
        for (name, estimate) in task.problem.outputs().into_iter().zip(estimates) {
            assessment.derived.push(Derived { description: format!("the output `{name}`"), estimate, min_size: 0.0 });
        }
        assessment.add_columns(pair, OPTIONS.difference_share, options)?;
        assessment.pending_gradient = options.gradient.then(|| TangentProblems {
            task: task.clone(),
            fine,
            levels,
            outputs,
            difference_share: OPTIONS.difference_share,
            tol,
        });
        if assessment.find_worst(assessment.choose_vanishing_level(tol)).is_some_and(|(_, error)| error <= tol) {
            assessment.differentiate();
        }
        Ok(assessment)
    }

    fn add_columns(&mut self, pair: [&Approximation; 2], share: f64, options: SolveOptions) -> Result<()> {
        let Some(quantities) = options.quantities else { return Ok(()) };
        for (name, estimate) in quantities.estimate_errors(&self.solution.task, pair, share, options.points)? {
            self.derived.push(Derived { description: format!("the column `{name}`"), estimate, min_size: 0.0 });
        }
        Ok(())
    }

    fn differentiate(&mut self) {
        let Some(problems) = self.pending_gradient.take() else { return };
        let tol = problems.tol;
        // An error that the mesh explains calls for a finer mesh, and not for another step.
        let explained_error = tol.max(OPTIONS.max_gradient_to_field_error * self.solution.error_estimate);
        let measure_excess = |param: usize, derivatives: &Derivatives| {
            let derived = self.describe_derivatives(param, derivatives, tol).into_iter();
            derived
                .map(|derived| derived.compute_relative_error(0.0) / explained_error)
                .fold(0.0, f64::max)
                .min(f64::MAX)
        };
        for (param, derivatives) in problems.differentiate(measure_excess).into_iter().enumerate() {
            match derivatives {
                Some(derivatives) => self.add_derivatives(param, &derivatives, tol),
                None => self.missing_params.push(param),
            }
        }
    }

    fn describe_derivatives(&self, param: usize, derivatives: &Derivatives, tol: f64) -> Vec<Derived> {
        let task = &self.solution.task;
        let program = task.program();
        let min_share = OPTIONS.min_sensitivity.max(OPTIONS.min_gradient_error / tol).min(1.0);
        let measure_output = |output: &Derived| {
            let size = output.measure_size(tol);
            if size > output.estimate.value.abs() { size } else { min_share * size }
        };
        let describe = |(output, &derivative): (usize, &Estimate)| Derived {
            description: format!("`d({})/d({})`", program.outputs[output].name, program.params[param].name),
            estimate: Estimate { error: derivative.error / OPTIONS.gradient_tol_factor, ..derivative },
            min_size: measure_output(&self.derived[output]) / measure_param_scale(task, param),
        };
        derivatives.iter().enumerate().map(describe).collect()
    }

    fn add_derivatives(&mut self, param: usize, derivatives: &Derivatives, tol: f64) {
        let column = self.solution.outputs.gradients.iter_mut().skip(param).step_by(self.solution.task.params.len());
        column.zip(derivatives).for_each(|(entry, derivative)| *entry = derivative.value);
        self.derived.extend(self.describe_derivatives(param, derivatives, tol));
    }

    fn choose_vanishing_level(&self, tol: f64) -> f64 {
        let coefficient_count: usize = self.solution.function.slabs.iter().map(|slab| slab.coefficients.len()).sum();
        if coefficient_count > OPTIONS.max_cheap_coefficient_count { tol } else { OPTIONS.vanishing_share * tol }
    }

    /// The quantity with the largest relative error, and that error.
    fn find_worst(&self, vanishing_level: f64) -> Option<(&Derived, f64)> {
        let errors = self.derived.iter().map(|derived| (derived, derived.compute_relative_error(vanishing_level)));
        errors.max_by(|first, second| first.1.total_cmp(&second.1))
    }

    /// Raises the solution's estimate to the worst relative error, and gives it a shortfall if that is above `tol`.
    fn finish(self, tol: f64) -> Solution {
        let Some((worst, error)) = self.find_worst(tol) else { return Solution { tol, ..self.solution } };
        let Derived { description, estimate, .. } = worst;
        let message = match estimate.value.is_finite() {
            true => format!(
                "{description} has a relative error of about {error:.1e}, above the tolerance of {tol:.1e}, although the \
                 fields' is {:.1e}. Look for a singular point, a kink or terms that cancel; or ask for a looser `tol`",
                self.solution.error_estimate
            ),
            false => {
                format!("{description} is not a finite number. Check that it is defined for this task and near it")
            }
        };
        let mut solution = self.solution;
        solution.tol = tol;
        solution.error_estimate = solution.error_estimate.max(error);
        solution.shortfall = solution.shortfall.or((error > tol).then_some(message));
        solution
    }
}

/// Whether anything besides the fields is asked for. Fails if that cannot be computed for this task.
fn has_derived_quantities(task: &Task, options: SolveOptions) -> Result<bool> {
    let program = task.program();
    options.check(task)?;
    if !program.outputs.is_empty()
        && program.geometry().chain(program.output_geometry()).any(|tape| tape.varies_by_task())
    {
        let diagnostics = task.checked_domain()?.output_diagnostics();
        if !diagnostics.is_empty() {
            return Err(task.problem.render_diagnostics(&diagnostics));
        }
    }
    Ok(!program.outputs.is_empty() || options.quantities.is_some_and(|quantities| quantities.has_expressions()))
}

/// Solves `task` until its fields and derived quantities meet `tol`. A solve that misses it has a `shortfall`.
pub(super) fn solve_checked(
    task: &Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    options: SolveOptions,
) -> Result<Solution> {
    if !has_derived_quantities(task, options)? {
        let solution = solve_task(task, tol, guess, options.progress.unwrap_or(NO_PROGRESS))?;
        return Ok(Solution { levels: None, ..solution });
    }
    let mut assessment = tighten_until_accurate(task, tol, guess, options)?;
    if assessment.solution.shortfall.is_none() {
        for param in std::mem::take(&mut assessment.missing_params) {
            debug!(param = task.problem.params()[param], "no tangent problem; differencing whole solves");
            let solve_neighbour = |neighbour: &Task, tol: f64| {
                let options = SolveOptions { progress: options.progress, ..SolveOptions::default() };
                let guess = Some(&assessment.solution.function);
                let neighbour = tighten_until_accurate(neighbour, tol.max(OPTIONS.min_tol), guess, options)?;
                if neighbour.derived.is_empty() {
                    return Err(Error::NotConverged(Box::new(neighbour.solution)));
                }
                Ok(neighbour.derived.iter().map(|derived| derived.estimate).collect())
            };
            let derivatives = differentiate_by_solves(task, param, tol, solve_neighbour);
            assessment.add_derivatives(param, &derivatives, tol);
        }
    }
    Ok(assessment.finish(tol))
}

fn tighten_until_accurate(
    task: &Task,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    options: SolveOptions,
) -> Result<Assessment> {
    let progress = options.progress.unwrap_or(NO_PROGRESS);
    let [min_factor, max_factor] = OPTIONS.tightening_factors;
    let mut best = Assessment::new(solve_task(task, tol, guess, progress)?, tol, options)?;
    let mut field_error = best.solution.error_estimate;
    let mut stall_count = 0;
    for _ in 1..OPTIONS.max_solve_count {
        let vanishing_level = best.choose_vanishing_level(tol);
        let Some((worst, error)) = best.find_worst(vanishing_level) else { break };
        let is_hopeless = best.solution.shortfall.is_some() || !worst.estimate.value.is_finite();
        if error <= tol || is_hopeless || field_error <= OPTIONS.min_tol || stall_count == OPTIONS.max_stall_count {
            break;
        }
        let required_reduction = worst.compute_required_reduction(tol, vanishing_level);
        let factor = (OPTIONS.safety_factor * required_reduction).clamp(min_factor, max_factor);
        let solve_tol = (factor * field_error).max(OPTIONS.min_tol);
        debug!(quantity = worst.description, error, solve_tol, "tightening the solve");
        let mut solution = solve_task(task, solve_tol, Some(&best.solution.function), progress)?;
        solution.newton_steps += best.solution.newton_steps;
        // The first solve has shown the fields to meet `tol`, so it is no failure to miss the tighter one.
        let has_missed = solution.shortfall.take().is_some();
        if solution.error_estimate >= field_error {
            break;
        }
        let field_reduction = solution.error_estimate / field_error;
        field_error = solution.error_estimate;
        let next = Assessment::new(solution, tol, options)?;
        let same_quantity = next.derived.iter().find(|derived| derived.description == worst.description);
        let reduction = same_quantity.map_or(0.0, |derived| derived.estimate.error / worst.estimate.error);
        stall_count += usize::from(reduction > OPTIONS.min_progress);
        // At a singular point a quantity converges like a small power of the fields' error, or not at all.
        let exponent = reduction.ln() / field_reduction.ln();
        let reachable_reduction = reduction * (OPTIONS.min_tol / field_error).powf(exponent);
        let is_too_slow = field_reduction < OPTIONS.max_reduction_for_rate && reachable_reduction > required_reduction;
        if reduction < 1.0 {
            best = next;
        }
        if has_missed || is_too_slow {
            break;
        }
    }
    best.differentiate();
    Ok(best)
}

/// Adds the derived quantities to a model's result, and checks them against a solve with no model. That solve also gives
/// the gradients, and replaces the result if that misses a stated tolerance.
pub(crate) fn check_prediction(result: Result<Solution>, options: SolveOptions) -> Result<Solution> {
    let prediction = match result {
        Err(Error::NotConverged(best)) => *best,
        other => other?,
    };
    let task = &prediction.task.clone();
    if !has_derived_quantities(task, options)? {
        return prediction.into_result();
    }
    let start = Instant::now();
    let tol = prediction.tol;
    let guess = Some(&prediction.function).filter(|_| prediction.shortfall.is_none());
    let reference = solve_checked(task, OPTIONS.reference_tol_share * tol, guess, options)?;
    // Only the columns are the model's. The outputs are the reference's, which are more accurate and cost nothing more.
    let pair = [&prediction, &reference].map(|solution| Approximation::from(solution.function.clone()));
    let mut assessment = Assessment::without_quantities(prediction);
    if reference.error_estimate.is_finite() {
        assessment.add_columns(pair.each_ref(), 1.0, options)?;
    }
    let mut solution = assessment.finish(tol);
    let newton_steps = solution.newton_steps + reference.newton_steps;
    let reference_shortfall = reference.shortfall.clone().filter(|_| reference.error_estimate > tol);
    if solution.shortfall.is_some() && options.requested_tol(task)?.is_some() {
        let seconds = solution.seconds + solution.estimate_seconds + start.elapsed().as_secs_f64();
        return Solution { tol, shortfall: reference_shortfall, newton_steps, seconds, ..reference }.into_result();
    }
    solution.outputs = reference.outputs;
    solution.error_estimate = solution.error_estimate.max(reference.error_estimate);
    solution.shortfall = solution.shortfall.or(reference_shortfall);
    solution.estimate_seconds += start.elapsed().as_secs_f64();
    solution.into_result()
}
