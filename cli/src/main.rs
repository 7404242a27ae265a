//! The command line: arguments in, reports out. Only this crate prints or chooses an exit code.

mod arguments;
mod console;
mod eval;
mod inputs;
mod interrupt;
mod logging;
mod problem;
mod solve;
mod solve_batches;
mod sweep_report;
mod train;

use std::process::ExitCode;

use arguments::{Arguments, Command, GlobalArguments};
use clap::{CommandFactory, Parser};
use console::Report;
use raphson::{Device, Error, Ranks, Result};
use serde_json::json;

/// Newton steps free and allocate many matrices, which the system's allocator would return to the kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The exit code for a missed tolerance, an interrupted run, or work that failed on valid input.
const EXIT_FAILED: u8 = 1;
const EXIT_INVALID_INPUT: u8 = 2;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let as_json = arguments.global.json;
    #[cfg(feature = "mpi")]
    match raphson::Mpi::start() {
        Ok(None) => {}
        Ok(Some(mpi)) => return run_as_rank(arguments, &mpi),
        Err(error) => return report_error(&error, as_json).into(),
    }
    match run_and_print(arguments, None) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => EXIT_FAILED.into(),
        Err(error) => report_error(&error, as_json).into(),
    }
}

/// Only rank 0 prints. A rank that fails reports its error and aborts the others, which would otherwise wait for it.
#[cfg(feature = "mpi")]
fn run_as_rank(arguments: Arguments, mpi: &raphson::Mpi) -> ExitCode {
    let as_json = arguments.global.json;
    let rank = mpi.rank();
    console::set_silent(rank > 0);
    match run_and_print(arguments, Some(mpi)) {
        Ok(false) if rank == 0 => EXIT_FAILED.into(),
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            console::set_silent(false);
            console::print_message(&format!("rank {rank} ends the run:"));
            mpi.abort(report_error(&error, as_json && rank == 0))
        }
    }
}

/// Returns whether the result can be trusted.
fn run_and_print(arguments: Arguments, ranks: Option<&dyn Ranks>) -> Result<bool> {
    configure_process(&arguments.global)?;
    let report = run_command(arguments.command, &arguments.global, ranks)?;
    let is_trusted = report.is_trusted;
    report.print(arguments.global.json)?;
    Ok(is_trusted)
}

/// Prints `error`, and returns its exit code.
fn report_error(error: &Error, as_json: bool) -> u8 {
    match error {
        // Each diagnostic already has the prefix.
        Error::Problem(diagnostics) => console::print_message(diagnostics),
        _ => console::print_message(&format!("error: {error}")),
    }
    if as_json {
        // If standard output fails too, the error is already on standard error.
        let _ = Report::from_json(json!({ "error": error.to_string() })).print(true);
    }
    if matches!(error, Error::Failed(_) | Error::NotConverged(_)) { EXIT_FAILED } else { EXIT_INVALID_INPUT }
}

fn configure_process(global: &GlobalArguments) -> Result<()> {
    logging::install_subscriber(global.verbose);
    interrupt::install_handler(global.json);
    if let Some(thread_count) = global.threads {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count.into()).build_global();
        pool.map_err(|cause| Error::Failed(format!("cannot start {thread_count} threads: {cause}")))?;
    }
    tracing::debug!(version = %env!("CARGO_PKG_VERSION"), threads = rayon::current_num_threads(), "starting");
    tracing::trace!(arguments = ?std::env::args_os().collect::<Vec<_>>());
    // A GPU that is requested explicitly must exist, even if this command would not use it.
    if let Device::Cuda(_) = global.device {
        global.device.resolve()?;
    }
    Ok(())
}

fn run_command(command: Command, global: &GlobalArguments, ranks: Option<&dyn Ranks>) -> Result<Report> {
    let is_distributed = matches!(command, Command::Solve(_) | Command::Train(_));
    if !is_distributed && ranks.is_some_and(|ranks| ranks.rank() > 0) {
        return Ok(Report::default());
    }
    match command {
        Command::New { name } => problem::write_starter(&name),
        Command::Check { file, aliases } => problem::check(&file, &aliases),
        Command::Explain { file, latex, picard } => problem::explain(&file, latex, picard),
        Command::Compile { file, emit, output } => problem::compile(&file, emit, output.as_deref()),
        Command::Solve(arguments) => solve::run(&arguments, global, ranks),
        Command::Train(arguments) => train::run(&arguments, global, ranks),
        Command::Eval(arguments) => eval::run(&arguments, global),
        Command::Completions { shell } => Ok(generate_completions(shell)),
    }
}

fn generate_completions(shell: clap_complete::Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "raphson", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Report::new(json!({ "script": script }), script)
}
