//! Trains a reduced model, in rounds.
//!
//! Each round builds models from the training solutions, and validates them on new tasks: random ones, and those with
//! the largest indicators. Unless one reaches the tolerance, the new tasks join the training set.
//!
//! | module | job |
//! |---|---|
//! | `geometry` | The map from the reference domain |
//! | `sampling`, `snapshots` | Tasks, and their true solutions |
//! | `projection` | The common mesh, and the modes |
//! | `regression` | Polynomials in the params |
//! | `row_selection` | The rows and their weights |
//! | `candidates` | The models of one round |
//! | `outputs` | The outputs and gradients of the final model |
//! | `validation` | True errors, and the calibration of the estimate |

mod candidates;
mod geometry;
mod options;
mod outputs;
mod projection;
mod regression;
mod row_selection;
mod sampling;
mod snapshots;
mod validation;

use std::sync::Arc;
use std::time::Instant;

use candidates::Candidate;
use geometry::{Geometry, design_geometry};
use options::ReducedOptions;
use outputs::OutputFitter;
use projection::Projection;
use raphson_dsl::{Domain, Program};
use sampling::{ParamSampler, select_distant_tasks};
use snapshots::{Snapshot, SnapshotSolver};

use super::checkpoint::Checkpoint;
use super::family::Family;
use super::run::{DEFAULT_MAX_ERROR, Record, StopReason, TrainOptions, Training};
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::model::TrainedRange;
use crate::monitor::{CancellationToken, NO_PROGRESS, Stage};
use crate::problem::Task;
use crate::random::RandomStream;

/// The full solves per thread between two checks for cancellation.
const SOLVES_PER_THREAD: usize = 4;
/// A model that misses the tolerance takes this multiple of its worst validation error as its own.
const MISSED_TOL_FACTOR: f64 = 3.0;

/// The parts of a run that do not change.
struct Context<'a> {
    base: &'a Task,
    program: Arc<Program>,
    ranges: Vec<TrainedRange>,
    geometry: Geometry,
    /// Tasks on which indicators are computed.
    pool: Vec<Vec<f64>>,
    uniform_pool: Vec<Vec<f64>>,
    tol: f64,
    options: ReducedOptions,
    train_options: &'a TrainOptions<'a>,
}

/// The parts that do.
struct State<'a> {
    solver: SnapshotSolver<'a>,
    /// The tasks that have no usable solution.
    failed_count: usize,
    attempt_count: usize,
    /// The factor on the tolerances of the training solutions and of their projection.
    target_factor: f64,
    best: Option<Candidate>,
    history: Vec<Record>,
}

fn create_failure(reason: &str) -> Error {
    Error::Failed(format!("`reduced` cannot learn this family: {reason}"))
}

/// Returns the best model, even if it misses the tolerance. Fails with [`Error::Failed`] if there is none.
pub(super) fn train_reduced(
    family: &Family,
    options: &TrainOptions,
    checkpoint: Checkpoint,
    start_time: Instant,
) -> Result<Training> {
    let context = Context::new(family, options)?;
    let max_snapshot_error = context.options.max_snapshot_error_fraction * context.tol;
    let solver = SnapshotSolver::new(&family.base, max_snapshot_error, Communicator(options.ranks), checkpoint)?;
    let resumed_at = solver.solve_count();
    let mut state =
        State { solver, failed_count: 0, attempt_count: 0, target_factor: 1.0, best: None, history: Vec::new() };
    let mut stop_reason = context.run_rounds(&mut state, start_time)?;
    if stop_reason == StopReason::Converged && !context.program.outputs.is_empty() {
        context.run_output_rounds(&mut state)?;
        if context.is_cancelled() {
            stop_reason = StopReason::Cancelled;
        }
    }
    if stop_reason == StopReason::Cancelled {
        state.solver.save_checkpoint()?;
    }

    let Candidate { mut model, mse, score, .. } =
        state.best.ok_or_else(|| create_failure("it solves no validation task"))?;
    if score > context.tol {
        model.parameters.tol = (MISSED_TOL_FACTOR * model.parameters.worst_validation_error)
            .clamp(context.tol, DEFAULT_MAX_ERROR.max(context.tol));
    }
    Ok(Training {
        worst_validation_error: model.parameters.worst_validation_error,
        model: model.into(),
        steps: state.attempt_count,
        seconds: start_time.elapsed().as_secs_f64(),
        validation_mse: mse,
        bare_validation_error: None,
        tol: options.tol.unwrap_or(DEFAULT_MAX_ERROR),
        break_even_tasks: None,
        history: state.history,
        resumed_at,
        stop_reason,
    })
}

