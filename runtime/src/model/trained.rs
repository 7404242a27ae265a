//! A trained network, and its tables on a device.

use std::sync::{Arc, OnceLock};

use candle_core::Tensor;

use super::held_out::HeldOutResidual;
use super::hyper::{Adapter, solve_with_layers};
use super::method::Method;
use super::output_layer::{BatchSolution, OutputLayerSolver};
use super::parameters::ModelParameters;
use crate::assembly::{BatchAssembler, Collocation};
use crate::backend::{Device, map_batches};
use crate::error::Result;
use crate::nn::Network;
use crate::problem::{Problem, Task};

/// The device memory that is reserved for each task that has a separate network.
const TASK_NETWORK_BYTES: usize = 1 << 27;

/// A model whose basis is a network's features.
pub(crate) struct NetworkModel {
    pub(crate) problem: Problem,
    pub(crate) parameters: Arc<ModelParameters>,
    pub(crate) collocation: Arc<Collocation>,
    device: Device,
    pub(super) is_bare: bool,
    device_model: OnceLock<DeviceModel>,
}

/// A model's tables on its device.
pub(crate) struct DeviceModel {
    pub assembler: Arc<BatchAssembler>,
    /// `None` if each task has a separate network.
    shared_solver: Option<OutputLayerSolver>,
    pub(super) held_out: OnceLock<(HeldOutResidual, Option<Tensor>)>,
}

impl NetworkModel {
    pub(crate) fn new(problem: &Problem, parameters: ModelParameters, collocation: Arc<Collocation>) -> Self {
        Self {
            problem: problem.clone(),
            parameters: Arc::new(parameters),
            collocation,
            device: Device::Auto,
            is_bare: false,
            device_model: OnceLock::new(),
        }
    }

    /// The same model, solving on `device`. Fails if that device is unavailable.
    pub fn on(self, device: Device) -> Result<Self> {
        Ok(Self { device: device.resolve()?, device_model: OnceLock::new(), ..self })
    }

    /// The same model with no Newton steps after its network's prediction.
    pub fn into_bare(self) -> Self {
        Self { is_bare: true, ..self }
    }

    /// The method that trained the model.
    pub fn method(&self) -> Method {
        self.parameters.adapter.as_ref().map_or(Method::Newton, |adapter| adapter.method)
    }

    pub(crate) fn worst_validation_error(&self) -> f64 {
        match &self.parameters.adapter {
            Some(adapter) if self.is_bare => adapter.bare_error,
            _ => self.parameters.worst_validation_error,
        }
    }

    /// Builds the tables on first use, so that [`Self::on`] can choose the device first.
    pub(crate) fn device_model(&self) -> Result<&DeviceModel> {
        if let Some(device_model) = self.device_model.get() {
            return Ok(device_model);
        }
        let device = self.device.open()?;
        let assembler =
            Arc::new(BatchAssembler::new(&self.problem, self.collocation.clone(), &self.parameters.scales, &device)?);
        let shared_solver = match self.parameters.adapter {
            Some(_) => None,
            None => Some(OutputLayerSolver::new(assembler.clone(), self.parameters.clone())?),
        };
        Ok(self.device_model.get_or_init(|| DeviceModel { assembler, shared_solver, held_out: OnceLock::new() }))
    }

    /// Solves `tasks` in batches, and passes each batch with its network to `postprocess`, which returns one result per
    /// task and needs `extra_bytes_per_task` of device memory.
    pub(crate) fn solve_batches<R: Send>(
        &self,
        tasks: &[Task],
        extra_bytes_per_task: usize,
        postprocess: impl Fn(&[Task], &Network, BatchSolution) -> Result<Vec<R>> + Sync + Send,
    ) -> Result<Vec<R>> {
        let DeviceModel { assembler, shared_solver, .. } = self.device_model()?;
        let batches = if let Some(solver) = shared_solver {
            solver.solve_batches(tasks, extra_bytes_per_task, |batch, solution| {
                postprocess(batch, &self.parameters.network, solution)
            })?
        } else {
            let adapter = self.parameters.adapter.as_ref().expect("a model with no shared solver has an adapter");
            let solve_batch = |batch: &[Task]| self.solve_adapted_batch(adapter, assembler, batch, &postprocess);
            let bytes_per_task = extra_bytes_per_task + TASK_NETWORK_BYTES;
            rayon::scope(|_| map_batches(&assembler.device, tasks, [bytes_per_task, 1], solve_batch))?
        };
        Ok(batches.into_iter().flatten().collect())
    }

    /// Solves each task with the network that `adapter` gives it.
    fn solve_adapted_batch<R>(
        &self,
        adapter: &Adapter,
        assembler: &Arc<BatchAssembler>,
        tasks: &[Task],
        postprocess: impl Fn(&[Task], &Network, BatchSolution) -> Result<Vec<R>>,
    ) -> Result<Vec<R>> {
        let applies_correction = adapter.applies_newton_correction && !self.is_bare;
        let mut results = Vec::new();
        for (task, layers) in tasks.iter().zip(adapter.compute_task_layers(&self.parameters, assembler, tasks)?) {
            self.collocation.check_task(task)?;
            let (network, solution) =
                solve_with_layers(&self.parameters, assembler, task, layers, applies_correction, true)?;
            results.extend(postprocess(std::slice::from_ref(task), &network, solution)?);
        }
        Ok(results)
    }
}
