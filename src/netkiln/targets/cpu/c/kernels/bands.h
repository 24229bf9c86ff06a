/* The window through which two fused kernels hand on a tensor. */
#include "../nk_vector.h"

/* Lines up to `high` of a padded image, `pitch` floats each. The image proper is `height` lines from
   line `top`, and `inside` floats of each from float `left`. The rest holds `fill`.
   `data` has `room` lines, from the `first`. */
typedef struct {
  float *data;
  int64_t pitch, top, height, left, inside, room;
  float fill;
  int64_t first, high;
} nk_window;

typedef struct {
  int64_t from, to;
} nk_lines;

/* Moves the window to what `wanted` lines of its reader need. Returns the lines left to make. */
static inline nk_lines nk_window_slide(nk_window *w, nk_lines wanted, int64_t stride,
                                       int64_t span) {
  if (wanted.from >= wanted.to) return (nk_lines){0, 0};
  const int64_t low = wanted.from * stride, high = (wanted.to - 1) * stride + span;
  const int64_t fresh = nk_dim_max(w->high, low);
  if (fresh == low || high > w->first + w->room) {
    if (fresh > low)
      memmove(w->data, w->data + (low - w->first) * w->pitch,
              sizeof(float) * (size_t)((fresh - low) * w->pitch));
    w->first = low;
  }
  for (int64_t line = fresh; line < high; line++) {
    float *const to = w->data + (line - w->first) * w->pitch;
    const int64_t inside = line >= w->top && line < w->top + w->height ? w->inside : 0;
    for (int64_t i = 0; i < w->left; i++) to[i] = w->fill;
    for (int64_t i = w->left + inside; i < w->pitch; i++) to[i] = w->fill;
  }
  w->high = high;
  const int64_t from = nk_dim_max(fresh - w->top, 0);
  return (nk_lines){from, nk_dim_max(from, nk_dim_min(high - w->top, w->height))};
}

/* Where a tensor would start, if the window's image lay `offset` floats into it. */
static inline float *nk_window_origin(const nk_window *w, int64_t offset) {
  return (float *)((uintptr_t)w->data - sizeof(float) * (uintptr_t)(offset + w->first * w->pitch));
}
