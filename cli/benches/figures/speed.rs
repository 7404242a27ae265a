//! Every job through every interface, on a small input and on one ten times as large.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use raphson::{Export, Family, Model, Pde, Points, Problem, Quantities, Results, SolveOptions, Task, TrainOptions};

use crate::rows::print_header;
use crate::{Options, Outcome, memory};

// No default was tuned on this problem.
raphson::include_pde!(struct Reactor, "benches/figures/reactor.pde");
const REACTOR_SOURCE: &str = include_str!("reactor.pde");

const MAX_REPETITIONS: usize = 9;
/// No repetition starts after this time, so a long job runs once.
const REPETITION_BUDGET: Duration = Duration::from_millis(600);

/// The shortest time of several repetitions of `work`.
fn measure_milliseconds<T>(mut work: impl FnMut() -> Outcome<T>) -> Outcome<f64> {
    let deadline = Instant::now() + REPETITION_BUDGET;
    let mut min_milliseconds = f64::INFINITY;
    for _ in (0..MAX_REPETITIONS).take_while(|_| Instant::now() < deadline) {
        let start = Instant::now();
        work()?;
        min_milliseconds = min_milliseconds.min(1e3 * start.elapsed().as_secs_f64());
    }
    Ok(min_milliseconds)
}

fn measure_command(options: &Options, directory: &Path, arguments: &str) -> Outcome<f64> {
    let mut command = Command::new(&options.raphson);
    command.args(arguments.split(' ')).args(["--device", "cpu"]).current_dir(directory);
    measure_milliseconds(|| {
        let output = command.output()?;
        match output.status.code() {
            Some(0 | 1) => Ok(()),
            _ => Err(String::from_utf8_lossy(&output.stderr).into()),
        }
    })
}

#[derive(Clone, Copy, Debug)]
enum Job {
    Solve,
    Train,
    SolveWithModel,
    Predict,
    Write,
}

impl Job {
    /// The smaller of the job's two sizes, and its unit.
    fn small_size(self) -> (usize, &'static str) {
        match self {
            Self::Solve | Self::SolveWithModel | Self::Predict => (4, "tasks"),
            Self::Train => (4, "steps"),
            Self::Write => (100_000, "points"),
        }
    }

    fn run_in_process(self, base_task: &Task, size: usize, directory: &Path) -> Outcome<()> {
        let build_tasks = || -> raphson::Result<Vec<Task>> {
            sample_rates(size).map(|rate| base_task.clone().with("Da", rate)).collect()
        };
        let load_model = || Model::load(directory.join("m.safetensors"), base_task);
        match self {
            Self::Solve => {
                for outcome in raphson::solve_all(&build_tasks()?, SolveOptions::default()) {
                    outcome?;
                }
            }
            Self::Train => {
                train_model(base_task, size)?;
            }
            Self::SolveWithModel => {
                load_model()?.solve_all(&build_tasks()?, SolveOptions::default())?;
            }
            Self::Predict => {
                load_model()?.predictor(base_task, &Points::grid(base_task)?)?.predict_all(&build_tasks()?)?;
            }
            Self::Write => {
                let problem = base_task.problem().with_method(&format_grid_setting(size))?;
                let solution = raphson::solve(&problem)?;
                let quantities = Quantities::new(&problem, &[""; 0])?;
                let results = Results { solutions: &[(None, &solution)], quantities: &quantities, points: None };
                Export::new(directory.join("u.csv"), 1)?.write(&results)?;
            }
        }
        Ok(())
    }

    /// The same job on the command line, if it has one.
    fn command_arguments(self, size: usize) -> Option<String> {
        Some(match self {
            Self::Solve => format!("solve r.pde --tasks {size}.csv"),
            Self::Train => format!("train r.pde -o t.safetensors --steps {size}"),
            Self::SolveWithModel => format!("solve r.pde --model m.safetensors --tasks {size}.csv"),
            Self::Predict => return None,
            Self::Write => format!("solve r.pde -o u.csv --with {}", format_grid_setting(size)),
        })
    }
}

fn train_model(task: &Task, step_count: usize) -> Outcome<Model> {
    let options = TrainOptions { steps: Some(step_count), ..Default::default() };
    Ok(raphson::train_with(&Family::new(task), options)?.model)
}

/// Evenly spaced values in the range of `Da`.
fn sample_rates(count: usize) -> impl Iterator<Item = f64> {
    (0..count).map(move |index| 0.5 + 1.5 * (index as f64 + 0.5) / count as f64)
}

fn format_grid_setting(point_count: usize) -> String {
    format!("grid=[{},1000]", point_count / 1000)
}

pub fn print_table(options: &Options) -> Outcome<()> {
    let temporary_directory = tempfile::tempdir()?;
    let directory = temporary_directory.path();
    let parsed_task = Problem::parse(REACTOR_SOURCE)?.task();
    std::fs::write(directory.join("r.pde"), REACTOR_SOURCE)?;
    train_model(&parsed_task, 25)?.save(directory.join("m.safetensors"))?;

    print_header(&["job", "size", "macro ms", "parsed ms", "command ms", "command, one thread", "MiB"]);
    for let_count in [1000, 10_000] {
        print_check_row(options, directory, let_count)?;
    }
    for job in [Job::Solve, Job::SolveWithModel, Job::Predict, Job::Train, Job::Write] {
        let (small_size, _) = job.small_size();
        for size in [small_size, 10 * small_size] {
            print_job_row(options, directory, &parsed_task, job, size)?;
        }
    }
    Ok(())
}

/// Times the compiler on a chain of `let_count` definitions.
fn print_check_row(options: &Options, directory: &Path, let_count: usize) -> Outcome<()> {
    let mut source = "domain x in [0, 1]; field u; let a0 = u\n".to_owned();
    for index in 1..=let_count {
        source += &format!("let a{index} = a{} + sin({index}*x)*u_x/(1 + {index}*u^2)\n", index - 1);
    }
    source += &format!("u_xx = a{let_count}; u = 0 on boundary");
    std::fs::write(directory.join("long.pde"), &source)?;
    let parse_time = measure_milliseconds(|| Ok(Problem::parse(&source)?))?;
    let command_time = measure_command(options, directory, "check long.pde")?;
    println!("| Check | {let_count} lets | | {parse_time:.0} | {command_time:.0} | | |");
    Ok(())
}

fn print_job_row(options: &Options, directory: &Path, parsed_task: &Task, job: Job, size: usize) -> Outcome<()> {
    let (small_size, unit) = job.small_size();
    let rates: Vec<_> = sample_rates(size.min(100)).map(|rate| rate.to_string()).collect();
    std::fs::write(directory.join(format!("{size}.csv")), format!("Da\n{}", rates.join("\n")))?;

    memory::reset_peak();
    let macro_task = Reactor::default().task();
    let macro_time = measure_milliseconds(|| job.run_in_process(&macro_task, size, directory))?;
    let parsed_time = measure_milliseconds(|| job.run_in_process(parsed_task, size, directory))?;
    let mut command_time = None;
    let mut single_thread_time = None;
    if let Some(arguments) = job.command_arguments(size) {
        command_time = Some(measure_command(options, directory, &arguments)?);
        if size > small_size {
            single_thread_time = Some(measure_command(options, directory, &format!("{arguments} --threads 1"))?);
        }
    }
    let optional_cells = [command_time, single_thread_time, memory::read_peak_mebibytes()]
        .map(|value| value.map_or(String::new(), |value| format!("{value:.0}")))
        .join(" | ");
    println!("| {job:?} | {size} {unit} | {macro_time:.0} | {parsed_time:.0} | {optional_cells} |");
    Ok(())
}
