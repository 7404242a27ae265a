//! Compilation with NVRTC. Kernels are cached in memory, and as PTX in the user's cache directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use candle_core::Result;
use candle_core::cuda::WrapErr;
use cudarc::driver::CudaFunction;
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use sha2::{Digest, Sha256};

use super::gpu::Gpu;
use super::lock;
use crate::fs::AtomicFile;

/// The compiled variants of one kernel.
#[derive(Default)]
pub(in crate::backend) struct KernelCache {
    kernels: Mutex<HashMap<KernelKey, CudaFunction>>,
}

#[derive(PartialEq, Eq, Hash)]
struct KernelKey {
    gpu_index: usize,
    variant: String,
}

impl KernelCache {
    /// `variant` must determine the result of `generate_source`, which defines the kernel `function_name`.
    pub(super) fn get_or_compile(
        &self,
        gpu: &Gpu,
        variant: &str,
        function_name: &str,
        generate_source: impl FnOnce() -> String,
    ) -> Result<CudaFunction> {
        let key = KernelKey { gpu_index: gpu.index, variant: variant.to_owned() };
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(&key) {
            return Ok(kernel.clone());
        }
        let kernel = load_kernel(gpu, function_name, &generate_source())?;
        kernels.insert(key, kernel.clone());
        Ok(kernel)
    }
}

fn load_kernel(gpu: &Gpu, function_name: &str, source: &str) -> Result<CudaFunction> {
    // Candle and the disk cache identify a module by its name alone.
    let module_name = format!("{}-{}-{}", gpu.architecture, nvrtc_version(), hex_digest(source));
    let cache_path = create_cache_directory().map(|directory| directory.join(&module_name));
    let ptx = match cache_path.as_deref().and_then(read_cached_ptx) {
        Some(ptx) => ptx,
        None => {
            let ptx = compile_ptx(source, &gpu.architecture)?;
            if let Some(path) = cache_path {
                // A failed write only costs a recompilation.
                let _ = write_cached_ptx(path, &ptx);
            }
            ptx
        }
    };
    let device = &gpu.main_stream.device;
    device.cuda_stream().context().bind_to_thread().w()?;
    Ok(device.get_or_load_custom_func(function_name, &module_name, &ptx)?.into_cuda_function())
}

fn compile_ptx(source: &str, architecture: &str) -> Result<String> {
    // No fast-math, because kernels test for NaN. No fused multiply-add, with which `r*r - x*x` is nonzero at `x = r`.
    let options = CompileOptions {
        fmad: Some(false),
        options: vec![format!("--gpu-architecture={architecture}")],
        ..Default::default()
    };
    Ok(compile_ptx_with_opts(source, options).map_err(candle_core::Error::wrap)?.to_src())
}

fn nvrtc_version() -> String {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both arguments point to an `int`.
    unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

fn hex_digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

fn create_cache_directory() -> Option<PathBuf> {
    let directory = dirs::cache_dir()?.join("raphson");
    std::fs::create_dir_all(&directory).ok()?;
    Some(directory)
}

/// The first line of a cache file is the checksum of the rest.
fn read_cached_ptx(path: &Path) -> Option<String> {
    let contents = std::fs::read_to_string(path).ok()?;
    let (checksum, ptx) = contents.split_once('\n')?;
    (checksum == hex_digest(ptx)).then(|| ptx.to_owned())
}

fn write_cached_ptx(path: PathBuf, ptx: &str) -> crate::error::Result<()> {
    AtomicFile::new(path)?.write(|writer| write!(writer, "{}\n{ptx}", hex_digest(ptx)))
}
