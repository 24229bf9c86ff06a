/* One call of the model: the weights' upload, tensors that lie on the host, and the CUDA graph. */
#include "nk_kernels.cuh"

#include <stdio.h>
#include <string.h>

#include <list>
#include <mutex>

namespace {

const int TENSORS = NK_INPUTS + NK_OUTPUTS;
const size_t REPLAYS_KEPT = 32;
const int COPY_THREADS = 256;

thread_local cudaStream_t callers_stream;
thread_local char last_error[512];

/* Everything that a graph has built into it. */
struct Arguments {
    int64_t sizes[NK_SIZES + 1];
    void *tensors[TENSORS + 1];
    char *workspace;
};

struct Replay {
    Arguments arguments;
    cudaGraphExec_t graph; /* NULL until the same arguments come again */
};

struct Memory {
    char *data = nullptr;
    size_t size = 0;

    int release() {
        char *old = data;
        *this = Memory();
        return old ? NK_CUDA(cudaFree, old) : NK_OK;
    }

    int fit(size_t bytes, const char *purpose) {
        if (bytes <= size) return NK_OK;
        NK_TRY(release());
        char what[96];
        snprintf(what, sizeof what, "allocating %zu bytes for %s", bytes, purpose);
        NK_TRY(NK(checked)(cudaMalloc(&data, bytes), what));
        size = bytes;
        return NK_OK;
    }
};

/* What one call at a time needs. The device may still be using it for the call before. */
struct Lane {
    Memory workspace, copies;
    cudaEvent_t finished = nullptr, timers[2] = {};
    std::list<Replay> replays; /* the latest first */

    int open() {
        if (!finished) NK_TRY(NK_CUDA(cudaEventCreateWithFlags, &finished, cudaEventDisableTiming));
        for (cudaEvent_t &timer : timers)
            if (!timer) NK_TRY(NK_CUDA(cudaEventCreateWithFlags, &timer, cudaEventDefault));
        return NK_OK;
    }

    int forget_oldest() {
        const cudaGraphExec_t graph = replays.back().graph;
        replays.pop_back();
        return graph ? NK_CUDA(cudaGraphExecDestroy, graph) : NK_OK;
    }

