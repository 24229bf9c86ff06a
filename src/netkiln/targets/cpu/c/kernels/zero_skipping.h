/* A float32 product that leaves out the inputs that are zero, as about half are after a ReLU. It
   goes in passes of up to 64 terms, whose weights stay in the first cache while the rows go by. */
#include "float.h"

#define N NK_LANES

/* With more than this many sixteenths of its inputs left, a tile is faster as a dense one, if it
   has rows enough to hide the latency of a sum. */
#define NK_MOST_NONZERO 11

/* Bit k tells whether x[k] is anything but a zero. */
NK_INLINE uint64_t nk_nonzeros(const float *x, int terms) {
  uint64_t mask = 0;
  NK_FOR(i, terms / NK_WIDTH)
    mask |= (uint64_t)nk_above(nk_load_ints(x + i * NK_WIDTH) & INT32_MAX, nk_all(0))
            << i * NK_WIDTH;
  return mask;
}

/* The terms that any of `count` rows needs. */
NK_INLINE uint64_t nk_any_nonzeros(const uint64_t *masks, int64_t count) {
  uint64_t any = 0;
  for (int64_t i = 0; i < count; i++) any |= masks[i];
  return any;
}

/* Fetches the lines of weights at `w` for the first `count` terms of `wanted`. Returns the rest. */
NK_INLINE uint64_t nk_fetch_terms(nk_float_form form, const float *w, uint64_t wanted, int count) {
  NK_ROLLED
  for (int i = 0; i < count && wanted; i++, wanted &= wanted - 1)
    nk_fetch(w + __builtin_ctzll(wanted) * form.sums_pitch, 4 * form.sums_pitch);
  return wanted;
}

/* One row: each input in `mask` times its line of weights. */
NK_INLINE void nk_skipping_row(nk_float_form form, const float *x, uint64_t mask, const float *w,
                               int adds, float *restrict sums) {
  nk_vector c[NK_MAX_SUMS];
  form.rows = 1;
  NK_FOR_SUMS(form) c[i] = (nk_vector){0};
  NK_ROLLED
  for (int left = __builtin_popcountll(mask); left; left--, mask &= mask - 1) {
    const int64_t k = (unsigned)__builtin_ctzll(mask);
    const float *line = w + k * form.sums_pitch;
    NK_OPAQUE(line);
    NK_N(nk_add_term)(form, c, &x, k, line);
  }
  NK_N(nk_store_tile)(form, c, adds, sums);
}

/* One pass of `count` rows, up to `form.rows`, whose `masks` it finds unless they are `known`. The
   weights are finite, so a row's sums are the same whichever way the tile goes. For each row it
   fetches `form.prefetch` of the `wanted` terms of the next pass, and it returns those left. */
NK_INLINE uint64_t nk_skipping_tile(nk_float_form form, int terms, const float *const *rows,
                                    int64_t count, uint64_t *masks, int known, const float *w,
                                    uint64_t wanted, int adds, float *restrict sums) {
  const float *const next = w + terms * form.sums_pitch;
  int nonzeros = 0;
  NK_ROLLED
  for (int64_t r = 0; r < count; r++) {
    if (!known) masks[r] = nk_nonzeros(rows[r], terms), nk_fetch(rows[r] + terms, 4 * terms);
    nonzeros += __builtin_popcountll(masks[r]);
  }
  if (form.rows >= 4 && count == form.rows && 16 * nonzeros > NK_MOST_NONZERO * form.rows * terms) {
    nk_float_form dense = form;
    dense.vectors = 2, dense.prefetch = 0;
    NK_ROLLED
    for (int j = 0; j < form.sums_pitch; j += 2 * N) {
      wanted = nk_fetch_terms(form, next, wanted, 2 * form.prefetch);
      NK_N(nk_dense_tile)(dense, rows, NULL, 1, terms, w + j, form.sums_pitch, NULL, adds,
                          sums + j);
    }
    return wanted;
  }
  NK_ROLLED
  for (int64_t r = 0; r < count; r++) {
    wanted = nk_fetch_terms(form, next, wanted, form.prefetch);
    nk_skipping_row(form, rows[r], masks[r], w, adds, sums + r * form.sums_pitch);
  }
  return wanted;
}

#undef N
