//! The state of a training run on disk, from which an interrupted run resumes and reaches the same model.
//!
//! A file holds [`MAGIC`], the hash of the run's identity, the checksum of the state, and the state. Only a run with
//! the same identity resumes from it. Any other run renames it to a backup path, from which its owner restores it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::fs::{AtomicFile, read_bytes};

const MAGIC: &[u8] = b"raphson checkpoint\n";
/// Incremented when the layout of a trainer's state changes, since the serialization does not describe itself.
const STATE_VERSION: u8 = 3;
const MAX_FILE_BYTES: usize = 1 << 32;
const HASH_BYTES: usize = 32;
const MIN_SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// The interval is at least this multiple of the last save's duration, which bounds the overhead of saving.
const INTERVAL_PER_SAVE_DURATION: u32 = 50;

pub(super) struct Checkpoint<'a> {
    /// `None` disables loading and saving.
    path: Option<&'a Path>,
    run_hash: [u8; HASH_BYTES],
    next_save_time: Instant,
}

impl<'a> Checkpoint<'a> {
    /// `identity` must cover every input that affects the run. The crate's version is hashed with it.
    pub fn new(path: Option<&'a Path>, identity: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        hasher.update(env!("CARGO_PKG_VERSION"));
        hasher.update([STATE_VERSION]);
        for bytes in identity {
            hasher.update(bytes);
        }
        Self { path, run_hash: hasher.finalize().into(), next_save_time: Instant::now() + MIN_SAVE_INTERVAL }
    }

    /// Returns the state that this run saved, or `None` if it is missing or corrupt.
    ///
    /// Fails if the path holds a file that is not a checkpoint, because saving would overwrite it.
    pub fn load<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let Some(path) = self.path else { return Ok(None) };
        let Some(payload) = self.acquire_file(path)? else { return Ok(None) };
        let state = match payload.split_first_chunk::<HASH_BYTES>() {
            Some((checksum, bytes)) if Sha256::digest(bytes)[..] == checksum[..] => postcard::from_bytes(bytes).ok(),
            _ => None,
        };
        if state.is_none() {
            tracing::debug!(path = %path.display(), "ignored a corrupt checkpoint");
        }
        Ok(state)
    }

    /// Moves another run's file away from `path` and this run's backup to it. Returns the bytes after the run hash.
    fn acquire_file(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        if path.exists() {
            let bytes = read_bytes(path, MAX_FILE_BYTES)?;
            // A file that is truncated within the magic bytes still counts as a checkpoint.
            if !bytes.starts_with(&MAGIC[..MAGIC.len().min(bytes.len())]) {
                let message = format!("`{}` is in the way of training's checkpoint; move it", path.display());
                return Err(Error::Input(message));
            }
            match bytes.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk) {
                Some((run_hash, payload)) if *run_hash == self.run_hash => return Ok(Some(payload.to_vec())),
                Some((run_hash, _)) => {
                    let backup_path = build_backup_path(path, run_hash);
                    tracing::debug!(path = %backup_path.display(), "renamed the checkpoint of another run");
                    rename_file(path, &backup_path)?;
                }
                None => {}
            }
        }
        let backup_path = build_backup_path(path, &self.run_hash);
        if !backup_path.exists() {
            return Ok(None);
        }
        rename_file(&backup_path, path)?;
        self.acquire_file(path)
    }

    pub fn is_due(&self) -> bool {
        self.path.is_some() && Instant::now() >= self.next_save_time
    }

    pub fn save(&mut self, state: &impl Serialize) -> Result<()> {
        let Some(path) = self.path else { return Ok(()) };
        let start_time = Instant::now();
        let state_bytes = postcard::to_allocvec(state).expect("a run's state is serializable");
        let checksum = Sha256::digest(&state_bytes);
        let sections = [MAGIC, &self.run_hash, &checksum, &state_bytes];
        AtomicFile::new(path)?.write(|writer| sections.iter().try_for_each(|section| writer.write_all(section)))?;
        self.next_save_time = Instant::now() + MIN_SAVE_INTERVAL.max(start_time.elapsed() * INTERVAL_PER_SAVE_DURATION);
        Ok(())
    }
}

fn rename_file(source: &Path, destination: &Path) -> Result<()> {
    std::fs::rename(source, destination).map_err(Error::file("write", destination))
}

/// Appends the first four bytes of `run_hash` to `path`, in hexadecimal.
fn build_backup_path(path: &Path, run_hash: &[u8; HASH_BYTES]) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!("-{}", hex::encode(&run_hash[..4])));
    name.into()
}
