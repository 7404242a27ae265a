//! A predictor returns converged solves, and reports every other one as an error.

use raphson::{Error, Family, Method, Model, Pde, Points, Problem, Task, TrainOptions};

/// It has no solution beyond its fold, at `k` = 3.5138.
const BRATU: &str = "domain x in [0, 1]; field u; param k = 2 in [0.5, 3]; u_xx + k*exp(u) = 0; u = 0 on boundary
    method { pinn_width = 16, pinn_depth = 2, pinn_points = 120, hyper_widths = [16, 16], train_tasks = 6 }";
const KINK: &str =
    "domain x in [-1, 1]; field u; param k = 1.5 in [1, 2]; u_xx = 2*k^2*u*(u^2 - 1); u = tanh(k*x) on boundary";
const SMALL_NETWORK: &str = "width = 12, depth = 2, train_tasks = 4, validation_tasks = 3";

fn parse_problem(text: &str, settings: &str) -> Problem {
    Problem::parse(text).unwrap().with_method(settings).unwrap()
}

fn train_model(problem: &Problem, method: Method, step_count: usize) -> Model {
    let options = TrainOptions { method, steps: Some(step_count), ..TrainOptions::default() };
    raphson::train_with(&Family::new(problem), options).unwrap().model
}

fn load_bratu(settings: &str) -> (Problem, Model) {
    let problem = parse_problem(BRATU, settings);
    let model = Model::from_bytes(include_bytes!("../../models/bratu-4.safetensors"), &problem).unwrap();
    (problem, model)
}

/// Predicts at the coordinate 0.5, for each value of the param `k`.
fn predict(model: &Model, problem: &Problem, values: &[f64]) -> raphson::Result<Vec<Vec<f64>>> {
    let tasks: Vec<Task> = values.iter().map(|&value| problem.task().with("k", value).unwrap()).collect();
    model.predictor(problem, &Points::new(problem, [[0.5]])?)?.predict_all(&tasks)
}

#[track_caller]
fn assert_failed(result: raphson::Result<Vec<Vec<f64>>>, expected_phrases: &[&str]) {
    let Err(Error::Failed(message)) = result else { panic!("expected a failure, got {result:?}") };
    for phrase in expected_phrases {
        assert!(message.contains(phrase), "`{phrase}` is not in: {message}");
    }
}

fn sample_range(low: f64, high: f64) -> Vec<f64> {
    (0..=16).map(|index| low + (high - low) * f64::from(index) / 16.0).collect()
}

#[test]
fn a_task_past_the_fold_fails_and_is_named() {
    let (problem, newton) = load_bratu("rows = newton");
    for model in [newton, train_model(&problem, Method::Pihlora, 100)] {
        predict(&model, &problem, &sample_range(0.5, 3.4)).unwrap();
        for k in [3.52, 3.6, 5.0, 20.0] {
            let task_name = format!("index 1 (k = {k})");
            let phrases = [&task_name, "Newton's method", "remaining error", "outside the trained range", "solve_with"];
            assert_failed(predict(&model, &problem, &[1.0, k, 2.0]), &phrases);
        }
    }
}

#[test]
fn stored_models_succeed_in_range_and_fail_far_outside_it() {
    for name in ["newton", "pihlora"] {
        let problem = parse_problem(KINK, "rows = newton");
        let path = format!("{}/models/kink-{name}-2.safetensors", env!("CARGO_MANIFEST_DIR"));
        let model = Model::load(path, &problem).unwrap();
        predict(&model, &problem, &sample_range(1.0, 2.0)).unwrap();
        assert_failed(predict(&model, &problem, &[30.0]), &["k = 30"]);
    }
}

/// Picard's iteration converges linearly. For the largest `k` it reaches the iteration limit above the tolerance.
#[test]
fn an_iteration_that_ends_within_the_acceptable_error_succeeds() {
    let [newton, picard] = ["rows = newton", "rows = picard, first_guess = random"].map(|settings| {
        let (problem, model) = load_bratu(settings);
        predict(&model, &problem, &sample_range(0.5, 3.0)).unwrap().concat()
    });
    for (expected, actual) in newton.iter().zip(picard) {
        assert!((actual - expected).abs() < 1e-5, "{actual}, expected {expected}");
    }
}

#[test]
fn too_few_stated_steps_fail() {
    let (problem, model) = load_bratu("newton_steps = 2, first_guess = zero");
    assert_failed(predict(&model, &problem, &[3.0]), &["iteration limit", "Raise `newton_steps`"]);
}

#[test]
fn one_stated_step_solves_a_linear_problem() {
    let text = "domain x in [0, 1]; field u; param k = 1.5 in [1, 2]; u_xx = k^2*u; u = exp(k*x) on boundary";
    let bytes = train_model(&parse_problem(text, SMALL_NETWORK), Method::Newton, 5).to_bytes();
    let problem = parse_problem(text, "newton_steps = 1");
    let values = predict(&Model::from_bytes(&bytes, &problem).unwrap(), &problem, &[1.23]).unwrap();
    assert!((values[0][0] - 0.615f64.exp()).abs() < 1e-4, "{values:?}");
}

#[test]
fn a_blow_up_names_its_time_slab() {
    let text = "domain t in [0, 1]; field y; param k = 0.3 in [0.1, 0.5]; y_t = k*y^2; y = 1 at t = 0";
    let problem = parse_problem(text, &format!("{SMALL_NETWORK}, time_blocks = 4"));
    let model = train_model(&problem, Method::Newton, 5);
    predict(&model, &problem, &sample_range(0.1, 0.5)).unwrap();
    // The solution 1/(1 - kt) blows up at t = 1/3.
    assert_failed(predict(&model, &problem, &[3.0]), &["time slab 2 of 4"]);
}

#[test]
fn equations_that_are_undefined_for_the_task_fail() {
    let text = "domain x in [0, 1]; field u; param k = 1.5 in [1, 2]; u_xx = sqrt(k)*u; u = 1 on boundary";
    let problem = parse_problem(text, SMALL_NETWORK);
    assert_failed(predict(&train_model(&problem, Method::Newton, 0), &problem, &[-1.0]), &["residuals are not finite"]);
}
