//! Generates and launches the kernel of a [`Map`], with one thread per task and point.

use candle_core::{DType, Result, Tensor};
use raphson_dsl::Op;
use raphson_dsl::emit::{CUDA_PRELUDE, cuda_function};

use super::device_address;
use super::gpu::Gpu;
use crate::backend::map::{InputBinding, InputFunctions, Map, StridedOperand};

pub(in crate::backend) fn run_map(
    map: &Map,
    operands: &[StridedOperand],
    functions: Option<InputFunctions>,
    shape: [usize; 3],
) -> Result<Tensor> {
    let [task_count, _, point_count] = shape;
    let gpu = Gpu::from_device(operands[0].tensor.device())?;
    let operand_types: Vec<_> = operands.iter().map(|operand| c_type_name(operand.tensor.dtype())).collect();
    let calls_input = map.kernel.tape.steps.iter().any(|step| matches!(step.op, Op::Input(_)));
    let input_source = match functions {
        Some(functions) if calls_input => functions.cuda_source,
        _ => "",
    };
    let variant = operand_types.concat() + input_source;
    let kernel =
        map.compiled.get_or_compile(gpu, &variant, "map", || generate_source(map, &operand_types, input_source))?;

    let stream = gpu.current_stream();
    let output = stream.allocate_uninitialized(shape, operands[0].tensor.dtype())?;
    let mut arguments = vec![device_address(&output)?, task_count, point_count];
    arguments.extend(match functions {
        Some(InputFunctions { data, .. }) => [device_address(data)?, data.dims()[2]],
        None => [0, 0],
    });
    for operand in operands {
        arguments.push(device_address(operand.tensor)?);
        arguments.extend([operand.task_stride, operand.channel_stride, operand.point_stride]);
    }
    // SAFETY: the arguments match `generate_source`, and `Map::run` has checked the operands' shapes.
    unsafe { stream.launch(&kernel, task_count * point_count, &arguments) }?;
    Ok(output)
}

fn c_type_name(dtype: DType) -> &'static str {
    if dtype == DType::F32 { "float" } else { "double" }
}

fn generate_source(map: &Map, operand_types: &[&str], input_source: &str) -> String {
    let mut operand_parameters = String::new();
    for (k, type_name) in operand_types.iter().enumerate() {
        operand_parameters += &format!(
            ",\n    const {type_name}* operand{k}, size_t task_stride{k}, size_t channel_stride{k}, size_t point_stride{k}"
        );
    }
    let mut loads = String::new();
    for (index, InputBinding { operand: k, channel }) in map.bindings.iter().enumerate() {
        let offset = format!("task * task_stride{k} + {channel} * channel_stride{k} + point * point_stride{k}");
        loads += &format!("    in[{index}] = operand{k}[{offset}];\n");
    }
    let tape_function = cuda_function("evaluate_tape", &map.kernel.tape);
    let output_type = operand_types[0];
    // C++ has no arrays of length zero.
    let input_count = map.bindings.len().max(1);
    let output_count = map.kernel.tape.outputs.len();
    format!(
        "{CUDA_PRELUDE}{input_source}{tape_function}
extern \"C\" __global__ void map({output_type}* outputs, size_t task_count, size_t point_count,
    const double* input_data, size_t input_data_stride{operand_parameters}) {{
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    const size_t task = i / point_count;
    const size_t point = i % point_count;
    if (task >= task_count) return;
    double in[{input_count}], out[{output_count}];
{loads}    evaluate_tape(in, out, input_data + task * input_data_stride);
    #pragma unroll
    for (int k = 0; k < {output_count}; k++) outputs[(task * {output_count} + k) * point_count + point] = out[k];
}}
"
    )
}
