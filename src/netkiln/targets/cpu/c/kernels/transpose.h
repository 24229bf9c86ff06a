/* Transposing floats in registers. */
#ifndef NK_TRANSPOSE_H
#define NK_TRANSPOSE_H

#include "float.h"
#define N NK_LANES
#if N > 1

/* Within each four lanes: a0 b0 a1 b1, or if `high` a2 b2 a3 b3. */
NK_INLINE nk_vector nk_zip_singles(nk_vector a, nk_vector b, int high) {
  const NK_N(nk_mask) i = NK_N(nk_lanes)();
  return NK_N(nk_shuffle)(a, b, (i & ~3) + (i >> 1 & 1) + 2 * high + (i & 1) * N);
}

/* Within each four lanes: a0 a1 b0 b1, or if `high` a2 a3 b2 b3. */
NK_INLINE nk_vector nk_zip_pairs(nk_vector a, nk_vector b, int high) {
  const NK_N(nk_mask) i = NK_N(nk_lanes)();
  return NK_N(nk_shuffle)(a, b, (i & ~2) + 2 * high + (i >> 1 & 1) * N);
}

/* The even fours of lanes of `a` and then of `b`, or the odd ones. */
NK_INLINE nk_vector nk_unzip_fours(nk_vector a, nk_vector b, int odd) {
  const NK_N(nk_mask) i = NK_N(nk_lanes)();
  return NK_N(nk_shuffle)(a, b, (i & ~3) + i + 4 * odd);
}

typedef nk_vector __attribute__((aligned(1), may_alias)) nk_at_any_byte;

/* Transposes a square of NK_LANES rows: each 4 x 4 block, then the blocks. The pitches count floats,
   but narrow integers may go `to` any address. */
NK_INLINE void nk_transpose(const void *from, int64_t from_pitch, void *to, int64_t to_pitch) {
  nk_vector r[N];
  NK_FOR(block, N / 4) {
    nk_vector x[4];
    NK_FOR(i, 4) x[i] = NK_LOAD((const float *)from + (4 * block + i) * from_pitch);
    NK_FOR(i, 4) {
      const nk_vector a = nk_zip_singles(x[0], x[1], i / 2), b = nk_zip_singles(x[2], x[3], i / 2);
      r[4 * block + i] = nk_zip_pairs(a, b, i % 2);
    }
  }
  NK_FOR(round, N / 8) NK_FOR(i, N) {
    const int apart = 4 << round;
    if (i & apart) continue;
    const nk_vector a = r[i], b = r[i + apart];
    r[i] = nk_unzip_fours(a, b, 0);
    r[i + apart] = nk_unzip_fours(a, b, 1);
  }
  NK_FOR(i, N) *(nk_at_any_byte *)((char *)to + 4 * i * to_pitch) = r[i];
}

#endif
#undef N
#endif
