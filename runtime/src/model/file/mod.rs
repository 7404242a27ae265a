//! Model files: safetensors, with a format version and the problem's fingerprint. `docs/model-format.md` describes them.

mod decode;
mod encode;
mod migrate;
mod reduced;
mod tensors;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use raphson_dsl::{Activation, Domain, Features, Program};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use tensors::{Defect, StoredTensor, TensorMap};

use super::interface::{Model, ModelKind};
use super::method::Method;
use super::parameters::ModelParameters;
use super::reduced::ReducedModel;
use super::trained::NetworkModel;
use crate::assembly::{Collocation, check_learnable, slab_bounding_box};
use crate::error::{Error, Result};
use crate::fs::{AtomicFile, read_bytes};
use crate::mesh::Mesh;
use crate::problem::{Pde, Task};

const FORMAT_VERSION: u64 = 5;
/// The one key of the safetensors metadata. With several keys, their order and so the file's bytes would vary.
const METADATA_KEY: &str = "raphson";
const MAX_FILE_BYTES: usize = 1 << 30;

/// The field names are keys in the file.
#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u64,
    method: Method,
    fingerprint: String,
    params: Vec<String>,
    /// A network's settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    activation: Option<Activation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    features: Option<Features>,
    /// [`Task::compute_input_hash`] of the training tasks, if they all have the same inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    inputs: Option<String>,
    /// The hash of the `output` statements that a reduced model has learned.
    #[serde(skip_serializing_if = "Option::is_none")]
    outputs: Option<String>,
    /// [`TensorMap::compute_checksum`].
    sha256: String,
}

impl Header {
    /// For each param of `program`, its index in [`Self::params`].
    fn find_param_columns(&self, program: &Program) -> Result<Vec<usize>, Defect> {
        let find_column = |name: &String| {
            self.params
                .iter()
                .position(|stored| stored == name)
                .ok_or_else(|| format!("the header's `params` lacks `{name}`"))
        };
        program.params.iter().map(|param| find_column(&param.name)).collect()
    }
}

impl Model {
    /// Writes the model. An existing file is replaced only once the new one is complete.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        AtomicFile::new(path)?.write(|writer| writer.write_all(&self.to_bytes()))
    }

    /// The contents of the model's file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (tensors, network, inputs) = match &self.kind {
            ModelKind::Network(model) => (
                encode::encode_parameters(&model.parameters),
                Some(&model.parameters.network),
                model.parameters.input_hash.clone(),
            ),
            ModelKind::Reduced(model) => {
                (reduced::encode_reduced(&model.parameters), None, Some(model.parameters.input_hash.clone()))
            }
        };
        let problem = self.get_problem();
        let header = Header {
            format_version: FORMAT_VERSION,
            method: self.method(),
            fingerprint: problem.program().fingerprint.clone(),
            params: problem.params().into_iter().map(str::to_owned).collect(),
            activation: network.map(|network| network.activation),
            features: network.map(|network| network.features),
            inputs,
            outputs: match &self.kind {
                ModelKind::Network(_) => None,
                ModelKind::Reduced(model) => model.parameters.outputs.as_ref().map(|outputs| outputs.hash.clone()),
            },
            sha256: tensors.compute_checksum(),
        };
        serialize_file(&header, &tensors)
    }

    /// Reads a model for `pde`'s problem. One that was trained on another problem is refused.
    pub fn load(path: impl AsRef<Path>, pde: &impl Pde) -> Result<Self> {
        let description = format!("the model `{}`", path.as_ref().display());
        decode_model(&read_bytes(path.as_ref(), MAX_FILE_BYTES)?, &pde.task(), &description)
    }

    /// [`Model::load`], from a file's contents.
    pub fn from_bytes(bytes: &[u8], pde: &impl Pde) -> Result<Self> {
        decode_model(bytes, &pde.task(), "the model")
    }
}

fn serialize_file(header: &Header, tensors: &TensorMap) -> Vec<u8> {
    let header = serde_json::to_string(header).expect("a header is plain data");
    let buffers: Vec<_> = tensors.0.values().map(StoredTensor::to_bytes).collect();
    let views = tensors.0.iter().zip(&buffers).map(|((name, tensor), bytes)| {
        (name, TensorView::new(Dtype::F64, tensor.shape.clone(), bytes).expect("each shape matches its values"))
    });
    let metadata = HashMap::from([(METADATA_KEY.to_owned(), header)]);
    safetensors::serialize(views, Some(metadata)).expect("the tensors are valid")
}

