//! Evaluates a [`Map`], in parallel over tasks.

use candle_core::{CpuStorage, DType, Device, Result, Tensor, WithDType};
use raphson_dsl::{Inputs, NoInputs};
use rayon::prelude::*;

use super::{Column, Kernel, as_cpu_storage, dispatch_simd, lock_storage};
use crate::backend::map::{InputBinding, InputFunctions, Map, StridedOperand};

/// The smallest product of instruction count and point count that justifies a parallel job.
const MIN_OPERATIONS_PER_JOB: usize = 200_000;
/// The points that are converted between `f32` and `f64` at a time, so that they stay in cache.
const CONVERSION_CHUNK_POINTS: usize = 256;

/// One task's values of one input of the tape.
#[derive(Clone, Copy)]
enum InputValues<'a> {
    F64(Column<'a>),
    F32(&'a [f32]),
}

pub(in crate::backend) fn run_map(
    map: &Map,
    operands: &[StridedOperand],
    functions: Option<InputFunctions>,
    shape: [usize; 3],
) -> Result<Tensor> {
    let [_, _, point_count] = shape;
    let kernel = &map.kernel;
    let guards: Vec<_> = operands.iter().map(|operand| lock_storage(operand.tensor)).collect();
    let storages = guards.iter().map(as_cpu_storage).collect::<Result<Vec<_>>>()?;
    let bind_inputs = |task: usize| -> Vec<InputValues> {
        let bind_input = |&InputBinding { operand, channel }| {
            InputValues::new(&operands[operand], storages[operand], task, channel, point_count)
        };
        map.bindings.iter().map(bind_input).collect()
    };
    let task_functions = |task: usize| functions.map_or(&NoInputs as &dyn Inputs, |functions| functions.by_task[task]);
    let min_tasks_per_job = MIN_OPERATIONS_PER_JOB.div_ceil(point_count * kernel.tape.steps.len());
    if operands[0].tensor.dtype() == DType::F32 {
        return evaluate_tasks(shape, min_tasks_per_job, |task, outputs: &mut [f32], scratch| {
            evaluate_with_conversion(kernel, &bind_inputs(task), task_functions(task), outputs, scratch)
        });
    }
    evaluate_tasks(shape, min_tasks_per_job, |task, outputs: &mut [f64], scratch| {
        let inputs = bind_inputs(task);
        if inputs.iter().any(|input| matches!(input, InputValues::F32(_))) {
            return evaluate_with_conversion(kernel, &inputs, task_functions(task), outputs, scratch);
        }
        let columns: Vec<_> = inputs.iter().map(|input| input.to_column(0, &[])).collect();
        kernel.run_into(outputs, point_count, task_functions(task), &columns);
    })
}

/// Builds a tensor by calling `evaluate_task` with each task's index, its outputs and a reusable scratch buffer.
fn evaluate_tasks<T: WithDType>(
    shape: [usize; 3],
    min_tasks_per_job: usize,
    evaluate_task: impl Fn(usize, &mut [T], &mut Vec<f64>) + Sync,
) -> Result<Tensor> {
    let [task_count, channel_count, point_count] = shape;
    let mut outputs = vec![T::zero(); task_count * channel_count * point_count];
    outputs
        .par_chunks_mut(channel_count * point_count)
        .enumerate()
        .with_min_len(min_tasks_per_job)
        .for_each_init(Vec::new, |scratch, (task, task_outputs)| evaluate_task(task, task_outputs, scratch));
    Tensor::from_vec(outputs, &shape, &Device::Cpu)
}

impl<'a> InputValues<'a> {
    fn new(operand: &StridedOperand, storage: &'a CpuStorage, task: usize, channel: usize, point_count: usize) -> Self {
        let start =
            operand.tensor.layout().start_offset() + task * operand.task_stride + channel * operand.channel_stride;
        let is_broadcast = operand.point_stride == 0;
        match storage {
            CpuStorage::F64(values) if is_broadcast => Self::F64(Column::Constant(values[start])),
            CpuStorage::F64(values) => Self::F64(Column::PerPoint(&values[start..][..point_count])),
            CpuStorage::F32(values) if is_broadcast => Self::F64(Column::Constant(values[start].into())),
            CpuStorage::F32(values) => Self::F32(&values[start..][..point_count]),
            _ => unreachable!("unsupported dtype {:?}, expected F32 or F64", operand.tensor.dtype()),
        }
    }

    /// The values from `first_point` on. For `f32` values, the caller supplies them in `converted`.
    fn to_column(self, first_point: usize, converted: &'a [f64]) -> Column<'a> {
        match self {
            Self::F64(Column::PerPoint(values)) => Column::PerPoint(&values[first_point..]),
            Self::F64(constant) => constant,
            Self::F32(_) => Column::PerPoint(converted),
        }
    }
}

/// A tape always computes in `f64`, so other inputs and outputs are converted through `scratch`.
fn evaluate_with_conversion<T: WithDType>(
    kernel: &Kernel,
    inputs: &[InputValues],
    functions: &dyn Inputs,
    outputs: &mut [T],
    scratch: &mut Vec<f64>,
) {
    let channel_count = kernel.tape.outputs.len();
    let point_count = outputs.len() / channel_count;
    let chunk_capacity = point_count.min(CONVERSION_CHUNK_POINTS);
    scratch.resize((inputs.len() + channel_count) * chunk_capacity, 0.0);
    let (input_buffers, output_buffers) = scratch.split_at_mut(inputs.len() * chunk_capacity);
    for first_point in (0..point_count).step_by(chunk_capacity) {
        let chunk_length = chunk_capacity.min(point_count - first_point);
        let mut columns = Vec::with_capacity(inputs.len());
        for (input, buffer) in inputs.iter().zip(input_buffers.chunks_mut(chunk_capacity)) {
            if let InputValues::F32(values) = input {
                convert_precision(&values[first_point..][..chunk_length], buffer);
            }
            columns.push(input.to_column(first_point, &buffer[..chunk_length]));
        }
        kernel.run_into(&mut output_buffers[..channel_count * chunk_length], chunk_length, functions, &columns);
        for (buffer, output) in output_buffers.chunks(chunk_length).zip(outputs.chunks_mut(point_count)) {
            convert_precision(buffer, &mut output[first_point..]);
        }
    }
}

fn convert_precision<A: WithDType, B: WithDType>(source: &[A], destination: &mut [B]) {
    dispatch_simd(
        #[inline(always)]
        || {
            for (converted, &value) in destination.iter_mut().zip(source) {
                *converted = B::from_f64(WithDType::to_f64(value));
            }
        },
    );
}
