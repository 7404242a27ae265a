//! The initial guess of Newton's method in a time slab.

use candle_core::{DType, Result, Tensor};
use rand::RngExt;
use rand_distr::StandardNormal;
use raphson_dsl::{FirstGuess, with_coordinate};

use super::OutputLayerSolver;
use super::least_squares::{Iterate, LeastSquaresProblem};
use super::newton::{SlabOptions, solve_slab};
use crate::assembly::BatchSystem;
use crate::backend::{GraphCache, download, map, upload};
use crate::problem::{Task, sort_by_distance};
use crate::random::RandomStream;

impl OutputLayerSolver {
    /// Of the nearest training tasks' solutions, the previous slab's solution and zero, the one with the least residual.
    pub(super) fn select_warm_start(
        &self,
        problem: &LeastSquaresProblem,
        tasks: &[Task],
        slab_index: usize,
        previous_slab: Option<&Iterate>,
    ) -> Result<Iterate> {
        let parameters = &self.parameters;
        let has_inputs = tasks[0].inputs.iter().any(Option::is_some);
        let mut candidates = Vec::new();
        if parameters.warm_start_coefficients.first().is_some_and(|slabs| slab_index < slabs.len()) {
            let neighbours: Vec<_> =
                tasks.iter().map(|task| sort_by_distance(&parameters.warm_start_params, &task.params)).collect();
            let neighbour_count = if has_inputs { self.options.warm_start_candidate_count } else { 1 };
            for rank in 0..neighbour_count.min(parameters.warm_start_params.len()) {
                let coefficients = neighbours.iter().flat_map(|indices| {
                    parameters.normalize_coefficients(&parameters.warm_start_coefficients[indices[rank]][slab_index])
                });
                candidates.push(self.upload_iterate(problem.system, coefficients.collect())?);
            }
        }
        candidates.extend(previous_slab.cloned());
        if candidates.is_empty() || has_inputs && slab_index == 0 {
            candidates.push(self.create_zero_iterate(problem.system)?);
        }
        select_least_residual(problem, &candidates)
    }

    /// The initial guesses that the Newton-PINet paper compares. Their jets need not be those of any coefficients.
    pub(super) fn create_cold_start(
        &self,
        problem: &LeastSquaresProblem,
        guess: FirstGuess,
        options: &SlabOptions,
    ) -> Result<Iterate> {
        let assembler = &self.assembler;
        let zero = self.create_zero_iterate(problem.system)?;
        let shape @ [_, _, point_count] = assembler.jet_shape(problem.system.task_count());
        let mut jets = vec![0.0; shape.iter().product()];
        let components = jets.chunks_mut(assembler.jet.len() * point_count).zip(assembler.scales.iter().cycle());
        match (guess, assembler.problem.program().time) {
            (FirstGuess::One, _) => {
                for (jet, scale) in components {
                    jet[..point_count].fill(scale.recip());
                }
            }
            (FirstGuess::Random, _) => {
                let mut rng = RandomStream::Points.create_rng(0);
                for (jet, scale) in components {
                    jet[..point_count].fill_with(|| rng.sample::<f64, _>(StandardNormal) / scale);
                }
            }
            (FirstGuess::Start, Some(time_axis)) => {
                jets = self.extend_initial_data(problem, zero.clone(), time_axis, options)?;
            }
            _ => {}
        }
        Ok(Iterate { jets: upload(jets, shape, DType::F64, &assembler.device)?, ..zero })
    }

    /// The jets of fields that equal the initial data at all times.
    fn extend_initial_data(
        &self,
        problem: &LeastSquaresProblem,
        zero: Iterate,
        time_axis: usize,
        options: &SlabOptions,
    ) -> Result<Vec<f64>> {
        // The initial conditions may have any form. One step from zero finds fields that satisfy them.
        let mut one_step = *options;
        one_step.newton.max_iterations = 1;
        let fitted = solve_slab(*problem, zero, &one_step, &GraphCache::default())?.iterate;

        let assembler = &self.assembler;
        let initial_time = if assembler.problem.program().backwards { 1.0 } else { -1.0 };
        let mut points = assembler.collocation.reference_points();
        for point in &mut points {
            *point = with_coordinate(*point, time_axis, initial_time);
        }
        let network = &self.parameters.network;
        let encoded = network.encoding.encode(&points, &assembler.jet, DType::F64, &assembler.device)?;
        let coefficients = self.unmix_coefficients(&fitted.coefficients)?;
        let mut jets = download(&problem.system.jets(&network.tabulate(&encoded)?, &coefficients)?)?;
        for (values, orders) in jets.chunks_mut(points.len()).zip(assembler.jet.iter().cycle()) {
            if orders.0[time_axis] > 0 {
                values.fill(0.0);
            }
        }
        Ok(jets)
    }

    fn upload_iterate(&self, system: &BatchSystem, coefficients: Vec<f64>) -> Result<Iterate> {
        let shape = [system.task_count(), 1, self.parameters.column_count()];
        let coefficients = upload(coefficients, shape, DType::F64, &self.assembler.device)?;
        Ok(Iterate { jets: system.jets(&self.table, &coefficients)?, coefficients })
    }

    fn create_zero_iterate(&self, system: &BatchSystem) -> Result<Iterate> {
        self.upload_iterate(system, vec![0.0; system.task_count() * self.parameters.column_count()])
    }
}

/// For each task, the candidate with the least residual. All are measured with the row scales of the first.
fn select_least_residual(problem: &LeastSquaresProblem, candidates: &[Iterate]) -> Result<Iterate> {
    let (first, others) = candidates.split_first().expect("there is at least one candidate");
    let mut best = first.clone();
    if others.is_empty() {
        return Ok(best);
    }
    let task_count = problem.system.task_count();
    let scaled_rows = problem.scale_rows(first)?;
    let mut min_residuals = vec![f64::INFINITY; task_count];
    for candidate in others {
        let metrics = problem.download_metrics(&problem.compute_metrics(first, candidate, &scaled_rows)?)?;
        let mut is_better = Vec::new();
        for (metrics, min_residual) in metrics.iter().zip(&mut min_residuals) {
            let residual = metrics.trial.squared_residual_norm;
            is_better.push(f64::from(residual < metrics.current.squared_residual_norm.min(*min_residual)));
            *min_residual = min_residual.min(residual);
        }
        let is_better = problem.system.assembler.upload_per_task(task_count, is_better)?;
        best = Iterate {
            coefficients: select_per_task(&is_better, &candidate.coefficients, &best.coefficients)?,
            jets: select_per_task(&is_better, &candidate.jets, &best.jets)?,
        };
    }
    Ok(best)
}

/// For each task, `if_true` where `condition` is nonzero, and otherwise `if_false`.
pub(crate) fn select_per_task(condition: &Tensor, if_true: &Tensor, if_false: &Tensor) -> Result<Tensor> {
    map([if_true, if_false, condition], |[if_true, if_false, condition]| {
        if_true.iter().zip(if_false).map(|(&if_true, &if_false)| condition[0].select(if_true, if_false)).collect()
    })
}
