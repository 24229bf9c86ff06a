/* The CUDA runtime's side: memory, streams and graphs, and the switches by which tests break them.
   Device memory starts as NaN and ends at a page that faults. */
#include <stdio.h>
#include <sys/mman.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"

/* Tests read and write this through ctypes. */
struct Switches {
    int64_t has_driver = 1, processors = 132, generation = 9, capacity = INT64_MAX, kernels_fault = 0;
    int64_t calls_until_failure = 0; /* 0 for never */
    int64_t dead_stream = -1;
    int64_t allocated = 0, handles = 0, launches = 0, graph_launches = 0, waits = 0, copies = 0, last_stream = 0, overlaps = 0;
};
extern "C" { Switches emulated; }

struct Launch { cudaLaunchConfig_t config; std::shared_ptr<Work> work; bool follows, overlaps; };
struct Graph { std::vector<std::shared_ptr<Launch>> chain; };
struct Event {};
const char *emulated_grid(const cudaLaunchConfig_t &, const Work &, bool overlaps);

namespace {

std::recursive_mutex guard;
std::map<const char *, size_t> allocations;
std::map<const void *, Binder *> binders; /* of the kernels that have been launched */
std::map<const void *, size_t> shared_limits;
cudaError_t pending;

size_t pages(size_t bytes) { return (bytes + 4095) / 4096 * 4096; }

bool holds(const void *address, size_t bytes) {
    auto after = allocations.upper_bound((const char *)address);
    if (after-- == allocations.begin()) return false;
    return (const char *)address + bytes <= after->first + after->second;
}

/* A destroyed stream's handle dangles, which CUDA does not report. */
void use(cudaStream_t stream) {
    if ((int64_t)stream == emulated.dead_stream) pending = cudaErrorUnknown;
    emulated.last_stream = (int64_t)stream;
}

cudaError_t check(const cudaLaunchConfig_t &config, const void *kernel) {
    const unsigned threads = config.blockDim.x;
    if (!threads || threads > 1024 || threads % 32 || !config.gridDim.x || config.gridDim.x > INT32_MAX || config.gridDim.y - 1 >= 65535)
        return cudaErrorInvalidConfiguration;
    return config.dynamicSmemBytes > std::max<size_t>(48 << 10, shared_limits[kernel]) ? cudaErrorInvalidValue : cudaSuccess;
}

void run(const Launch &launch) {
    if (!launch.work->addresses_fit || emulated.kernels_fault) pending = cudaErrorIllegalAddress;
    else if (const char *problem = emulated_grid(launch.config, *launch.work, launch.overlaps))
        fprintf(stderr, "emulated kernel: %s\n", problem), pending = cudaErrorLaunchFailure;
}

cudaError_t wait() {
    const cudaError_t error = pending;
    emulated.waits++, pending = cudaSuccess;
    return error;
}

template <typename T> cudaError_t make(T **handle, T *value) { return *handle = value, emulated.handles++, cudaSuccess; }
template <typename T> cudaError_t destroy(T *handle) { return delete handle, emulated.handles--, cudaSuccess; }

} // namespace

