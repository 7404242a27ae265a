//! Standard output, which holds results, and standard error, which holds progress, messages and the log.

use std::io::{self, ErrorKind, Seek, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use raphson::{Error, Result, Stage};
use serde_json::Value;
use tempfile::SpooledTempFile;

/// Set on every MPI rank but the first.
static IS_SILENT: AtomicBool = AtomicBool::new(false);
/// The progress bar that is on the terminal, if any.
static VISIBLE_BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

#[cfg(feature = "mpi")]
pub fn set_silent(is_silent: bool) {
    IS_SILENT.store(is_silent, Ordering::Relaxed);
}

/// A command's result, as JSON and as text.
#[derive(Default)]
pub struct Report {
    json: Value,
    text: String,
    /// The elements of the key `tasks`, separated by commas. They are too many to keep in memory.
    pub spooled_tasks: Option<SpooledTempFile>,
    /// Whether the command exits with 0.
    pub is_trusted: bool,
}

impl Report {
    pub fn new(json: Value, text: String) -> Self {
        Self { json, text, spooled_tasks: None, is_trusted: true }
    }

    /// A report that prints nothing without `--json`.
    pub fn from_json(json: Value) -> Self {
        Self::new(json, String::new())
    }

    pub fn print(self, as_json: bool) -> Result<()> {
        write_stdout(|stdout| match self.spooled_tasks {
            _ if !as_json => write!(stdout, "{}", self.text),
            None => writeln!(stdout, "{}", self.json),
            Some(mut tasks) => {
                let object = self.json.to_string();
                write!(stdout, "{},\"tasks\":[", object.strip_suffix('}').unwrap_or(&object))?;
                tasks.rewind()?;
                io::copy(&mut tasks, stdout)?;
                writeln!(stdout, "]}}")
            }
        })
    }
}

/// JSON has no infinity or NaN, and `null` could pass a caller's comparison with a tolerance.
pub fn clamp_to_finite(error: f64) -> f64 {
    error.min(f64::MAX)
}

/// Writes to standard output. A broken pipe, as `head` causes, is not an error.
pub fn write_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if IS_SILENT.load(Ordering::Relaxed) {
        return Ok(());
    }
    let mut stdout = io::stdout().lock();
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(source) if source.kind() != ErrorKind::BrokenPipe => {
            Err(Error::File { action: "write", path: "standard output".into(), source })
        }
        _ => Ok(()),
    }
}

/// Prints a line on standard error.
pub fn print_message(message: &str) {
    if !IS_SILENT.load(Ordering::Relaxed) {
        // A failure to write to standard error cannot be reported.
        let _ = writeln!(io::stderr(), "{message}");
    }
}

/// Prints a line on standard error while work is in progress. A visible progress bar is redrawn below the line.
pub fn print_above_progress(message: &str) {
    match &*lock_visible_bar() {
        Some(bar) => bar.suspend(|| print_message(message)),
        None => print_message(message),
    }
}

fn lock_visible_bar() -> MutexGuard<'static, Option<ProgressBar>> {
    VISIBLE_BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A progress bar on a terminal, and an occasional line elsewhere. Short work shows neither.
pub struct ProgressDisplay {
    bar: ProgressBar,
    next_update: Mutex<Instant>,
}

impl ProgressDisplay {
    const BAR_LENGTH: f64 = 1000.0;
    const BAR_DELAY: Duration = Duration::from_millis(300);
    const BAR_INTERVAL: Duration = Duration::from_millis(100);
    const LINE_DELAY: Duration = Duration::from_secs(3);
    const LINE_INTERVAL: Duration = Duration::from_secs(10);

    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::new(Self::BAR_LENGTH as u64).with_style(style);
        let delay = if bar.is_hidden() { Self::LINE_DELAY } else { Self::BAR_DELAY };
        Self { bar, next_update: Mutex::new(Instant::now() + delay) }
    }

    pub fn update(&self, stage: Stage, fraction: f64) {
        let Ok(mut next_update) = self.next_update.lock() else { return };
        if Instant::now() < *next_update {
            return;
        }
        if self.bar.is_hidden() {
            print_message(&format!("{:3.0}% {stage}", 100.0 * fraction));
            *next_update = Instant::now() + Self::LINE_INTERVAL;
        } else {
            // Not registered earlier, since `suspend` would draw the bar before its delay is over.
            lock_visible_bar().get_or_insert_with(|| self.bar.clone());
            self.bar.set_message(stage.to_string());
            self.bar.set_position((fraction * Self::BAR_LENGTH) as u64);
            *next_update = Instant::now() + Self::BAR_INTERVAL;
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        lock_visible_bar().take();
    }
}
