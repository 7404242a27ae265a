//! The Newton settings in a model file, and the messages for invalid tensors.

use std::collections::{BTreeMap, HashMap};

use raphson::{Model, Pde, Points, Problem};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

const BRATU: &str = "domain x in [0, 1]; field u; param k = 2 in [0.5, 3]; u_xx + k*exp(u) = 0; u = 0 on boundary";
/// Every release must open this file, which the fourth format wrote.
const BRATU_FORMAT_4: &[u8] = include_bytes!("../../models/bratu-4.safetensors");

fn read_values(file: &[u8], name: &str) -> Vec<f64> {
    let tensor = SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    let (chunks, _) = tensor.data().as_chunks();
    chunks.iter().map(|&chunk| f64::from_le_bytes(chunk)).collect()
}

/// The stored model with the tensor `name` replaced by a vector, or removed, and a matching checksum.
fn replace_tensor(name: &str, values: Option<&[f64]>) -> Vec<u8> {
    let data: Vec<_> = values.unwrap_or_default().iter().flat_map(|value| value.to_le_bytes()).collect();
    let mut tensors: BTreeMap<_, _> = SafeTensors::deserialize(BRATU_FORMAT_4).unwrap().tensors().into_iter().collect();
    tensors.remove(name).unwrap();
    if let Some(values) = values {
        tensors.insert(name.to_owned(), TensorView::new(Dtype::F64, vec![values.len()], &data).unwrap());
    }
    let mut hash = Sha256::new();
    for (name, tensor) in &tensors {
        hash.update(format!("{name}{:?}", tensor.shape()));
        hash.update(tensor.data());
    }
    let (_, metadata) = SafeTensors::read_metadata(BRATU_FORMAT_4).unwrap();
    let mut header: serde_json::Value = metadata.metadata().as_ref().unwrap()["raphson"].parse().unwrap();
    header["sha256"] = hex::encode(hash.finalize()).into();
    safetensors::serialize(tensors, Some(HashMap::from([("raphson".to_owned(), header.to_string())]))).unwrap()
}

/// `u(0.5)` for `k` = 1.25, between two training tasks.
fn predict_midpoint(file: &[u8]) -> f64 {
    let task = Problem::parse(BRATU).unwrap().task().with("k", 1.25).unwrap();
    let model = Model::from_bytes(file, &task).unwrap();
    model.predictor(&task, &Points::new(&task, [[0.5]]).unwrap()).unwrap().predict(&task).unwrap()[0]
}

#[test]
fn a_model_of_format_4_opens() {
    // The solution has u(0.5) = 2 ln cosh(θ/4), where θ = √(2k) cosh(θ/4).
    let theta = (0..100).fold(0.0, |theta: f64, _| 2.5f64.sqrt() * (theta / 4.0).cosh());
    let error = predict_midpoint(BRATU_FORMAT_4) - 2.0 * (theta / 4.0).cosh().ln();
    assert!(error.abs() < 1e-7, "{error:e}");
}

#[test]
fn the_stored_newton_settings_configure_the_solve_and_the_validation_error_does_not() {
    let expected = predict_midpoint(BRATU_FORMAT_4);
    assert_eq!(predict_midpoint(&replace_tensor("worst_validation_error", Some(&[0.5]))), expected);
    let loose = replace_tensor("newton", Some(&[0.9, 0.0]));
    assert!((predict_midpoint(&loose) - expected).abs() > 1e-7);
    let saved = Model::from_bytes(&loose, &Problem::parse(BRATU).unwrap()).unwrap().to_bytes();
    assert_eq!(read_values(&saved, "newton"), [0.9, 0.0]);
}

#[test]
fn format_3_derives_its_newton_settings_from_the_validation_error() {
    let text = "domain x in [0, 1], y in [0, 1]; field u; param k = 1.5 in [1, 2]
        exact u = atan2(y, x) + sin(k*x)*exp(k*y); lap(u) = 0; u = exact on boundary";
    let file = include_bytes!("../../models/corner-3.safetensors");
    let error = read_values(file, "worst_validation_error")[0];
    let saved = Model::from_bytes(file, &Problem::parse(text).unwrap()).unwrap().to_bytes();
    assert_eq!(read_values(&saved, "newton"), [(0.01 * error).clamp(1e-10, 1e-4), f64::from(error <= 1e-5)]);
}

#[test]
fn an_invalid_tensor_is_named_with_what_was_expected() {
    let cases: [(&str, Option<&[f64]>, &str); 7] = [
        ("newton", None, "is missing, expected shape [2]"),
        ("newton", Some(&[1e-6]), "has shape [1], expected [2]"),
        ("newton", Some(&[f64::NAN, 0.0]), "holds NaN, expected finite values of shape [2]"),
        ("newton", Some(&[-1.0, 0.0]), "holds [-1.0, 0.0], expected shape [2] with a tolerance between 0 and 1"),
        ("newton", Some(&[1e-6, 3.0]), "holds [1e-6, 3.0], expected"),
        ("layer.0", Some(&[1.0]), "has shape [1], expected [1 or more, 3]"),
        ("blocks", Some(&[0.0]), "holds 0.0, expected 1 to 1000"),
    ];
    let problem = Problem::parse(BRATU).unwrap();
    for (name, values, expected) in cases {
        let message = Model::from_bytes(&replace_tensor(name, values), &problem).err().unwrap().to_string();
        assert!(message.contains("damaged") && message.contains(&format!("tensor `{name}` {expected}")), "{message}");
    }
}