/// `description` names the model in error messages.
fn decode_model(bytes: &[u8], task: &Task, description: &str) -> Result<Model> {
    let to_error = |defect: Defect| {
        Error::Input(format!("{description} is damaged, or is no raphson model: {defect}; train it again"))
    };
    let mut header = parse_header(bytes).map_err(to_error)?;
    if let Some(version) = header["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
        return Err(Error::Input(format!(
            "{description} has format version {version}, but this raphson reads up to {FORMAT_VERSION}; upgrade raphson"
        )));
    }
    let mut tensors = parse_tensors(bytes, &header).map_err(to_error)?;
    migrate::migrate(&mut header, &mut tensors, task.program().axes.len()).map_err(to_error)?;
    let header = validate_header(header).map_err(to_error)?;
    if header.fingerprint != task.program().fingerprint {
        return Err(Error::Input(format!(
            "{description} was trained on another problem: its domain, fields, equations or conditions differ. Train a \
             model for this one"
        )));
    }
    if header.method == Method::Reduced {
        let program = task.problem.compile_sorted()?;
        let parameters = reduced::decode_reduced(&tensors, &header, &program).map_err(to_error)?;
        return Ok(ReducedModel::new(&task.problem, Arc::new(program), parameters).into());
    }
    check_learnable(task)?;
    let parameters = decode::decode_parameters(&tensors, &header, &task.problem).map_err(to_error)?;
    let collocation = rebuild_collocation(&parameters, task).map_err(to_error)?;
    Ok(NetworkModel::new(&task.problem, parameters, Arc::new(collocation)).into())
}

/// The header as JSON, since its keys depend on the format version.
fn parse_header(bytes: &[u8]) -> Result<serde_json::Value, Defect> {
    let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(describe_container_error)?;
    let header = metadata.metadata().as_ref().and_then(|entries| entries.get(METADATA_KEY)?.parse().ok());
    header.ok_or_else(|| format!("its metadata has no JSON under the key `{METADATA_KEY}`"))
}

fn parse_tensors(bytes: &[u8], header: &serde_json::Value) -> Result<TensorMap, Defect> {
    let mut tensors = TensorMap::default();
    for (name, view) in SafeTensors::deserialize(bytes).map_err(describe_container_error)?.tensors() {
        if view.dtype() != Dtype::F64 {
            return Err(format!("tensor `{name}` has type {:?}, expected F64", view.dtype()));
        }
        tensors.0.insert(name, StoredTensor::from_bytes(view.shape(), view.data()));
    }
    if header["sha256"] != tensors.compute_checksum() {
        return Err("its tensors do not match the header's `sha256`".to_owned());
    }
    Ok(tensors)
}

fn describe_container_error(error: safetensors::SafeTensorError) -> Defect {
    format!("it is not a valid safetensors file ({error})")
}

fn validate_header(header: serde_json::Value) -> Result<Header, Defect> {
    let header: Header = serde_json::from_value(header).map_err(|error| format!("its header is invalid ({error})"))?;
    if header.format_version != FORMAT_VERSION {
        return Err(format!("its format version is {}, expected 1 to {FORMAT_VERSION}", header.format_version));
    }
    Ok(header)
}

/// The points are relative to the bounding box, so any training task gives the same ones.
fn rebuild_collocation(parameters: &ModelParameters, task: &Task) -> Result<Collocation, Defect> {
    let training_task = Task { params: parameters.warm_start_params[0].clone(), ..task.clone() };
    let domain = Domain::new(training_task.program(), &training_task.params, &training_task)
        .map_err(|_| "the first row of tensor `tasks.params` gives no valid domain")?;
    let bounding_box = slab_bounding_box(&domain, 0, parameters.slab_count);
    let mesh = Mesh::from_preorder(&domain, bounding_box, &mut parameters.mesh_preorder.iter().copied())
        .filter(|mesh| !mesh.cells.is_empty())
        .ok_or("tensor `cells` is not the preorder of a cell tree that covers the domain")?;
    Ok(Collocation::new(&domain, &mesh, parameters.slab_count))
}