impl<'a> Context<'a> {
    fn new(family: &'a Family, train_options: &'a TrainOptions) -> Result<Self> {
        let base = &family.base;
        if let Some(obstacle) = family.find_reduced_obstacle() {
            return Err(Error::Input(format!(
                "`reduced` cannot learn a family with {obstacle}; use `--method newton`"
            )));
        }
        let options = ReducedOptions::default();
        let ranges = family.get_trained_ranges();
        let reference_params: Vec<_> = ranges.iter().map(|range| range.select_value(0.0)).collect();
        base.with_params(&reference_params).checked_domain()?;
        let program = Arc::new(base.problem.compile_sorted()?);
        let geometry = design_geometry(base, &program, &ranges, &reference_params).map_err(create_failure)?;
        tracing::debug!(knots = ?geometry.map.knots, moving_region_count = geometry.map.regions.len(), "designed the reference domain");
        let mut sampler = ParamSampler::new(&ranges, RandomStream::Weights, train_options.seed);
        let pool_size = options.rounds.pool_size;
        let [pool, uniform_pool] =
            [sampler.draw_tasks(pool_size), sampler.draw_uniform_tasks(pool_size)].map(|mut tasks| {
                tasks.retain(|params| Domain::new(&program, params, base).is_ok());
                tasks
            });
        let tol = train_options.tol.unwrap_or(options.default_tol);
        Ok(Self { base, program, ranges, geometry, pool, uniform_pool, tol, options, train_options })
    }

