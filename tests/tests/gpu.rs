//! Compares a GPU with the CPU. These tests run on a real GPU, or on the simulator that `.ci/features` sets up.

use raphson::{Device, Family, Model, Pde, Points, Problem, Task, TrainOptions, Training};
use raphson_tests::{assert_error_within_estimate, relative_error, sample_points};

const GPU: Device = Device::Cuda(0);
const UNIT_SQUARE: [[f64; 2]; 2] = [[0.0, 1.0], [0.0, 1.0]];
const UNIT_INTERVAL: [[f64; 2]; 1] = [[0.0, 1.0]];

// A system with time slabs, a periodic boundary and an input. Its error is well above rounding.
raphson::pde! {
    struct Drift;
    domain x in [0, 1], t in [0, 1];
    field u, v;
    param c = 1 in [0.5, 1];
    input h(x) = 2;
    exact [u, v] = [exp(sin(2*pi*x - c*t)/2), h*exp(-c*t)];
    u_t + v*u_x - u_xx/10 = exact;
    v_t + v^2/4 - u = exact;
    [u, v] = exact at t = 0;
    periodic x;
    method { width = 48, depth = 1, time_blocks = 2, train_tasks = 3, validation_tasks = 2 }
}

/// In longer runs SOAP amplifies rounding errors, so that results differ between any two machines.
fn train_two_steps(pde: &impl Pde, device: Device) -> raphson::Result<Training> {
    raphson::train_with(&Family::new(pde), TrainOptions { steps: Some(2), device, ..TrainOptions::default() })
}

fn create_drift_tasks(count: usize) -> Vec<Task> {
    (0..count).map(|k| Drift { c: 0.5 + 0.5 * k as f64 / count as f64 }.task()).collect()
}

fn exact_drift_solution(c: f64) -> impl Fn(&[f64]) -> Vec<f64> {
    move |point| {
        let x = point[0];
        let t = point[1];
        vec![((std::f64::consts::TAU * x - c * t).sin() / 2.0).exp(), 2.0 * (-c * t).exp()]
    }
}

/// The GPU solves the tasks one by one, which captures a graph if there are enough, and then as a batch.
fn assert_gpu_matches_cpu(model_bytes: &[u8], problem: &Problem, tasks: &[Task], points: &Points) {
    let load_model = |device| Model::from_bytes(model_bytes, problem).unwrap().on(device).unwrap();
    let cpu_model = load_model(Device::Cpu);
    let gpu_model = load_model(GPU);
    let expected = cpu_model.predictor(problem, points).unwrap().predict_all(tasks).unwrap();
    let gpu_predictor = gpu_model.predictor(problem, points).unwrap();
    let individual: Vec<_> = tasks.iter().map(|task| gpu_predictor.predict(task).unwrap()).collect();
    let batched = gpu_predictor.predict_all(tasks).unwrap();
    for (mode, actual) in [("individual", individual), ("batched", batched)] {
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().flatten().zip(expected.iter().flatten()) {
            assert!((actual - expected).abs() < 1e-6, "{mode} solve: got {actual:e}, expected {expected:e}");
        }
    }
}

#[test]
#[ignore = "needs a GPU, or the simulator"]
fn a_model_from_the_cpu_solves_on_a_gpu() {
    let task = Drift::default().task();
    let model_bytes = train_two_steps(&Drift::default(), Device::Cpu).unwrap().model.to_bytes();
    let points = sample_points(&task, &UNIT_SQUARE, 300);
    for settings in ["rows = newton", "rows = picard, first_guess = start"] {
        let problem = task.problem().with_method(settings).unwrap();
        assert_gpu_matches_cpu(&model_bytes, &problem, &create_drift_tasks(9), &points);
    }
}

#[test]
#[ignore = "needs a GPU, or the simulator"]
fn an_underdetermined_system_with_a_split_and_a_filter_on_a_gpu() {
    let source = "domain x in [0, 1]; field u; param k = 2 in [1, 3]; split x = 0.4; let a = if(x < 0.4, 1, k)
        diff(a*u_x, x) = u^3; jump(u) = 0 at x = 0.4; jump(a*u_x) = 0 at x = 0.4; u = 1 on boundary where x < 0.5; u = 0 at x = 1
        method { width = 60, depth = 1, points = 36, train_tasks = 3, validation_tasks = 2 }";
    let problem = Problem::parse(source).unwrap();
    let model_bytes = train_two_steps(&problem, GPU).unwrap().model.to_bytes();
    let tasks = [1.2, 2.7].map(|k| problem.task().with("k", k).unwrap());
    assert_gpu_matches_cpu(&model_bytes, &problem, &tasks, &sample_points(&problem, &UNIT_INTERVAL, 50));
}

#[test]
#[ignore = "needs a GPU, or the simulator"]
fn a_system_that_reuses_its_factorization_on_a_gpu() {
    let problem = Problem::parse(raphson_tests::COUPLED).unwrap();
    let model_bytes = train_two_steps(&problem, Device::Cpu).unwrap().model.to_bytes();
    let tasks = [1.2, 1.6].map(|k| problem.task().with("k", k).unwrap());
    assert_gpu_matches_cpu(&model_bytes, &problem, &tasks, &sample_points(&problem, &UNIT_INTERVAL, 50));
}

#[test]
#[ignore = "needs a GPU, or the simulator"]
fn training_on_a_gpu_matches_the_cpu_and_its_model_solves_on_the_cpu() {
    let cpu_training = train_two_steps(&Drift::default(), Device::Cpu).unwrap();
    let gpu_training = train_two_steps(&Drift::default(), GPU).unwrap();
    let cpu_loss = cpu_training.history.last().unwrap().loss;
    let gpu_loss = gpu_training.history.last().unwrap().loss;
    assert!(
        (cpu_loss / gpu_loss - 1.0).abs() < 1e-3,
        "the loss is {cpu_loss:e} on the CPU and {gpu_loss:e} on the GPU"
    );
    let solution = gpu_training.model.on(Device::Cpu).unwrap().solve(&Drift { c: 0.7 }).unwrap();
    assert!(assert_error_within_estimate(&solution, &UNIT_SQUARE, exact_drift_solution(0.7)) < 1e-3);
}

#[test]
#[ignore = "needs the simulator, with little memory"]
fn on_a_tiny_gpu_batches_shrink_and_a_large_model_is_rejected() {
    let model = train_two_steps(&Drift::default(), Device::Cpu).unwrap().model.on(GPU).unwrap();
    let tasks = create_drift_tasks(20);
    let points = sample_points(&Drift::default(), &UNIT_SQUARE, 100);
    let predictions = model.predictor(&tasks[0], &points).unwrap().predict_all(&tasks).unwrap();
    for (task, values) in tasks.iter().zip(predictions) {
        assert!(relative_error(&values, &points, exact_drift_solution(task.params()[0])) < 1e-3);
    }
    let large_problem = Drift::default().task().problem().with_method("width = 400").unwrap();
    assert!(train_two_steps(&large_problem, GPU).err().unwrap().to_string().contains("too little free memory"));
}
