//! `--verbose`: prints `tracing` events on standard error.

use std::io::{self, Write};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::time::Uptime;
use tracing_subscriber::prelude::*;

use crate::console;

/// Enables raphson's `debug` events at `verbosity` 1, and its `trace` events above that.
pub fn install_subscriber(verbosity: u8) {
    let level = match verbosity {
        0 => return,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let formatter = tracing_subscriber::fmt::layer().with_timer(Uptime::default()).with_writer(|| ConsoleWriter);
    tracing_subscriber::registry().with(formatter).with(Targets::new().with_target("raphson", level)).init();
}

/// Sends events through the console, which knows of the progress bar and of silent ranks.
struct ConsoleWriter;

impl Write for ConsoleWriter {
    /// The formatter passes each event in one call, with its final newline.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        console::print_above_progress(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
