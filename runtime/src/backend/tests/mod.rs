mod evaluators;
mod kernels;

/// For each `$check`, a function of a `Device`, declares one test on the CPU and one on a GPU.
macro_rules! on_each_device {
    ($($check:ident),*) => {$(
        mod $check {
            #[test]
            fn on_the_cpu() -> crate::error::Result<()> {
                super::$check(crate::backend::Device::Cpu)
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU, or the simulator"]
            fn on_a_gpu() -> crate::error::Result<()> {
                super::$check(crate::backend::Device::Cuda(0))
            }
        }
    )*};
}
pub(crate) use on_each_device;
