/* What Python needs of a device, whatever the model. Each function returns a cudaError_t. */
#include <cuda_runtime.h>
#include <stdint.h>

#define NK_EXPORT extern "C" __attribute__((visibility("default")))
#define NK_TRY(call)                                                                               \
    do {                                                                                           \
        if (cudaError_t error = (call)) return error;                                              \
    } while (0)

NK_EXPORT const char *nk_explain(int error) { return cudaGetErrorString((cudaError_t)error); }
NK_EXPORT int nk_count(int *count) { return cudaGetDeviceCount(count); }
NK_EXPORT int nk_current(int *device) { return cudaGetDevice(device); }

NK_EXPORT int nk_capability(int device, int *major, int *minor) {
    NK_TRY(cudaDeviceGetAttribute(major, cudaDevAttrComputeCapabilityMajor, device));
    return cudaDeviceGetAttribute(minor, cudaDevAttrComputeCapabilityMinor, device);
}

NK_EXPORT int nk_enter(int device, int *previous) {
    NK_TRY(cudaGetDevice(previous));
    return cudaSetDevice(device);
}

/* An output's memory, and the event that tells when it has been written. */
NK_EXPORT int nk_allocate(size_t bytes, void **data, cudaEvent_t *written) {
    NK_TRY(cudaEventCreateWithFlags(written, cudaEventDisableTiming));
    const cudaError_t error = cudaMalloc(data, bytes);
    if (error) NK_TRY(cudaEventDestroy(*written));
    return error;
}

NK_EXPORT int nk_free(void *data, cudaEvent_t written) {
    NK_TRY(cudaFree(data));
    return cudaEventDestroy(written);
}

NK_EXPORT int nk_record(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecord(event, stream);
}

NK_EXPORT int nk_follow(cudaEvent_t event, cudaStream_t stream) {
    return cudaStreamWaitEvent(stream, event, 0);
}

NK_EXPORT int nk_synchronize(void) { return cudaDeviceSynchronize(); }

NK_EXPORT int nk_download(void *host, const void *data, size_t bytes, cudaStream_t stream) {
    NK_TRY(cudaMemcpyAsync(host, data, bytes, cudaMemcpyDefault, stream));
    return cudaStreamSynchronize(stream);
}