    fn get_reference_domain(&self) -> Domain<'_> {
        Domain::new(&self.program, &self.geometry.map.reference_params, self.base)
            .expect("the map was designed on this domain")
    }

    fn count_varying_params(&self) -> usize {
        self.ranges.iter().filter(|range| range.varies()).count()
    }

    /// Tasks of the pool that lie far from each other.
    fn select_initial_tasks(&self) -> Vec<Vec<f64>> {
        let task_count = self.options.rounds.initial_task_count * (1 + self.count_varying_params());
        select_distant_tasks(&self.ranges, &[], &self.pool, &vec![1.0; self.pool.len()], task_count)
    }

    fn count_validation_tasks(&self, training_count: usize) -> usize {
        let options = &self.options.rounds;
        let min_count = options.validation_task_count * (1 + self.count_varying_params());
        min_count.max((options.growth_fraction * training_count as f64) as usize)
    }

    fn draw_valid_tasks(&self, sampler: &mut ParamSampler, task_count: usize) -> Vec<Vec<f64>> {
        let mut tasks = sampler.draw_tasks(task_count);
        tasks.retain(|params| Domain::new(&self.program, params, self.base).is_ok());
        tasks
    }

    /// Whether the `scores` of the rounds so far fall too slowly to reach the tolerance.
    fn has_stalled(&self, scores: &[f64]) -> bool {
        let options = &self.options.rounds;
        let (earlier, recent) = scores.split_at(scores.len().saturating_sub(options.stall_round_count));
        let [earlier_best, recent_best] = [earlier, recent].map(|scores| scores.iter().copied().fold(1.0, f64::min));
        let min_improvement =
            (recent_best / self.tol).powf(options.min_improvement_exponent).max(options.min_improvement);
        !earlier.is_empty() && min_improvement * recent_best >= earlier_best
    }

    /// Splits `tasks` into the chunks between which progress is reported, which are the same on all ranks. The chunks end
    /// early if the run is cancelled and has a model.
    fn iterate_chunks<'t>(
        &'t self,
        tasks: &'t [Vec<f64>],
        best: Option<&Candidate>,
    ) -> impl Iterator<Item = &'t [Vec<f64>]> + use<'t, 'a> {
        let communicator = Communicator(self.train_options.ranks);
        let chunk_size = SOLVES_PER_THREAD * communicator.sum(vec![rayon::current_num_threads() as f64])[0] as usize;
        let stage = best.map_or(Stage::ComputingLabels, |best| Stage::Training {
            loss: best.score.powi(2),
            validation_mse: best.mse,
        });
        tasks.chunks(chunk_size).enumerate().map_while(move |(index, chunk)| {
            self.train_options.progress.unwrap_or(NO_PROGRESS)(stage, (index * chunk_size) as f64 / tasks.len() as f64);
            (stage == Stage::ComputingLabels || !self.is_cancelled()).then_some(chunk)
        })
    }

    fn is_cancelled(&self) -> bool {
        Communicator(self.train_options.ranks)
            .any(self.train_options.cancellation.is_some_and(CancellationToken::is_cancelled))
    }

    /// Gives the best model its outputs, in rounds like those of its fields.
    fn run_output_rounds(&self, state: &mut State) -> Result<()> {
        let mut sampler = ParamSampler::new(&self.ranges, RandomStream::Training, self.train_options.seed);
        let mut tasks = self.select_initial_tasks();
        let mut training = Vec::new();
        let mut scores = Vec::new();
        while training.len() <= self.options.rounds.max_task_count && !self.has_stalled(&scores) {
            let mut samples = Vec::new();
            for chunk in self.iterate_chunks(&tasks, state.best.as_ref()) {
                samples.extend(state.solver.solve_outputs(chunk, self.options.output_tol_fraction * self.tol)?);
                state.attempt_count += chunk.len();
            }
            let Some(best) = &mut state.best else { break };
            let fitter = OutputFitter { model: &best.model, base: self.base };
            fitter.retain_answered(&mut samples);
            // With few solutions to compare with, the bounds would mean little.
            if 2 * samples.len() <= tasks.len() || self.is_cancelled() {
                break;
            }
            if !training.is_empty() {
                let (outputs, score) = fitter.fit_outputs(&training, &samples);
                if scores.iter().all(|&earlier| score <= earlier) || score > 1.0 {
                    best.model.parameters.outputs = Some(outputs);
                }
                scores.push(score);
                if score <= best.model.parameters.tol {
                    break;
                }
            }
            training.extend(samples);
            tasks = self.draw_valid_tasks(&mut sampler, self.count_validation_tasks(training.len()));
        }
        Ok(())
    }

    fn run_rounds(&self, state: &mut State, start_time: Instant) -> Result<StopReason> {
        let options = &self.options.rounds;
        let initial_tasks = self.select_initial_tasks();
        let Some(mut snapshots) = self.solve_snapshots(&initial_tasks, state)? else {
            return Ok(StopReason::Cancelled);
        };
        let mut projection =
            Projection::new(self.get_reference_domain(), &self.geometry.map, &snapshots, &self.options.projection);
        if !projection.has_judged_field() {
            return Err(create_failure("its solutions are zero"));
        }
        let mut sampler = ParamSampler::new(&self.ranges, RandomStream::Validation, self.train_options.seed);
        let mut scores = Vec::new();
        let mut guess_ranges = self.ranges.clone();
        loop {
            projection.update(&snapshots, state.target_factor * self.tol)?;
            let round = self.prepare_round(&projection, &snapshots, &guess_ranges)?;
            guess_ranges.clone_from(&round.guess.expansion.ranges);
            let model = self.build_model(&round, self.select_initial_mode_count(&round));
            let validation_count = self.count_validation_tasks(snapshots.len());
            let mut tasks = self.draw_valid_tasks(&mut sampler, validation_count / 2);
            tasks.extend(self.select_hardest_tasks(&model, &snapshots, validation_count - tasks.len()));
            let Some(new_snapshots) = self.solve_snapshots(&tasks, state)? else { return Ok(StopReason::Cancelled) };

            let candidate = self.select_model(&round, model, &new_snapshots);
            scores.push(candidate.score);
            let seconds = start_time.elapsed().as_secs_f64();
            state.history.push(Record {
                step: state.attempt_count,
                seconds,
                loss: candidate.score.powi(2),
                validation_mse: candidate.mse,
            });
            if candidate.score < state.best.as_ref().map_or(f64::INFINITY, |best| best.score) {
                state.best = Some(candidate);
            }
            if state.best.as_ref().is_some_and(|best| best.score <= self.tol) {
                return Ok(StopReason::Converged);
            }
            // Near the tolerance, the errors of the training solutions may be what limits a model.
            let is_near = scores.iter().any(|&score| score <= options.max_tightening_error_ratio * self.tol);
            let is_cheap = projection.coefficient_count() <= options.max_cheap_coefficient_count && scores.len() > 1;
            if is_near && state.target_factor == 1.0 && (is_cheap || self.has_stalled(&scores)) {
                tracing::debug!("starting again with more accurate training solutions");
                state.target_factor = self.options.tightening_factor;
                return self.run_rounds(state, start_time);
            }
            snapshots.extend(new_snapshots);
            if self.has_stalled(&scores) || snapshots.len() > options.max_task_count {
                return Ok(StopReason::StepLimit);
            }
        }
    }

    /// Solves `tasks`, and leaves out those that fail. Returns `None` if the run is cancelled and has a model.
    fn solve_snapshots(&self, tasks: &[Vec<f64>], state: &mut State) -> Result<Option<Vec<Snapshot>>> {
        let snapshot_tol = state.target_factor * self.options.snapshot_tol_fraction * self.tol;
        let max_failed_count = self.options.max_failed_fraction * (state.attempt_count + tasks.len()) as f64;
        let mut snapshots = Vec::new();
        for chunk in self.iterate_chunks(tasks, state.best.as_ref()) {
            for (params, result) in chunk.iter().zip(state.solver.solve_tasks(chunk, snapshot_tol)?) {
                state.attempt_count += 1;
                match result {
                    Ok(solution) => {
                        let geometry = self.geometry.expansion.evaluate_task(params);
                        snapshots.push(Snapshot::new(self.base.with_params(params), geometry, solution));
                    }
                    Err(reason) if state.failed_count as f64 + 1.0 > max_failed_count => {
                        return Err(create_failure(&format!(
                            "too many of its tasks have no accurate solution, as {reason}"
                        )));
                    }
                    Err(_) => state.failed_count += 1,
                }
            }
        }
        if state.best.is_some() && self.is_cancelled() {
            return Ok(None);
        }
        if snapshots.is_empty() {
            Err(create_failure("no task of a round has a solution"))
        } else {
            Ok(Some(snapshots))
        }
    }
}