    int close() {
        while (!replays.empty()) NK_TRY(forget_oldest());
        for (cudaEvent_t event : {finished, timers[0], timers[1]})
            if (event) NK_TRY(NK_CUDA(cudaEventDestroy, event));
        NK_TRY(workspace.release());
        return copies.release();
    }
};

/* One set of weights on one device. */
struct Resident {
    const char *source;
    int device, processors;
    Memory weights;
    std::list<Lane> idle;
};

/* Never destroyed, since the CUDA runtime may shut down first. */
std::mutex &guard = *new std::mutex;
std::list<Resident> &residents = *new std::list<Resident>;

__global__ void copy_bytes(char *to, const char *from, size_t bytes) {
    const size_t i = (size_t)blockIdx.x * COPY_THREADS + threadIdx.x;
    if (nk_await_previous() && i < bytes) to[i] = from ? from[i] : 0;
}

int upload(Resident &made, cudaStream_t stream) {
    NK_TRY(NK_CUDA(cudaDeviceGetAttribute, &made.processors, cudaDevAttrMultiProcessorCount,
                   made.device));
    NK_TRY(made.weights.fit(NK_WEIGHT_BYTES + 1, "the weights"));
    NK_TRY(NK_CUDA(cudaMemcpyAsync, made.weights.data, made.source, NK_WEIGHT_BYTES,
                   cudaMemcpyHostToDevice, stream));
    return NK_CUDA(cudaStreamSynchronize, stream);
}

/* Finds the weights on the current device, and moves an idle lane to `taken`. */
int check_out(const char *source, cudaStream_t stream, Resident *&found, std::list<Lane> &taken) {
    int device;
    NK_TRY(NK_CUDA(cudaGetDevice, &device));
    std::lock_guard<std::mutex> lock(guard);
    for (Resident &resident : residents)
        if (resident.source == source && resident.device == device) found = &resident;
    if (!found) {
        Resident made = {source, device, 0, {}, {}};
        if (int status = upload(made, stream)) return made.weights.release(), status;
        found = &residents.emplace_back(made);
    }
    if (found->idle.empty()) found->idle.emplace_back();
    taken.splice(taken.end(), found->idle, found->idle.begin());
    return NK_OK;
}

int record(nk_queue queue, cudaGraphExec_t &result) {
    /* Kernels that were built for an older GPU do not wait for one another, whatever they run on. */
    cudaFuncAttributes built;
    int driver;
    NK_TRY(NK_CUDA(cudaFuncGetAttributes, &built, copy_bytes));
    NK_TRY(NK_CUDA(cudaDriverGetVersion, &driver));
    nk_chain chain = {nullptr, nullptr, built.ptxVersion >= 90 && driver >= NK_OVERLAPS_SINCE};
    NK_TRY(NK_CUDA(cudaGraphCreate, &chain.graph, 0));
    queue.chain = &chain;
    int status = NK(enqueue)(&queue);
    if (!status) status = NK_CUDA(cudaGraphInstantiateWithFlags, &result, chain.graph, 0);
    const int destroyed = NK_CUDA(cudaGraphDestroy, chain.graph);
    return status ? status : destroyed;
}

/* Arguments that come once get plain launches. From the second time on, they get a graph. */
int replay(const nk_queue &queue, const Arguments &arguments, Lane &lane) {
    for (auto x = lane.replays.begin(); x != lane.replays.end(); ++x) {
        if (memcmp(&x->arguments, &arguments, sizeof arguments) != 0) continue;
        lane.replays.splice(lane.replays.begin(), lane.replays, x);
        if (!x->graph) NK_TRY(record(queue, x->graph));
        return NK_CUDA(cudaGraphLaunch, x->graph, queue.stream);
    }
    if (lane.replays.size() == REPLAYS_KEPT) NK_TRY(lane.forget_oldest());
    lane.replays.push_front({arguments, nullptr});
    return NK(enqueue)(&queue);
}

struct Location {
    bool usable, on_host;
};

int locate(const void *address, int device, Location &result) {
    cudaPointerAttributes found = {};
    if (address) NK_TRY(NK_CUDA(cudaPointerGetAttributes, &found, address));
    const bool here = found.type == cudaMemoryTypeDevice && found.device == device;
    result.on_host = found.type != cudaMemoryTypeDevice;
    result.usable = (here || found.type == cudaMemoryTypeManaged) && (uintptr_t)address % 16 == 0;
    return NK_OK;
}

size_t padded(size_t bytes) { return (bytes + 255) / 256 * 256; }

int run(const nk_call *call, const Resident &resident, Lane &lane, cudaStream_t stream,
        bool captured) {
    size_t bytes[TENSORS + 1], copied = 0;
    NK_TRY(NK(measure)(call->sizes, bytes));
    Arguments arguments = {};
    memcpy(arguments.sizes, call->sizes, NK_SIZES * sizeof(int64_t));
    void *given[TENSORS + 1];
    Location where[TENSORS + 1], workspace;
    bool waits = NK_CHECKS || !callers_stream;
    for (int i = 0; i < TENSORS; i++) {
        given[i] = i < NK_INPUTS ? (void *)call->inputs[i] : call->outputs[i - NK_INPUTS];
        if (!given[i]) bytes[i] = 0; /* A probe that nobody asks for stays in the workspace. */
        NK_TRY(locate(bytes[i] ? given[i] : nullptr, resident.device, where[i]));
        copied += where[i].usable ? 0 : padded(bytes[i]);
        waits |= where[i].on_host && bytes[i];
    }
    NK_TRY(locate(call->workspace, resident.device, workspace));

    /* A graph that the caller is capturing outlives this call, so it must not hold the lane's memory. */
    const bool borrows = copied || !workspace.usable;
    if (captured && (waits || borrows || !NK_REPLAYABLE))
        return NK(checked)(cudaErrorStreamCaptureUnsupported, "a call that waits or needs memory");
    if (!captured) NK_TRY(lane.open());
    if (borrows) NK_TRY(NK_CUDA(cudaStreamWaitEvent, stream, lane.finished, 0));
    if (!workspace.usable) NK_TRY(lane.workspace.fit(NK(plan_workspace)(call->sizes), "the workspace"));
    NK_TRY(lane.copies.fit(copied, "the inputs and outputs"));

    arguments.workspace = workspace.usable ? call->workspace : lane.workspace.data;
    char *next = lane.copies.data;
    for (int i = 0; i < TENSORS; i++) {
        arguments.tensors[i] = where[i].usable || !given[i] ? given[i] : next;
        if (where[i].usable || !bytes[i]) continue;
        if (i < NK_INPUTS)
            NK_TRY(NK_CUDA(cudaMemcpyAsync, next, given[i], bytes[i], cudaMemcpyDefault, stream));
        next += padded(bytes[i]);
    }
    const nk_call there = {resident.weights.data, call->sizes, arguments.tensors,
                           arguments.tensors + NK_INPUTS, arguments.workspace + NK_CONTROL_BYTES,
                           call->seconds};
    const nk_queue queue = {there, (nk_control *)arguments.workspace, stream, resident.processors,
                            lane.timers, nullptr};
    const bool plain = captured || call->seconds || !NK_REPLAYABLE;
    NK_TRY(plain ? NK(enqueue)(&queue) : replay(queue, arguments, lane));
    for (int i = NK_INPUTS; i < TENSORS; i++)
        if (!where[i].usable && bytes[i])
            NK_TRY(NK_CUDA(cudaMemcpyAsync, given[i], arguments.tensors[i], bytes[i],
                           cudaMemcpyDefault, stream));
    int status = NK_OK;
    if (NK_CHECKS)
        NK_TRY(NK_CUDA(cudaMemcpyAsync, &status, &queue.control->status, sizeof status,
                       cudaMemcpyDeviceToHost, stream));
    if (waits) NK_TRY(NK(checked)(cudaStreamSynchronize(stream), "running the kernels"));
    else if (borrows) NK_TRY(NK_CUDA(cudaEventRecord, lane.finished, stream));
    return status;
}

int evict(Resident &resident) {
    int current;
    NK_TRY(NK_CUDA(cudaGetDevice, &current));
    NK_TRY(NK_CUDA(cudaSetDevice, resident.device));
    int status = NK_CUDA(cudaDeviceSynchronize);
    for (Lane &lane : resident.idle) status = status ? status : lane.close();
    status = status ? status : resident.weights.release();
    NK_TRY(NK_CUDA(cudaSetDevice, current));
    return status;
}

/* Frees all that belongs to the weights at `source` or, if that is NULL, to any. */
int release(const char *source) {
    std::lock_guard<std::mutex> lock(guard);
    int status = last_error[0] = NK_OK;
    residents.remove_if([&](Resident &resident) {
        if (source && resident.source != source) return false;
        const int evicted = evict(resident);
        status = status ? status : evicted;
        return true;
    });
    return status;
}

} // namespace

