/* What netkiln calls from Python; C programs do not need it. Saved builds outlive releases, so
   version 1 of this interface never changes. */
#include "nk_model.h"

#define NK_EXPORT __attribute__((visibility("default")))

typedef struct {
    const char *weights;  /* aligned to 64 bytes */
    const int64_t *sizes; /* accepted by nk_v1_prepare */
    char *workspace;      /* aligned to 64 bytes */
    double *seconds;      /* NULL, or a slot for each kernel */
    int64_t *output_dims; /* NULL, or receives the outputs' actual dimensions */
} nk_v1_request;

NK_EXPORT int nk_v1_prepare(const int64_t *sizes, int64_t *input_dims, int64_t *output_dims,
                            size_t *workspace) {
    int status = NK(check_sizes)(sizes);
    if (status != NK_OK) return status;
    NK(input_dims)(sizes, input_dims);
    NK(room_dims)(sizes, output_dims);
    *workspace = NK(plan_workspace)(sizes);
    return NK_OK;
}

static int nk_v1_execute(const nk_v1_request *request, void *const *tensors) {
    int64_t sizes[NK_ALL_SIZES + 1] = {0};
    for (int i = 0; i < NK_SIZES; i++) sizes[i] = request->sizes[i];
    int status = NK(execute)(&(nk_call){request->weights, sizes, (const void *const *)tensors,
                                        tensors + NK_INPUTS, request->workspace, request->seconds});
    if (status == NK_OK && request->output_dims) NK(output_dims)(sizes, request->output_dims);
    return status;
}

/* `handles` holds, for each input and then each output, the address of the pointer to its data. */
NK_EXPORT int nk_v1_run(const nk_v1_request *request, const uintptr_t *handles) {
    void *tensors[NK_INPUTS + NK_OUTPUTS + 1];
    for (int i = 0; i < NK_INPUTS + NK_OUTPUTS; i++) tensors[i] = *(char **)handles[i];
    return nk_v1_execute(request, tensors);
}

/* Runs samples from *next up to `end`, which lie `strides` bytes apart. On failure, *next is the
   sample that failed. */
NK_EXPORT int nk_v1_run_many(const nk_v1_request *request, const uintptr_t *handles,
                             const int64_t *strides, int64_t *next, int64_t end) {
    for (; *next < end; ++*next) {
        void *tensors[NK_INPUTS + NK_OUTPUTS + 1];
        for (int i = 0; i < NK_INPUTS + NK_OUTPUTS; i++)
            tensors[i] = *(char **)handles[i] + *next * strides[i];
        int status = nk_v1_execute(request, tensors);
        if (status != NK_OK) return status;
    }
    return NK_OK;
}
