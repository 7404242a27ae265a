//! Dense Jacobian assembly, by a kernel that is generated for each [`JacobianPattern`].

use candle_core::{DType, Result, Tensor};

use super::device_address;
use super::gpu::Gpu;
use crate::backend::{BatchedJacobian, JacobianPattern};

pub(in crate::backend) fn assemble_jacobian(jacobian: &BatchedJacobian) -> Result<Tensor> {
    let gpu = Gpu::from_device(jacobian.table.device())?;
    let stream = gpu.current_stream();
    let (_, feature_count, table_stride) = jacobian.table.dims3()?;
    let task_count = jacobian.task_count();
    let row_count = jacobian.row_count();
    let component_count = jacobian.component_count;
    let matrix = stream.allocate_uninitialized([task_count, jacobian.column_count() + 1, row_count], DType::F64)?;
    let mut first_row = 0;
    for &(pattern, coefficients) in &jacobian.blocks {
        let kernel = pattern.compiled.get_or_compile(gpu, &component_count.to_string(), "assemble_jacobian", || {
            generate_source(pattern, component_count)
        })?;
        let mut arguments = vec![
            device_address(&matrix)? + first_row * size_of::<f64>(),
            row_count,
            device_address(jacobian.table)?,
            table_stride,
            device_address(coefficients)?,
            coefficients.dims()[1],
            task_count,
            feature_count,
            pattern.point_count,
        ];
        arguments.extend(pattern.terms_by_residual.iter().flatten().map(|term| term.offset));
        // SAFETY: the arguments match `generate_source`, and a pattern's offsets lie within the table it was built for.
        unsafe { stream.launch(&kernel, task_count * feature_count * pattern.point_count, &arguments) }?;
        first_row += pattern.row_count();
    }
    Ok(matrix)
}

/// One thread per task, feature and point writes the entries of every residual and component.
fn generate_source(pattern: &JacobianPattern, component_count: usize) -> String {
    let mut body = String::new();
    let mut offset_parameters = String::new();
    let mut term_index = 0;
    for (residual, terms) in pattern.terms_by_residual.iter().enumerate() {
        let row = format!("{residual} * point_count");
        for component in 0..component_count {
            let mut sum = "0.0".to_owned();
            for term in terms.iter().filter(|term| term.component == component) {
                sum += &format!(" + coefficients[{} * point_count] * table[offset{term_index}]", term.channel);
                offset_parameters += &format!(", size_t offset{term_index}");
                term_index += 1;
            }
            body += &format!("    matrix[({component} * feature_count + feature) * row_count + {row}] = {sum};\n");
        }
        let rhs_entry = format!("matrix[{component_count} * feature_count * row_count + {row}]");
        body += &format!("    if (feature == 0) {rhs_entry} = coefficients[{row}];\n");
    }
    format!(
        "extern \"C\" __global__ void assemble_jacobian(double* matrix, size_t row_count,
    const double* __restrict__ table, size_t table_stride, const double* __restrict__ coefficients,
    size_t channel_count, size_t task_count, size_t feature_count, size_t point_count{offset_parameters}) {{
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    // Tasks vary faster than features, so that a feature's table is read from memory once.
    const size_t point = i % point_count;
    const size_t task = i / point_count % task_count;
    const size_t feature = i / point_count / task_count;
    if (feature >= feature_count) return;
    matrix += task * ({component_count} * feature_count + 1) * row_count + point;
    table += feature * table_stride + point;
    coefficients += task * channel_count * point_count + point;
{body}}}
"
    )
}
