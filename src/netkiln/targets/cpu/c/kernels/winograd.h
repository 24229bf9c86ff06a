/* Winograd's convolution: patches of the input and the filters are taken to a grid of points, each
   point is one matrix product over the channels, and the products are taken back. cook_toom.py has
   the points, in this order: one or two pairs of opposite ones, then 0 if the count is even, then
   infinity. */
#include "float.h"

#define NK_MAX_POINTS 6

/* One axis of a patch. With a `stride`, the window's `size` taps are dealt out to `phases` shorter
   windows of `taps` each, which add to the depth. */
typedef struct {
  int outputs, taps, size, dilation, stride, phases;
} nk_axis;

typedef struct {
  nk_axis down, across;
  int columns;
  int64_t depth;
  /* The floats from one point's matrix to the next: of inputs, products and staged weights. */
  int64_t inputs, products, staged;
} nk_winograd_form;

NK_INLINE int nk_points(nk_axis axis) { return axis.outputs + axis.taps - 1; }
NK_INLINE int nk_pairs(nk_axis axis) { return (nk_points(axis) - 1) / 2; }

/* The positive point of a pair. */
NK_INLINE float nk_pair(nk_axis axis, int pair) {
  return nk_pairs(axis) < 2 ? 1.0f : pair ? 1.5f : 0.625f;
}

NK_INLINE float nk_power(float x, int exponent) {
  float y = 1;
  NK_FOR(i, NK_MAX_POINTS) y *= i < exponent ? x : 1;
  return y;
}

#define NK_EACH_WIDTH "winograd_tiles.h"
#include "each_width.h"
#define N NK_LANES

/* Whether a patch's results may be far less accurate than direct sums would be.

   Every result gets a rounding error in proportion to the whole patch of inputs, whose sum of
   squares is `energy`. That is harmless unless the result is much smaller than such inputs usually
   give, as it is beside an outlier or where an offset cancels. `floors` holds, for each filter, the
   least result that is safe at an energy of 1. Some results are small by chance, so most of the
   first eight filters, or of the first vector, have to agree. */
NK_INLINE int nk_is_doubtful(nk_winograd_form form, const float *sums, int rows, int columns,
                             float energy, const float *floors) {
  if (!(energy < INFINITY)) return 1;
  const int count = form.down.outputs * form.across.outputs * form.columns;
  if (energy < 0x1p-100f) { /* The squares underflowed, unless all is zero. */
    int any = 0;
    for (int i = 0; i < count; i++) any |= sums[i] != 0;
    return any;
  }
  nk_vector votes = {0};
  NK_ROLLED
  for (int j = 0; j < nk_dim_min(form.columns, 8); j += N) {
    const nk_vector floor = NK_LOAD(floors + j) * sqrtf(energy);
    nk_vector most[NK_MAX_POINTS]; /* of minus the magnitudes, for each column of the patch */
    NK_FOR(v, form.across.outputs) most[v] = (nk_vector){0} - INFINITY;
    NK_FOR(u, form.down.outputs) NK_FOR(v, form.across.outputs) {
      const nk_vector y = NK_LOAD(sums + (u * form.across.outputs + v) * form.columns + j);
      if (u < rows && v < columns) most[v] = NK_N(nk_greater)(NK_N(nk_minus_abs)(y), most[v]);
    }
    NK_FOR(v, form.across.outputs) most[0] = NK_N(nk_greater)(most[v], most[0]);
    votes += NK_N(nk_is_less)(-most[0], floor) - 0.5f * NK_N(nk_is_less)((nk_vector){0}, floor);
  }
  return NK_N(nk_sum)(votes) > 0;
}

/* The plain path: adds the direct sums of one patch, for one panel of filters. Its weights are the
   plain ones of nk_late_tile, times `scale`. */
NK_RARE void nk_direct_patch(const nk_winograd_form *form, const float *x, int64_t line_step,
                             int64_t pixel_step, int64_t channels, const float *w, float scale,
                             float *restrict sums) {
  const nk_axis down = form->down, across = form->across;
  const int64_t pitch = down.taps * across.taps * form->columns;
  for (int a = 0; a < down.size; a++)
    for (int b = 0; b < across.size; b++) {
      const int u = a / down.stride, v = b / across.stride;
      const int phase = a % down.stride * across.phases + b % across.stride;
      const float *tap = w + phase * channels * pitch + (u * across.taps + v) * form->columns;
      const float tilt = scale * nk_power(nk_pair(down, 0), u) * nk_power(nk_pair(across, 0), v);
      for (int j = 0; j < form->columns; j += N)
        for (int r = 0; r < down.outputs; r++) {
          const float *line = x + (r * down.stride + a) * line_step + b * pixel_step;
          const float *pixels[NK_MAX_POINTS - 1];
          nk_vector c[NK_MAX_POINTS - 1] = {0};
          NK_FOR(i, NK_MAX_POINTS - 1)
            pixels[i] = line + (i < across.outputs) * i * across.stride * pixel_step;
          for (int64_t k = 0; k < channels; k++) {
            const nk_vector weights = NK_LOAD(tap + k * pitch + j) / tilt;
            NK_FOR(i, NK_MAX_POINTS - 1) c[i] += pixels[i][k] * weights;
          }
          NK_FOR(i, NK_MAX_POINTS - 1)
            if (i < across.outputs) {
              float *const to = sums + (r * across.outputs + i) * form->columns + j;
              NK_STORE(to, NK_LOAD(to) + c[i]);
            }
        }
    }
}

#undef N
