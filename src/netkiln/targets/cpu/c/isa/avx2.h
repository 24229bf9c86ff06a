/* AVX2 with FMA. */
#define NK_REGISTER "x"
#define NK_BROADCAST_16_BYTES "vbroadcasti128"
#include "x86.h"

NK_INLINE nk_ints nk_by_vector(nk_ints x) {
  return nk_vpermd((nk_ints){0, 4, 1, 5, 2, 6, 3, 7}, x);
}

#define nk_look_up_floats nk_avx2_look_up_floats
NK_INLINE nk_floats nk_look_up_floats(const float *table, nk_ints picks) {
  const nk_ints low = nk_vpermd(picks, nk_load_ints(table));
  const nk_ints high = nk_vpermd(picks, nk_load_ints(table + 8));
  nk_floats x;
  __asm__("vblendvps %3, %2, %1, %0" : "=x"(x) : "x"(low), "x"(high), "x"((nk_words)picks << 28));
  return x;
}

NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) {
  uint32_t mask;
  __asm__("vmovmskps %1, %0" : "=r"(mask) : "x"(a > b));
  return mask;
}
