// Definitions that let a CUDA source compile as host C++, and a launcher that runs a kernel's threads sequentially.
#include <math.h>
#include <stddef.h>

#define __CUDACC__
#define __device__
#define __forceinline__ inline
#define __global__

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

template <size_t... I> struct Indices {};

template <class... Parameters, size_t... I>
void launch(void (*kernel)(Parameters...), Indices<I...>, unsigned block_count, unsigned thread_count, void** arguments) {
    blockDim.x = thread_count;
    // In reverse, to expose a kernel that depends on the order of its threads.
    for (blockIdx.x = block_count; blockIdx.x-- > 0;)
        for (threadIdx.x = thread_count; threadIdx.x-- > 0;) kernel(*static_cast<Parameters*>(arguments[I])...);
}

// Returns the kernel's parameter count. If `arguments` is null, it writes the parameters' sizes and launches nothing.
template <class... Parameters>
size_t launch(void (*kernel)(Parameters...), unsigned block_count, unsigned thread_count, void** arguments, size_t* sizes) {
    if (arguments) launch(kernel, Indices<__integer_pack(sizeof...(Parameters))...>(), block_count, thread_count, arguments);
    else ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

#define LAUNCHER(kernel)                                                                                              \
    extern "C" size_t launch_##kernel(unsigned block_count, unsigned thread_count, void** arguments, size_t* sizes) { \
        return launch(kernel, block_count, thread_count, arguments, sizes);                                           \
    }
