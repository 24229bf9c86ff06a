/* AVX2 with FMA. */
#define NK_REGISTER "x"
#include "x86.h"

NK_INLINE nk_ints nk_by_vector(nk_ints x) {
  return nk_vpermd((nk_ints){0, 4, 1, 5, 2, 6, 3, 7}, x);
}

NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) {
  uint32_t mask;
  __asm__("vmovmskps %1, %0" : "=r"(mask) : "x"(a > b));
  return mask;
}
