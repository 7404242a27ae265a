//! Converts the tensors of a file to a model's parameters, checking them against each other and the problem.

use faer::Mat;
use raphson_dsl::Program;

use super::Header;
use super::tensors::Extent::{AtLeast, Exactly};
use super::tensors::{Defect, TensorMap};
use crate::assembly::RowWeights;
use crate::model::hyper::{Adapter, Embedding};
use crate::model::method::Method;
use crate::model::parameters::{ModelParameters, NewtonSettings};
use crate::model::residual_estimate::ResidualCalibration;
use crate::nn::{Encoding, Matrices, Network, Singularity, Warp};
use crate::problem::Problem;
use crate::space::Basis;

const MAX_SLAB_COUNT: f64 = 1000.0;
const MAX_RANK: f64 = 64.0;

pub(super) fn decode_parameters(
    tensors: &TensorMap,
    header: &Header,
    problem: &Problem,
) -> Result<ModelParameters, Defect> {
    let program = problem.program();
    let component_count = program.components.len();
    let network = decode_network(tensors, header, program.axes.len())?;
    let feature_count = network.len();
    let mixing =
        tensors.contains("mixing").then(|| tensors.read_matrix("mixing", Exactly(feature_count), feature_count));
    let adapter = (header.method != Method::Newton).then(|| decode_adapter(tensors, header.method, &network, program));
    let [worst_validation_error] = tensors.read_array("worst_validation_error")?;
    let [equations, initial_condition, ridge] = tensors.read_array("weighting")?;
    let cells = tensors.read_rows("cells.weights")?.to_vec();
    let nodes = tensors.read_rows("cells")?.iter();
    let warm_start_params = decode_warm_start_params(tensors, header, problem)?;
    let task_count = warm_start_params.len();
    Ok(ModelParameters {
        network,
        adapter: adapter.transpose()?,
        mixing: mixing.transpose()?,
        row_weights: RowWeights { equations, initial_condition, ridge, cells },
        scales: tensors.read("scales", &[Exactly(component_count)])?.values.clone(),
        mesh_preorder: nodes.map(|&[axis, position]| (axis >= 0.0).then_some((axis as usize, position))).collect(),
        slab_count: decode_slab_count(tensors, header.method)?,
        warm_start_params,
        warm_start_coefficients: decode_warm_start_coefficients(tensors, task_count, component_count, feature_count)?,
        newton: decode_newton_settings(tensors)?,
        worst_validation_error,
        calibrations: tensors
            .read_rows("calibration")?
            .iter()
            .map(|&[factor, floor, max_indicator]| ResidualCalibration { factor, floor, max_indicator })
            .collect(),
        input_hash: header.inputs.clone(),
    })
}

fn decode_network(tensors: &TensorMap, header: &Header, axis_count: usize) -> Result<Network, Defect> {
    let mut warps = Vec::new();
    for axis in 0..axis_count {
        warps.push(Warp { axis, steps: tensors.read_rows(&format!("warp.{axis}"))?.to_vec() });
    }
    for &[axis, centre] in tensors.read_rows("splits")? {
        if axis as usize >= axis_count {
            return Err(format!("tensor `splits` has the axis {axis:?}, expected one below {axis_count}"));
        }
        warps.push(Warp::jump_centred(axis as usize, centre));
    }
    let encoding = Encoding { axis_count, warps, singularities: decode_singularities(tensors, axis_count)? };
    let layers = decode_layers(tensors, "layer", encoding.input_count())?;
    let (activation, features) =
        header.activation.zip(header.features).ok_or("its header lacks `activation` or `features`")?;
    Ok(Network { encoding, layers, activation, features })
}

fn decode_singularities(tensors: &TensorMap, axis_count: usize) -> Result<Vec<Singularity>, Defect> {
    let row_length = 2 * axis_count + 2;
    let mut singularities = Vec::new();
    for row in tensors.read("foci", &[AtLeast(0), Exactly(row_length)])?.values.chunks(row_length) {
        let (centre, axis_flags) = row[..2 * axis_count].split_at(axis_count);
        let core_radius = row[2 * axis_count];
        if core_radius <= 0.0 || core_radius >= 1.0 {
            return Err(format!("tensor `foci` has the core radius {core_radius:?}, expected one between 0 and 1"));
        }
        singularities.push(Singularity {
            centre: std::array::from_fn(|axis| centre.get(axis).copied().unwrap_or_default()),
            axes: (0..axis_count).filter(|&axis| axis_flags[axis] != 0.0).collect(),
            core_radius,
            is_sharp: row[2 * axis_count + 1] != 0.0,
        });
    }
    Ok(singularities)
}

