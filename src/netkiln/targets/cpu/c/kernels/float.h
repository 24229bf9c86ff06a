/* The float32 micro-kernels. A narrow layer wastes no lanes, because they exist for each width of
   vector up to NK_LANES: nk_dense_tile4 works in vectors of 4 floats. */
#ifndef NK_FLOAT_H
#define NK_FLOAT_H

#include "../nk_vector.h"

/* The constants of a register tile. Row r of its sums is stored `r * sums_pitch` floats on. */
typedef struct {
  int rows, vectors;
  int64_t sums_pitch;
  int prefetch;     /* dense: the bytes to fetch ahead for each term */
  int64_t chain;    /* if not 0, a longer sum is split into chains of this many terms */
  int wide_offsets; /* sparse: offsets are int32, not uint16 */
  /* Depthwise: along a line, the window has `taps` taps. Each output sees `members` channels. */
  int taps, stride, dilation, members;
  enum { NK_CONVOLVE, NK_ADD, NK_MAX } combine;
} nk_float_form;

/* A sparse matrix, in blocks of several filters by one input. Row i of blocks has those from
   starts[i] to starts[i + 1], by rising offset. One row past the last lists every offset. */
typedef struct {
  const float *values;
  const void *offsets;
  const int32_t *starts;
} nk_sparse;

NK_INLINE int64_t nk_offset(const void *offsets, int wide, int64_t i) {
  return wide ? ((const int32_t *)offsets)[i] : ((const uint16_t *)offsets)[i];
}

#define NK_PASTE(a, b) a##b
#define NK_JOIN(a, b) NK_PASTE(a, b)

/* In a header that is included for each width N, these name that width's functions and type. */
#define NK_N(name) NK_JOIN(name, N)
#define nk_vector NK_N(nk_f)
#define NK_LOAD NK_N(nk_load)
#define NK_STORE NK_N(nk_store)
#define NK_HALF_OF_2 1
#define NK_HALF_OF_4 2
#define NK_HALF_OF_8 4
#define NK_HALF_OF_16 8

#define NK_EACH_WIDTH "float_tiles.h"
#include "each_width.h"

/* From here on, nk_vector has all the lanes. */
#define N NK_LANES

/* Whether `lines` runs of `count` floats, `pitch` apart, hold no NaN and no infinity. */
NK_INLINE int nk_is_finite(const float *x, int64_t count, int64_t lines, int64_t pitch) {
  nk_vector zeros = {0}; /* x - x is zero or NaN, and a NaN's bits survive an or. */
  float zero = 0;
  for (; lines > 0 && (count < N || N == 1); lines--, x += pitch)
    for (int64_t i = 0; i < count; i++) zero += x[i] - x[i];
#if N > 1
  for (; lines > 0; lines--, x += pitch) {
    NK_N(nk_mask) bits = (NK_N(nk_mask))(NK_LOAD(x + count - N) - NK_LOAD(x + count - N));
    _Pragma("GCC unroll 4")
    for (int64_t i = 0; i < count - N; i += N)
      bits |= (NK_N(nk_mask))(NK_LOAD(x + i) - NK_LOAD(x + i));
    zeros = (nk_vector)((NK_N(nk_mask))zeros | bits);
  }
#endif
  return zero + NK_N(nk_sum)(zeros) == 0;
}

/* Zero times an infinity or a NaN is NaN. For inputs that hold one, this adds those products which
   `row` of a sparse matrix of `rows` left out. The pitches lead to the next pixel of x, and
   to the next pixel and the next filter of the sums. */
NK_RARE void nk_add_skipped(const nk_sparse *w, int wide, int64_t row, int64_t rows, const float *x,
                            int64_t pixels, int filters, int64_t pitch, int64_t pixel_pitch,
                            int64_t filter_pitch, float *sums) {
  int64_t kept = w->starts[row];
  for (int64_t i = w->starts[rows]; i < w->starts[rows + 1]; i++) {
    const int64_t offset = nk_offset(w->offsets, wide, i);
    const int is_kept = kept < w->starts[row + 1] && nk_offset(w->offsets, wide, kept) == offset;
    kept += is_kept;
    for (int64_t p = 0; p < pixels && !is_kept; p++)
      if (!isfinite(x[offset + p * pitch]))
        for (int f = 0; f < filters; f++) sums[p * pixel_pitch + f * filter_pitch] = NAN;
  }
}

/* Undoes the scaling of denormal weights, unless it made a sum overflow. Going by way of double
   spares the processor a product that is denormal. */
NK_INLINE int nk_unscale(float *sums, int64_t count, double factor) {
  if (!nk_is_finite(sums, count, 1, 0)) return 0;
  __asm__("" : "+m"(factor));
  for (int64_t i = 0; i < count; i++) sums[i] = (float)(sums[i] * factor);
  return 1;
}

/* Adds one pass's sums to the totals. Returns whether it was the last: `sums` then holds them. */
NK_INLINE int nk_add_pass(float *restrict sums, double *restrict totals, int64_t count,
                          int64_t pass, int64_t passes) {
  if (passes == 1) return 1;
  if (pass == 0)
    for (int64_t i = 0; i < count; i++) totals[i] = sums[i];
  else if (pass < passes - 1)
    for (int64_t i = 0; i < count; i++) totals[i] += sums[i];
  else
    for (int64_t i = 0; i < count; i++) sums[i] = (float)(totals[i] + sums[i]);
  return pass == passes - 1;
}

#undef N
#endif
