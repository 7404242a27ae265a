//! A trained and scored model as one row of a table, cached on disk once it is finished.

use std::path::PathBuf;

use raphson::{AtomicFile, Family, Method, Model, Pde, Problem, TrainOptions};
use serde_json::{Value, json};

use crate::{Options, Outcome, TEST_SEED, memory};

/// Prints the header of a Markdown table.
pub fn print_header(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// `value` as a number, or NaN.
pub fn get_number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

/// Parses one of the files in `equations/`.
pub fn parse_equation(name: &str) -> Outcome<Problem> {
    let entry = raphson_equations::ALL.iter().find(|(file, ..)| *file == name);
    let (_, source, ..) = entry.ok_or_else(|| format!("there is no equation `{name}`"))?;
    // These files have no network setting, so that `train` gives a reduced model by default.
    let settings = match name {
        "klein_gordon" => "depth = 1",
        "diffusion_reaction" => "depth = 1, width = 704, points = 2800",
        _ => "",
    };
    Ok(Problem::parse(source)?.with_method(settings)?)
}

pub struct Row {
    pub name: String,
    pub problem: Problem,
    /// The name and value of a param that does not vary in the family.
    pub fixed_param: Option<(&'static str, f64)>,
    method: Method,
    /// The training steps at `--budget 1`.
    step_count: usize,
}

impl Row {
    pub fn new(name: &str, problem: Problem, method: Method, step_count: usize) -> Self {
        Self { name: name.to_owned(), problem, fixed_param: None, method, step_count }
    }

    /// Whether `--only` selects this row. A pattern that ends in `.` matches at the end of the name.
    pub fn is_selected(&self, options: &Options) -> bool {
        options.only.is_empty() || options.only.iter().any(|pattern| format!("{}.", self.name).contains(pattern))
    }

    fn scaled_step_count(&self, options: &Options) -> usize {
        (self.step_count as f64 * options.budget).round() as usize
    }

    fn cache_path(&self, options: &Options, extension: &str) -> PathBuf {
        let name = format!("{} {} {}.{extension}", self.name, self.scaled_step_count(options), options.device);
        options.rows.join(name.replace([' ', ':'], "_"))
    }

    pub fn family(&self) -> Outcome<Family> {
        Ok(match self.fixed_param {
            Some((name, value)) => Family::new(&self.problem.task().with(name, value)?).holding(name),
            // A plain PINN solves only the task that it was trained on.
            None if self.method == Method::Pinn => Family::of([self.problem.task()])?,
            None => Family::new(&self.problem),
        })
    }

    /// Loads the model with the settings of `problem`, after training it if it is not cached.
    pub fn load_model(&self, options: &Options, problem: &Problem) -> Outcome<Model> {
        let path = self.cache_path(options, "safetensors");
        if !path.exists() {
            self.measure(options)?;
        }
        Ok(Model::load(path, problem)?.on(options.device)?)
    }

    /// Trains and scores the model, or reads the cached measurements.
    pub fn measure(&self, options: &Options) -> Outcome<Value> {
        let json_path = self.cache_path(options, "json");
        if let Ok(text) = std::fs::read_to_string(&json_path) {
            return Ok(text.parse()?);
        }
        memory::reset_peak();
        let family = self.family()?;
        let checkpoint = self.cache_path(options, "checkpoint");
        let train_options = TrainOptions {
            steps: Some(self.scaled_step_count(options)),
            method: self.method,
            device: options.device,
            checkpoint: Some(&checkpoint),
            ..Default::default()
        };
        let training = raphson::train_with(&family, train_options)?;
        let mut measurements = json!({
            "seconds": training.seconds,
            "history": training.history,
            "mebibytes": memory::read_peak_mebibytes(),
        });
        training.model.save(self.cache_path(options, "safetensors"))?;
        measurements["scores"] = score_model(&training.model, &family)?;
        if let Ok(bare_model) = training.model.bare() {
            measurements["bare"] = score_model(&bare_model, &family)?;
        }
        AtomicFile::new(json_path)?.write(|writer| write!(writer, "{measurements}"))?;
        // A short run writes no checkpoint.
        let _ = std::fs::remove_file(checkpoint);
        Ok(measurements)
    }
}

fn score_model(model: &Model, family: &Family) -> Outcome<Value> {
    let scores = raphson::evaluate(model, family, TEST_SEED, &|_, _| ())?;
    Ok(json!({
        "mse": scores.mse,
        "mse_off_grid": scores.mse_off_grid,
        "rel_l2": scores.rel_l2,
        "rel_l2_off_grid": scores.rel_l2_off_grid,
        "rel_mse": scores.rel_mse,
        "rel_mse_off_grid": scores.rel_mse_off_grid,
        "worst_rel_l2": scores.worst_rel_l2,
        "solve_one_s": scores.solve_one_s,
    }))
}
