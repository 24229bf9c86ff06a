/* Advanced SIMD with the int8 matrix products of Armv8.6. */
#include "neon_dot.h"

/* `a` is eight int8 of two rows, and `w` of two columns. `c` is their 2 x 2 sums, row by row.
   This is `smmla`, written as its encoding because gcc 9 and its assembler lack the name. */
#define nk_dot_matrices nk_smmla
NK_INLINE nk_ints nk_dot_matrices(nk_ints c, nk_ints a, nk_ints w) {
  __asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
          ".set .Lnk_v\\n, \\n\n.endr\n"
          ".inst 0x4e80a400 + .Lnk_%0 + .Lnk_%1 * 32 + .Lnk_%2 * 65536"
          : "+w"(c) : "w"(a), "w"(w));
  return c;
}

NK_INLINE nk_ints nk_load_halves(const uint8_t *low, const uint8_t *high) {
  return (nk_ints)vcombine_u8(vld1_u8(low), vld1_u8(high));
}

/* The first halves of `a` and `b`, or their second halves. */
NK_INLINE nk_ints nk_join_halves(nk_ints a, nk_ints b, int second) {
  const int64x2_t x = (int64x2_t)a, y = (int64x2_t)b;
  return (nk_ints)(second ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}
