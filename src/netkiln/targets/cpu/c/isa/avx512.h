/* AVX-512 F, BW, DQ and VL. */
#define NK_REGISTER "v"
#define NK_BROADCAST_16_BYTES "vbroadcasti32x4"
#include "x86.h"

NK_INLINE nk_ints nk_by_vector(nk_ints x) {
  return nk_vpermd((nk_ints){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, x);
}

#define nk_look_up_floats(table, picks) (nk_floats) nk_vpermd(picks, nk_load_ints(table))

NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) {
  uint16_t mask;
  __asm__("vpcmpgtd %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

#define nk_store_mask(to, mask) \
  __asm__("kmovw %1, %0" : "=m"(*(uint8_t(*)[2])(to)) : "k"((uint16_t)(mask)))

/* The instruction overwrites `a`. Loading that again costs less than copying it. */
#define nk_masked_difference nk_avx512_masked_difference
NK_INLINE nk_ints nk_masked_difference(const uint8_t *x, nk_ints a, nk_ints w, nk_ints mask) {
  __asm__("vpbroadcastd %1, %0\n\tvpternlogd $0x28, %3, %2, %0"
          : "=&v"(a) : "m"(*(const uint8_t(*)[4])x), "v"(w), "v"(mask));
  return a;
}

/* Rounding toward minus infinity never passes an integer. */
#define nk_floor_fma nk_avx512_floor_fma
NK_INLINE nk_ints nk_floor_fma(nk_floats a, nk_floats b, nk_floats c) {
  nk_ints y = (nk_ints)a;
  __asm__("vfmadd213ps %{rd-sae%}, %2, %1, %0\n\tvcvtps2dq %{rd-sae%}, %0, %0"
          : "+v"(y) : "v"(b), "v"(c));
  return y;
}
