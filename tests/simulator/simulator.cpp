// Simulates one GPU on a machine that has none. Loaded with LD_PRELOAD, it replaces the functions of the driver, cuBLAS
// and cuSOLVER that raphson calls. NVRTC is the real library, and each source that it accepts is then run as host C++.
//
// It enforces a GPU's rules on contexts, stream capture and leading dimensions. Allocations are filled with NaN and end
// at a guard page. It models neither timing nor data races, and it follows the libraries' documentation, not their code.
#include <cublas_v2.h>
#include <cuda.h>
#include <curand.h>
#include <cusolverDn.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <regex>
#include <set>
#include <string>
#include <utility>
#include <vector>

using Operation = std::function<void()>;
using Launcher = size_t (*)(unsigned, unsigned, void**, size_t*);

struct CUgraph_st {
    std::vector<Operation> nodes;
    std::set<CUdeviceptr> live_allocations;
    bool is_valid = true;
};
struct CUstream_st { CUgraph capture = nullptr; };
struct cublasContext { CUstream stream; };
struct cusolverDnContext { CUstream stream; };

namespace {

const size_t PAGE_BYTES = 4096;
std::recursive_mutex device_mutex;
std::map<CUdeviceptr, size_t> allocations;
size_t allocated_bytes = 0;
thread_local CUcontext current_context = nullptr;
thread_local std::string last_nvrtc_source;

void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "simulated GPU: %s\n", message);
    abort();
}

size_t get_capacity_bytes() {
    const char* bytes = getenv("SIMULATED_GPU_BYTES");
    return bytes ? std::stoull(bytes) : size_t(1) << 30;
}

size_t round_up_to_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

CUresult enqueue(CUstream stream, Operation operation) {
    require(current_context, "the calling thread has no current context");
    std::lock_guard lock(device_mutex);
    if (stream->capture) stream->capture->nodes.push_back(operation);
    else operation();
    return CUDA_SUCCESS;
}

CUresult enqueue_synchronous(CUstream stream, Operation operation) {
    require(!stream->capture, "synchronization and host transfers are not allowed during stream capture");
    return enqueue(stream, operation);
}

