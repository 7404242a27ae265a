//! The data of a batch of tasks on the device.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use raphson_dsl::{Domain, MultiIndex, Point, PointWithNormal};

use super::assembler::BatchAssembler;
use super::collocation::{Collocation, ConstraintRole};
use super::slabs::slab_bounding_box;
use crate::backend::{compiles_kernels, map, matmul, sum_over_points, upload};
use crate::mesh::Cell;
use crate::problem::{PackedInputs, Task};

/// A batch of tasks, each in one time slab.
#[derive(Clone)]
pub(crate) struct BatchSystem {
    pub assembler: Arc<BatchAssembler>,
    pub(super) tasks: Arc<[Task]>,
    /// The CUDA source of the tasks' input functions. Empty where kernels are not compiled.
    pub input_source: Arc<str>,
    pub(super) tensors: TaskTensors,
}

#[derive(Clone)]
pub(super) struct TaskTensors {
    /// `[tasks, 1 + 2 × axes, points]`: each point's quadrature weight, coordinates and normal. The weight is zero
    /// where the point's constraint does not apply.
    pub geometry: Tensor,
    /// `[tasks, channels + params, 1]`: the factors that convert the jets to the user's units, then the params.
    pub constants: Tensor,
    /// The jets of the previous slab at the points of the slab join.
    pub previous_jets: Tensor,
    /// `[tasks, 1, length]`: the data of the input functions.
    pub inputs: Tensor,
}

/// The channel of [`TaskTensors::geometry`] that holds the coordinate along `axis`.
pub(super) fn coordinate_channel(axis: usize) -> usize {
    1 + axis
}

/// The channel of [`TaskTensors::geometry`] that holds the normal's component along `axis`.
pub(super) fn normal_channel(axis: usize, axis_count: usize) -> usize {
    1 + axis_count + axis
}

/// Writes one task's part of [`TaskTensors::geometry`].
fn write_geometry(collocation: &Collocation, domain: &Domain, slab: usize, slab_box: &Cell, geometry: &mut [f64]) {
    let axis_count = domain.program.axes.len();
    let point_count = collocation.points.len();
    let inactive_role = if slab == 0 { ConstraintRole::SlabJoin } else { ConstraintRole::InitialCondition };
    for group in &collocation.groups {
        let constraint = &domain.program.constraints[group.constraint];
        for index in group.point_indices() {
            let reference_node = collocation.points.nodes[index];
            let node = PointWithNormal { point: slab_box.to_physical(reference_node.point), ..reference_node };
            if group.role != inactive_role && domain.passes_filter(constraint, node) {
                geometry[index] = collocation.points.weights[index];
            }
            for axis in 0..axis_count {
                geometry[coordinate_channel(axis) * point_count + index] = node.point[axis];
                geometry[normal_channel(axis, axis_count) * point_count + index] = node.normal[axis];
            }
        }
    }
}

impl BatchSystem {
    /// `slabs` has one index per task. A slab after the first is joined to `previous_jets`, or to zero if that is
    /// `None`.
    pub fn new(
        assembler: &Arc<BatchAssembler>,
        tasks: &[Task],
        slabs: &[usize],
        previous_jets: Option<&Tensor>,
    ) -> crate::error::Result<Self> {
        let collocation = &assembler.collocation;
        let [task_count, channel_count, point_count] = assembler.jet_shape(tasks.len());
        let geometry_channel_count = 1 + 2 * assembler.problem.program().axes.len();
        let mut geometry = vec![0.0; task_count * geometry_channel_count * point_count];
        let mut constants = Vec::new();
        let task_geometries = geometry.chunks_mut(geometry_channel_count * point_count);
        for ((task, &slab), task_geometry) in tasks.iter().zip(slabs).zip(task_geometries) {
            let domain = task.domain()?;
            let slab_box = slab_bounding_box(&domain, slab, collocation.slab_count);
            for scale in &assembler.scales {
                constants.extend(assembler.jet.iter().map(|&orders| scale * slab_box.derivative_scale(orders)));
            }
            constants.extend(&task.params);
            write_geometry(collocation, &domain, slab, &slab_box, task_geometry);
        }

        let device = &assembler.device;
        let inputs = if compiles_kernels(device) && !tasks[0].inputs.is_empty() {
            PackedInputs::new(tasks)
        } else {
            PackedInputs { data: vec![0.0; task_count], ..PackedInputs::default() }
        };
        let input_shape = [task_count, 1, inputs.data.len() / task_count];
        let tensors = TaskTensors {
            geometry: upload(geometry, [task_count, geometry_channel_count, point_count], DType::F64, device)?,
            constants: assembler.upload_per_task(task_count, constants)?,
            previous_jets: match assembler.find_slab_join().zip(previous_jets) {
                Some((join, jets)) => map([&join.view(jets, 1)?], |[jets]| jets.to_vec())?,
                None => assembler.upload_per_task(1, vec![0.0; channel_count])?,
            },
            inputs: upload(inputs.data, input_shape, DType::F64, device)?,
        };
        Ok(Self { assembler: assembler.clone(), tasks: tasks.into(), input_source: inputs.code.into(), tensors })
    }

