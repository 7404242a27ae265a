//! Size-limited reads and atomic writes.

mod atomic_file;
mod temporary;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use atomic_file::AtomicFile;
pub(crate) use atomic_file::sync_directory;
pub(crate) use temporary::TemporaryPath;
pub use temporary::remove_temporary_files;

use crate::error::{Error, Result};

/// Reads a file, and fails if it is longer than `max_bytes`.
pub(crate) fn read_bytes(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(Error::file("read", path))?;
    if bytes.len() > max_bytes {
        return Err(Error::Input(format!("`{}` is longer than the limit of {} MiB", path.display(), max_bytes >> 20)));
    }
    Ok(bytes)
}

/// Reads a file as UTF-8, or in the encoding that its byte-order mark specifies.
pub(crate) fn read_text(path: &Path, max_bytes: usize) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path, max_bytes)?).0.into_owned())
}

/// The extension of `path` in lower case, or an empty string.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
