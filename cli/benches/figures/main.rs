//! The figures of `docs/figures.md`: `cargo bench -p raphson-cli --bench figures -- TABLE [OPTIONS]`.

mod baselines;
mod hypernetworks;
mod memory;
mod newton_pinet;
mod rows;
mod speed;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// No default was tuned on the test tasks of this seed.
const TEST_SEED: u64 = 7;

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Every job through every interface, at two sizes
    Speed,
    /// Solves and training steps beside the JAX baselines
    Baselines,
    /// The problems of the Newton-PINet paper, and three others
    NewtonPinet,
    /// Newton's rows against Picard's, on Burgers
    Picard,
    /// The problems, methods and ranks of the PIHLoRA paper
    Hypernetworks,
}

#[derive(Parser)]
struct Options {
    #[arg(required = true)]
    tables: Vec<Table>,
    /// The fraction of the default training steps to take
    #[arg(long, default_value_t = 1.0)]
    budget: f64,
    /// Only the rows whose names contain this. May be repeated
    #[arg(long)]
    only: Vec<String>,
    /// The directory that caches finished rows, so that an interrupted run resumes
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/figures"))]
    rows: PathBuf,
    /// The directory of `newton_pinet.py` and `pihlora.py`
    #[arg(long)]
    baselines: Option<PathBuf>,
    /// A Python that has JAX and optax
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    #[arg(long, default_value = env!("CARGO_BIN_EXE_raphson"))]
    raphson: PathBuf,
    #[arg(long, default_value = "cpu")]
    device: raphson::Device,
    /// The device's peak in f64, in GFLOP/s
    #[arg(long)]
    peak: Option<f64>,
    /// Cargo passes this to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

/// The command line's allocator, so that the interfaces differ in nothing else.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Outcome<()> {
    let options = Options::parse();
    std::fs::create_dir_all(&options.rows)?;
    options.tables.iter().try_for_each(|table| match table {
        Table::Speed => speed::print_table(&options),
        Table::Baselines => baselines::print(&options),
        Table::NewtonPinet => newton_pinet::print_table(&options),
        Table::Picard => newton_pinet::print_picard_table(&options),
        Table::Hypernetworks => hypernetworks::print_table(&options),
    })
}