template <class T>
cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, T alpha,
                    const T* a, long lda, long long stride_a, const T* b, long ldb, long long stride_b, T beta, T* c,
                    long ldc, long long stride_c, int count) {
    const bool transpose_a = op_a != CUBLAS_OP_N;
    const bool transpose_b = op_b != CUBLAS_OP_N;
    if (lda < (transpose_a ? k : m) || ldb < (transpose_b ? n : k) || ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
    enqueue(handle->stream, [=] {
        for (int task = 0; task < count; task++)
            for (int j = 0; j < n; j++)
                for (int i = 0; i < m; i++) {
                    T sum = 0;
                    T& entry = c[task * stride_c + i + j * ldc];
                    for (int l = 0; l < k; l++)
                        sum += a[task * stride_a + (transpose_a ? l + i * lda : i + l * lda)] *
                               b[task * stride_b + (transpose_b ? j + l * ldb : l + j * ldb)];
                    entry = alpha * sum + (beta == 0 ? 0 : beta * entry);
                }
    });
    return CUBLAS_STATUS_SUCCESS;
}

// Factors in place. Returns the order of the first leading minor that is not positive definite, or zero.
int potrf(int n, double* a, long lda) {
    for (int j = 0; j < n; j++) {
        for (int l = 0; l < j; l++)
            for (int i = j; i < n; i++) a[i + j * lda] -= a[i + l * lda] * a[j + l * lda];
        if (!(a[j + j * lda] > 0)) return j + 1;
        const double pivot = std::sqrt(a[j + j * lda]);
        for (int i = j; i < n; i++) a[i + j * lda] /= pivot;
    }
    return 0;
}

void potrs(int n, const double* a, long lda, double* b) {
    for (int i = 0; i < n; i++) {
        for (int l = 0; l < i; l++) b[i] -= a[i + l * lda] * b[l];
        b[i] /= a[i + i * lda];
    }
    for (int i = n; i-- > 0;) {
        for (int l = i + 1; l < n; l++) b[i] -= a[l + i * lda] * b[l];
        b[i] /= a[i + i * lda];
    }
}

cusolverStatus_t enqueue_solver(cusolverDnHandle_t handle, cublasFillMode_t uplo, bool has_valid_sizes,
                                Operation operation) {
    if (uplo != CUBLAS_FILL_MODE_LOWER || !has_valid_sizes) return CUSOLVER_STATUS_INVALID_VALUE;
    enqueue(handle->stream, operation);
    return CUSOLVER_STATUS_SUCCESS;
}

// Replaces the only module of candle that raphson loads. Looking up any other kernel in it fails.
const char* CANDLE_SOURCE = R"(
template <class T>
void copy(const T* source, T* destination, unsigned row_count, unsigned column_count, unsigned source_stride,
          unsigned destination_stride) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned row = i / column_count;
    const unsigned column = i % column_count;
    if (row < row_count) destination[row * destination_stride + column] = source[row * source_stride + column];
}
auto copy2d_f32 = copy<float>;
auto copy2d_f64 = copy<double>;
LAUNCHER(copy2d_f32) LAUNCHER(copy2d_f64)
)";

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
    *device = 0;
    return index ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    *context = CUcontext(&allocated_bytes);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current_context = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    *total = get_capacity_bytes();
    *free = *total - allocated_bytes;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    *stream = new CUstream_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return enqueue_synchronous(stream, [] {}); }

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "simulated";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9;
    else *value = attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    std::lock_guard lock(device_mutex);
    if (allocated_bytes + bytes > get_capacity_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t length = round_up_to_pages(bytes);
    void* mapping = mmap(nullptr, length + PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* pages = static_cast<char*>(mapping);
    mprotect(pages + length, PAGE_BYTES, PROT_NONE);
    *address = CUdeviceptr(pages + length - bytes);
    allocations[*address] = bytes;
    allocated_bytes += bytes;
    if (stream->capture) stream->capture->live_allocations.insert(*address);
    return enqueue(stream, [=] { memset(pages, 0xff, length); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    std::lock_guard lock(device_mutex);
    if (stream->capture) {
        if (!stream->capture->is_valid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        // The graph keeps the memory for its launches.
        require(stream->capture->live_allocations.erase(address), "a capture may free only its own allocations");
        return CUDA_SUCCESS;
    }
    const size_t bytes = allocations.at(address);
    const size_t length = round_up_to_pages(bytes);
    allocations.erase(address);
    allocated_bytes -= bytes;
    munmap(reinterpret_cast<void*>(address + bytes - length), length + PAGE_BYTES);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void* source, size_t bytes, CUstream stream) {
    return enqueue_synchronous(stream, [=] { memcpy(reinterpret_cast<void*>(destination), source, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes, CUstream stream) {
    return enqueue_synchronous(stream, [=] { memcpy(destination, reinterpret_cast<void*>(source), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memcpy(reinterpret_cast<void*>(destination), reinterpret_cast<void*>(source), bytes); });
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* includes) {
    last_nvrtc_source = source;
    auto create_program = reinterpret_cast<decltype(&nvrtcCreateProgram)>(dlsym(RTLD_NEXT, "nvrtcCreateProgram"));
    return create_program(program, source, name, count, headers, includes);
}

// Compiles the last source that NVRTC saw into a shared library, named after the hash of its PTX. For PTX from raphson's
// cache, an earlier process has already built that library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    std::lock_guard lock(device_mutex);
    const std::string ptx = static_cast<const char*>(image);
    const std::string directory = getenv("SIMULATED_GPU_DIRECTORY");
    const std::string path = directory + "/" + std::to_string(std::hash<std::string>()(ptx));
    if (!std::ifstream(path + ".so")) {
        std::string source = ptx.find("copy2d_f64") == ptx.npos ? last_nvrtc_source : CANDLE_SOURCE;
        std::string launchers;
        const std::regex kernel_declaration("__global__ void (\\w+)");
        for (std::sregex_iterator match(source.begin(), source.end(), kernel_declaration), end; match != end; ++match)
            launchers += "LAUNCHER(" + (*match)[1].str() + ")\n";
        std::ofstream(path + ".cpp") << source << launchers;
        const std::string command = "env -u LD_PRELOAD g++ -std=c++17 -O1 -shared -fPIC -include '" + directory +
                                    "/kernel.h' -o '" + path + ".so' '" + path + ".cpp'";
        require(system(command.c_str()) == 0, "a kernel does not compile as host code");
    }
    *module = CUmodule(dlopen((path + ".so").c_str(), RTLD_NOW));
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    require(current_context, "the calling thread has no current context");
    *function = CUfunction(dlsym(module, (std::string("launch_") + name).c_str()));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned block_count, unsigned, unsigned, unsigned thread_count, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
    size_t parameter_sizes[512];
    const auto launch = Launcher(function);
    // The arguments are copied, because a graph replays the launch after the caller has returned.
    std::vector<uint64_t> values(launch(0, 0, nullptr, parameter_sizes));
    for (size_t k = 0; k < values.size(); k++) memcpy(&values[k], arguments[k], parameter_sizes[k]);
    if (block_count == 0 || thread_count > 1024) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [=]() mutable {
        std::vector<void*> pointers;
        for (auto& value : values) pointers.push_back(&value);
        launch(block_count, thread_count, pointers.data(), nullptr);
    });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    require(!stream->capture, "the stream is already being captured");
    stream->capture = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    *graph = std::exchange(stream->capture, nullptr);
    require(!(*graph)->is_valid || (*graph)->live_allocations.empty(),
            "a graph with live allocations cannot be launched twice");
    return (*graph)->is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    *executable = CUgraphExec(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    std::ofstream(std::string(getenv("SIMULATED_GPU_DIRECTORY")) + "/launched-a-graph");
    return enqueue(stream, [=] { for (auto& node : CUgraph(executable)->nodes) node(); });
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph) { return CUDA_SUCCESS; }

curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) {
    *generator = nullptr;
    return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandSetStream(curandGenerator_t, cudaStream_t) { return CURAND_STATUS_SUCCESS; }
curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t, unsigned long long) { return CURAND_STATUS_SUCCESS; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

#define GEMM(name, T)                                                                                                   \
    cublasStatus_t name(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,     \
                        const T* alpha, const T* a, int lda, long long stride_a, const T* b, int ldb, long long stride_b, \
                        const T* beta, T* c, int ldc, long long stride_c, int count) {                                  \
        return gemm(handle, op_a, op_b, m, n, k, *alpha, a, lda, stride_a, b, ldb, stride_b, *beta, c, ldc, stride_c, count); \
    }
GEMM(cublasSgemmStridedBatched, float)
GEMM(cublasDgemmStridedBatched, double)

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
    *handle = new cusolverDnContext;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDpotrf_bufferSize(cusolverDnHandle_t, cublasFillMode_t, int n, double*, int, int* length) {
    *length = n;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDpotrf(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n, double* a, int lda,
                                  double* workspace, int length, int* info) {
    if (handle->stream->capture && getenv("SIMULATED_GPU_REFUSES_CAPTURE")) {
        handle->stream->capture->is_valid = false;
        return CUSOLVER_STATUS_EXECUTION_FAILED;
    }
    return enqueue_solver(handle, uplo, lda >= n && length >= n, [=] {
        // Faults if the workspace is shorter than `length`.
        workspace[length - 1] = 0;
        *info = potrf(n, a, lda);
    });
}

cusolverStatus_t cusolverDnDpotrfBatched(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n, double* a[], int lda,
                                         int* info, int count) {
    return enqueue_solver(handle, uplo, lda >= n, [=] { for (int k = 0; k < count; k++) info[k] = potrf(n, a[k], lda); });
}

cusolverStatus_t cusolverDnDpotrs(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n, int nrhs, const double* a,
                                  int lda, double* b, int ldb, int* info) {
    return enqueue_solver(handle, uplo, lda >= n && ldb >= n && nrhs == 1, [=] {
        potrs(n, a, lda, b);
        *info = 0;
    });
}

cusolverStatus_t cusolverDnDpotrsBatched(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n, int nrhs, double* a[],
                                         int lda, double* b[], int ldb, int* info, int count) {
    return enqueue_solver(handle, uplo, lda >= n && ldb >= n && nrhs == 1, [=] {
        for (int k = 0; k < count; k++) potrs(n, a[k], lda, b[k]);
        *info = 0;
    });
}

}  // extern "C"
