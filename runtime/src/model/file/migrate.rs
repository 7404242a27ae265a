//! Upgrades files of earlier format versions.

use serde_json::Value;

use super::encode::encode_newton_settings;
use super::tensors::{Defect, TensorMap};
use crate::model::parameters::NewtonSettings;

/// Converts `header` and `tensors` to the current format version, one version at a time.
pub(super) fn migrate(header: &mut Value, tensors: &mut TensorMap, axis_count: usize) -> Result<(), Defect> {
    if header["format_version"] == 1 {
        header["format_version"] = 2.into();
        header["activation"] = "sin".into();
        header["features"] = "all_layers".into();
        let slab_count = tensors.0.get("tasks.weights").and_then(|tensor| tensor.shape.get(1).copied());
        let slab_count = slab_count.ok_or("tensor `tasks.weights` is missing, or has fewer than 4 dimensions")?;
        tensors.insert_vector("blocks", &[slab_count as f64]);
        tensors.insert_rows::<3>("cells.weights", &[]);
        tensors.insert_rows::<2>("splits", &[]);
    }
    if header["format_version"] == 2 {
        header["format_version"] = 3.into();
        tensors.insert("foci", &[0, 2 * axis_count + 2], Vec::new());
    }
    if header["format_version"] == 3 {
        header["format_version"] = 4.into();
        let [worst_validation_error] = tensors.read_array("worst_validation_error")?;
        encode_newton_settings(&NewtonSettings::for_error(worst_validation_error), tensors);
    }
    if header["format_version"] == 4 {
        header["format_version"] = 5.into();
        tensors.insert_rows::<3>("calibration", &[]);
    }
    Ok(())
}
