/* AVX-512 as of Ice Lake: with VNNI, VPOPCNTDQ and VBMI. */
#include "avx512_vnni.h"

#undef NK_COUNTS_BY_BYTE
#define NK_COUNTS_BY_BYTE 0

#define nk_count_bits nk_vpopcnt_count_bits
NK_INLINE nk_ints nk_count_bits(nk_ints c, nk_ints x, int down, int nibbles) {
  (void)nibbles;
  __asm__("vpopcntd %0, %0" : "+v"(x));
  return down ? c - x : c + x;
}

NK_ACCUMULATING(nk_vpermi2b, nk_ints, "vpermi2b")

#define nk_look_up_bytes nk_vbmi_look_up_bytes
NK_INLINE void nk_look_up_bytes(uint8_t *bytes, int64_t count, const uint8_t *table) {
  for (int64_t i = 0; i < count; i += 64) {
    const nk_ints x = nk_load_ints(bytes + i), upper = (nk_ints)((nk_bytes)x < 0);
    const nk_ints low = nk_vpermi2b(x, nk_load_ints(table), nk_load_ints(table + 64));
    const nk_ints high = nk_vpermi2b(x, nk_load_ints(table + 128), nk_load_ints(table + 192));
    nk_store_ints(bytes + i, (low & ~upper) | (high & upper));
  }
}