#define CALL                                                                                       \
    std::lock_guard<std::recursive_mutex> lock(guard);                                             \
    if (!emulated.has_driver) return cudaErrorInsufficientDriver;                                  \
    if (emulated.calls_until_failure && !--emulated.calls_until_failure) return cudaErrorUnknown

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorInvalidValue: return "invalid argument";
    default: return "unknown error";
    }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { CALL; return *count = 1, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { CALL; return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, void (*)(char *, const char *, size_t)) { CALL; return found->ptxVersion = 10 * emulated.generation, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { CALL; return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { CALL; return device ? cudaErrorInvalidValue : cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { CALL; return wait(); }

cudaError_t cudaDeviceGetAttribute(int *value, int which, int) {
    CALL;
    *value = which == cudaDevAttrMultiProcessorCount ? emulated.processors : which == cudaDevAttrComputeCapabilityMajor ? emulated.generation : 0;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void *result, size_t bytes) {
    CALL;
    bytes = (bytes + 15) / 16 * 16;
    if (emulated.allocated + (int64_t)bytes > emulated.capacity) return cudaErrorMemoryAllocation;
    char *end = (char *)mmap(0, pages(bytes) + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + pages(bytes);
    mprotect(end, 4096, PROT_NONE);
    allocations[*(char **)result = (char *)memset(end - bytes, 0xff, bytes)] = bytes;
    emulated.allocated += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    CALL;
    const auto found = allocations.find((char *)address);
    if (found == allocations.end()) return cudaErrorInvalidValue;
    munmap((char *)address + found->second - pages(found->second), pages(found->second) + 4096);
    emulated.allocated -= found->second;
    allocations.erase(found);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *address) {
    CALL;
    *found = {holds(address, 1) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, 0};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    CALL;
    const bool reads = holds(from, bytes), writes = holds(to, bytes);
    const bool fits = kind == cudaMemcpyDefault ? reads || writes : reads == (kind != cudaMemcpyHostToDevice) && writes == (kind != cudaMemcpyDeviceToHost);
    if (bytes && !fits) return cudaErrorInvalidValue;
    emulated.copies++;
    use(stream), memcpy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { CALL; return use(stream), wait(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) { CALL; return use(stream), event ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { CALL; return make(event, new Event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { CALL; return destroy(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { CALL; return use(stream), event ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { CALL; return wait(); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) { CALL; return *milliseconds = 1, cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    CALL;
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* Only chains are taken: a kernel must follow the one before it. */
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *before, size_t count, const cudaKernelNodeParams *given) {
    CALL;
    auto &chain = graph->chain;
    if (count && (chain.empty() || *before != chain.back().get())) return cudaErrorInvalidValue;
    const cudaLaunchConfig_t config = {given->gridDim, given->blockDim, given->sharedMemBytes, nullptr};
    if (cudaError_t error = check(config, given->func)) return error;
    const std::shared_ptr<Work> work(binders.at(given->func)(given->func, given->kernelParams));
    *node = chain.emplace_back(new Launch{config, work, count || chain.empty()}).get();
    return cudaSuccess;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t graph, const cudaGraphNode_t *from, const cudaGraphNode_t *to, const cudaGraphEdgeData *, size_t) {
    CALL;
    const auto &chain = graph->chain;
    if (chain.size() < 2 || *from != chain.end()[-2].get() || *to != chain.back().get()) return cudaErrorInvalidValue;
    (*to)->follows = (*to)->overlaps = true, emulated.overlaps++;
    return cudaSuccess;
}

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned) { CALL; return make(graph, new Graph); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *result, cudaGraph_t graph, unsigned long long) { CALL; return make(result, new Graph(*graph)); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { CALL; return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { CALL; return destroy(graph); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    CALL;
    emulated.graph_launches++;
    use(stream);
    for (auto &launch : graph->chain) {
        if (!launch->follows) return cudaErrorInvalidValue;
        run(*launch);
    }
    return cudaSuccess;
}

bool emulated_on_device(const void *address) {
    std::lock_guard<std::recursive_mutex> lock(guard);
    return !address || holds(address, 0);
}

cudaError_t emulated_allow_shared(const void *kernel, int bytes) {
    CALL;
    return bytes > 64 << 10 ? cudaErrorInvalidValue : (shared_limits[kernel] = bytes, cudaSuccess);
}

cudaError_t emulated_launch(const cudaLaunchConfig_t *config, const void *kernel, Binder *bind, void **arguments) {
    CALL;
    if (cudaError_t error = check(*config, kernel)) return error;
    emulated.launches++, binders[kernel] = bind;
    use(config->stream), run({*config, std::shared_ptr<Work>(bind(kernel, arguments))});
    return cudaSuccess;
}