    /// Like [`BatchSystem::new`], but a later slab is joined to known values. `time_derivative(task_index, points,
    /// order)` gives every component's derivative at each reference point of that task's slab.
    pub fn with_known_history(
        assembler: &Arc<BatchAssembler>,
        tasks: &[Task],
        slabs: &[usize],
        time_derivative: impl Fn(usize, &[Point], u8) -> Vec<f64>,
    ) -> crate::error::Result<Self> {
        let mut system = Self::new(assembler, tasks, slabs, None)?;
        let Some(join) = assembler.find_slab_join() else { return Ok(system) };
        let Some(time) = assembler.problem.program().time else { return Ok(system) };
        let [task_count, channel_count, _] = assembler.jet_shape(tasks.len());
        let point_count = join.group.point_count;
        let points = &assembler.collocation.reference_points()[join.group.point_indices()];
        let mut jets = vec![0.0; task_count * channel_count * point_count];
        for (task_index, task_jets) in jets.chunks_mut(channel_count * point_count).enumerate() {
            if slabs[task_index] == 0 {
                continue;
            }
            for access in join.accesses.iter().filter(|access| access.view == 1) {
                let MultiIndex(orders) = assembler.jet[access.derivative];
                let derivatives = time_derivative(task_index, points, orders[time]);
                let values = derivatives.iter().skip(access.component).step_by(assembler.scales.len());
                for (target, value) in task_jets[access.channel * point_count..].iter_mut().zip(values) {
                    *target = value / assembler.scales[access.component];
                }
            }
        }
        let shape = [task_count, channel_count, point_count];
        system.tensors.previous_jets = upload(jets, shape, DType::F64, &assembler.device)?;
        Ok(system)
    }

    /// The batch of the tasks in `task_range`. It shares this batch's storage.
    pub fn narrow(&self, task_range: &Range<usize>) -> Result<Self> {
        let mut tensors = self.tensors();
        for tensor in &mut tensors {
            // Any other tensor is broadcast over the tasks.
            if tensor.dims()[0] == self.task_count() {
                *tensor = tensor.narrow(0, task_range.start, task_range.len())?;
            }
        }
        Ok(Self { tasks: self.tasks[task_range.clone()].into(), ..self.with_tensors(&tensors) })
    }

    /// All device data that differs between batches, which a captured graph takes as its inputs.
    pub fn tensors(&self) -> [Tensor; 4] {
        let TaskTensors { geometry, constants, previous_jets, inputs } = self.tensors.clone();
        [geometry, constants, previous_jets, inputs]
    }

    /// The same batch with other tensors, in the order of [`Self::tensors`].
    pub fn with_tensors(&self, tensors: &[Tensor]) -> Self {
        let [geometry, constants, previous_jets, inputs] = std::array::from_fn(|index| tensors[index].clone());
        Self { tensors: TaskTensors { geometry, constants, previous_jets, inputs }, ..self.clone() }
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// The jets of `coefficients`, `[tasks, 1, components × features]`, on a feature `table`.
    pub fn jets(&self, table: &Tensor, coefficients: &Tensor) -> Result<Tensor> {
        let by_component = coefficients.reshape((1, (), table.dims()[1]))?;
        matmul(&by_component, table)?.reshape(&self.assembler.jet_shape(self.task_count()))
    }

    /// Each task's sum of squared scaled residuals, and its gradient with respect to `jets`.
    ///
    /// `row_scales` has one tensor per constraint and is treated as constant. If it is empty, it is filled at `jets`.
    pub fn loss_and_gradient(
        &self,
        jets: &Tensor,
        row_weights: &Tensor,
        row_scales: &mut Vec<Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let mut point_losses = Vec::new();
        let mut gradients = Vec::new();
        for (index, constraint) in self.assembler.constraints.iter().enumerate() {
            let outputs = constraint.evaluate(self, jets)?;
            if index == row_scales.len() {
                row_scales.push(constraint.scale_rows(self, &outputs, row_weights)?);
            }
            point_losses.push(constraint.compute_point_losses(&outputs, &row_scales[index])?);
            gradients.extend(constraint.compute_loss_gradient(self, jets, &outputs, &row_scales[index])?);
        }
        let loss = sum_over_points(&Tensor::cat(&point_losses, 2)?)?;
        Ok((loss, Tensor::cat(&gradients, 2)?))
    }
}
