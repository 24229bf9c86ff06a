/* The float64 micro-kernel, in vectors of the same bytes as those of floats. */
#ifndef NK_DOUBLES_H
#define NK_DOUBLES_H

#include "float.h"

#if NK_LANES > 1
typedef NK_VECTOR_OF(double, 4 * NK_LANES) nk_doubles;
#else
typedef double nk_doubles;
#endif
typedef nk_doubles __attribute__((aligned(8), may_alias)) nk_stored_doubles;

NK_INLINE void nk_double_tile(nk_float_form form, const double *const *rows, int64_t depth,
                              const double *panel, double *restrict sums) {
  const nk_stored_doubles *w = (const nk_stored_doubles *)panel;
  nk_doubles c[NK_MAX_SUMS];
  NK_FOR_SUMS(form) c[i] = (nk_doubles){0};
  NK_ROLLED
  for (int64_t k = 0; k < depth; k++, w += form.vectors)
    NK_FOR_ROWS(form) NK_FOR_VECTORS(form) c[r * form.vectors + j] += rows[r][k] * w[j];
  NK_FOR_SUMS(form) ((nk_stored_doubles *)sums)[i] = c[i];
}

#endif
