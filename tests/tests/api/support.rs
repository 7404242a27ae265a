//! Problems and helpers that the tests of training share.

use std::sync::LazyLock;

use raphson::{Family, Method, Model, Pde, Problem, Task, TrainOptions};
use raphson_tests::{relative_error, sample_points};

pub const UNIT_INTERVAL: [f64; 2] = [0.0, 1.0];
pub const SYMMETRIC_INTERVAL: [f64; 2] = [-1.0, 1.0];

/// Its solution is `tanh(k*x)`, which the problem does not state.
pub const KINK: &str = "domain x in [-1, 1]; field u; param k = 1.5 in [1, 2]
    u_xx = 2*k^2*u*(u^2 - 1); u = tanh(k*x) on boundary
    method { train_tasks = 8, validation_tasks = 8, pinn_width = 16, pinn_depth = 2, pinn_points = 120, hyper_widths = [16, 16] }";

/// Its boundary values are discontinuous at the origin.
pub const CORNER: &str = "domain x in [0, 1], y in [0, 1]; field u; param k = 1.5 in [1, 2]
    exact u = atan2(y, x) + sin(k*x)*exp(k*y); lap(u) = 0; u = exact on boundary
    method { width = 24, depth = 3, train_tasks = 4, validation_tasks = 2 }";

/// A value of `k` that no model is trained on.
pub const HELD_OUT_K: f64 = 1.83;

// A user-defined nonlinearity.
raphson::pde! {
    pub struct Uptake;
    domain x in [0, 1];
    field c;
    param k = 2 in [1, 4];
    fn saturating(s) = s/(1 + s);
    exact c = cosh(k*x);
    c_xx - k*saturating(c) = exact;
    c = exact on boundary;
    method { width = 12, depth = 2, train_tasks = 6, validation_tasks = 3 }
}

pub static UPTAKE_MODEL: LazyLock<Model> = LazyLock::new(|| train_model(&Uptake::default(), Method::Newton, 20));

pub fn parse_kink(settings: &str) -> Problem {
    Problem::parse(KINK).unwrap().with_method(settings).unwrap()
}

pub fn task_with_k(problem: &Problem, k: f64) -> Task {
    problem.task().with("k", k).unwrap()
}

pub fn train_family(family: &Family, method: Method, step_count: usize) -> Model {
    let options = TrainOptions { method, steps: Some(step_count), ..TrainOptions::default() };
    raphson::train_with(family, options).unwrap().model
}

pub fn train_model(pde: &impl Pde, method: Method, step_count: usize) -> Model {
    train_family(&Family::new(pde), method, step_count)
}

/// The relative L2 error of the model's `Predictor` on `task`.
pub fn measure_prediction_error(
    model: &Model,
    task: &Task,
    bounds: &[[f64; 2]],
    reference: impl Fn(&[f64]) -> Vec<f64>,
) -> f64 {
    let points = sample_points(task, bounds, if bounds.len() == 1 { 200 } else { 500 });
    let values = model.predictor(task, &points).unwrap().predict(task).unwrap();
    relative_error(&values, &points, reference)
}

pub fn measure_kink_error(model: &Model, k: f64) -> f64 {
    let task = task_with_k(&parse_kink(""), k);
    measure_prediction_error(model, &task, &[SYMMETRIC_INTERVAL], |point| vec![(k * point[0]).tanh()])
}

pub fn measure_corner_error(model_bytes: &[u8]) -> f64 {
    let task = task_with_k(&Problem::parse(CORNER).unwrap(), HELD_OUT_K);
    let model = Model::from_bytes(model_bytes, &task).unwrap();
    measure_prediction_error(&model, &task, &[UNIT_INTERVAL; 2], |point| {
        vec![point[1].atan2(point[0]) + (HELD_OUT_K * point[0]).sin() * (HELD_OUT_K * point[1]).exp()]
    })
}

#[track_caller]
pub fn assert_error_contains<T>(result: raphson::Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error that contains `{expected}`, got `Ok`") };
    assert!(error.to_string().contains(expected), "expected `{expected}` in: {error}");
}