int NK(checked)(cudaError_t error, const char *what) {
    if (error == cudaSuccess) return NK_OK;
    cudaGetLastError(); /* so that the caller's own next check does not find it */
    if (!last_error[0]) snprintf(last_error, sizeof last_error, "%s: %s", what, cudaGetErrorString(error));
    const bool absent = error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver;
    return absent ? NK_NO_GPU : error == cudaErrorMemoryAllocation ? NK_NO_GPU_MEMORY : NK_GPU_FAILED;
}

int NK(step)(const nk_queue *queue, int number, const char *name, nk_launcher *launcher,
             void *const *tensors, char *scratch, int status) {
    if (queue->seconds) NK_TRY(NK_CUDA(cudaEventRecord, queue->timers[0], queue->stream));
    NK_TRY(NK(checked)(launcher(queue, tensors, scratch, status), name));
    if (!queue->seconds) return NK_OK;
    float milliseconds;
    NK_TRY(NK_CUDA(cudaEventRecord, queue->timers[1], queue->stream));
    NK_TRY(NK(checked)(cudaEventSynchronize(queue->timers[1]), name));
    NK_TRY(NK_CUDA(cudaEventElapsedTime, &milliseconds, queue->timers[0], queue->timers[1]));
    queue->seconds[number] += milliseconds / 1e3;
    return NK_OK;
}

int NK(fetch)(const nk_queue *queue, void *to, const void *from, size_t bytes) {
    NK_TRY(NK_CUDA(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToHost, queue->stream));
    return NK(checked)(cudaStreamSynchronize(queue->stream), "running the kernels");
}

int NK(copy)(const nk_queue *queue, void *to, const void *from, size_t bytes) {
    const int64_t blocks = (bytes + COPY_THREADS - 1) / COPY_THREADS;
    return NK(checked)(nk_launch(queue, copy_bytes, blocks, 1, COPY_THREADS, 0, to, from, bytes),
                       "launching a copy");
}

extern "C" int NK(execute)(const nk_call *call) {
    last_error[0] = 0;
    const cudaStream_t stream = callers_stream ? callers_stream : cudaStreamLegacy;
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (callers_stream) NK_TRY(NK_CUDA(cudaStreamIsCapturing, stream, &capture));
    const bool captured = capture != cudaStreamCaptureStatusNone;
    Resident *resident = nullptr;
    std::list<Lane> taken;
    NK_TRY(check_out(call->weights, stream, resident, taken));
    const int status = run(call, *resident, taken.front(), stream, captured);
    /* What a failed call has queued may still use the lane. */
    const cudaEvent_t finished = taken.front().finished;
    if (status && finished && !captured) NK_CUDA(cudaEventRecord, finished, stream);
    std::lock_guard<std::mutex> lock(guard);
    resident->idle.splice(resident->idle.begin(), taken);
    return status;
}

extern "C" void NK_PUBLIC(use_stream)(cudaStream_t stream) { callers_stream = stream; }
extern "C" const char *NK_PUBLIC(cuda_error)(void) { return last_error; }
extern "C" int NK_PUBLIC(release)(void) { return release(nullptr); }

#ifdef NK_PYTHON
/* Saved builds outlive releases, so version 1 of this interface never changes. */
#define NK_EXPORT extern "C" __attribute__((visibility("default")))
NK_EXPORT void nk_cuda_v1_use_stream(cudaStream_t stream) { callers_stream = stream; }
NK_EXPORT const char *nk_cuda_v1_error(void) { return last_error; }
NK_EXPORT int nk_cuda_v1_release(const char *weights) { return release(weights); }
#endif
