/* WebAssembly's 128-bit SIMD. It has no fused multiply-add. */
#include <wasm_simd128.h>

NK_INLINE nk_ints nk_lesser(nk_ints a, nk_ints b) { return wasm_i32x4_min(a, b); }
NK_INLINE nk_ints nk_larger(nk_ints a, nk_ints b) { return wasm_i32x4_max(a, b); }
NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) { return wasm_i32x4_bitmask(a > b); }

NK_INLINE v128_t nk_low_fma(v128_t a, v128_t b, v128_t c) {
  a = wasm_f64x2_mul(wasm_f64x2_promote_low_f32x4(a), wasm_f64x2_promote_low_f32x4(b));
  return wasm_f32x4_demote_f64x2_zero(wasm_f64x2_add(a, wasm_f64x2_promote_low_f32x4(c)));
}

NK_INLINE v128_t nk_high_half(nk_floats x) { return wasm_i64x2_shuffle((v128_t)x, (v128_t)x, 1, 1); }

NK_INLINE nk_floats nk_fma(nk_floats a, nk_floats b, nk_floats c) {
  const v128_t low = nk_low_fma((v128_t)a, (v128_t)b, (v128_t)c);
  const v128_t high = nk_low_fma(nk_high_half(a), nk_high_half(b), nk_high_half(c));
  return (nk_floats)wasm_i64x2_shuffle(low, high, 0, 2);
}

NK_INLINE nk_ints nk_widen(const void *from, int is_signed) {
  const v128_t x = wasm_v128_load32_zero(from);
  if (is_signed) return wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(x));
  return wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(x));
}

NK_INLINE nk_ints nk_pack(nk_ints a, nk_ints b, nk_ints c, nk_ints d, int is_signed) {
  const v128_t x = wasm_i16x8_narrow_i32x4(a, b), y = wasm_i16x8_narrow_i32x4(c, d);
  return is_signed ? wasm_i8x16_narrow_i16x8(x, y) : wasm_u8x16_narrow_i16x8(x, y);
}

NK_INLINE nk_ints nk_by_vector(nk_ints x) { return x; }

NK_INLINE nk_ints nk_by_lane(nk_ints x) {
  return wasm_i8x16_shuffle(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
}

NK_INLINE nk_ints nk_dot_shorts(nk_ints c, nk_ints a, nk_ints w) {
  return c + wasm_i32x4_dot_i16x8(a, w);
}

NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  (void)small;
  return nk_dot_widened(c, a, w, is_signed);
}

#define NK_COUNTS_BY_BYTE 1

NK_INLINE nk_ints nk_count_bits(nk_ints c, nk_ints x, int down, int nibbles) {
  (void)nibbles;
  return down ? wasm_i8x16_sub(c, wasm_i8x16_popcnt(x)) : wasm_i8x16_add(c, wasm_i8x16_popcnt(x));
}
