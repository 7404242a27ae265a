//! Temporary files and directories, which are removed when dropped, or all together when the process is interrupted.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The path of each [`TemporaryPath`] that exists. `None` after [`remove_temporary_files`].
static REGISTRY: Mutex<Option<BTreeSet<PathBuf>>> = Mutex::new(Some(BTreeSet::new()));

fn lock_registry() -> MutexGuard<'static, Option<BTreeSet<PathBuf>>> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remove_path(path: &Path) {
    // Nothing more can be done about a path that cannot be removed.
    let _ = if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) };
}

/// Removes the temporary files of all unfinished outputs, and fails every later one. Call it before
/// [`std::process::exit`], which runs no destructors.
pub fn remove_temporary_files() {
    let mut registry = lock_registry();
    for path in registry.take().unwrap_or_default() {
        remove_path(&path);
    }
}

/// A file or a directory that is removed unless it is renamed.
pub(crate) struct TemporaryPath(Option<PathBuf>);

impl TemporaryPath {
    /// Calls `create`, which creates `path` and returns a handle to it.
    pub fn create<T>(path: PathBuf, create: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        let mut registry = lock_registry();
        let paths = registry.as_mut().ok_or_else(|| io::Error::other("the process is exiting"))?;
        if paths.contains(&path) {
            return Err(io::Error::other("two outputs have this path; give each its own"));
        }
        let handle = create(&path)?;
        paths.insert(path.clone());
        Ok((Self(Some(path)), handle))
    }

    pub fn path(&self) -> &Path {
        self.0.as_ref().expect("only `rename` and `drop` take the path")
    }

    pub fn rename(mut self, destination: &Path) -> io::Result<()> {
        let mut registry = lock_registry();
        let paths = registry.as_mut().ok_or_else(|| io::Error::other("the process is exiting"))?;
        std::fs::rename(self.path(), destination)?;
        paths.remove(self.path());
        self.0 = None;
        Ok(())
    }
}

impl Drop for TemporaryPath {
    fn drop(&mut self) {
        if let Some(path) = self.0.take()
            && let Some(paths) = lock_registry().as_mut()
        {
            paths.remove(&path);
            remove_path(&path);
        }
    }
}