/// Reads `prefix.0` and the layers that follow it. Each has a column per input, and one for the bias.
fn decode_layers(tensors: &TensorMap, prefix: &str, input_count: usize) -> Result<Matrices, Defect> {
    let mut layers = Vec::new();
    while layers.is_empty() || tensors.contains(&format!("{prefix}.{}", layers.len())) {
        let column_count = layers.last().map_or(input_count, Mat::nrows) + 1;
        layers.push(tensors.read_matrix(&format!("{prefix}.{}", layers.len()), AtLeast(1), column_count)?);
    }
    Ok(layers)
}

fn decode_newton_settings(tensors: &TensorMap) -> Result<NewtonSettings, Defect> {
    let [tolerance, refines_linear_solves] = tensors.read_array("newton")?;
    if tolerance <= 0.0 || tolerance >= 1.0 || ![0.0, 1.0].contains(&refines_linear_solves) {
        return Err(format!(
            "tensor `newton` holds [{tolerance:?}, {refines_linear_solves:?}], expected shape [2] with a tolerance \
             between 0 and 1, and then 0 or 1"
        ));
    }
    Ok(NewtonSettings { tolerance, refines_linear_solves: refines_linear_solves == 1.0 })
}

fn decode_slab_count(tensors: &TensorMap, method: Method) -> Result<usize, Defect> {
    let [slab_count] = tensors.read_array("blocks")?;
    let max_slab_count = if method == Method::Newton { MAX_SLAB_COUNT } else { 1.0 };
    if !(1.0..=max_slab_count).contains(&slab_count) {
        return Err(format!("tensor `blocks` holds {slab_count:?}, expected 1 to {max_slab_count}"));
    }
    Ok(slab_count as usize)
}

/// The file has the params in their order at training time. The result has them in the order of `problem`.
fn decode_warm_start_params(tensors: &TensorMap, header: &Header, problem: &Problem) -> Result<Vec<Vec<f64>>, Defect> {
    let columns = header.find_param_columns(problem.program())?;
    let table = tensors.read_matrix("tasks.params", AtLeast(1), header.params.len())?;
    Ok(table.row_iter().map(|row| columns.iter().map(|&column| row[column]).collect()).collect())
}

fn decode_warm_start_coefficients(
    tensors: &TensorMap,
    task_count: usize,
    component_count: usize,
    feature_count: usize,
) -> Result<Vec<Vec<Vec<f64>>>, Defect> {
    let expected = [Exactly(task_count), AtLeast(0), Exactly(component_count), Exactly(feature_count)];
    let tensor = tensors.read("tasks.weights", &expected)?;
    let known_slab_count = tensor.shape[1];
    let mut slabs = tensor.values.chunks(component_count * feature_count).map(<[f64]>::to_vec);
    Ok((0..task_count).map(|_| slabs.by_ref().take(known_slab_count).collect()).collect())
}

fn decode_adapter(
    tensors: &TensorMap,
    method: Method,
    network: &Network,
    program: &Program,
) -> Result<Adapter, Defect> {
    let [rank, sensor_count, applies_correction, bare_error] = tensors.read_array("adapter")?;
    if !(0.0..=MAX_RANK).contains(&rank) {
        return Err(format!("tensor `adapter` has the rank {rank:?}, expected 0 to {MAX_RANK}"));
    }
    let embedding =
        Embedding { sensor_count: sensor_count as usize, scaling: tensors.read_rows("embedding")?.to_vec() };
    let embedding_size = embedding.scaling.len();
    if !embedding.matches(program) {
        return Err(format!(
            "tensor `embedding` has shape [{embedding_size}, 3], expected a row for each param, for each of an input's \
             {sensor_count:?} sensors, and one more"
        ));
    }
    let unit_count = network.layers.last().map_or(0, Mat::nrows);
    let mut adapter = Adapter {
        method,
        rank: rank as usize,
        output: tensors.read_matrix("output", Exactly(program.components.len()), unit_count + 1)?,
        hypernetwork: Vec::new(),
        embedding,
        applies_newton_correction: applies_correction != 0.0,
        bare_error,
    };
    if method.has_hypernetwork() {
        adapter.hypernetwork = decode_layers(tensors, "hyper", embedding_size)?;
        let last_index = adapter.hypernetwork.len() - 1;
        let expected =
            [Exactly(adapter.count_delta_entries(network)), Exactly(adapter.hypernetwork[last_index].ncols())];
        tensors.read(&format!("hyper.{last_index}"), &expected)?;
    }
    Ok(adapter)
}
