//! A network with its features tabulated at fixed points.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Tensor};
use raphson_dsl::{MultiIndex, Point};
use rayon::prelude::*;

use super::output_layer::{BatchSolution, TaskStatus};
use super::predictor::UncheckedValues;
use super::trained::NetworkModel;
use crate::assembly::locate_in_slab;
use crate::backend::{download, max_tile_size};
use crate::error::{Error, Result};
use crate::nn::{EncodedPoints, ForwardPass, Network};
use crate::nonlinear::NewtonStatus;
use crate::problem::Task;
use crate::space::Basis;

/// If each task has a separate network, the CPU evaluates it at this many points at a time, which fit its cache.
const CPU_TILE_POINT_COUNT: usize = 512;

pub(super) struct NetworkPredictor<'a> {
    model: &'a NetworkModel,
    point_count: usize,
    tiles: Vec<PointTile>,
}

/// Some of the points in one time slab.
struct PointTile {
    slab_index: usize,
    /// Each point's index among all points.
    point_indices: Vec<usize>,
    encoded: EncodedPoints,
    /// The features at the points, if all tasks share them.
    table: Option<Tensor>,
}

/// One task's result.
struct Prediction {
    values: Vec<f64>,
    status: TaskStatus,
    /// Whether all of `values` are finite.
    is_finite: bool,
}

impl<'a> NetworkPredictor<'a> {
    /// The coordinates of `reference_points` run from -1 to 1 across the domain's bounding box.
    pub(crate) fn new(model: &'a NetworkModel, reference_points: &[Point]) -> Result<Self> {
        let parameters = &model.parameters;
        let device = &model.device_model()?.assembler.device;
        let mut indices_by_slab = vec![Vec::new(); parameters.slab_count];
        let mut slab_points = Vec::new();
        for (index, &point) in reference_points.iter().enumerate() {
            let (slab_index, slab_point) = locate_in_slab(model.problem.program(), parameters.slab_count, point);
            indices_by_slab[slab_index].push(index);
            slab_points.push(slab_point);
        }
        let shares_features = parameters.adapter.is_none();
        let tile_size = if shares_features { usize::MAX } else { max_tile_size(device, CPU_TILE_POINT_COUNT) };
        let mut tiles = Vec::new();
        for (slab_index, indices) in indices_by_slab.iter().enumerate() {
            for point_indices in indices.chunks(tile_size) {
                let points: Vec<_> = point_indices.iter().map(|&index| slab_points[index]).collect();
                let encoded = parameters.network.encoding.encode(&points, &[MultiIndex::NONE], DType::F64, device)?;
                let table = shares_features.then(|| parameters.network.tabulate(&encoded)).transpose()?;
                tiles.push(PointTile { slab_index, point_indices: point_indices.to_vec(), encoded, table });
            }
        }
        Ok(Self { model, point_count: reference_points.len(), tiles })
    }

    /// Each task's fields at each point. The error is that of the first task that failed.
    pub fn predict_all(&self, tasks: &[Task]) -> Result<Vec<Vec<f64>>> {
        let predictions = self.predict_with_statuses(tasks, |_| ())?;
        for (task_index, (task, prediction)) in tasks.iter().zip(&predictions).enumerate() {
            self.check_prediction(task_index, task, prediction)?;
        }
        Ok(predictions.into_iter().map(|prediction| prediction.values).collect())
    }

    /// A task that failed gives its last iterate, so that it can be scored.
    pub fn predict_unchecked(&self, tasks: &[Task]) -> Result<UncheckedValues> {
        let step_count = AtomicUsize::new(0);
        let factorization_count = AtomicUsize::new(0);
        let predictions = self.predict_with_statuses(tasks, |solution| {
            step_count.fetch_add(solution.step_counts.iter().sum(), Ordering::Relaxed);
            factorization_count.fetch_add(solution.factorization_count, Ordering::Relaxed);
        })?;
        let step_flop_count = self.model.device_model()?.assembler.step_flop_count(self.model.parameters.network.len());
        Ok(UncheckedValues {
            values: predictions.into_iter().map(|prediction| prediction.values).collect(),
            newton_step_count: step_count.into_inner(),
            flop_count: factorization_count.into_inner() as f64 * step_flop_count,
        })
    }

