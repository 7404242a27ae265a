//! A seed determines the model's bytes, whatever the thread count and wherever training is interrupted.

use raphson::{CancellationToken, Family, Method, Problem, StopReason, TrainOptions};

use crate::support::{UPTAKE_MODEL, Uptake, parse_kink, train_family, train_model};

#[track_caller]
fn assert_independent_of_thread_count(problem: &Problem, method: Method) {
    let train_on_threads = |thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| train_model(problem, method, 8).to_bytes())
    };
    assert!(train_on_threads(1) == train_on_threads(3), "`{method}` gives different models on 1 and 3 threads");
}

#[test]
fn seed_determines_the_model() {
    let train_with_seed = |seed| {
        let options = TrainOptions { seed, steps: Some(20), ..TrainOptions::default() };
        raphson::train_with(&Family::new(&Uptake::default()), options).unwrap().model.to_bytes()
    };
    assert!(train_with_seed(0) == UPTAKE_MODEL.to_bytes());
    assert!(train_with_seed(1) != UPTAKE_MODEL.to_bytes());
}

/// The problem has enough points, features and tasks for sums over each to be split between threads.
#[test]
fn every_method_gives_the_same_model_on_1_and_3_threads() {
    let source = "domain x in [0, 1], y in [0, 1]; field u; param k = 1.5 in [1, 2]; exact u = exp(-k*x)*cos(3*k*y)
        lap(u) - u^3 = exact; u = exact on boundary
        method { width = 40, depth = 2, train_tasks = 5, validation_tasks = 2 }
        method { pinn_width = 24, pinn_depth = 2, hyper_widths = [16, 16], adapt_steps = 4 }";
    let problem = Problem::parse(source).unwrap();
    for method in Method::NETWORKS {
        assert_independent_of_thread_count(&problem, method);
    }
}

#[test]
fn every_source_of_labels_gives_the_same_model_on_1_and_3_threads() {
    let source = "domain x in [-1, 1], t in [0, 0.5]; field u; param g in [0.2, 0.5]
        u_t + u*u_x = g*u_xx; u = -sin(pi*x) at t = 0; periodic x
        method { width = 12, depth = 2, time_blocks = 2, train_tasks = 4, validation_tasks = 2 }";
    let problem = Problem::parse(source).unwrap();
    for labels in ["fourier", "solve", "none"] {
        assert_independent_of_thread_count(
            &problem.with_method(&format!("labels = {labels}")).unwrap(),
            Method::Newton,
        );
    }
}

#[test]
fn run_that_is_cancelled_after_every_step_gives_the_same_model() {
    let family = Family::new(&parse_kink("adapt_steps = 8, width = 4, depth = 2"));
    let directory = tempfile::tempdir().unwrap();
    let cancellation = CancellationToken::new();
    cancellation.cancel();
    for method in [Method::Newton, Method::Pinn, Method::Poi] {
        let checkpoint = directory.path().join(method.to_string());
        let options = TrainOptions {
            method,
            steps: Some(12),
            checkpoint: Some(&checkpoint),
            cancellation: Some(&cancellation),
            ..TrainOptions::default()
        };
        let mut runs = std::iter::repeat_with(|| raphson::train_with(&family, options).unwrap());
        let last_run = runs.find(|run| run.stop_reason != StopReason::Cancelled).unwrap();
        assert_eq!(last_run.resumed_at + 1, last_run.steps, "{method}");
        assert!(last_run.model.to_bytes() == train_family(&family, method, 12).to_bytes(), "{method}");
    }
}
