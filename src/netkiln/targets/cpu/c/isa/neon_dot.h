/* Advanced SIMD with the dot products of Armv8.2. */
#include "neon.h"

#define nk_dot_bytes nk_sdot_bytes
NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  (void)small;
  if (!is_signed) return nk_dot_widened(c, a, w, 0);
  return vdotq_s32(c, (int8x16_t)a, (int8x16_t)w);
}

/* This form of the instruction needs the word in one lane only. */
#define nk_dot_word nk_sdot_word
NK_INLINE nk_ints nk_dot_word(nk_ints c, int32_t word, nk_ints w, int is_signed, int small) {
  if (!is_signed) return nk_dot_bytes(c, nk_all(word), w, 0, small);
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(c) : "w"(w), "w"(word));
  return c;
}
