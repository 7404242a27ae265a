//! Kernel sequences as CUDA graphs. A Newton step on one task is about fifty short launches, and its graph is one.

use std::collections::HashMap;
use std::sync::Mutex;

use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, Tensor, TensorId, bail};
use cudarc::driver::{CudaGraph, result, sys};

use super::gpu::{Gpu, max_batch_size};
use super::lock;
use super::stream::{StreamContext, StreamOverrideGuard};

/// A graph retains its working memory, so their number is limited.
const MAX_GRAPH_COUNT: usize = 4;
/// A sequence is captured only if its working memory fits this many times into that of a batch.
const MIN_COPIES_PER_BATCH: usize = 32;
/// A capture costs several runs, which a single solve would not amortize.
const RUNS_BEFORE_CAPTURE: usize = 24;

type KernelSequence<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

#[derive(Default)]
pub(in crate::backend) struct CudaGraphCache {
    states: Mutex<HashMap<String, CaptureState>>,
}

enum CaptureState {
    Pending {
        run_count: usize,
    },
    Captured(CapturedGraph),
    /// A library call could not be captured, or the graph ran out of memory. The kernels are launched individually.
    Failed,
}

impl CudaGraphCache {
    pub fn run(
        &self,
        key: &str,
        working_bytes: usize,
        arguments: &[Tensor],
        launch_kernels: KernelSequence,
    ) -> Result<Vec<Tensor>> {
        let device = arguments[0].device();
        let gpu = Gpu::from_device(device)?;
        let mut states = lock(&self.states);
        let graph_count = states.values().filter(|state| matches!(state, CaptureState::Captured(_))).count();
        let has_capacity =
            graph_count < MAX_GRAPH_COUNT && max_batch_size(device, working_bytes) >= MIN_COPIES_PER_BATCH;
        let shapes: Vec<_> = arguments.iter().map(Tensor::dims).collect();
        let state = states.entry(format!("{shapes:?}{key}")).or_insert(CaptureState::Pending { run_count: 0 });
        if let CaptureState::Pending { run_count } = state {
            *run_count += 1;
            if *run_count > RUNS_BEFORE_CAPTURE && has_capacity {
                *state = match CapturedGraph::capture(gpu, arguments, launch_kernels) {
                    Ok(graph) => CaptureState::Captured(graph),
                    Err(_) => CaptureState::Failed,
                };
            }
        }
        if let CaptureState::Captured(graph) = state {
            match graph.launch(gpu, arguments) {
                Ok(outputs) => return Ok(outputs),
                Err(_) => *state = CaptureState::Failed,
            }
        }
        launch_kernels(arguments)
    }
}

/// A graph, with the buffers whose addresses it has recorded.
struct CapturedGraph {
    graph: CudaGraph,
    argument_buffers: Vec<Tensor>,
    /// The tensor that was last copied into each argument buffer.
    argument_ids: Vec<TensorId>,
    output_buffers: Vec<Tensor>,
}

// SAFETY: a graph may be used from any thread, one at a time, which the lock in `CudaGraphCache` ensures.
unsafe impl Send for CapturedGraph {}

impl CapturedGraph {
    fn capture(gpu: &'static Gpu, arguments: &[Tensor], launch_kernels: KernelSequence) -> Result<Self> {
        let mut capture_stream_guard = lock(&gpu.capture_stream);
        let capture_stream = match *capture_stream_guard {
            Some(stream) => stream,
            None => *capture_stream_guard.insert(Box::leak(Box::new(StreamContext::new(gpu.index)?))),
        };
        let _stream_override = StreamOverrideGuard::new(capture_stream);
        let main_stream = &gpu.main_stream;
        let argument_buffers =
            arguments.iter().map(|argument| main_stream.duplicate_tensor(argument)).collect::<Result<Vec<_>>>()?;
        main_stream.device.cuda_stream().synchronize().w()?;

        // A warm-up run initializes the stream's handles and loads modules, which is forbidden during a capture.
        let warm_up_outputs = launch_kernels(&argument_buffers);
        capture_stream.device.cuda_stream().synchronize().w()?;
        let mut output_buffers = Vec::new();
        for output in warm_up_outputs? {
            output_buffers.push(main_stream.allocate_uninitialized(output.dims3()?.into(), DType::F64)?);
        }

        // Everything allocated in the graph is also freed in it, so it can be launched repeatedly.
        let graph = record_graph(capture_stream, || {
            for (output, buffer) in launch_kernels(&argument_buffers)?.iter().zip(&output_buffers) {
                capture_stream.copy_tensor(output, buffer)?;
            }
            Ok(())
        })?;
        Ok(Self { graph, argument_buffers, argument_ids: arguments.iter().map(Tensor::id).collect(), output_buffers })
    }

    fn launch(&mut self, gpu: &Gpu, arguments: &[Tensor]) -> Result<Vec<Tensor>> {
        // The graph uses the workspaces of the capture stream's handles, as does the warm-up run of another capture.
        let _workspace_guard = lock(&gpu.capture_stream);
        for (index, argument) in arguments.iter().enumerate() {
            if self.argument_ids[index] != argument.id() {
                gpu.main_stream.copy_tensor(argument, &self.argument_buffers[index])?;
                self.argument_ids[index] = argument.id();
            }
        }
        let stream = gpu.main_stream.device.cuda_stream();
        stream.context().bind_to_thread().w()?;
        // SAFETY: the graph and the stream are alive, and belong to the same context.
        unsafe { result::graph::launch(self.graph.cu_graph_exec(), stream.cu_stream()) }.w()?;
        self.output_buffers.iter().map(|buffer| gpu.main_stream.duplicate_tensor(buffer)).collect()
    }
}

/// Captures the work that `enqueue_work` submits to `stream`. The capture is ended even if that fails.
fn record_graph(stream: &StreamContext, enqueue_work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    let stream = stream.device.cuda_stream();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
    let enqueue_status = enqueue_work();
    // Freeing memory in an invalidated capture records an error in the context. Unless it is cleared, `end_capture`
    // returns early.
    let deferred_status = stream.context().check_err();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    enqueue_status?;
    deferred_status.w()?;
    match graph.w()? {
        Some(graph) => Ok(graph),
        None => bail!("the stream capture returned no graph"),
    }
}
