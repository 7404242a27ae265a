//! A network's estimate of its own error, from its residual at held-out points. It needs no second solve.
//!
//! A residual alone does not bound an error. So it is used only for tasks like those on which its ratio to the error
//! was measured: within the trained ranges, with the same inputs, and with a residual of about the same size.

use raphson_dsl::quasi_random;
use serde::{Deserialize, Serialize};

use super::held_out::HeldOutResidual;
use super::output_layer::{BatchSolution, TaskStatus};
use super::trained::NetworkModel;
use crate::error::Result;
use crate::mesh::sample_domain;
use crate::metrics::FieldErrors;
use crate::nn::Network;
use crate::problem::Task;
use crate::space::DiscreteFunction;

/// A model file does not record these, and its calibration depends on them.
const POINT_SET: usize = 2000;
const VARIATION_POINT_COUNT: usize = 128;
/// The estimate is at least this fraction of the largest calibration error.
const FLOOR_FRACTION: f64 = 0.3;
/// A task whose indicator exceeds this multiple of the largest calibration indicator gets no estimate.
const MAX_EXTRAPOLATION: f64 = 3.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ResidualCalibration {
    /// The largest ratio of an error to its indicator.
    pub factor: f64,
    pub floor: f64,
    pub max_indicator: f64,
}

impl ResidualCalibration {
    /// From each calibration task's `[indicator, error]`. `None` unless all are finite.
    pub fn fit(samples: &[[f64; 2]]) -> Option<Self> {
        let floor = FLOOR_FRACTION * samples.iter().map(|&[_, error]| error).reduce(f64::max)?;
        let ratios = samples.iter().filter(|&&[_, error]| error >= floor).map(|[indicator, error]| error / indicator);
        let factor = ratios.fold(0.0, f64::max);
        let max_indicator = MAX_EXTRAPOLATION * samples.iter().map(|&[indicator, _]| indicator).fold(0.0, f64::max);
        let is_finite = samples.as_flattened().iter().chain([&factor]).all(|value| value.is_finite());
        is_finite.then_some(Self { factor, floor, max_indicator })
    }

    pub fn estimate_error(&self, indicator: f64) -> Option<f64> {
        (indicator <= self.max_indicator).then(|| self.floor.max(self.factor * indicator))
    }
}

impl NetworkModel {
    /// The tables of the held-out points, with the features if all tasks share them. They are built on first use.
    pub(super) fn get_held_out_residual(&self) -> Result<&(HeldOutResidual, Option<candle_core::Tensor>)> {
        let device_model = self.device_model()?;
        if let Some(tables) = device_model.held_out.get() {
            return Ok(tables);
        }
        let network = &self.parameters.network;
        let task =
            Task { params: self.parameters.warm_start_params[0].clone(), ..crate::problem::Pde::task(&self.problem) };
        let domain = raphson_dsl::Domain::new(task.program(), &task.params, &task)
            .map_err(|diagnostic| self.problem.render_diagnostics(&[diagnostic]))?;
        let residual = HeldOutResidual::new(&device_model.assembler, &domain, &network.encoding, POINT_SET)?;
        let table = self.parameters.adapter.is_none().then(|| network.tabulate(&residual.points)).transpose()?;
        Ok(device_model.held_out.get_or_init(|| (residual, table)))
    }

    /// Each task's residual norm over its variation. Infinite if its solve failed.
    pub(super) fn compute_indicators(
        &self,
        tasks: &[Task],
        network: &Network,
        solution: &BatchSolution,
        functions: &[(DiscreteFunction, usize)],
    ) -> Result<Vec<f64>> {
        let (residual, shared_table) = self.get_held_out_residual()?;
        let table = shared_table.clone().map_or_else(|| network.tabulate(&residual.points), Ok)?;
        let squared_norms = residual.compute_squared_norms(&table, tasks, solution)?;
        let mut indicators = Vec::new();
        for (index, (task, (function, _))) in tasks.iter().zip(functions).enumerate() {
            let domain = task.domain()?;
            let points: Vec<_> = sample_domain(&domain, (0..VARIATION_POINT_COUNT).map(quasi_random)).collect();
            let values = function.values(&points);
            // The rows are in units of the components' scales.
            let shifted: Vec<_> =
                values.iter().zip(self.parameters.scales.iter().cycle()).map(|(value, scale)| value + scale).collect();
            let scale_over_variation =
                FieldErrors::from_values(domain.program, &shifted, &values, |_| 1.0 / points.len() as f64)
                    .max_error_over_variation();
            let is_solved = matches!(solution.statuses[index], TaskStatus::Solved) && !points.is_empty();
            indicators.push(if is_solved { squared_norms[index].sqrt() * scale_over_variation } else { f64::INFINITY });
        }
        Ok(indicators)
    }
}
