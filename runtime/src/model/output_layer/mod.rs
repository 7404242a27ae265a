//! Solves a batch of tasks with learned features: Gauss-Newton steps on the output layer alone, slab after slab.

mod initial_guess;
mod least_squares;
mod newton;
mod normal_equations;
mod options;
mod solution;
mod status;

use std::sync::Arc;

use candle_core::{DType, Tensor};
pub(crate) use initial_guess::select_per_task;
use least_squares::{Iterate, LeastSquaresProblem};
use newton::{SlabOptions, SlabSolution, solve_slab};
use options::OutputLayerOptions;
use raphson_dsl::{Constraint, FirstGuess, Linearisation};
pub(crate) use solution::{BatchSolution, evaluate_coefficients};
pub(crate) use status::TaskStatus;

use super::parameters::ModelParameters;
use crate::assembly::{BatchAssembler, BatchSystem};
use crate::backend::{GraphCache, from_matrix, map_batches, matmul};
use crate::error::Result;
use crate::nonlinear::{Damping, NewtonOptions};
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// A network's features, tabulated at the collocation points on a device.
pub(crate) struct OutputLayerSolver {
    pub assembler: Arc<BatchAssembler>,
    pub parameters: Arc<ModelParameters>,
    options: OutputLayerOptions,
    /// The mixed features' derivatives at all points, shared by all tasks, steps and slabs.
    table: Tensor,
    mixing: Option<Tensor>,
    /// The weight of each point's rows.
    row_weights: Tensor,
    graphs: GraphCache,
}

impl OutputLayerSolver {
    pub fn new(assembler: Arc<BatchAssembler>, parameters: Arc<ModelParameters>) -> Result<Self> {
        let network = &parameters.network;
        let device = &assembler.device;
        let points = assembler.collocation.reference_points();
        let mut table = network.tabulate(&network.encoding.encode(&points, &assembler.jet, DType::F64, device)?)?;
        let mixing =
            parameters.mixing.as_ref().map(|mixing| from_matrix(mixing.as_ref(), DType::F64, device)).transpose()?;
        if let Some(mixing) = &mixing {
            table = matmul(mixing, &table)?;
        }
        Ok(Self {
            row_weights: parameters.row_weights.upload_per_point(&assembler)?,
            assembler,
            parameters,
            options: OutputLayerOptions::default(),
            table,
            mixing,
            graphs: GraphCache::default(),
        })
    }

    /// Solves `tasks` in batches that suit the device, and passes each batch to `postprocess`, which needs
    /// `extra_bytes_per_task` of device memory.
    pub fn solve_batches<R: Send>(
        &self,
        tasks: &[Task],
        extra_bytes_per_task: usize,
        postprocess: impl Fn(&[Task], BatchSolution) -> Result<R> + Sync + Send,
    ) -> Result<Vec<R>> {
        let bytes_per_task = extra_bytes_per_task + self.assembler.bytes_per_task(self.feature_count());
        let tasks_per_thread =
            tasks.len().div_ceil(rayon::current_num_threads()).clamp(1, self.options.max_tasks_per_thread);
        // From a worker thread, the many small parallel sections start without waking the pool each time.
        rayon::scope(|_| {
            map_batches(&self.assembler.device, tasks, [bytes_per_task, tasks_per_thread], |batch| {
                postprocess(batch, self.solve(batch, tasks.len() == 1)?)
            })
        })
    }

    /// Each task's fields, and its number of Newton steps.
    pub fn solve_to_functions(&self, tasks: &[Task]) -> Result<Vec<(DiscreteFunction, usize)>> {
        let batches = self.solve_batches(tasks, 0, |batch, solution| {
            solution.to_functions(&self.parameters.network, &self.parameters.scales, batch)
        })?;
        Ok(batches.into_iter().flatten().collect())
    }

