//! `raphson train`.

use std::path::Path;
use std::sync::Once;

use raphson::{
    AtomicFile, CancellationToken, Device, Method, Model, Plot, Problem, Ranks, Result, Stage, StopReason,
    TrainOptions, Training,
};
use serde_json::json;

use crate::arguments::{GlobalArguments, TrainArguments};
use crate::console::{self, ProgressDisplay, Report, clamp_to_finite};
use crate::inputs::{InputFiles, append_suffix};
use crate::interrupt;

static CANCELLATION: CancellationToken = CancellationToken::new();

pub fn run(arguments: &TrainArguments, global: &GlobalArguments, ranks: Option<&dyn Ranks>) -> Result<Report> {
    let problem = arguments.tasks.configure_problem(Problem::from_file(&arguments.tasks.file)?)?;
    let family = arguments.tasks.build_family(&problem, arguments.labels.as_deref())?;

    // The outputs are opened first, so that an invalid path fails before the training time is spent.
    let input_files = InputFiles::new(&problem, arguments.tasks.paths().chain(arguments.labels.as_deref()));
    let output = input_files.open_output(Some(&arguments.output), ranks, |path| AtomicFile::new(path))?;
    let plot = input_files.open_output(arguments.plot.as_deref(), ranks, |path| Plot::new(path))?;
    // A pipe or a device has no directory for a checkpoint.
    let is_regular_file = output.as_ref().is_some_and(|output| !output.is_stream());
    let checkpoint = is_regular_file.then(|| append_suffix(&arguments.output, ".checkpoint"));

    let first_step = Once::new();
    let progress = ProgressDisplay::new();
    let on_progress = |stage: Stage, fraction| {
        // From the first optimiser step on, a cancelled run returns a model.
        if matches!(stage, Stage::Training { .. }) {
            first_step.call_once(|| interrupt::set_action(|| CANCELLATION.cancel()));
        }
        progress.update(stage, fraction);
    };
    let options = TrainOptions {
        seed: global.seed,
        steps: arguments.steps,
        method: arguments.method.unwrap_or_default(),
        tol: arguments.tol,
        device: global.device,
        checkpoint: checkpoint.as_deref(),
        cancellation: Some(&CANCELLATION),
        ranks,
        progress: Some(&on_progress),
    };
    let training = raphson::train_with(&family, options)?;
    drop(progress);
    let Some(output) = output else { return Ok(Report::default()) };

    if training.stop_reason == StopReason::Cancelled {
        save_partial_model(&training.model, output, &arguments.output)?;
    } else {
        write_model(&training.model, output)?;
        // A checkpoint that cannot be removed is harmless: it resumes to this same model.
        let _ = checkpoint.map(std::fs::remove_file);
    }
    if let Some(plot) = plot {
        plot.history(&training.history)?;
    }
    Ok(report_training(
        &training,
        if training.model.method() == Method::Reduced { Device::Cpu } else { global.device.resolve()? },
    ))
}

fn write_model(model: &Model, file: AtomicFile) -> Result<()> {
    file.write(|writer| writer.write_all(&model.to_bytes()))
}

/// Saves the model of a cancelled run. It never replaces an existing file at `output_path`, which may be fully trained.
fn save_partial_model(model: &Model, output: AtomicFile, output_path: &Path) -> Result<()> {
    let mut path = output_path.to_owned();
    if output_path.is_file() {
        path.set_extension("partial.safetensors");
        write_model(model, AtomicFile::new(&path)?)?;
    } else {
        write_model(model, output)?;
    }
    console::print_message(&format!(
        "stopped early: the best model so far is in `{}`, and the same command resumes from here",
        path.display()
    ));
    Ok(())
}

fn report_training(training: &Training, device: Device) -> Report {
    let resumed =
        if training.resumed_at > 0 { format!(", resumed at step {}", training.resumed_at) } else { String::new() };
    let method = training.model.method();
    let step_unit = if method == Method::Reduced { "solutions" } else { "steps" };
    let bare_error = match training.bare_validation_error {
        Some(error) => format!(" with the Newton correction and {error:.1e} bare"),
        None => String::new(),
    };
    console::print_message(&format!(
        "`{method}`: {} {step_unit} in {:.1} s{resumed}; on validation tasks the mean squared error is {:.1e}, and the worst relative \
         error {:.1e}{bare_error}",
        training.steps, training.seconds, training.validation_mse, training.worst_validation_error
    ));
    let is_cancelled = training.stop_reason == StopReason::Cancelled;
    match training.break_even_tasks {
        Some(task_count) => console::print_message(&format!("training pays off from {task_count} tasks on")),
        None if is_cancelled => {}
        None => {
            console::print_message("training never pays off: `solve` with no model is faster than a checked answer")
        }
    }
    if !training.is_within_tol() && !is_cancelled {
        console::print_message(&format!(
            "error: the worst validation error is above the tolerance of {:.1e}. The model is saved; for a better one, \
             raise `--steps`, narrow the ranges or try another `--method`",
            training.tol
        ));
    }
    let mut report = Report::from_json(json!({
        "method": method,
        "break_even_tasks": training.break_even_tasks,
        "steps": training.steps,
        "seconds": training.seconds,
        "validation_mse": training.validation_mse,
        "worst_validation_error": clamp_to_finite(training.worst_validation_error),
        "bare_validation_error": training.bare_validation_error.map(clamp_to_finite),
        "tol": training.tol,
        "resumed_at": training.resumed_at,
        "device": device.to_string(),
        "history": training.history,
    }));
    report.is_trusted = training.is_within_tol() && !is_cancelled;
    report
}
