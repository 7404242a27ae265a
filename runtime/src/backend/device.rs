//! Device selection, and batch sizes that suit each device.

use rayon::prelude::*;

use crate::error::{Error, Result};

/// The working memory of one thread's batch on the CPU.
const MAX_CPU_BATCH_BYTES: usize = 1 << 27;

/// Where a model trains and solves. A solve with no model, and so every error estimate, runs on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU if this build has the feature `cuda` and that GPU opens, otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// The NVIDIA GPU with this index.
    Cuda(usize),
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => match other.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(index)) => Ok(Self::Cuda(index)),
                _ => Err(Error::Input("the devices are `auto`, `cpu`, `cuda` and `cuda:N`".to_owned())),
            },
        }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Auto => write!(formatter, "auto"),
            Self::Cpu => write!(formatter, "cpu"),
            Self::Cuda(index) => write!(formatter, "cuda:{index}"),
        }
    }
}

impl Device {
    /// Replaces `Auto` by the device that it selects. Fails if the device cannot be opened.
    pub fn resolve(self) -> Result<Self> {
        Ok(match self.open()?.location() {
            candle_core::DeviceLocation::Cuda { gpu_id } => Self::Cuda(gpu_id),
            _ => Self::Cpu,
        })
    }

    pub(crate) fn open(self) -> Result<candle_core::Device> {
        match self {
            Self::Auto => Self::Cuda(0).open().or(Ok(candle_core::Device::Cpu)),
            Self::Cpu => Ok(candle_core::Device::Cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => super::cuda::open_device(index),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => Err(Error::Input(
                "this build has no GPU support; build it with `--features cuda`, or use `--device cpu`".to_owned(),
            )),
        }
    }
}

/// Applies `process_batch` to consecutive batches of `items`, and returns the results in order.
///
/// The CPU runs batches of up to `max_cpu_batch_size` items in parallel. A GPU runs them sequentially, each as large as
/// its memory allows.
pub(crate) fn map_batches<T: Sync, R: Send>(
    device: &candle_core::Device,
    items: &[T],
    [bytes_per_item, max_cpu_batch_size]: [usize; 2],
    process_batch: impl Fn(&[T]) -> Result<R> + Sync + Send,
) -> Result<Vec<R>> {
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return items.chunks(super::cuda::max_batch_size(device, bytes_per_item)).map(process_batch).collect();
    }
    debug_assert!(device.is_cpu());
    let batch_size = (MAX_CPU_BATCH_BYTES / bytes_per_item).clamp(1, max_cpu_batch_size);
    items.par_chunks(batch_size).with_max_len(1).map(process_batch).collect()
}

/// Whether the device compiles its kernels from generated source, on their first use.
pub(crate) fn compiles_kernels(device: &candle_core::Device) -> bool {
    device.is_cuda()
}

/// The maximum number of items to process at once: `cache_capacity` on the CPU, and no limit on a GPU.
pub(crate) fn max_tile_size(device: &candle_core::Device, cache_capacity: usize) -> usize {
    if device.is_cpu() { cache_capacity } else { usize::MAX }
}
