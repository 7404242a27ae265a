//! The peak memory of a per-task method, from its settings alone.

use raphson_dsl::Program;

use super::description::{MethodDescription, StageKind};
use super::options::HypernetOptions;
use crate::error::Result;
use crate::memory::check_memory;
use crate::model::DeltaForm;
use crate::train::layout::ModelSize;

/// Copies of a trained weight: itself, two moments, the gradient and its rotations, the initial, the best and the
/// validated model, and the serialized state in a checkpoint's growing buffer.
const COPIES_PER_WEIGHT: f64 = 20.0;
/// Copies of a task's layers during a step or a validation: the delta, the layers, and the gradient of each.
const COPIES_PER_TASK_NETWORK: f64 = 4.0;

/// Fails if training on `task_count` training tasks and `validation_count` validation tasks does not fit in memory.
pub(super) fn check_training_memory(
    program: &Program,
    description: &MethodDescription,
    options: &HypernetOptions,
    [task_count, validation_count]: [usize; 2],
) -> Result<()> {
    let network = &options.network;
    let width = network.width as f64;
    let depth = network.depth as f64;
    let base_weight_count = (depth - 1.0) * width * width + width * (depth + program.components.len() as f64);
    let delta_length = match description.delta_form {
        DeltaForm::Full => base_weight_count,
        DeltaForm::LowRank(rank) => 2.0 * rank as f64 * width * depth,
        DeltaForm::FirstBias => width,
    };

    let mut weight_count = base_weight_count;
    if let Some(hypernetwork) = &description.hypernetwork {
        let mut input_count = (program.params.len() + program.inputs.len() * network.sensor_count) as f64;
        for unit_count in hypernetwork.hidden_widths.iter().map(|&width| width as f64).chain([delta_length]) {
            weight_count += unit_count * (input_count + 1.0);
            input_count = unit_count;
        }
    }
    if description.stages.iter().any(|stage| stage.kind == StageKind::Teachers) {
        weight_count += task_count as f64 * delta_length;
    }
    let task_network_count = options.batch.size.min(task_count).max(validation_count);
    let entry_count =
        COPIES_PER_WEIGHT * weight_count + COPIES_PER_TASK_NETWORK * task_network_count as f64 * base_weight_count;

    let point_count = network.point_counts[program.axes.len() - 1];
    let size = ModelSize { width: network.width, depth: network.depth, point_count, slab_count: 1 };
    let label_task_count = if description.method.learns_from_labels() { task_count } else { 0 } + validation_count;
    check_memory(
        entry_count * size_of::<f64>() as f64 + size.estimate_training_bytes(program, label_task_count),
        &format!("training `{}` with {weight_count:.1e} weights", description.method),
        "lower `pinn_width`, `pinn_depth`, `pinn_points`, `hyper_widths`, `batch` or `train_tasks`",
    )
}
