//! The true solutions that a reduced model learns from, computed on all threads and ranks and kept in the checkpoint.

use std::collections::BTreeMap;

use raphson_dsl::{Point, Program, Support};
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::outputs::OutputSample;
use crate::comm::Communicator;
use crate::error::Result;
use crate::mesh::{Cell, QuadraturePoints, QuadratureRule};
use crate::model::count_channels;
use crate::monitor::NO_PROGRESS;
use crate::problem::Task;
use crate::solver::{SolveOptions, solve_task, solve_with};
use crate::space::{Basis, DiscreteFunction, LegendreBasis, SerializedFunction};
use crate::train::checkpoint::Checkpoint;
use crate::train::reference::ReferenceSolution;

/// The Gauss nodes along each axis of a patch with which the volume of space is measured.
const VOLUME_NODE_COUNT: usize = 12;

pub(super) struct Snapshot {
    pub task: Task,
    /// The task's geometry vector.
    pub geometry: Vec<f64>,
    pub solution: ReferenceSolution,
    /// The volume of space, if the problem has an integral.
    volume: f64,
}

impl Snapshot {
    pub fn new(task: Task, geometry: Vec<f64>, solution: ReferenceSolution) -> Self {
        let mut volume = 0.0;
        if let (ReferenceSolution::Solved { function, .. }, Ok(domain)) = (&solution, task.domain())
            && domain.program.integral_count() > 0
        {
            // The first slab's patches tile space over one interval of time.
            let cells = &function.slabs[0].mesh.cells;
            let duration = |cell: &Cell| domain.program.time.map_or(1.0, |time| cell.width(time));
            let measure = |cell: &Cell| {
                let fraction: f64 =
                    QuadraturePoints::in_domain(&domain, cell, &QuadratureRule::gauss(VOLUME_NODE_COUNT))
                        .weights
                        .iter()
                        .sum();
                fraction * cell.free_axes().map(|axis| cell.width(axis)).product::<f64>()
            };
            let first_patches = function.slabs[0].mesh.slabs(domain.program).into_iter();
            volume = cells.iter().map(measure).sum::<f64>()
                / first_patches.map(|patch| duration(&cells[patch])).sum::<f64>();
        }
        Self { task, geometry, solution, volume }
    }

    /// `[points, channels]` at physical `points`, with the unknowns and integrals in the order of `program`.
    pub fn evaluate_channels(&self, program: &Program, points: &[Point]) -> Vec<f64> {
        let fields = self.solution.evaluate(points);
        let component_count = program.components.len();
        let ReferenceSolution::Solved { function, .. } = &self.solution else { return fields };
        if count_channels(program) == component_count {
            return fields;
        }
        let own_program = self.task.program();
        let mut columns = Vec::new();
        for unknown in &program.unknowns {
            let index = own_program.unknowns.iter().position(|other| other.name == unknown.name).unwrap_or_default();
            let slab = &function.slabs[0];
            columns.push(vec![slab.coefficients[slab.layout.unknown_offset(index)]; points.len()]);
        }
        let own_spans = list_integral_spans(own_program);
        let spans = list_integral_spans(program);
        for (index, span) in spans.iter().enumerate() {
            // Each call of a `fn` with an integral has the same span.
            let repeat_count = spans[..index].iter().filter(|&other| other == span).count();
            let own_index =
                (0..own_spans.len()).filter(|&other| own_spans[other] == *span).nth(repeat_count).unwrap_or(index);
            columns.push(
                points
                    .iter()
                    .map(|&point| self.volume * evaluate_mean(function, own_program, own_index, point))
                    .collect(),
            );
        }
        let rows = fields.chunks(component_count).enumerate();
        rows.flat_map(|(row, values)| values.iter().copied().chain(columns.iter().map(move |column| column[row])))
            .collect()
    }
}

fn list_integral_spans(program: &Program) -> Vec<raphson_dsl::Span> {
    let integrands =
        program.constraints.iter().filter(|constraint| matches!(constraint.support, Support::Integrand(_)));
    integrands.map(|constraint| constraint.residuals[0]).collect()
}

/// The mean over space of one integrand, at the time of `point`.
fn evaluate_mean(function: &DiscreteFunction, program: &Program, integral: usize, point: Point) -> f64 {
    let slab_index = function.time.and_then(|time| function.find_slab(time, point[time]));
    let slab = &function.slabs[slab_index.unwrap_or(0)];
    let bounding_box = slab.mesh.bounding_boxes[slab.mesh.locate(point)];
    let has_started =
        |&patch: &usize| program.time.is_none_or(|time| slab.mesh.cells[patch].low[time] <= bounding_box.low[time]);
    let interval = slab.mesh.slabs(program).partition_point(has_started).saturating_sub(1);
    let basis = LegendreBasis::new(program.time, slab.layout.integral_function_count - 1);
    let coefficients = &slab.coefficients[slab.layout.integral_offset(integral, interval)..][..basis.len()];
    basis.evaluate_combinations(&[bounding_box.to_reference(point)], Default::default(), coefficients)[0]
}

/// The params of some solved tasks, each with its result.
type Cache<T> = Vec<(Vec<f64>, T)>;