    fn predict_with_statuses(
        &self,
        tasks: &[Task],
        observe: impl Fn(&BatchSolution) + Sync,
    ) -> Result<Vec<Prediction>> {
        let bytes_per_task = size_of::<f64>() * self.point_count * self.model.parameters.scales.len();
        self.model.solve_batches(tasks, bytes_per_task, |_, network, solution| {
            observe(&solution);
            let by_task = self.evaluate_solution(network, &solution)?.into_iter().zip(solution.statuses);
            let predictions = by_task.map(|(values, status)| {
                let is_finite = values.iter().all(|value| value.is_finite());
                Prediction { values, status, is_finite }
            });
            Ok(predictions.collect())
        })
    }

    /// Fails, with the cause and the repair, unless the task was solved and its values are finite.
    fn check_prediction(&self, task_index: usize, task: &Task, prediction: &Prediction) -> Result<()> {
        let parameters = &self.model.parameters;
        let describe_slab = |slab_index: usize| match parameters.slab_count {
            1 => String::new(),
            slab_count => format!(" in time slab {} of {slab_count}", slab_index + 1),
        };
        let cause = match prediction.status {
            TaskStatus::Solved if prediction.is_finite => return Ok(()),
            TaskStatus::Solved => "its values are not finite".to_owned(),
            TaskStatus::ResidualNotFinite { slab_index } => {
                format!("the residuals are not finite{}", describe_slab(slab_index))
            }
            TaskStatus::NewtonFailed { slab_index, status, remaining_error } => format!(
                "Newton's method {status}{}, with a remaining error of {remaining_error:.1e}, above the acceptable {:.1e}",
                describe_slab(slab_index),
                parameters.newton.acceptable_error()
            ),
        };
        let repair = match prediction.status {
            TaskStatus::NewtonFailed { status: NewtonStatus::MaxIterations, .. } => "Raise `newton_steps`",
            _ => "Check that the task has a solution",
        };
        let params = if task.params.is_empty() { String::new() } else { format!(" ({})", task.format_params()) };
        let range_warnings = self.model.describe_params_out_of_range(&task.params);
        Err(Error::Failed(format!(
            "the prediction for the task at index {task_index}{params} failed: {cause}. {range_warnings}{repair}, train on \
             tasks like this one, or call `Model::solve_with` with a `tol`, which falls back to an adaptive solve"
        )))
    }

    /// Each task's values in the user's units, point by point.
    fn evaluate_solution(&self, network: &Network, solution: &BatchSolution) -> Result<Vec<Vec<f64>>> {
        let scales = &self.model.parameters.scales;
        let layers = match self.model.parameters.adapter {
            Some(_) => network.upload(solution.coefficients[0].device())?,
            None => Vec::new(),
        };
        let evaluate_tile = |tile: &PointTile| {
            let table = match &tile.table {
                Some(table) => table.clone(),
                None => network.collect_features(&ForwardPass::run(network.activation, &layers, &tile.encoded)?)?,
            };
            download(&solution.evaluate_slab(tile.slab_index, &table)?)
        };
        let by_tile = self.tiles.par_iter().map(evaluate_tile).collect::<candle_core::Result<Vec<_>>>()?;

        let component_count = scales.len();
        let mut by_task = vec![vec![0.0; component_count * self.point_count]; solution.task_count()];
        for (tile, tile_values) in self.tiles.iter().zip(by_tile) {
            for (row, row_values) in tile_values.chunks(tile.point_indices.len()).enumerate() {
                let task_values = &mut by_task[row / component_count];
                let component = row % component_count;
                for (point_index, value) in tile.point_indices.iter().zip(row_values) {
                    task_values[point_index * component_count + component] = value * scales[component];
                }
            }
        }
        Ok(by_task)
    }
}
