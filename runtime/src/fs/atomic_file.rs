//! An output that replaces its target only once it is complete.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;
use sha2::{Digest, Sha256};

use super::temporary::TemporaryPath;
use crate::error::{Error, Result};

/// The limit on a chain of symbolic links, as in Linux.
const MAX_LINK_COUNT: usize = 40;

/// A file that is written under a temporary name and then renamed to its path. Until then an existing file is
/// unchanged. A pipe, a device or a redirected standard stream cannot be replaced, and is appended to.
///
/// Create it before a long computation, so that an unwritable path is reported immediately. While it exists, no other
/// `AtomicFile` of any process can have the same path.
pub struct AtomicFile {
    /// The path as the caller gave it, for messages.
    path: PathBuf,
    /// Declared before `file`, so that the temporary file is removed while it is still locked.
    destination: Destination,
    file: File,
}

enum Destination {
    /// `target` has no symbolic links, so that a link's target is replaced and not the link.
    File {
        target: PathBuf,
        temporary_path: TemporaryPath,
    },
    /// A broken pipe, as `head` causes, is not an error.
    StandardOutput,
    Stream,
}

impl AtomicFile {
    /// Creates and locks the temporary file. Fails if `path` is read-only, or if another output has it.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (destination, file) = open_destination(path).map_err(Error::file("write", path))?;
        Ok(Self { path: path.to_owned(), destination, file })
    }

    pub(crate) fn standard_output() -> Result<Self> {
        let path = PathBuf::from("standard output");
        let file = Handle::stdout().and_then(|handle| handle.as_file().try_clone());
        Ok(Self { file: file.map_err(Error::file("write", &path))?, path, destination: Destination::StandardOutput })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the output is appended to, and not replaced.
    pub fn is_stream(&self) -> bool {
        self.temporary_path().is_none()
    }

    /// A path in the target's directory that only this output uses. `None` for a stream.
    pub(crate) fn temporary_path(&self) -> Option<&Path> {
        match &self.destination {
            Destination::File { temporary_path, .. } => Some(temporary_path.path()),
            _ => None,
        }
    }

    /// Writes the file with `write_contents`, syncs it, and renames it to its final path.
    pub fn write(mut self, write_contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.append(write_contents)?;
        self.commit()
    }

    /// Adds to the file, through a buffer.
    pub(crate) fn append(&mut self, write_contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let mut writer = BufWriter::new(&self.file);
        match write_contents(&mut writer).and_then(|()| writer.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe && self.is_standard_output() => Ok(()),
            result => result.map_err(Error::file("write", &self.path)),
        }
    }

    fn is_standard_output(&self) -> bool {
        matches!(self.destination, Destination::StandardOutput)
    }

    /// The temporary file, for formats that seek. `None` for a stream.
    pub(crate) fn seekable_file(&self) -> Option<&File> {
        self.temporary_path().map(|_| &self.file)
    }

    /// Renames the file to its final path. When this returns, the file and its name are on the disk.
    pub(crate) fn commit(self) -> Result<()> {
        let Destination::File { target, temporary_path } = self.destination else { return Ok(()) };
        let replace_target = || {
            self.file.sync_all()?;
            temporary_path.rename(&target)?;
            sync_directory(target.parent().expect("the target is absolute and has a file name"))
        };
        replace_target().map_err(Error::file("write", &self.path))
    }
}

/// Makes the renames in `directory` durable, where the platform can open and sync a directory.
pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::InvalidInput | ErrorKind::Unsupported
            ) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn open_destination(path: &Path) -> io::Result<(Destination, File)> {
    if let Ok(metadata) = path.metadata() {
        if metadata.is_file() && metadata.permissions().readonly() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only; write to another file"));
        }
        // A standard stream is duplicated and not reopened, so that its offset stays shared with the shell.
        let is_standard_stream = |stream: &Handle| is_same_file(&metadata, stream);
        if let Some(stream) = Handle::stdout().ok().filter(is_standard_stream) {
            return Ok((Destination::StandardOutput, stream.as_file().try_clone()?));
        }
        if let Some(stream) = Handle::stderr().ok().filter(is_standard_stream) {
            return Ok((Destination::Stream, stream.as_file().try_clone()?));
        }
        // For a regular file this only checks the permission, which a rename would bypass.
        let file = File::options().append(true).open(path)?;
        if !metadata.is_file() || path.starts_with("/dev/fd") || path.starts_with("/proc") {
            return Ok((Destination::Stream, file));
        }
    }
    let target = resolve_links(path)?;
    // Every writer of `target` derives the same name, so the temporary file is also the lock.
    let hash = Sha256::digest(target.file_name().unwrap_or_default().as_encoded_bytes());
    let name = format!(".raphson-{}.tmp", hex::encode(&hash[..8]));
    let (temporary_path, file) = TemporaryPath::create(target.with_file_name(name), create_locked_file)?;
    if let Ok(existing) = target.metadata() {
        file.set_permissions(existing.permissions())?;
    }
    Ok((Destination::File { target, temporary_path }, file))
}

#[cfg(unix)]
fn is_same_file(metadata: &std::fs::Metadata, handle: &Handle) -> bool {
    use std::os::unix::fs::MetadataExt;
    metadata.dev() == handle.dev() && metadata.ino() == handle.ino()
}

/// Only Unix gives the standard streams a path.
#[cfg(not(unix))]
fn is_same_file(_: &std::fs::Metadata, _: &Handle) -> bool {
    false
}

/// Like [`Path::canonicalize`], but the file, or the target of a link, need not exist.
fn resolve_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINK_COUNT {
        let is_directory = path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
        let Some((directory, name)) = path.parent().zip(path.file_name()).filter(|_| !is_directory) else {
            return Err(ErrorKind::IsADirectory.into());
        };
        let directory = directory.canonicalize().map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::new(error.kind(), "its directory does not exist; create it"),
            _ => error,
        })?;
        match path.read_link() {
            Ok(link_target) => path = directory.join(link_target),
            Err(error) if error.kind() == ErrorKind::InvalidFilename => return Err(error),
            Err(_) => return Ok(directory.join(name)),
        }
    }
    Err(io::Error::other("its symbolic links form a loop"))
}

/// Creates `path` and locks it. A file that is already there and not locked was left by a killed process.
fn create_locked_file(path: &Path) -> io::Result<File> {
    let busy_error = || io::Error::new(ErrorKind::ResourceBusy, "another run is writing it; wait, or use another path");
    let acquire_lock = |file: File| {
        // A file system without locks gives another error, and no protection.
        let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // The previous owner may have renamed or removed the file before it released the lock.
        if is_locked || Handle::from_path(path).ok() != Some(Handle::from_file(file.try_clone()?)?) {
            return Err(busy_error());
        }
        Ok(file)
    };
    if let Ok(stale_file) = File::options().write(true).open(path) {
        let _lock = acquire_lock(stale_file)?;
        std::fs::remove_file(path)?;
    }
    match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(busy_error()),
        result => acquire_lock(result?),
    }
}
