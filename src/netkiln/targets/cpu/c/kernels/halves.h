/* Runs of 16-bit floats to float32, and back. */
#ifndef NK_HALVES_H
#define NK_HALVES_H

#include "../nk_vector.h"

NK_RARE void nk_cast_from_float16(const uint16_t *from, int64_t count, float *restrict to) {
  int64_t i = 0;
  for (; i + NK_WIDTH <= count; i += NK_WIDTH) {
    const nk_floats x = nk_widen_float16(from + i);
    memcpy(to + i, &x, sizeof x);
  }
  for (; i < count; i++) to[i] = nk_load_float16(from[i]);
}

NK_RARE void nk_cast_from_bfloat16(const uint16_t *from, int64_t count, float *restrict to) {
  for (int64_t i = 0; i < count; i++) to[i] = nk_load_bfloat16(from[i]);
}

NK_RARE void nk_cast_to_float16(const float *from, int64_t count, uint16_t *restrict to) {
  int64_t i = 0;
#ifdef nk_narrow_float16
  for (; i + NK_WIDTH <= count; i += NK_WIDTH) nk_narrow_float16(to + i, from + i);
#endif
  for (; i < count; i++) to[i] = nk_store_float16(from[i]);
}

#endif
