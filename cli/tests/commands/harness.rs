//! Runs the binary in a temporary directory.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use raphson_tests::ROUNDING_ERROR;
use serde_json::Value;

/// With the default `f`, its solution is `k*x*(1 - x)/2`.
pub const ROD: &str =
    "domain x in [0, 1]\nfield u\nparam k = 2 in [1, 4]\ninput f(x) = 1\n-u_xx = k*f\nu = 0 on boundary\n";

/// It has few features, so that optimiser steps are fast and training never converges early. Its loose `tol`
/// lets a short training exit with 0.
pub const FRONT: &str = "domain x in [-1, 1]; field u; param k = 9 in [5, 20]; exact u = tanh(k*x)
    u_xx - u^3 = exact; u = exact on boundary
    method { width = 5, depth = 2, train_tasks = 4, validation_tasks = 2, tol = 0.9 }";

/// How far the error at a few points may exceed the estimate, which is a norm over the whole domain.
const MAX_ERROR_OVER_ESTIMATE: f64 = 10.0;

pub struct TestDirectory(tempfile::TempDir);

#[derive(Debug)]
pub struct Output {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestDirectory {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A directory with `files`, [`ROD`] as `rod.pde`, and its midpoint as `mid.csv`.
    pub fn with_files(files: &[(&str, &str)]) -> Self {
        let directory = Self::empty();
        for (name, contents) in [("rod.pde", ROD), ("mid.csv", "x\n0.5\n")].iter().chain(files) {
            directory.write(name, contents);
        }
        directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read_text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn count_files(&self) -> usize {
        std::fs::read_dir(&self.0).unwrap().count()
    }

    /// The binary with space-separated `arguments`, started by `launcher` unless that is empty.
    fn build_command(&self, launcher: &[&str], arguments: &str) -> Command {
        let mut words = launcher.iter().copied().chain([env!("CARGO_BIN_EXE_raphson")]).chain(arguments.split(' '));
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.0);
        command
    }

    pub fn spawn(&self, launcher: &[&str], arguments: &str) -> Child {
        self.build_command(launcher, arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    pub fn run_with_launcher(&self, launcher: &[&str], arguments: &str) -> Output {
        let output = self.build_command(launcher, arguments).output().unwrap();
        Output {
            exit_code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.run_with_launcher(&[], arguments)
    }

    #[track_caller]
    pub fn run_successfully(&self, arguments: &str) -> Output {
        let output = self.run(arguments);
        assert_eq!(output.exit_code, 0, "`{arguments}`: {}", output.stderr);
        output
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &str) -> Value {
        self.run_successfully(&format!("{arguments} --json")).stdout.parse().unwrap()
    }

    /// Asserts that the command exits with 2, with `expected_message` on standard error and nothing on standard output.
    #[track_caller]
    pub fn assert_rejected(&self, arguments: &str, expected_message: &str) {
        let output = self.run(arguments);
        assert!(
            output.exit_code == 2 && output.stderr.contains(expected_message) && output.stdout.is_empty(),
            "expected `{expected_message}`, got {output:?}"
        );
    }

    /// Asserts that a `solve` succeeds, and that its standard output is the table of [`Output::assert_solution`].
    #[track_caller]
    pub fn assert_solves_to(&self, arguments: &str, header: &str, expected_rows: &[&[f64]]) {
        let output = self.run_successfully(arguments);
        output.assert_solution(&output.stdout, header, expected_rows);
    }

    /// Blocks until `process` has written a new `m.safetensors.checkpoint`, or has exited.
    pub fn wait_for_checkpoint(&self, process: &mut Child) {
        let read_checkpoint = || std::fs::read(self.path("m.safetensors.checkpoint")).ok();
        let previous_checkpoint = read_checkpoint();
        while read_checkpoint() == previous_checkpoint && process.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Output {
    /// [`assert_table`] on the `csv` that this `solve` wrote, whose last column is a field. The error of that column must
    /// also be within the error estimate that the command printed.
    #[track_caller]
    pub fn assert_solution(&self, csv: &str, header: &str, expected_rows: &[&[f64]]) {
        let actual_rows = assert_table(csv, header, expected_rows);
        let (_, summary) = self.stderr.rsplit_once("error estimate ").expect("a solve prints its estimate");
        let estimate: f64 = summary.split(' ').next().unwrap().parse().unwrap();
        let mut squared_error = 0.0;
        let mut squared_norm = 0.0;
        for (actual, expected) in actual_rows.iter().zip(expected_rows) {
            let expected_value = expected.last().unwrap();
            squared_error += (actual.last().unwrap() - expected_value).powi(2);
            squared_norm += expected_value.powi(2);
        }
        let error = f64::sqrt(squared_error / squared_norm);
        assert!(
            error <= MAX_ERROR_OVER_ESTIMATE * estimate.max(ROUNDING_ERROR),
            "the true error {error:e} exceeds the estimate {estimate:e}:\n{csv}"
        );
    }
}

/// Asserts the header and the shape of `csv`, and each cell to within 1e-6. Returns its rows.
#[track_caller]
pub fn assert_table(csv: &str, header: &str, expected_rows: &[&[f64]]) -> Vec<Vec<f64>> {
    assert_eq!(csv.lines().next(), Some(header), "{csv}");
    let parse_row = |line: &str| line.split(',').map(|cell| cell.parse().unwrap()).collect::<Vec<f64>>();
    let rows: Vec<_> = csv.lines().skip(1).map(parse_row).collect();
    assert_eq!(rows.len(), expected_rows.len(), "{csv}");
    for (row, expected_row) in rows.iter().zip(expected_rows) {
        assert_eq!(row.len(), expected_row.len(), "{csv}");
        assert!(row.iter().zip(*expected_row).all(|(actual, expected)| (actual - expected).abs() < 1e-6), "{csv}");
    }
    rows
}

#[cfg(unix)]
pub fn send_signal(signal: &str, process_id: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {process_id}")]).status().unwrap().success());
}
