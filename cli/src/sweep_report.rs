//! The messages and the JSON of `raphson solve`, gathered task by task in bounded memory.

use std::io::{BufWriter, Write};

use raphson::{Deviation, Error, Problem, Reference, Result, Solution};
use serde_json::{Map, Value, json};
use tempfile::SpooledTempFile;

use crate::console::{self, Report, clamp_to_finite};

/// The tasks' JSON moves to a temporary file once it is this long.
const MAX_JSON_BYTES_IN_MEMORY: usize = 1 << 22;
/// If no task has a result, only the first error is shown. So this many messages wait for the first result.
const MAX_DEFERRED_MESSAGE_COUNT: usize = 1000;

/// What is reported of one task's result.
pub struct TaskSummary<'a> {
    pub error_estimate: f64,
    pub tol: f64,
    pub shortfall: Option<&'a str>,
    pub newton_steps: usize,
    pub seconds: f64,
    pub estimate_seconds: f64,
    pub unknowns: &'a [(&'a str, f64)],
    pub rms_misfit: Option<f64>,
    pub outputs: &'a [f64],
    pub gradients: &'a [f64],
}

/// Orders tasks from the best to the worst.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Severity {
    has_failed: bool,
    error_estimate: f64,
}

#[derive(Default)]
struct Totals {
    task_count: usize,
    newton_steps: usize,
    solve_seconds: f64,
    estimate_seconds: f64,
    max_estimate: f64,
    max_tol: f64,
    max_reference_error: Option<f64>,
}

pub struct SweepReport<'a> {
    output_names: Vec<&'a str>,
    param_names: Vec<&'a str>,
    is_sweep: bool,
    as_json: bool,
    prints_outputs: bool,
    /// The wall time of the solves.
    pub elapsed_seconds: f64,
    totals: Totals,
    worst: Option<(Severity, Value)>,
    task_json: BufWriter<SpooledTempFile>,
    has_result: bool,
    first_error: Option<Error>,
    deferred_messages: Vec<String>,
}

impl<'a> SweepReport<'a> {
    pub fn new(problem: &'a Problem, is_sweep: bool, as_json: bool, prints_outputs: bool) -> Self {
        Self {
            output_names: problem.outputs(),
            param_names: problem.params(),
            is_sweep,
            as_json,
            prints_outputs,
            elapsed_seconds: 0.0,
            totals: Totals::default(),
            worst: None,
            task_json: BufWriter::new(SpooledTempFile::new(MAX_JSON_BYTES_IN_MEMORY)),
            has_result: false,
            first_error: None,
            deferred_messages: Vec::new(),
        }
    }

    /// Prints one task's messages, and records it.
    pub fn add_outcome(
        &mut self,
        index: usize,
        outcome: Result<Solution>,
        reference: Option<&Reference>,
    ) -> Result<()> {
        let solution = match outcome {
            Ok(solution) => solution,
            Err(error) => return self.add_error(index, error),
        };
        let summary = TaskSummary {
            error_estimate: solution.error_estimate(),
            tol: solution.tol(),
            shortfall: solution.shortfall(),
            newton_steps: solution.newton_steps(),
            seconds: solution.seconds(),
            estimate_seconds: solution.estimate_seconds(),
            unknowns: &solution.unknowns(),
            rms_misfit: solution.rms_misfit(),
            outputs: solution.output_values(),
            gradients: solution.gradients(),
        };
        let mut json = self.describe_result(index, &summary);
        if let Some(reference) = reference {
            self.compare_with_reference(index, &solution, reference, &mut json)?;
        }
        self.record(summary.shortfall.is_some(), summary.error_estimate, json)
    }

    /// Records a task that has converged.
    pub fn add_summary(&mut self, index: usize, summary: &TaskSummary) -> Result<()> {
        let json = self.describe_result(index, summary);
        self.record(false, summary.error_estimate, json)
    }

    fn add_error(&mut self, index: usize, error: Error) -> Result<()> {
        let prefix = self.format_prefix(index);
        self.deferred_messages.push(format!("error: {prefix}it has no result, and no fields in the output\n{error}"));
        if self.has_result || self.deferred_messages.len() >= MAX_DEFERRED_MESSAGE_COUNT {
            self.print_deferred_messages();
        }
        let json = json!({ "converged": false, "error_estimate": f64::MAX, "message": error.to_string() });
        self.first_error.get_or_insert(error);
        self.record(true, f64::INFINITY, json)
    }

    fn print_deferred_messages(&mut self) {
        self.deferred_messages.drain(..).for_each(|message| console::print_above_progress(&message));
    }

    fn format_prefix(&self, index: usize) -> String {
        if self.is_sweep { format!("task {index}: ") } else { String::new() }
    }

