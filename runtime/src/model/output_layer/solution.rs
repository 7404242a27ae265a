//! The solved output layers of a batch of tasks.

use std::sync::Arc;

use candle_core::Tensor;
use raphson_dsl::Domain;

use super::status::TaskStatus;
use crate::assembly::slab_bounding_box;
use crate::backend::{download, matmul};
use crate::error::Result;
use crate::mesh::Mesh;
use crate::model::parameters::denormalize_coefficients;
use crate::nn::Network;
use crate::problem::Task;
use crate::space::{Basis, DiscreteFunction, DofLayout, TimeSlab};

/// The output layers of a batch.
pub(crate) struct BatchSolution {
    /// For each time slab, `[tasks, components, features]`, in units of each component's scale.
    pub coefficients: Vec<Tensor>,
    /// For each task, the accepted Newton steps of all slabs.
    pub step_counts: Vec<usize>,
    /// One per task. A task that failed still has coefficients: its last iterate.
    pub statuses: Vec<TaskStatus>,
    /// The factorizations of the normal equations, summed over tasks and slabs.
    pub factorization_count: usize,
}

impl BatchSolution {
    /// A solution with no slabs yet.
    pub(in crate::model) fn new(task_count: usize) -> Self {
        Self {
            coefficients: Vec::new(),
            step_counts: vec![0; task_count],
            statuses: vec![TaskStatus::Solved; task_count],
            factorization_count: 0,
        }
    }

    pub(in crate::model) fn task_count(&self) -> usize {
        self.step_counts.len()
    }

    /// Each task's fields, and its number of Newton steps.
    pub fn to_functions(
        &self,
        network: &Network,
        scales: &[f64],
        tasks: &[Task],
    ) -> Result<Vec<(DiscreteFunction, usize)>> {
        let basis = Arc::new(network.clone());
        let mut by_slab = Vec::new();
        for coefficients in &self.coefficients {
            by_slab.push(denormalize_coefficients(&download(coefficients)?, scales, network.len()));
        }
        let mut functions = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            let coefficients = by_slab.iter().map(|by_task| by_task[index].clone()).collect();
            functions.push((build_function(&task.domain()?, &basis, coefficients), self.step_counts[index]));
        }
        Ok(functions)
    }

    /// One slab's values on a table of the features: `[tasks, components, points]`.
    pub fn evaluate_slab(&self, slab_index: usize, table: &Tensor) -> candle_core::Result<Tensor> {
        evaluate_coefficients(&self.coefficients[slab_index], self.task_count(), table)
    }
}

/// The values of contiguous `coefficients` on a table of the features: `[tasks, components, points]`.
pub(crate) fn evaluate_coefficients(
    coefficients: &Tensor,
    task_count: usize,
    table: &Tensor,
) -> candle_core::Result<Tensor> {
    let (_, feature_count, point_count) = table.dims3()?;
    matmul(&coefficients.reshape((1, (), feature_count))?, table)?.reshape((task_count, (), point_count))
}

/// The function of a network with one output layer per slab. `by_slab` is in the order of solving.
fn build_function(domain: &Domain, basis: &Arc<Network>, by_slab: Vec<Vec<f64>>) -> DiscreteFunction {
    let slab_count = by_slab.len();
    let component_count = domain.program.components.len();
    let layout = DofLayout {
        patch_count: 1,
        component_count,
        function_count: basis.len(),
        unknown_count: 0,
        integral_count: 0,
        integral_function_count: 1,
        slab_count: 1,
    };
    let mut slabs = Vec::new();
    for (slab_index, coefficients) in by_slab.into_iter().enumerate() {
        let mesh = Arc::new(Mesh::single(slab_bounding_box(domain, slab_index, slab_count)));
        slabs.push(TimeSlab { mesh, basis: basis.clone(), layout, coefficients });
    }
    if domain.program.backwards {
        slabs.reverse();
    }
    DiscreteFunction { component_count, time: domain.program.time, slabs }
}
