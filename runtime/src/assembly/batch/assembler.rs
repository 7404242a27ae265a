//! The part of batch assembly that all tasks share: a model's points and its constraints' kernels, on one device.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use raphson_dsl::{Linearisation, MultiIndex, jets};

use super::collocation::{Collocation, ConstraintGroup, ConstraintRole};
use super::kernels::ConstraintKernels;
use crate::assembly::scaling::RowScalingOptions;
use crate::backend::{BatchedJacobian, Kernel, upload};
use crate::problem::Problem;

pub(crate) struct BatchAssembler {
    pub problem: Problem,
    pub collocation: Arc<Collocation>,
    /// The scale of each component.
    pub scales: Vec<f64>,
    pub device: Device,
    /// The derivatives in each component's channels, sorted.
    pub jet: Vec<MultiIndex>,
    /// One per group of `collocation`, so the equations come first.
    pub constraints: Vec<ConstraintKernels>,
    /// `[1, derivatives, points]`: the row scaling's gain of each derivative, in reference coordinates.
    pub derivative_gains: Tensor,
}

impl BatchAssembler {
    pub fn new(
        problem: &Problem,
        collocation: Arc<Collocation>,
        scales: &[f64],
        device: &Device,
    ) -> crate::error::Result<Self> {
        let jet = jets::closure(&collocation.orders);
        let point_count = collocation.points.len();
        let row_scaling = RowScalingOptions::default();

        let kernels = if problem.program().settings.rows == Some(Linearisation::Picard) {
            problem.recompile()?.picard_tapes().iter().map(Kernel::interpreted).collect()
        } else {
            problem.kernels().to_vec()
        };
        let build_kernels = |group: &ConstraintGroup| {
            let kernel = kernels[group.constraint].clone();
            ConstraintKernels::new(problem.program(), group, kernel, &jet, point_count, row_scaling)
        };
        let constraints = collocation.groups.iter().map(build_kernels).collect();

        let mut gains = Vec::with_capacity(jet.len() * point_count);
        for &orders in &jet {
            for cell_size in &collocation.cell_sizes {
                // A slab has width 2 in reference coordinates.
                let lengths = cell_size.map(|fraction| 2.0 * fraction);
                gains.push(row_scaling.compute_derivative_gain(orders, &lengths));
            }
        }
        Ok(Self {
            derivative_gains: upload(gains, [1, jet.len(), point_count], DType::F64, device)?,
            constraints,
            problem: problem.clone(),
            scales: scales.to_vec(),
            device: device.clone(),
            collocation,
            jet,
        })
    }

    /// `[tasks, channels, points]`.
    pub fn jet_shape(&self, task_count: usize) -> [usize; 3] {
        [task_count, self.scales.len() * self.jet.len(), self.collocation.points.len()]
    }

    /// Uploads `values` that are the same at every point, as `[task_count, channels, 1]`.
    pub fn upload_per_task(&self, task_count: usize, values: Vec<f64>) -> Result<Tensor> {
        let shape = [task_count, values.len() / task_count, 1];
        upload(values, shape, DType::F64, &self.device)
    }

    /// The floating-point operations of one Newton step's Gram matrix and Cholesky factorization.
    pub fn step_flop_count(&self, feature_count: usize) -> f64 {
        let mut flop_count = (self.scales.len() * feature_count).pow(3) / 3;
        for constraint in &self.constraints {
            for residual in 0..constraint.residual_count() {
                let components = (0..self.scales.len()).filter(|&component| constraint.depends_on(residual, component));
                flop_count += constraint.group.point_count * (components.count() * feature_count).pow(2);
            }
        }
        flop_count as f64
    }

    /// An estimate of the peak memory of one task's Newton step.
    pub fn bytes_per_task(&self, feature_count: usize) -> usize {
        const GRAM_MATRIX_COPIES: usize = 3;
        const JET_COPIES: usize = 20;
        let [_, channel_count, point_count] = self.jet_shape(1);
        let row_count = self.constraints[0].residual_count() * point_count;
        let column_count = self.scales.len() * feature_count;
        let matrix_entry_count = column_count * (row_count + GRAM_MATRIX_COPIES * column_count);
        size_of::<f64>() * (matrix_entry_count + JET_COPIES * channel_count * point_count)
    }

    /// The constraint that joins a slab to the previous one, if there are several slabs.
    pub(super) fn find_slab_join(&self) -> Option<&ConstraintKernels> {
        self.constraints.iter().find(|constraint| constraint.group.role == ConstraintRole::SlabJoin)
    }

    /// The linear system of a feature `table` and each constraint's result of [`ConstraintKernels::linearize`].
    pub fn jacobian<'a>(&'a self, table: &'a Tensor, linearized: &'a [Tensor]) -> BatchedJacobian<'a> {
        BatchedJacobian {
            table,
            component_count: self.scales.len(),
            blocks: self.constraints.iter().map(|constraint| &constraint.pattern).zip(linearized).collect(),
        }
    }
}