/// A solution and its error estimate, or the reason why there is none.
type StoredSolution = std::result::Result<(SerializedFunction, f64), String>;

/// The full solves so far, as a checkpoint holds them.
#[derive(Default, Serialize, Deserialize)]
struct StoredSolves {
    /// By the bits of the tolerance.
    fields: BTreeMap<u64, Cache<StoredSolution>>,
    /// The outputs and gradients, and their error estimate.
    outputs: Cache<Option<(Vec<f64>, f64)>>,
}

/// Returns the result of each task. Those that `cache` lacks are solved on all threads and ranks, and added to it.
fn solve_cached<T: Clone + Send + Serialize + DeserializeOwned>(
    cache: &mut Cache<T>,
    tasks: &[Vec<f64>],
    communicator: Communicator,
    solve: impl Fn(&[f64]) -> T + Sync,
) -> Result<Vec<T>> {
    let mut missing = Vec::new();
    for params in tasks {
        if !missing.contains(&params) && cache.iter().all(|(solved, _)| solved != params) {
            missing.push(params);
        }
    }
    let local_tasks = missing[communicator.local_range(missing.len())].par_iter().with_max_len(1);
    cache.extend(communicator.concatenate(local_tasks.map(|params| (params.to_vec(), solve(params))).collect())?);
    let find_result = |params| cache.iter().find(|(solved, _)| solved == params).map(|(_, result)| result.clone());
    Ok(tasks.iter().filter_map(find_result).collect())
}

/// Computes each task's solution once.
pub(super) struct SnapshotSolver<'a> {
    base: &'a Task,
    max_error_estimate: f64,
    communicator: Communicator<'a>,
    checkpoint: Checkpoint<'a>,
    solves: StoredSolves,
}

impl<'a> SnapshotSolver<'a> {
    /// Solutions are used if their estimate is at most `max_error_estimate`.
    pub fn new(
        base: &'a Task,
        max_error_estimate: f64,
        communicator: Communicator<'a>,
        checkpoint: Checkpoint<'a>,
    ) -> Result<Self> {
        let solves = communicator.broadcast_from_root(|| Ok(checkpoint.load()?.unwrap_or_default()))?;
        Ok(Self { base, max_error_estimate, communicator, checkpoint, solves })
    }

    pub fn solve_count(&self) -> usize {
        self.solves.fields.values().map(Vec::len).sum::<usize>() + self.solves.outputs.len()
    }

    pub fn save_checkpoint(&mut self) -> Result<()> {
        self.checkpoint.save(&self.solves)
    }

    /// Returns each task's solution, which aims at `tol`, or the reason why it has none.
    pub fn solve_tasks(
        &mut self,
        tasks: &[Vec<f64>],
        tol: f64,
    ) -> Result<Vec<std::result::Result<ReferenceSolution, String>>> {
        let program = self.base.program();
        let has_closed_form = program.settings.labels.is_none()
            && count_channels(program) == program.components.len()
            && program.components.iter().all(|component| component.exact.is_some());
        if has_closed_form {
            return tasks
                .iter()
                .map(|params| ReferenceSolution::compute(&self.base.with_params(params), None).map(Ok))
                .collect();
        }
        let results =
            solve_cached(self.solves.fields.entry(tol.to_bits()).or_default(), tasks, self.communicator, |params| {
                let task = self.base.with_params(params);
                let result = match solve_task(&task, tol, None, NO_PROGRESS) {
                    Ok(solution) if solution.error_estimate <= self.max_error_estimate => {
                        Ok((solution.function.into(), solution.error_estimate))
                    }
                    Ok(solution) => Err(solution.shortfall.unwrap_or_default()),
                    Err(error) => Err(error.to_string()),
                };
                result.map_err(|reason| format!("with {}: {reason}", task.format_params()))
            })?;
        self.save_if_due()?;
        let to_solution = |(function, error_estimate): (SerializedFunction, f64)| ReferenceSolution::Solved {
            function: function.into(),
            error_estimate,
        };
        Ok(results.into_iter().map(|result| result.map(to_solution)).collect())
    }

    /// The outputs and gradients of those `tasks` for which a solve reaches `tol`.
    pub fn solve_outputs(&mut self, tasks: &[Vec<f64>], tol: f64) -> Result<Vec<OutputSample>> {
        let results = solve_cached(&mut self.solves.outputs, tasks, self.communicator, |params| {
            let options = SolveOptions { tol: Some(tol), gradient: !params.is_empty(), ..SolveOptions::default() };
            let solution = solve_with(&self.base.with_params(params), options).ok()?;
            Some(([solution.output_values(), solution.gradients()].concat(), solution.error_estimate))
        })?;
        self.save_if_due()?;
        let to_sample = |(params, result): (&Vec<f64>, Option<_>)| {
            result.map(|(entries, error_estimate)| OutputSample { params: params.clone(), entries, error_estimate })
        };
        Ok(tasks.iter().zip(results).filter_map(to_sample).collect())
    }

    fn save_if_due(&mut self) -> Result<()> {
        if self.checkpoint.is_due() { self.save_checkpoint() } else { Ok(()) }
    }
}