    /// Solves one batch. With `uses_all_threads`, the factorization of a single task is parallel.
    pub fn solve(&self, tasks: &[Task], uses_all_threads: bool) -> Result<BatchSolution> {
        for task in tasks {
            self.assembler.collocation.check_task(task)?;
        }
        let guess = self.assembler.problem.program().settings.first_guess.unwrap_or(FirstGuess::Nearest);
        let slab_options = self.create_slab_options(guess);
        let mut solution = BatchSolution::new(tasks.len());
        let mut previous_slab: Option<Iterate> = None;
        for slab_index in 0..self.parameters.slab_count {
            let previous_jets = previous_slab.as_ref().map(|iterate| &iterate.jets);
            let system = BatchSystem::new(&self.assembler, tasks, &vec![slab_index; tasks.len()], previous_jets)?;
            let problem = LeastSquaresProblem {
                system: &system,
                table: &self.table,
                row_weights: &self.row_weights,
                uses_all_threads,
                options: &self.options,
            };
            let initial_guess = match guess {
                FirstGuess::Nearest => self.select_warm_start(&problem, tasks, slab_index, previous_slab.as_ref())?,
                _ => self.create_cold_start(&problem, guess, &slab_options)?,
            };
            let slab = solve_slab(problem, initial_guess, &slab_options, &self.graphs)?;
            self.record_outcomes(&mut solution, tasks, slab_index, &slab);
            solution.coefficients.push(self.unmix_coefficients(&slab.iterate.coefficients)?);
            previous_slab = Some(slab.iterate);
        }
        Ok(solution)
    }

    /// Adds one slab's counts and failures to `solution`.
    fn record_outcomes(&self, solution: &mut BatchSolution, tasks: &[Task], slab_index: usize, slab: &SlabSolution) {
        solution.factorization_count += slab.factorization_count;
        for (task_index, result) in slab.results.iter().enumerate() {
            solution.step_counts[task_index] += result.step_count;
            let is_residual_finite = slab.non_finite_weights[task_index] <= self.options.max_non_finite_weight;
            let status = TaskStatus::for_slab(slab_index, result, is_residual_finite);
            if status != TaskStatus::Solved && solution.statuses[task_index] == TaskStatus::Solved {
                tracing::debug!(params = tasks[task_index].format_params(), ?status, "the model's solve failed");
                solution.statuses[task_index] = status;
            }
        }
    }

    fn create_slab_options(&self, guess: FirstGuess) -> SlabOptions {
        let program = self.assembler.problem.program();
        let stopping_rule = &self.parameters.newton;
        let starts_in_basis = guess == FirstGuess::Nearest;
        let damping = if program.settings.rows == Some(Linearisation::Picard) {
            Damping::None
        } else if starts_in_basis {
            Damping::LineSearch
        } else {
            Damping::LineSearchAfterFirstStep
        };
        let max_iterations = program.settings.newton_steps.unwrap_or(self.options.default_max_iterations);
        let is_linear = program.constraints.iter().all(Constraint::is_linear);
        // With a limit of one step, that step solves a linear problem and nothing can refine it.
        let refines = stopping_rule.refines_linear_solves && max_iterations > 1;
        let is_factorization_costly = self.assembler.step_flop_count(self.feature_count())
            > self.options.min_reuse_flops_per_entry * self.table.elem_count() as f64;
        SlabOptions {
            newton: NewtonOptions {
                max_iterations,
                min_step_length: self.options.min_step_length,
                damping,
                stops_after_full_step: is_linear && !refines,
                acceptable_error: stopping_rule.acceptable_error(),
                ridge: self.parameters.row_weights.ridge,
                ridge_growth: Some(self.options.ridge_growth),
            },
            tolerance: stopping_rule.tolerance,
            starts_in_basis,
            // A stated `newton_steps` counts exact steps, and steps by conjugate gradients are inexact.
            reuses_factorization: program.settings.newton_steps.is_none() && starts_in_basis && is_factorization_costly,
        }
    }

    fn feature_count(&self) -> usize {
        self.table.dims()[1]
    }

    /// Converts coefficients of the mixed features to `[tasks, components, features]` of the network's features.
    fn unmix_coefficients(&self, coefficients: &Tensor) -> candle_core::Result<Tensor> {
        let by_component = coefficients.reshape(((), self.parameters.scales.len(), self.feature_count()))?;
        match &self.mixing {
            Some(mixing) => matmul(&by_component, mixing),
            None => Ok(by_component),
        }
    }
}
