/* As much of CUDA as the cuda target uses, on the CPU. Work is done as it is queued. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)

#define CUDART_VERSION 13000

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
    cudaErrorIllegalAddress = 700,
    cudaErrorLaunchFailure = 719,
    cudaErrorStreamCaptureUnsupported = 900,
    cudaErrorUnknown = 999,
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice, cudaMemoryTypeManaged };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum {
    cudaEventDefault, cudaEventDisableTiming, cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaDevAttrMultiProcessorCount, cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor,
    cudaGraphKernelNodePortProgrammatic, cudaGraphDependencyTypeProgrammatic,
};

typedef struct CUstream_st *cudaStream_t;
typedef struct Event *cudaEvent_t;
typedef struct Graph *cudaGraph_t, *cudaGraphExec_t;
typedef struct Launch *cudaGraphNode_t;
#define cudaStreamLegacy ((cudaStream_t)1)

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct cudaPointerAttributes { cudaMemoryType type; int device; };
struct cudaFuncAttributes { int ptxVersion; };
struct cudaGraphEdgeData { int from_port, type; };
struct cudaKernelNodeParams { void *func; dim3 gridDim, blockDim; unsigned sharedMemBytes; void **kernelParams; };
struct cudaLaunchConfig_t { dim3 gridDim, blockDim; size_t dynamicSmemBytes; cudaStream_t stream; };

/* What every thread of a launch runs. */
struct Work {
    virtual void operator()() const = 0;
    virtual ~Work() {}
    bool addresses_fit;
};
/* Copies a kernel's arguments, which only it knows the types of. */
typedef Work *Binder(const void *kernel, void **arguments);

extern "C" {
const char *cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int *);
cudaError_t cudaDriverGetVersion(int *);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, void (*)(char *, const char *, size_t));
cudaError_t cudaGetDevice(int *);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceGetAttribute(int *, int, int);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMalloc(void *, size_t);
cudaError_t cudaFree(void *);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *, const void *);
cudaError_t cudaMemcpyAsync(void *, const void *, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *, unsigned);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaEventElapsedTime(float *, cudaEvent_t, cudaEvent_t);
cudaError_t cudaGraphCreate(cudaGraph_t *, unsigned);
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *, cudaGraph_t, const cudaGraphNode_t *, size_t, const cudaKernelNodeParams *);
cudaError_t cudaGraphAddDependencies(cudaGraph_t, const cudaGraphNode_t *, const cudaGraphNode_t *, const cudaGraphEdgeData *, size_t);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *, cudaGraph_t, unsigned long long);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);

cudaError_t emulated_allow_shared(const void *kernel, int bytes);
cudaError_t emulated_launch(const cudaLaunchConfig_t *, const void *kernel, Binder *, void **arguments);
bool emulated_on_device(const void *);
}

template <typename Kernel> cudaError_t cudaFuncSetAttribute(Kernel kernel, int, int bytes) {
    return emulated_allow_shared((const void *)kernel, bytes);
}

template <typename T> static bool emulated_fits(T *address) { return emulated_on_device(address); }
template <typename T> static bool emulated_fits(T) { return true; }

template <typename... T> static Work *emulated_bind(const void *kernel, void **arguments) {
    const auto bind = [=](T... values) {
        const auto call = [=] { ((void (*)(T...))kernel)(values...); };
        struct Bound : Work {
            decltype(call) function;
            Bound(decltype(call) function, bool fit) : function(function) { addresses_fit = fit; }
            void operator()() const override { function(); }
        };
        return (Work *)new Bound(call, (emulated_fits(values) && ...));
    };
    struct InOrder { /* Braces evaluate from left to right. */
        Work *work;
        InOrder(decltype(bind) bind, T... values) : work(bind(values...)) {}
    };
    return InOrder{bind, *(T *)*arguments++...}.work;
}

template <typename... T>
static cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(T...), T... arguments) {
    void *addresses[] = {&arguments...};
    return emulated_launch(config, (const void *)kernel, emulated_bind<T...>, addresses);
}

#include "device.h"

#pragma GCC visibility pop
