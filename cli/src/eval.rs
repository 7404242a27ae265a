//! `raphson eval`.

use raphson::{Problem, Result};
use serde_json::json;

use crate::arguments::{EvalArguments, GlobalArguments};
use crate::console::{self, ProgressDisplay, Report, clamp_to_finite};
use crate::inputs::load_model;

pub fn run(arguments: &EvalArguments, global: &GlobalArguments) -> Result<Report> {
    let problem = arguments.tasks.configure_problem(Problem::from_file(&arguments.tasks.file)?)?;
    let family = arguments.tasks.build_family(&problem, None)?;
    let model = load_model(&arguments.model, &problem, arguments.bare, global.device)?;

    let progress = ProgressDisplay::new();
    let scores = raphson::evaluate(&model, &family, global.seed, &|stage, fraction| progress.update(stage, fraction))?;
    drop(progress);

    if scores.seen_in_training > 0 {
        console::print_message(&format!("note: {} of these tasks were used in training", scores.seen_in_training));
    }
    if scores.rel_l2.min(scores.rel_l2_off_grid) < scores.label_error_estimate {
        console::print_message(&format!(
            "note: the true values have an estimated error of up to {:.1e}, so a smaller error is not resolved",
            scores.label_error_estimate
        ));
    }
    let is_within_tol = scores.worst_rel_l2 <= scores.tol;
    if !is_within_tol {
        console::print_message(&format!(
            "error: the worst relative error, {:.1e}, is above the tolerance of {:.1e}",
            scores.worst_rel_l2, scores.tol
        ));
    }
    let metrics = [
        ("mse", scores.mse),
        ("rel_l2", scores.rel_l2),
        ("rel_mse", scores.rel_mse),
        ("worst_rel_l2", scores.worst_rel_l2),
        ("mse_off_grid", scores.mse_off_grid),
        ("rel_l2_off_grid", scores.rel_l2_off_grid),
        ("label_error_estimate", scores.label_error_estimate),
        ("solve_one_s", scores.solve_one_s),
        ("solve_batched_s_per_task", scores.solve_batched_s_per_task),
        ("estimate_s", scores.estimate_s),
    ];
    let mut json = json!({ "tasks": scores.tasks });
    let mut text = format!("{:26}{}\n", "tasks", scores.tasks);
    for (key, value) in metrics {
        json[key] = json!(clamp_to_finite(value));
        text += &format!("{key:26}{value:.2e}\n");
    }
    let mut report = Report::new(json, text);
    report.is_trusted = is_within_tol;
    Ok(report)
}
