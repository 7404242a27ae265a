//! The registry of open GPUs, and the state that each keeps.

use std::sync::Mutex;

use candle_core::backend::BackendDevice;
use candle_core::cuda::WrapErr;
use candle_core::{Device, Result, bail};
use cudarc::driver::{CudaContext, CudaFunction, DriverError, sys};

use super::stream::{StreamContext, StreamOverrideGuard};
use super::{KernelCache, lock};
use crate::error::Error;

/// The fraction of the initially free memory that one batch may use.
const BATCH_MEMORY_FRACTION: f64 = 0.4;
/// Larger batches are no faster, and each batch size needs a separate graph.
const MAX_BATCH_SIZE: usize = 256;

/// A GPU stays open until the process exits.
static OPEN_GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

pub(super) struct Gpu {
    pub index: usize,
    pub main_stream: StreamContext,
    /// Created on first use. It is separate, and locked, because nothing else may use a stream during a capture, not
    /// even to free memory.
    pub capture_stream: Mutex<Option<&'static StreamContext>>,
    /// NVRTC's name for the compute capability.
    pub architecture: String,
    initial_free_bytes: usize,
    builtin_kernels: KernelCache,
}

pub(in crate::backend) fn open_device(index: usize) -> crate::error::Result<Device> {
    let mut open_gpus = lock(&OPEN_GPUS);
    if let Some(gpu) = open_gpus.iter().find(|gpu| gpu.index == index) {
        return Ok(Device::Cuda(gpu.main_stream.device.clone()));
    }
    let to_error = |reason: String| Error::Input(format!("cannot use the GPU `cuda:{index}`: {reason}"));
    let gpu_count = match CudaContext::device_count() {
        Ok(count) => count as usize,
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        Err(DriverError(code)) => {
            return Err(to_error(format!("no NVIDIA driver answers ({code:?}). Install one, or use `--device cpu`")));
        }
    };
    if index >= gpu_count {
        return Err(to_error(format!(
            "the driver sees {gpu_count} GPUs, counted from 0. Pick another, or use `--device cpu`"
        )));
    }
    let gpu = Gpu::new(index).map_err(|cause| to_error(format!("{cause}. Free its memory, or use `--device cpu`")))?;
    // Loading one kernel detects a driver that is too old for NVRTC's output.
    gpu.load_builtin_kernel("partial_sums").map_err(|cause| {
        to_error(format!("it cannot run our kernels ({cause}). Check that the driver is as new as NVRTC"))
    })?;
    let device = Device::Cuda(gpu.main_stream.device.clone());
    open_gpus.push(Box::leak(Box::new(gpu)));
    Ok(device)
}

/// The number of tasks that fit in one batch.
pub(in crate::backend) fn max_batch_size(device: &Device, bytes_per_task: usize) -> usize {
    let free_bytes = Gpu::from_device(device).map_or(0, |gpu| gpu.initial_free_bytes);
    let batch_bytes = (BATCH_MEMORY_FRACTION * free_bytes as f64) as usize;
    (batch_bytes / bytes_per_task).clamp(1, MAX_BATCH_SIZE)
}

impl Gpu {
    fn new(index: usize) -> Result<Self> {
        let main_stream = StreamContext::new(index)?;
        let context = main_stream.device.cuda_stream().context().clone();
        if context.has_async_alloc() {
            retain_pool_memory(&context)?;
        }
        let (major, minor) = context.compute_capability().w()?;
        let (initial_free_bytes, _) = context.mem_get_info().w()?;
        Ok(Self {
            index,
            main_stream,
            capture_stream: Mutex::default(),
            architecture: format!("compute_{major}{minor}"),
            initial_free_bytes,
            builtin_kernels: KernelCache::default(),
        })
    }

    pub fn from_device(device: &Device) -> Result<&'static Self> {
        match lock(&OPEN_GPUS).iter().find(|gpu| gpu.main_stream.device.location() == device.location()) {
            Some(gpu) => Ok(gpu),
            None => bail!("{device:?} is not an open GPU"),
        }
    }

    /// The stream on which this thread launches kernels.
    pub fn current_stream(&'static self) -> &'static StreamContext {
        StreamOverrideGuard::current().unwrap_or(&self.main_stream)
    }

    /// Loads one of the kernels in `kernels.cu`.
    pub fn load_builtin_kernel(&self, name: &'static str) -> Result<CudaFunction> {
        self.builtin_kernels.get_or_compile(self, name, name, || include_str!("kernels.cu").to_owned())
    }
}

/// By default the memory pool releases its free memory at every synchronization, and each step would map it again.
fn retain_pool_memory(context: &CudaContext) -> Result<()> {
    let mut pool = std::ptr::null_mut();
    let mut threshold = u64::MAX;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both calls get pointers to values of the documented types.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result().w()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result().w()
    }
}
