//! Times solves and training against the papers' methods in JAX, on the same device and in the same run.

use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use raphson::{Device, Family, Method, Stage, TrainOptions};
use serde_json::Value;

use crate::newton_pinet::find_paper_row;
use crate::rows::{get_number, parse_equation, print_header};
use crate::{Options, Outcome, TEST_SEED};

const FAMILIES: [&str; 4] = ["burgers", "klein_gordon", "helmholtz", "cavity"];
/// The paper trains on Burgers for 1000 epochs over 16 tasks.
const BURGERS_TASK_STEP_COUNT: f64 = 16_000.0;
/// The networks, tasks and optimiser of `pihlora.py`. Including the boundary, there are at least its 2921 points.
const PIHLORA_BASELINE_SETTINGS: &str = "hyper_widths = [512, 512, 256, 256, 128, 128], batch = 20, pinn_points = 2601, optimiser = adam, activation = tanh";
/// In a shorter run most steps would include a validation.
const TIMED_STEP_COUNT: usize = 64;

pub fn print(options: &Options) -> Outcome<()> {
    print_header(&["job", "JAX s", "raphson s", "ratio", "note"]);
    for name in FAMILIES {
        compare_newton_pinet(options, name)?;
    }
    if options.only.is_empty() || options.only.iter().any(|filter| "pihlora".contains(filter)) {
        compare_pihlora(options)?;
    }
    Ok(())
}

fn compare_newton_pinet(options: &Options, name: &str) -> Outcome<()> {
    let (row, paper_mse) = find_paper_row(name)?;
    if !row.is_selected(options) {
        return Ok(());
    }
    let training = row.measure(options)?;
    // On a GPU both sides solve all test tasks, up to 64, in one batch.
    let (batch_size, repeat_count) = if options.device == Device::Cpu { ("4", "1") } else { ("64", "5") };
    let baseline = run_baseline(options, &["newton_pinet.py", name, "--batch", batch_size, "--repeats", repeat_count])?;
    let family = row.family()?;
    let scores = raphson::evaluate(&row.load_model(options, &row.problem)?, &family, TEST_SEED, &|_, _| ())?;

    print_comparison(
        &format!("{name}, one solve"),
        get_number(&baseline["solve_one_s"]),
        scores.solve_one_s,
        &format!("MSE {:.1e}; the estimate takes {:.3} s more", scores.mse, scores.estimate_s),
    );
    let gflops = 1e-9 * scores.operations / scores.solve_batched_s_per_task;
    let utilization = options.peak.map_or(String::new(), |peak| format!(", {:.0}% of the peak", 100.0 * gflops / peak));
    print_comparison(
        &format!("{name}, a batch per task"),
        get_number(&baseline["solve_batched_s_per_task"]),
        scores.solve_batched_s_per_task,
        &format!("{gflops:.0} GFLOP/s{utilization}"),
    );
    if name == "burgers" {
        let baseline_step_seconds = get_number(&baseline["train_step_s"]);
        let baseline_batch_size = get_number(&baseline["train_batch"]);
        print_comparison(
            "burgers, a step of newton",
            baseline_step_seconds,
            measure_step_seconds(&family, Method::Newton, options.device)?,
            &format!("JAX's has {baseline_batch_size} tasks"),
        );
        print_comparison(
            "burgers, to the paper's error",
            baseline_step_seconds * BURGERS_TASK_STEP_COUNT / baseline_batch_size,
            find_seconds_to_reach(&training["history"], paper_mse).unwrap_or(f64::NAN),
            "JAX's is one step, scaled",
        );
    }
    Ok(())
}

fn compare_pihlora(options: &Options) -> Outcome<()> {
    let baseline = run_baseline(options, &["pihlora.py"])?;
    let family = Family::new(&parse_equation("kovasznay")?.with_method(PIHLORA_BASELINE_SETTINGS)?);
    for (method, key) in [(Method::Pinn, "pinn_step_s"), (Method::Pihlora, "hyper_step_s")] {
        let seconds = measure_step_seconds(&family, method, options.device)?;
        print_comparison(&format!("kovasznay, a step of {method}"), get_number(&baseline[key]), seconds, "");
    }
    Ok(())
}

/// Runs one of the JAX scripts, and parses the JSON object that it prints.
fn run_baseline(options: &Options, arguments: &[&str]) -> Outcome<Value> {
    let directory = options.baselines.as_ref().ok_or("this table needs `--baselines DIRECTORY`")?;
    let output = Command::new(&options.python)
        .arg("-B")
        .args(arguments)
        .current_dir(directory)
        .env("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        .env("JAX_PLATFORMS", if options.device == Device::Cpu { "cpu" } else { "cuda" })
        .output()?;
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into())
}

fn print_comparison(job: &str, baseline_seconds: f64, seconds: f64, note: &str) {
    println!("| {job} | {baseline_seconds:.3e} | {seconds:.3e} | {:.1} | {note} |", baseline_seconds / seconds);
}

/// The training time at the first record of `history` whose validation error is at most `target_mse`.
fn find_seconds_to_reach(history: &Value, target_mse: f64) -> Option<f64> {
    let record = history.as_array()?.iter().find(|record| get_number(&record["validation_mse"]) <= target_mse)?;
    Some(get_number(&record["seconds"]))
}

/// The median duration of an optimiser step.
fn measure_step_seconds(family: &Family, method: Method, device: Device) -> Outcome<f64> {
    let timestamps = Mutex::new(Vec::new());
    let record_step = |stage: Stage, _| {
        if let Stage::Training { .. } = stage {
            timestamps.lock().expect("the callback does not panic").push(Instant::now());
        }
    };
    let options = TrainOptions {
        method,
        device,
        steps: Some(TIMED_STEP_COUNT),
        progress: Some(&record_step),
        ..Default::default()
    };
    raphson::train_with(family, options)?;
    let mut durations: Vec<_> = timestamps.into_inner()?.windows(2).map(|pair| pair[1] - pair[0]).collect();
    durations.sort();
    Ok(durations[durations.len() / 2].as_secs_f64())
}
