//! The command line's arguments. Their doc comments are the text of `--help`.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Solves nonlinear PDEs as written on paper, and learns whole families of them.
///
/// Exit status: 0 if the result can be trusted, 1 if the tolerance was not reached, 2 if the input is wrong.
#[derive(Parser)]
#[command(name = "raphson", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: GlobalArguments,
}

#[derive(Args)]
pub struct GlobalArguments {
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// Log the solver's and the trainer's decisions on standard error; -vv logs more detail
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
    /// Threads to use [default: one per core]
    #[arg(long, global = true, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Seed of the initial weights and of the sampled tasks
    #[arg(long, global = true, default_value_t = 0)]
    pub seed: u64,
    /// Where a model trains and solves: auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: raphson::Device,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter problem, NAME.pde
    New { name: PathBuf },
    /// Report a problem's errors, without solving it
    Check {
        /// The problem, a .pde file
        file: PathBuf,
        #[command(flatten)]
        aliases: AliasArguments,
    },
    /// Print the residuals and their linearised rows as mathematics
    Explain {
        /// The problem, a .pde file
        file: PathBuf,
        /// Print LaTeX
        #[arg(long)]
        latex: bool,
        /// Print Picard's rows, not Newton's
        #[arg(long)]
        picard: bool,
    },
    /// Write the code of the residuals and their Newton rows
    Compile {
        /// The problem, a .pde file
        file: PathBuf,
        #[arg(long)]
        emit: Language,
        /// The file to write [default: standard output]
        #[arg(short, long)]
        output: Option<PathBuf>,
    },
    /// Solve tasks to a tolerance, with or without a model
    Solve(SolveArguments),
    /// Learn a problem's whole family
    Train(TrainArguments),
    /// Score a model on tasks that training never saw
    Eval(EvalArguments),
    /// Print the script that lets a shell complete these commands
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Language {
    Rust,
    Cuda,
}

#[derive(Args)]
pub struct AliasArguments {
    /// The column or array that holds a name: u=uu, or with an array's dimensions 'u=uu[t,x]'. May be repeated
    #[arg(long, value_name = "NAME=COLUMN")]
    pub map: Vec<String>,
}

#[derive(Args)]
pub struct TaskArguments {
    /// The problem, a .pde file
    pub file: PathBuf,
    /// A param or an input: g=0.02, 'u0=sin(pi*x)' or u0=@u0.csv. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
    /// Many tasks: a table with a column per param
    #[arg(long, value_name = "T.csv")]
    pub tasks: Option<PathBuf>,
    /// Settings that override the problem's `method` block: width=64,rows=picard. May be repeated
    #[arg(long = "with", value_name = "KEY=VALUE")]
    pub settings: Vec<String>,
    #[command(flatten)]
    pub aliases: AliasArguments,
}

#[derive(Args)]
pub struct SolveArguments {
    #[command(flatten)]
    pub tasks: TaskArguments,
    /// Solve with a trained model
    #[arg(long, value_name = "M.safetensors")]
    pub model: Option<PathBuf>,
    /// Take a hypernetwork's prediction alone, with no Newton step after it
    #[arg(long, requires = "model")]
    pub bare: bool,
    /// Where to evaluate: a table with a column per coordinate [default: a regular grid]
    #[arg(long, value_name = "P.csv")]
    pub at: Option<PathBuf>,
    /// The file to write: .csv, .npz or .vtu [default: standard output if --at is given and --json is not]
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
    /// Write a row per task with its params and outputs: .csv or .npz
    #[arg(long, value_name = "OUT")]
    pub outputs: Option<PathBuf>,
    /// Also compute the derivative of each output in each param
    #[arg(long)]
    pub gradient: bool,
    /// Many tasks: this number of them, drawn from the params' ranges by --seed
    #[arg(long, value_name = "N", conflicts_with = "tasks", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=1 << 40))]
    pub sample: Option<usize>,
    /// Also write and plot a derivative, a `let` or a formula: u_x. May be repeated
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub also: Vec<String>,
    /// Draw the result: .png or .svg
    #[arg(long, value_name = "OUT")]
    pub plot: Option<PathBuf>,
    /// Report the error against the fields in this table
    #[arg(long, value_name = "R")]
    pub reference: Option<PathBuf>,
    /// The tolerance on the relative L2 error [default: the problem's, or 1e-6, or the model's own]
    #[arg(long, allow_hyphen_values = true)]
    pub tol: Option<f64>,
}

#[derive(Args)]
pub struct TrainArguments {
    #[command(flatten)]
    pub tasks: TaskArguments,
    /// The model file to write. An interrupted run resumes from M.safetensors.checkpoint
    #[arg(short, long, value_name = "M.safetensors")]
    pub output: PathBuf,
    /// reduced, newton, pinn, finetune, lora, pihlora, hyperpinn, tsb, iwr, poi or dnn [default: reduced, or else newton]
    #[arg(long)]
    pub method: Option<raphson::Method>,
    /// Optimiser steps
    #[arg(long, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..=10_000_000))]
    pub steps: Option<usize>,
    /// The worst validation error to reach [default: the problem's, or 1e-5 for reduced]
    #[arg(long, allow_hyphen_values = true)]
    pub tol: Option<f64>,
    /// Learn from your own solutions: a table with the params (or `task`), the coordinates and the fields
    #[arg(long, value_name = "L")]
    pub labels: Option<PathBuf>,
    /// Draw the training history: .png or .svg
    #[arg(long, value_name = "OUT")]
    pub plot: Option<PathBuf>,
}

#[derive(Args)]
pub struct EvalArguments {
    #[command(flatten)]
    pub tasks: TaskArguments,
    #[arg(long, value_name = "M.safetensors")]
    pub model: PathBuf,
    /// Score a hypernetwork's prediction alone, with no Newton step after it
    #[arg(long)]
    pub bare: bool,
}
