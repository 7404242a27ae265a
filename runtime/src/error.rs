//! The crate's error type.

use std::path::{Path, PathBuf};

use crate::solver::Solution;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The problem does not compile. The text shows each diagnostic under its source line, with a hint.
    #[error("{0}")]
    Problem(String),
    /// A param, point, table, model or option is invalid.
    #[error("{0}")]
    Input(String),
    #[error("cannot {action} `{}`: {source}", path.display())]
    File { action: &'static str, path: PathBuf, source: std::io::Error },
    /// The tolerance was not reached. Holds the best solution so far, whose `shortfall` gives the location and cause.
    #[error("{}", .0.shortfall().unwrap_or_default())]
    NotConverged(Box<Solution>),
    /// The input is valid, but the computation failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// An adapter for `map_err` that adds `action` and `path` to an I/O error.
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::File { action, path: path.to_owned(), source }
    }
}

/// Delegates to `Display`, because `main` and `unwrap` print errors with `Debug`.
impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{self}")
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let cause = error.to_string();
        let is_out_of_memory = ["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|code| cause.contains(code));
        Self::Failed(if is_out_of_memory {
            "the GPU has too little free memory for this model. End other jobs on it, lower `width`, `depth` or `points`, \
             or use `--device cpu`"
                .to_owned()
        } else {
            format!("the device failed: {cause}")
        })
    }
}
