/* The micro-kernel for bfloat16 inputs and weights, whose sums are float32. */
#include "float.h"
#define N NK_LANES

#ifndef nk_dot_bf16
/* Adds to each sum the products of the two bfloat16 in that lane of `a` and of `w`. */
NK_INLINE nk_vector nk_dot_bf16(nk_vector c, nk_vector a, nk_vector w) {
  const NK_N(nk_mask) x = (NK_N(nk_mask))a, y = (NK_N(nk_mask))w;
  c += (nk_vector)(x & ~0xffff) * (nk_vector)(y & ~0xffff);
  return c + (nk_vector)(x << 16) * (nk_vector)(y << 16);
}
#endif

/* Like nk_dense_tile, two terms at a time. A line of the panel has a pair for each column. */
NK_INLINE const char *NK_N(nk_bf16_tile)(nk_float_form form, const uint16_t *const *rows,
                                         const int64_t *runs, int64_t run_count,
                                         int64_t run_length, const uint16_t *panel,
                                         int64_t panel_pitch, const char *ahead, int adds,
                                         float *restrict sums) {
  nk_vector c[NK_MAX_SUMS];
  NK_FOR_SUMS(form) c[i] = (nk_vector){0};
  NK_ROLLED
  for (int64_t run = 0; run < run_count; run++) {
    const int64_t first = run ? runs[run] : 0;
    NK_ROLLED
    for (int64_t k = first; k < first + run_length; k += 2, panel += panel_pitch) {
      nk_fetch(ahead, form.prefetch);
      ahead += form.prefetch;
      NK_FOR_ROWS(form) {
        int32_t pair;
        memcpy(&pair, rows[r] + k, sizeof pair);
        const nk_vector x = (nk_vector)((NK_N(nk_mask)){0} + pair);
        NK_FOR_VECTORS(form) c[r * form.vectors + j] =
            nk_dot_bf16(c[r * form.vectors + j], x, NK_LOAD(panel + 2 * j * N));
      }
    }
  }
  NK_N(nk_store_tile)(form, c, adds, sums);
  return ahead;
}

#undef N