    /// Prints a result's messages, and adds it to the totals. Returns its JSON, or null if none is requested.
    fn describe_result(&mut self, index: usize, summary: &TaskSummary) -> Value {
        self.has_result = true;
        self.print_deferred_messages();
        let totals = &mut self.totals;
        totals.newton_steps += summary.newton_steps;
        totals.solve_seconds += summary.seconds;
        totals.estimate_seconds += summary.estimate_seconds;
        totals.max_tol = totals.max_tol.max(summary.tol);

        let print = |message: std::fmt::Arguments| {
            console::print_above_progress(&format!("{}{message}", self.format_prefix(index)));
        };
        if let Some(shortfall) = summary.shortfall {
            console::print_above_progress(&format!("error: {}{shortfall}", self.format_prefix(index)));
        }
        summary.unknowns.iter().for_each(|(name, value)| print(format_args!("{name} = {value}")));
        summary.rms_misfit.inspect(|misfit| print(format_args!("rms misfit {misfit:.2e}")));
        let outputs = || self.output_names.iter().copied().zip(summary.outputs.iter().copied());
        let gradients = || self.output_names.iter().zip(summary.gradients.chunks(self.param_names.len().max(1)));
        if self.prints_outputs {
            outputs().for_each(|(name, value)| print(format_args!("{name} = {}", json!(value))));
            for (output, row) in gradients() {
                for (param, value) in self.param_names.iter().zip(row) {
                    print(format_args!("d({output})/d({param}) = {}", json!(value)));
                }
            }
        }
        if !self.as_json {
            return Value::Null;
        }
        let mut json = json!({
            "converged": summary.shortfall.is_none(),
            "error_estimate": clamp_to_finite(summary.error_estimate),
            "tol": summary.tol,
            "newton_steps": summary.newton_steps,
            "seconds": summary.seconds,
            "estimate_s": summary.estimate_seconds,
            "message": summary.shortfall,
        });
        json["unknowns"] = to_object(summary.unknowns.iter().copied());
        if let Some(misfit) = summary.rms_misfit {
            json["fit"] = json!({ "rms_misfit": misfit });
        }
        json["outputs"] = to_object(outputs());
        for (&output, row) in gradients() {
            json["gradients"][output] = to_object(self.param_names.iter().copied().zip(row.iter().copied()));
        }
        json
    }

    fn compare_with_reference(
        &mut self,
        index: usize,
        solution: &Solution,
        reference: &Reference,
        json: &mut Value,
    ) -> Result<()> {
        let prefix = self.format_prefix(index);
        let mut max_relative_error = 0.0;
        for Deviation { field, relative, largest, .. } in reference.deviations(solution)? {
            console::print_above_progress(&format!(
                "{prefix}against the reference, {field} has a relative L2 error of {relative:.1e}, and {largest:.1e} at most"
            ));
            max_relative_error = clamp_to_finite(relative).max(max_relative_error);
            json["reference"][field] =
                json!({ "rel_l2": clamp_to_finite(relative), "max_abs": clamp_to_finite(largest) });
            json["reference_error"] = json!(max_relative_error);
            let total = &mut self.totals.max_reference_error;
            *total = Some(max_relative_error.max(total.unwrap_or(0.0)));
        }
        Ok(())
    }

    fn record(&mut self, has_failed: bool, error_estimate: f64, json: Value) -> Result<()> {
        if self.as_json && self.is_sweep {
            let separator: &[u8] = if self.totals.task_count == 0 { b"" } else { b"," };
            self.task_json.write_all(separator).map_err(spool_error)?;
            serde_json::to_writer(&mut self.task_json, &json).map_err(spool_error)?;
        }
        let severity = Severity { has_failed, error_estimate: clamp_to_finite(error_estimate) };
        self.totals.task_count += 1;
        self.totals.max_estimate = self.totals.max_estimate.max(severity.error_estimate);
        if self.worst.as_ref().is_none_or(|(worst, _)| severity >= *worst) {
            self.worst = Some((severity, json));
        }
        Ok(())
    }

    /// Prints a summary. The report is the worst task's, with the steps and times of all tasks. If no task has a result,
    /// returns the first task's error.
    pub fn finish(self) -> Result<Report> {
        let Some((severity, mut json)) = self.worst.filter(|_| self.has_result) else {
            return Err(match self.first_error {
                Some(Error::Problem(diagnostics)) if self.is_sweep => {
                    Error::Problem(format!("{diagnostics}\nThis is in task 0, and no task has a result."))
                }
                other => other.unwrap_or_else(|| Error::Input("there is no task to solve".to_owned())),
            });
        };
        let Totals { task_count, newton_steps, max_estimate, max_tol, .. } = self.totals;
        // Tasks run in parallel, so their times give only the proportions in which the elapsed time is split.
        let task_seconds = self.totals.solve_seconds + self.totals.estimate_seconds;
        let estimate_seconds =
            self.elapsed_seconds * self.totals.estimate_seconds / task_seconds.max(f64::MIN_POSITIVE);
        let solve_seconds = self.elapsed_seconds - estimate_seconds;

        let mut summary = if self.is_sweep { format!("{task_count} tasks, worst ") } else { String::new() };
        let estimate = if max_estimate == f64::MAX { "unknown".to_owned() } else { format!("{max_estimate:.1e}") };
        summary += &format!("error estimate {estimate} (tolerance {max_tol:.1e}); ");
        summary += &format!("{newton_steps} Newton steps in {solve_seconds:.3} s");
        if estimate_seconds > 0.0 {
            summary += &format!(", and {estimate_seconds:.3} s for the estimate");
        }
        console::print_message(&summary);

        json["seconds"] = json!(solve_seconds);
        json["estimate_s"] = json!(estimate_seconds);
        json["newton_steps"] = json!(newton_steps);
        if let Some(max_reference_error) = self.totals.max_reference_error {
            json["reference_error"] = json!(max_reference_error);
        }
        let mut report = Report::from_json(json);
        report.is_trusted = !severity.has_failed;
        report.spooled_tasks = self.is_sweep.then(|| self.task_json.into_inner().map_err(spool_error)).transpose()?;
        Ok(report)
    }
}

fn to_object<'n>(pairs: impl Iterator<Item = (&'n str, f64)>) -> Value {
    pairs.map(|(name, value)| (name.to_owned(), json!(value))).collect::<Map<_, _>>().into()
}

fn spool_error(cause: impl std::fmt::Display) -> Error {
    Error::Failed(format!("cannot keep the tasks' JSON in a temporary file: {cause}"))
}
