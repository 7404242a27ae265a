//! Transfers between the host and a device, and serialization of tensors and matrices.

use candle_core::{DType, Device, Result, Tensor};
use faer::{Mat, MatRef};
use serde::{Deserialize, Serialize};

/// The serialized form of an array: its shape, and its values in row-major order.
type ShapeAndValues = (Vec<usize>, Vec<f64>);

pub(crate) fn upload(values: Vec<f64>, shape: [usize; 3], dtype: DType, device: &Device) -> Result<Tensor> {
    match dtype {
        DType::F32 => Tensor::from_vec(values.into_iter().map(|value| value as f32).collect(), &shape, device),
        _ => Tensor::from_vec(values, &shape, device),
    }
}

/// The values in row-major order.
pub(crate) fn download(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

pub(crate) fn from_matrix(matrix: MatRef<f64>, dtype: DType, device: &Device) -> Result<Tensor> {
    upload(to_row_major(matrix), [1, matrix.nrows(), matrix.ncols()], dtype, device)
}

/// The tasks' matrices, stacked vertically.
pub(crate) fn to_matrix(tensor: &Tensor) -> Result<Mat<f64>> {
    let (task_count, row_count, column_count) = tensor.dims3()?;
    Ok(MatRef::from_row_major_slice(&download(tensor)?, task_count * row_count, column_count).to_owned())
}

fn to_row_major(matrix: MatRef<f64>) -> Vec<f64> {
    matrix.row_iter().flat_map(|row| row.iter().copied()).collect()
}

pub(crate) fn to_shape_and_values(matrix: &Mat<f64>) -> ShapeAndValues {
    (vec![matrix.nrows(), matrix.ncols()], to_row_major(matrix.as_ref()))
}

fn from_shape_and_values((shape, values): ShapeAndValues) -> std::result::Result<Mat<f64>, String> {
    match shape[..] {
        [row_count, column_count] if row_count * column_count == values.len() => {
            Ok(MatRef::from_row_major_slice(&values, row_count, column_count).to_owned())
        }
        _ => Err(format!("{} values do not form a matrix of shape {shape:?}", values.len())),
    }
}

serde_with::serde_conv!(pub(crate) Stored, Mat<f64>, to_shape_and_values, from_shape_and_values);

/// A tensor that a checkpoint can hold. It stays on its device until it is serialized, and is deserialized on the CPU.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "ShapeAndValues", try_from = "ShapeAndValues")]
pub(crate) struct SerializableTensor(Tensor);

impl SerializableTensor {
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        self.0.to_device(device)
    }
}

impl From<Tensor> for SerializableTensor {
    fn from(tensor: Tensor) -> Self {
        Self(tensor)
    }
}

impl From<SerializableTensor> for ShapeAndValues {
    /// If the download fails, the values do not match the shape, so the checkpoint is rejected when it is loaded.
    fn from(SerializableTensor(tensor): SerializableTensor) -> Self {
        (tensor.dims().to_vec(), download(&tensor).unwrap_or_default())
    }
}

impl TryFrom<ShapeAndValues> for SerializableTensor {
    type Error = candle_core::Error;

    fn try_from((shape, values): ShapeAndValues) -> Result<Self> {
        let value_count = values.len();
        Tensor::from_vec(values, value_count, &Device::Cpu)?.reshape(shape).map(Self)
    }
}
