//! Collective communication between the processes that share a training run or a sweep.

#[cfg(feature = "mpi")]
mod mpi;

use std::ops::Range;

#[cfg(feature = "mpi")]
pub use mpi::Mpi;

use crate::error::{Error, Result};

/// The processes of one job. Each runs the same program, and makes these calls in the same order.
///
/// With the feature `mpi`, `Mpi` implements this trait.
pub trait Ranks: Sync {
    /// The index of this process. Rank 0 is the root, and only it should write files.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn count(&self) -> usize;

    /// Replaces `values` by their sum over all ranks. The result is bitwise identical on every rank.
    fn sum(&self, values: &mut [f64]);

    /// Returns the root's `bytes` on every rank.
    fn broadcast(&self, bytes: Vec<u8>) -> Vec<u8>;

    /// Returns every rank's `bytes` in rank order on the root, and an empty vector on the others.
    fn gather(&self, bytes: Vec<u8>) -> Vec<Vec<u8>>;
}

/// Collective operations over a group of ranks. With `None` they act as for a single process.
#[derive(Clone, Copy, Default)]
pub(crate) struct Communicator<'a>(pub Option<&'a dyn Ranks>);

impl Communicator<'_> {
    pub fn is_root(self) -> bool {
        self.0.is_none_or(|ranks| ranks.rank() == 0)
    }

    /// This rank's contiguous range of `item_count` items. It may be empty.
    pub fn local_range(self, item_count: usize) -> Range<usize> {
        let Some(ranks) = self.0 else { return 0..item_count };
        let start = ranks.rank() * item_count / ranks.count();
        let end = (ranks.rank() + 1) * item_count / ranks.count();
        start..end
    }

    pub fn sum(self, mut values: Vec<f64>) -> Vec<f64> {
        if let Some(ranks) = self.0 {
            ranks.sum(&mut values);
        }
        values
    }

    /// Whether `local_flag` is true on any rank.
    pub fn any(self, local_flag: bool) -> bool {
        self.sum(vec![local_flag.into()])[0] > 0.0
    }

    /// Returns the `item_width` values of every item, given those of the items in [`Self::local_range`].
    pub fn all_gather(self, item_count: usize, item_width: usize, local_values: Vec<f64>) -> Vec<f64> {
        let mut values = vec![0.0; item_count * item_width];
        values[self.local_range(item_count).start * item_width..][..local_values.len()].copy_from_slice(&local_values);
        self.sum(values)
    }

    /// Returns the `local_items` of all ranks, in rank order.
    pub fn concatenate<T: serde::Serialize + serde::de::DeserializeOwned>(self, local_items: Vec<T>) -> Result<Vec<T>> {
        let Some(ranks) = self.0 else { return Ok(local_items) };
        let messages = ranks.gather(postcard::to_allocvec(&local_items).expect("the items are plain data"));
        self.broadcast_from_root(|| {
            let parts = messages.iter().map(|bytes| postcard::from_bytes::<Vec<T>>(bytes).ok());
            let parts = parts.collect::<Option<Vec<_>>>().ok_or_else(create_build_mismatch_error)?;
            Ok(parts.into_iter().flatten().collect())
        })
    }

    /// Calls `compute` on the root only, and returns its result on every rank.
    pub fn broadcast_from_root<T: serde::Serialize + serde::de::DeserializeOwned>(
        self,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(ranks) = self.0 else { return compute() };
        let root_value = self.is_root().then(compute).transpose()?;
        let bytes = ranks.broadcast(postcard::to_allocvec(&root_value).expect("a state is plain data"));
        let value = root_value.or_else(|| postcard::from_bytes(&bytes).ok().flatten());
        value.ok_or_else(create_build_mismatch_error)
    }
}

fn create_build_mismatch_error() -> Error {
    Error::Failed("the ranks do not run the same build of raphson".to_owned())
}
