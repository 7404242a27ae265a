//! Runs the manual's commands in order, with the files that it shows.

use raphson::{Model, Points, SolveOptions};
use raphson_equations::Burgers;
use raphson_tests::{assert_error_within_estimate, cole_hopf};

use crate::harness::TestDirectory;

/// Half of the default, and enough to reach the paper's error on Burgers.
const TRAINING_STEP_COUNT: usize = 300;

/// Runs each line of the page's `sh` blocks that calls `raphson`, and returns their count. A block whose fence has a
/// file name after the language is written to that file.
fn run_page(directory: &TestDirectory, page: &str) -> usize {
    let mut command_count = 0;
    for (fence, body) in page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        if let Some((_, file_name)) = fence.split_once(' ') {
            directory.write(file_name, body);
        }
        for line in body.lines().filter(|_| fence == "sh") {
            let arguments =
                line.strip_prefix("raphson ").or(line.strip_prefix("cargo run --release -p raphson-cli -- "));
            let Some(arguments) = arguments else { continue };
            if arguments.contains("--method newton") && !arguments.contains("--steps") {
                directory.run_successfully(&format!("{arguments} --steps {TRAINING_STEP_COUNT}"));
            } else {
                directory.run_successfully(arguments);
            }
            command_count += 1;
        }
    }
    command_count
}

/// One test makes both checks, since training this model takes as long as all the other tests together.
#[test]
fn readme_commands_run_and_their_model_reaches_the_papers_error() {
    let directory = TestDirectory::empty();
    std::fs::create_dir(directory.path("equations")).unwrap();
    directory.write("equations/burgers.pde", include_str!("../../../equations/burgers.pde"));
    assert_eq!(run_page(&directory, include_str!("../../../README.md")), 5);

    let bounds = [[-1.0, 1.0], [0.0, 1.0]];
    let reduced = Model::load(directory.path("burgers.safetensors"), &Burgers::default()).unwrap();
    assert!(measure_burgers_mse(&reduced) < 1e-11);
    for g in [0.001, 0.0137, 0.05] {
        let solution = reduced.solve(&Burgers { g }).unwrap();
        assert_error_within_estimate(&solution, &bounds, |point| vec![cole_hopf(g, point[0], point[1])]);
        assert!(solution.newton_steps() <= 3, "{}", solution.newton_steps());
    }

    let model = Model::load(directory.path("pinet.safetensors"), &Burgers::default()).unwrap();
    let mse = measure_burgers_mse(&model);
    assert!(mse < 1.79e-6, "{mse:e}");

    let solution = model.solve(&Burgers { g: 0.004 }).unwrap();
    assert_error_within_estimate(&solution, &bounds, |point| vec![cole_hopf(0.004, point[0], point[1])]);
    assert!(solution.newton_steps() <= 5, "{}", solution.newton_steps());

    let outside = model.solve(&Burgers { g: 0.3 }).unwrap();
    assert_error_within_estimate(&outside, &bounds, |point| vec![cole_hopf(0.3, point[0], point[1])]);

    let options = SolveOptions { tol: Some(1e-8), ..SolveOptions::default() };
    let refined = model.solve_with(&Burgers { g: 0.02 }, options).unwrap();
    assert_error_within_estimate(&refined, &bounds, |point| vec![cole_hopf(0.02, point[0], point[1])]);
}

/// The mean squared error against Cole-Hopf on the paper's grid, over viscosities that span the range.
fn measure_burgers_mse(model: &Model) -> f64 {
    let grid = Points::grid(&Burgers::default()).unwrap();
    let tasks = [0.002, 0.013, 0.024, 0.035, 0.046].map(|g| Burgers { g });
    let predictions = model.predictor(&tasks[0], &grid).unwrap().predict_all(&tasks).unwrap();
    let mut squared_error = 0.0;
    for (task, values) in tasks.iter().zip(&predictions) {
        assert_eq!(values.len(), 129 * 51);
        for (point, value) in grid.iter().zip(values) {
            squared_error += (value - cole_hopf(task.g, point[0], point[1])).powi(2);
        }
    }
    squared_error / (tasks.len() * grid.iter().len()) as f64
}

#[test]
fn tutorial_commands_run() {
    let directory = TestDirectory::empty();
    assert!(run_page(&directory, include_str!("../../../docs/tutorial.md")) >= 10);
    let count_steps = |flags: &str| {
        directory.run_json(&format!("solve rod.pde --tasks tasks.csv --tol 1e-5{flags}"))["newton_steps"]
            .as_u64()
            .unwrap()
    };
    assert!(5 * count_steps(" --model rod.safetensors") < count_steps(""));
}
