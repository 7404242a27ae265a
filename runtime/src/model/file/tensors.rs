//! The named tensors of a model file, and checked access to them.

use std::collections::BTreeMap;

use faer::{Mat, MatRef};
use sha2::{Digest, Sha256};

use crate::backend::to_shape_and_values;

/// The reason why a file is invalid, as a clause of an error message.
pub(super) type Defect = String;

pub(super) struct StoredTensor {
    pub shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f64>,
}

impl StoredTensor {
    pub fn from_bytes(shape: &[usize], bytes: &[u8]) -> Self {
        let (chunks, _) = bytes.as_chunks();
        Self { shape: shape.to_vec(), values: chunks.iter().map(|&chunk| f64::from_le_bytes(chunk)).collect() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.values.iter().flat_map(|value| value.to_le_bytes()).collect()
    }
}

/// The expected length of one dimension.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Exactly(usize),
    AtLeast(usize),
}

impl Extent {
    fn allows(self, length: usize) -> bool {
        match self {
            Self::Exactly(expected) => length == expected,
            Self::AtLeast(minimum) => length >= minimum,
        }
    }
}

impl std::fmt::Debug for Extent {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Exactly(length) => write!(formatter, "{length}"),
            Self::AtLeast(0) => write!(formatter, "any"),
            Self::AtLeast(length) => write!(formatter, "{length} or more"),
        }
    }
}

/// Tensors in the order of their names.
#[derive(Default)]
pub(super) struct TensorMap(pub BTreeMap<String, StoredTensor>);

impl TensorMap {
    pub fn insert(&mut self, name: &str, shape: &[usize], values: Vec<f64>) {
        self.0.insert(name.to_owned(), StoredTensor { shape: shape.to_vec(), values });
    }

    pub fn insert_vector(&mut self, name: &str, values: &[f64]) {
        self.insert(name, &[values.len()], values.to_vec());
    }

    pub fn insert_rows<const N: usize>(&mut self, name: &str, rows: &[[f64; N]]) {
        self.insert(name, &[rows.len(), N], rows.as_flattened().to_vec());
    }

    pub fn insert_matrix(&mut self, name: &str, matrix: &Mat<f64>) {
        let (shape, values) = to_shape_and_values(matrix);
        self.insert(name, &shape, values);
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The SHA-256 of all names, shapes and values, in hexadecimal.
    pub fn compute_checksum(&self) -> String {
        let mut hash = Sha256::new();
        for (name, tensor) in &self.0 {
            hash.update(format!("{name}{:?}", tensor.shape));
            hash.update(tensor.to_bytes());
        }
        hex::encode(hash.finalize())
    }

    /// Fails unless the tensor exists, has the `expected` shape, and is finite.
    pub fn read(&self, name: &str, expected: &[Extent]) -> Result<&StoredTensor, Defect> {
        let Some(tensor) = self.0.get(name) else {
            return Err(format!("tensor `{name}` is missing, expected shape {expected:?}"));
        };
        let shape = &tensor.shape;
        if shape.len() != expected.len() || !expected.iter().zip(shape).all(|(extent, &length)| extent.allows(length)) {
            return Err(format!("tensor `{name}` has shape {shape:?}, expected {expected:?}"));
        }
        match tensor.values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(format!("tensor `{name}` holds {value}, expected finite values of shape {expected:?}")),
            None => Ok(tensor),
        }
    }

    pub fn read_array<const N: usize>(&self, name: &str) -> Result<[f64; N], Defect> {
        let tensor = self.read(name, &[Extent::Exactly(N)])?;
        Ok(std::array::from_fn(|index| tensor.values[index]))
    }

    /// Any number of rows of length `N`.
    pub fn read_rows<const N: usize>(&self, name: &str) -> Result<&[[f64; N]], Defect> {
        let (rows, _) = self.read(name, &[Extent::AtLeast(0), Extent::Exactly(N)])?.values.as_chunks();
        Ok(rows)
    }

    pub fn read_matrix(&self, name: &str, row_count: Extent, column_count: usize) -> Result<Mat<f64>, Defect> {
        let tensor = self.read(name, &[row_count, Extent::Exactly(column_count)])?;
        Ok(MatRef::from_row_major_slice(&tensor.values, tensor.shape[0], column_count).to_owned())
    }
}
