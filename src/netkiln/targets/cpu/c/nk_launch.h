/* How the plan calls a kernel. */
#ifndef NK_LAUNCH_H
#define NK_LAUNCH_H

#include "nk_model.h"
#include "nk_vector.h"
#include "threads.h"

/* A kernel is a task with these arguments. Worker w owns the w-th `scratch_bytes` of `scratch`. */
typedef struct {
  void *const *tensors;
  const int64_t *sizes;
  char *scratch;
  int64_t scratch_bytes;
  volatile int *failed;
} nk_launch;

typedef void nk_kernel(const void *launch, int64_t begin, int64_t end, int worker);

/* Runs a kernel's items, on the pool if `shared`. Returns whether it met an index out of range. */
NK_NOINLINE __attribute__((unused))
static int nk_launch_kernel(const nk_call *call, int step, nk_kernel *kernel, void *const *tensors,
                            int64_t items, int shared, char *scratch, int64_t scratch_bytes) {
  volatile int failed = 0;
  const nk_launch arguments = {tensors, call->sizes, scratch, scratch_bytes, &failed};
  const double start = call->seconds ? NK(now)() : 0;
  if (shared && items > 1)
    NK(parallel)(kernel, &arguments, items);
  else if (items > 0)
    kernel(&arguments, 0, items, 0);
  if (call->seconds) call->seconds[step] += NK(now)() - start;
  return failed;
}

#endif
