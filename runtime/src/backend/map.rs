//! Pointwise evaluation of a tape over tensors.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use candle_core::{Result, Tensor, bail};
use raphson_dsl::pointwise::{Value, trace};
use raphson_dsl::{Inputs, Var};

use super::{Kernel, dispatch};

/// Reads operands of shape `[tasks, channels, points]`, and writes one channel per output of its tape, in the first
/// operand's precision. An operand with one task, or one point, is broadcast along that dimension.
pub(crate) struct Map {
    pub(super) kernel: Kernel,
    /// One for each input of the tape.
    pub(super) bindings: Vec<InputBinding>,
    #[cfg(feature = "cuda")]
    pub(super) compiled: super::cuda::KernelCache,
}

/// The channel that supplies one input of a tape.
#[derive(Clone, Copy)]
pub(super) struct InputBinding {
    pub operand: usize,
    pub channel: usize,
}

/// The tasks' `input` functions, in the form that each device needs.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct InputFunctions<'a> {
    /// The callbacks that the CPU calls.
    pub by_task: &'a [&'a (dyn Inputs + Sync)],
    /// The CUDA source that defines `raphson_input`.
    pub cuda_source: &'a str,
    /// The data that `raphson_input` reads: `[tasks, 1, length]`.
    pub data: &'a Tensor,
}

/// An operand with its strides in elements. A stride is zero along a dimension that is broadcast.
#[derive(Clone, Copy)]
pub(super) struct StridedOperand<'a> {
    pub tensor: &'a Tensor,
    pub task_stride: usize,
    pub channel_stride: usize,
    pub point_stride: usize,
}

impl<'a> StridedOperand<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        let stride = |dimension: usize| if tensor.dims()[dimension] == 1 { 0 } else { tensor.stride()[dimension] };
        Self { tensor, task_stride: stride(0), channel_stride: stride(1), point_stride: stride(2) }
    }
}

impl Map {
    /// `locate_input` returns the operand index and the channel of each input of the kernel's tape.
    pub fn new(kernel: Kernel, locate_input: impl Fn(Var) -> (usize, usize)) -> Self {
        let locations = kernel.tape.inputs.iter().map(|&var| locate_input(var));
        Self {
            bindings: locations.map(|(operand, channel)| InputBinding { operand, channel }).collect(),
            kernel,
            #[cfg(feature = "cuda")]
            compiled: Default::default(),
        }
    }

    pub fn run(&self, operands: &[&Tensor], functions: Option<InputFunctions>) -> Result<Tensor> {
        let max_length = |dimension: usize| operands.iter().map(|operand| operand.dims()[dimension]).max().unwrap_or(1);
        let task_count = max_length(0);
        let point_count = max_length(2);
        let shape = [task_count, self.kernel.tape.outputs.len(), point_count];
        let mut strided_operands = Vec::with_capacity(operands.len());
        for (index, &tensor) in operands.iter().enumerate() {
            let (operand_tasks, operand_channels, operand_points) = tensor.dims3()?;
            let operand = StridedOperand::new(tensor);
            let is_broadcastable =
                [1, task_count].contains(&operand_tasks) && [1, point_count].contains(&operand_points);
            let lacks_channel =
                self.bindings.iter().any(|binding| binding.operand == index && binding.channel >= operand_channels);
            if !is_broadcastable || lacks_channel || operand.point_stride > 1 {
                bail!("operand {index} has layout {:?}, incompatible with a map of shape {shape:?}", tensor.layout());
            }
            strided_operands.push(operand);
        }
        dispatch!(operands[0], run_map(self, &strided_operands, functions, shape))
    }
}

/// Maps that are written as closures, each traced on its first use.
#[derive(Default)]
pub(crate) struct MapCache {
    maps: Mutex<HashMap<MapKey, Arc<Map>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct MapKey {
    call_site: &'static Location<'static>,
    channel_counts: Vec<usize>,
}

impl MapCache {
    /// Applies `function` to the operands' channels at each point.
    ///
    /// The traced map is cached by call site and by the operands' channel counts, so whatever else `function` depends on
    /// must stay constant for the lifetime of `self`.
    #[track_caller]
    pub fn map<const N: usize>(
        &self,
        operands: [&Tensor; N],
        function: impl FnOnce([&[Value]; N]) -> Vec<Value>,
    ) -> Result<Tensor> {
        let channel_counts = operands.map(|operand| operand.dims()[1]);
        let key = MapKey { call_site: Location::caller(), channel_counts: channel_counts.to_vec() };
        let map = {
            let mut maps = self.maps.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(maps.entry(key).or_insert_with(|| Arc::new(trace_map(channel_counts, function))))
        };
        map.run(&operands, None)
    }
}

fn trace_map<const N: usize>(channel_counts: [usize; N], function: impl FnOnce([&[Value]; N]) -> Vec<Value>) -> Map {
    let mut locations = Vec::new();
    for (operand, &channel_count) in channel_counts.iter().enumerate() {
        locations.extend((0..channel_count).map(|channel| (operand, channel)));
    }
    let tape = trace(locations.len(), |mut values| {
        function(channel_counts.map(|count| values.split_off(..count).unwrap_or_default()))
    });
    Map::new(Kernel::interpreted(&tape), |var| match var {
        Var::Param(index) => locations[index],
        _ => unreachable!("a traced tape reads only its arguments"),
    })
}

/// [`MapCache::map`] with a global cache, for a function that captures nothing.
#[track_caller]
pub(crate) fn map<const N: usize>(operands: [&Tensor; N], function: fn([&[Value]; N]) -> Vec<Value>) -> Result<Tensor> {
    static CACHE: LazyLock<MapCache> = LazyLock::new(MapCache::default);
    CACHE.map(operands, function)
}
