/* Advanced SIMD, which every 64-bit Arm processor has. */
#include <arm_neon.h>

#define NK_IN_REGISTER(vector) __asm__("" : "+w"(vector))
#define NK_IN_ORDER() __asm__ volatile("")

/* Adds to a sum in place. The intrinsics' own types would cost gcc a copy of it at every trip. */
#define NK_ACCUMULATING(name, instruction)       \
  NK_INLINE nk_ints name(nk_ints c, nk_ints x) { \
    __asm__(instruction : "+w"(c) : "w"(x));     \
    return c;                                    \
  }

NK_ACCUMULATING(nk_plus_by_byte, "add %0.16b, %0.16b, %1.16b")
NK_ACCUMULATING(nk_minus_by_byte, "sub %0.16b, %0.16b, %1.16b")
NK_ACCUMULATING(nk_plus_shorts, "sadalp %0.4s, %1.8h")

NK_INLINE nk_ints nk_lesser(nk_ints a, nk_ints b) { return vminq_s32(a, b); }
NK_INLINE nk_ints nk_larger(nk_ints a, nk_ints b) { return vmaxq_s32(a, b); }
NK_INLINE nk_floats nk_fma(nk_floats a, nk_floats b, nk_floats c) { return vfmaq_f32(c, a, b); }

NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) {
  return vaddvq_u32(vandq_u32(vcgtq_s32(a, b), (uint32x4_t){1, 2, 4, 8}));
}

NK_INLINE nk_ints nk_widen(const void *from, int is_signed) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  const int32x2_t x = vdup_n_s32(word);
  const int16x8_t half = is_signed ? vmovl_s8((int8x8_t)x) : (int16x8_t)vmovl_u8((uint8x8_t)x);
  return vmovl_s16(vget_low_s16(half));
}

#define NK_FOUR_HALVES(from) vld1_u8((const uint8_t *)(from))
#define nk_widen_float16(from) (nk_floats) vcvt_f32_f16((float16x4_t)NK_FOUR_HALVES(from))
#define nk_widen_bfloat16(from) (nk_floats) vshll_n_u16((uint16x4_t)NK_FOUR_HALVES(from), 16)

#define nk_look_up_floats nk_neon_look_up_floats
NK_INLINE nk_floats nk_look_up_floats(const float *table, nk_ints picks) {
  const uint8x16_t bytes = (uint8x16_t)(picks * 0x04040404 + 0x03020100);
  return (nk_floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), bytes);
}

NK_INLINE nk_ints nk_pack(nk_ints a, nk_ints b, nk_ints c, nk_ints d, int is_signed) {
  const int16x8_t x = vqmovn_high_s32(vqmovn_s32(a), b), y = vqmovn_high_s32(vqmovn_s32(c), d);
  if (is_signed) return (nk_ints)vqmovn_high_s16(vqmovn_s16(x), y);
  return (nk_ints)vqmovun_high_s16(vqmovun_s16(x), y);
}

NK_INLINE nk_ints nk_by_vector(nk_ints x) { return x; }

NK_INLINE nk_ints nk_by_lane(nk_ints x) {
  const nk_ints order = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
  return (nk_ints)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)order);
}

NK_INLINE nk_ints nk_dot_shorts(nk_ints c, nk_ints a, nk_ints w) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)w;
  const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
  return c + (nk_ints)vpaddq_s32(low, vmull_high_s16(x, y));
}

NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  if (!is_signed || !small) return nk_dot_widened(c, a, w, is_signed);
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)w;
  const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y));
  return nk_plus_shorts(c, (nk_ints)vpaddq_s16(low, vmull_high_s8(x, y)));
}

#define NK_COUNTS_BY_BYTE 1

NK_INLINE nk_ints nk_count_bits(nk_ints c, nk_ints x, int down, int nibbles) {
  (void)nibbles;
  const nk_ints count = (nk_ints)vcntq_s8((int8x16_t)x);
  return down ? nk_minus_by_byte(c, count) : nk_plus_by_byte(c, count);
}

#define nk_add_bytes nk_neon_add_bytes
NK_INLINE nk_ints nk_add_bytes(nk_ints c, nk_ints x, int is_signed) {
  const uint8x16_t bytes = (uint8x16_t)x;
  return vpadalq_s16(c, is_signed ? vpaddlq_s8((int8x16_t)x) : (int16x8_t)vpaddlq_u8(bytes));
}

#define nk_look_up_bytes nk_neon_look_up_bytes
NK_INLINE void nk_look_up_bytes(uint8_t *bytes, int64_t count, const uint8_t *table) {
  for (int64_t i = 0; i < count; i += 16) {
    uint8x16_t x = vld1q_u8(bytes + i), y = x;
    for (int quarter = 0; quarter < 4; quarter++, x -= 64)
      y = vqtbx4q_u8(y, vld1q_u8_x4(table + 64 * quarter), x);
    vst1q_u8(bytes + i, y);
  }
}
