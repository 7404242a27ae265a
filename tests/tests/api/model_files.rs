//! Saving and loading models. Every release must open the files in `tests/models`.

use raphson::{Error, Model};
use raphson_equations::Burgers;
use raphson_tests::assert_error_within_estimate;

use crate::support::{
    HELD_OUT_K, UNIT_INTERVAL, UPTAKE_MODEL, Uptake, assert_error_contains, measure_corner_error, measure_kink_error,
    parse_kink,
};

fn stored_model_path(name: &str) -> String {
    format!("{}/models/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn saved_model_gives_the_same_solution_and_rejects_other_problems() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    let task = Uptake { k: 1.7 };
    UPTAKE_MODEL.save(&path).unwrap();
    let loaded = Model::load(&path, &task).unwrap();
    let solve_at_point = |model: &Model| model.solve(&task).unwrap().value("c", &[0.4]).unwrap();
    assert!((solve_at_point(&UPTAKE_MODEL) - solve_at_point(&loaded)).abs() < 1e-9);
    assert_eq!(loaded.tol(), UPTAKE_MODEL.tol());
    assert_error_contains(Model::load(&path, &Burgers::default()), "another problem");
    assert!(matches!(loaded.solve(&Burgers::default()), Err(Error::Input(_))));
}

#[test]
fn corrupt_or_newer_model_is_rejected() {
    let bytes = UPTAKE_MODEL.to_bytes();
    let load = |bytes: &[u8]| Model::from_bytes(bytes, &Uptake::default());
    for length in [0, 7, 100, bytes.len() / 2, bytes.len() - 1] {
        assert_error_contains(load(&bytes[..length]), "damaged");
    }
    let mut modified = bytes.clone();
    modified[bytes.len() - 20] ^= 1;
    assert_error_contains(load(&modified), "damaged");

    let version_key = br#"format_version\":"#;
    let key_offset = bytes.windows(version_key.len()).position(|window| window == version_key).unwrap();
    modified[key_offset + version_key.len()] = b'9';
    assert_error_contains(load(&modified), "upgrade raphson");
}

#[test]
fn model_of_format_1_opens() {
    let model = Model::load(stored_model_path("uptake-1"), &Uptake::default()).unwrap();
    let solution = model.solve(&Uptake { k: 2.5 }).unwrap();
    let error = assert_error_within_estimate(&solution, &[UNIT_INTERVAL], |point| vec![(2.5 * point[0]).cosh()]);
    assert!(error < 1e-5, "{error:e}");
}

#[test]
fn models_of_format_2_open() {
    for name in ["kink-newton-2", "kink-pihlora-2"] {
        let model = Model::load(stored_model_path(name), &parse_kink("")).unwrap();
        assert!(measure_kink_error(&model, HELD_OUT_K) < 1e-5, "{name}");
    }
}

#[test]
fn model_of_format_3_opens() {
    assert!(measure_corner_error(&std::fs::read(stored_model_path("corner-3")).unwrap()) < 1e-4);
}
