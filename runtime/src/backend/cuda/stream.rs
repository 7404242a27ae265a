//! Allocation, copies and kernel launches on one CUDA stream.

use std::cell::Cell;
use std::sync::Mutex;

use candle_core::cuda::{CudaDType, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, DType, Result, Storage, Tensor, bail};
use cudarc::cusolver::DnHandle;
use cudarc::driver::{CudaFunction, DeviceRepr, LaunchConfig, PushKernelArg, result};

use super::device_address;

const THREADS_PER_BLOCK: usize = 256;

thread_local! {
    static STREAM_OVERRIDE: Cell<Option<&'static StreamContext>> = const { Cell::new(None) };
}

/// A stream, with the cuBLAS and cuSOLVER handles that are bound to it.
pub(super) struct StreamContext {
    pub device: CudaDevice,
    /// Locked during any call of cuBLAS or cuSOLVER, because each handle has a single workspace.
    pub solver: Mutex<DnHandle>,
}

impl StreamContext {
    pub fn new(gpu_index: usize) -> Result<Self> {
        let device = CudaDevice::new_with_stream(gpu_index)?;
        // SAFETY: a tensor is used on the stream that allocated it, except in `graph`, which synchronizes explicitly.
        unsafe { device.disable_event_tracking() };
        let solver = DnHandle::new(device.cuda_stream()).map_err(candle_core::Error::wrap)?;
        Ok(Self { device, solver: Mutex::new(solver) })
    }

    /// Allocates a tensor for a kernel to write.
    pub fn allocate_uninitialized(&self, shape: [usize; 3], dtype: DType) -> Result<Tensor> {
        let element_count = shape.iter().product();
        let storage = match dtype {
            DType::F32 => self.allocate_storage::<f32>(element_count)?,
            _ => self.allocate_storage::<f64>(element_count)?,
        };
        Ok(Tensor::from_storage(storage, &shape, BackpropOp::none(), false))
    }

    fn allocate_storage<T: CudaDType + DeviceRepr>(&self, element_count: usize) -> Result<Storage> {
        // SAFETY: every bit pattern is a valid float.
        let slice = unsafe { self.device.alloc::<T>(element_count) }?;
        Ok(Storage::Cuda(T::wrap_cuda_slice(slice, self.device.clone())))
    }

    /// Copies a contiguous `f64` tensor into one from [`Self::allocate_uninitialized`].
    pub fn copy_tensor(&self, source: &Tensor, destination: &Tensor) -> Result<()> {
        if !source.is_contiguous() || source.dims() != destination.dims() || source.dtype() != DType::F64 {
            bail!(
                "expected a contiguous F64 tensor of shape {:?}, got {:?} with layout {:?}",
                destination.shape(),
                source.dtype(),
                source.layout()
            );
        }
        let stream = self.device.cuda_stream();
        let byte_count = source.elem_count() * size_of::<f64>();
        let source_address = device_address(source)?;
        let destination_address = device_address(destination)?;
        stream.context().bind_to_thread().w()?;
        // SAFETY: both tensors are contiguous, and hold `byte_count` bytes.
        unsafe {
            result::memcpy_dtod_async(destination_address as _, source_address as _, byte_count, stream.cu_stream()).w()
        }
    }

    /// Copies a contiguous `f64` tensor into a new allocation.
    pub fn duplicate_tensor(&self, tensor: &Tensor) -> Result<Tensor> {
        let duplicate = self.allocate_uninitialized(tensor.dims3()?.into(), DType::F64)?;
        self.copy_tensor(tensor, &duplicate)?;
        Ok(duplicate)
    }

    /// Launches at least `thread_count` threads. Every parameter of `kernel` is a pointer or a `size_t`.
    ///
    /// # Safety
    /// `arguments` must match the kernel's parameters, and the kernel must stay within the buffers that they point to.
    pub unsafe fn launch(&self, kernel: &CudaFunction, thread_count: usize, arguments: &[usize]) -> Result<()> {
        let block_count = u32::try_from(thread_count.div_ceil(THREADS_PER_BLOCK)).map_err(candle_core::Error::wrap)?;
        let config = LaunchConfig {
            grid_dim: (block_count, 1, 1),
            block_dim: (THREADS_PER_BLOCK as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let stream = self.device.cuda_stream();
        let mut builder = stream.launch_builder(kernel);
        for argument in arguments {
            builder.arg(argument);
        }
        // SAFETY: guaranteed by the caller.
        unsafe { builder.launch(config) }.w()?;
        Ok(())
    }
}

/// Redirects this thread's kernels from the main stream to another, until it is dropped.
pub(super) struct StreamOverrideGuard(());

impl StreamOverrideGuard {
    pub fn new(stream: &'static StreamContext) -> Self {
        STREAM_OVERRIDE.set(Some(stream));
        Self(())
    }

    pub fn current() -> Option<&'static StreamContext> {
        STREAM_OVERRIDE.get()
    }
}

impl Drop for StreamOverrideGuard {
    fn drop(&mut self) {
        STREAM_OVERRIDE.set(None);
    }
}
