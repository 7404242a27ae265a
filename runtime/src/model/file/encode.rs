//! Converts a model's parameters to the tensors of its file.

use super::tensors::TensorMap;
use crate::model::hyper::Adapter;
use crate::model::parameters::{ModelParameters, NewtonSettings};
use crate::nn::Encoding;
use crate::space::Basis;

pub(super) fn encode_parameters(parameters: &ModelParameters) -> TensorMap {
    let mut tensors = TensorMap::default();
    encode_encoding(&parameters.network.encoding, &mut tensors);
    for (index, layer) in parameters.network.layers.iter().enumerate() {
        tensors.insert_matrix(&format!("layer.{index}"), layer);
    }
    if let Some(mixing) = &parameters.mixing {
        tensors.insert_matrix("mixing", mixing);
    }
    if let Some(adapter) = &parameters.adapter {
        encode_adapter(adapter, &mut tensors);
    }
    let row_weights = &parameters.row_weights;
    tensors.insert_vector("weighting", &[row_weights.equations, row_weights.initial_condition, row_weights.ridge]);
    tensors.insert_rows("cells.weights", &row_weights.cells);
    let nodes = parameters.mesh_preorder.iter();
    let nodes: Vec<_> =
        nodes.map(|node| node.map_or([-1.0, 0.0], |(axis, position)| [axis as f64, position])).collect();
    tensors.insert_rows("cells", &nodes);
    tensors.insert_vector("blocks", &[parameters.slab_count as f64]);
    tensors.insert_vector("scales", &parameters.scales);
    encode_warm_starts(parameters, &mut tensors);
    encode_newton_settings(&parameters.newton, &mut tensors);
    let calibrations = parameters.calibrations.iter();
    let calibrations: Vec<_> = calibrations.map(|entry| [entry.factor, entry.floor, entry.max_indicator]).collect();
    tensors.insert_rows("calibration", &calibrations);
    // A file holds finite values only.
    tensors.insert_vector("worst_validation_error", &[parameters.worst_validation_error.min(f64::MAX)]);
    tensors
}

pub(super) fn encode_newton_settings(settings: &NewtonSettings, tensors: &mut TensorMap) {
    tensors.insert_vector("newton", &[settings.tolerance, f64::from(settings.refines_linear_solves)]);
}

fn encode_encoding(encoding: &Encoding, tensors: &mut TensorMap) {
    let axis_count = encoding.axis_count;
    let (warps, jumps) = encoding.warps.split_at(axis_count);
    for (axis, warp) in warps.iter().enumerate() {
        tensors.insert_rows(&format!("warp.{axis}"), &warp.steps);
    }
    let mut splits = Vec::new();
    for jump in jumps {
        let [centre, _] = jump.steps[0];
        splits.push([jump.axis as f64, centre]);
    }
    tensors.insert_rows("splits", &splits);
    let mut foci = Vec::new();
    for singularity in &encoding.singularities {
        foci.extend(&singularity.centre[..axis_count]);
        foci.extend((0..axis_count).map(|axis| f64::from(singularity.axes.contains(&axis))));
        foci.extend([singularity.core_radius, singularity.is_sharp.into()]);
    }
    tensors.insert("foci", &[encoding.singularities.len(), 2 * axis_count + 2], foci);
}

fn encode_warm_starts(parameters: &ModelParameters, tensors: &mut TensorMap) {
    let params = &parameters.warm_start_params;
    tensors.insert("tasks.params", &[params.len(), params[0].len()], params.concat());
    let coefficients = &parameters.warm_start_coefficients;
    let shape = [params.len(), coefficients[0].len(), parameters.scales.len(), parameters.network.len()];
    tensors.insert("tasks.weights", &shape, coefficients.concat().concat());
}

fn encode_adapter(adapter: &Adapter, tensors: &mut TensorMap) {
    let settings = [
        adapter.rank as f64,
        adapter.embedding.sensor_count as f64,
        f64::from(adapter.applies_newton_correction),
        adapter.bare_error.min(f64::MAX),
    ];
    tensors.insert_vector("adapter", &settings);
    tensors.insert_rows("embedding", &adapter.embedding.scaling);
    tensors.insert_matrix("output", &adapter.output);
    for (index, layer) in adapter.hypernetwork.iter().enumerate() {
        tensors.insert_matrix(&format!("hyper.{index}"), layer);
    }
}
