/* Plain C, one lane at a time. Every instruction set defines the functions of this header, and may
   replace those of defaults.h. A dot product adds to `c`, and wraps. */

/* The lesser and the larger, lane by lane. */
NK_INLINE nk_ints nk_lesser(nk_ints a, nk_ints b) { return a < b ? a : b; }
NK_INLINE nk_ints nk_larger(nk_ints a, nk_ints b) { return a > b ? a : b; }

/* Bit i tells whether a > b in lane i. */
NK_INLINE uint32_t nk_above(nk_ints a, nk_ints b) { return a > b; }

/* a * b + c, whose product is not rounded. */
NK_INLINE nk_floats nk_fma(nk_floats a, nk_floats b, nk_floats c) {
  return (float)((double)a * b + c);
}

/* NK_WIDTH bytes, one a lane. */
NK_INLINE nk_ints nk_widen(const void *from, int is_signed) {
  return is_signed ? *(const int8_t *)from : *(const uint8_t *)from;
}

NK_INLINE nk_words nk_saturate(nk_ints x, int is_signed) {
  return (uint8_t)nk_lesser(nk_larger(x, is_signed ? -128 : 0), is_signed ? 127 : 255);
}

/* Four vectors as saturated bytes, in an order that only the next two functions know. */
NK_INLINE nk_ints nk_pack(nk_ints a, nk_ints b, nk_ints c, nk_ints d, int is_signed) {
  const nk_words low = nk_saturate(a, is_signed) | nk_saturate(b, is_signed) << 8;
  return (nk_ints)(low | nk_saturate(c, is_signed) << 16 | nk_saturate(d, is_signed) << 24);
}

/* Those bytes with each vector's together, or with each lane's together. */
NK_INLINE nk_ints nk_by_vector(nk_ints x) { return x; }
NK_INLINE nk_ints nk_by_lane(nk_ints x) { return x; }

/* Two int16 by two int16 in each lane. */
NK_INLINE nk_ints nk_dot_shorts(nk_ints c, nk_ints a, nk_ints w) {
  return c + (int16_t)a * (int16_t)w + (a >> 16) * (w >> 16);
}

/* Four bytes, signed or not, by four int8 in each lane. If `small`, no two neighbouring products
   add up to more than an int16 holds. */
NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  (void)small;
  for (int bit = 0; bit < 32; bit += 8)
    c += (is_signed ? (int8_t)(a >> bit) : (uint8_t)(a >> bit)) * (int8_t)(w >> bit);
  return c;
}

/* Whether nk_count_bits keeps a count in each byte, and not one in each lane. */
#define NK_COUNTS_BY_BYTE 0

/* `c` plus the number of bits that are set in `bits`, or minus it if `down`. With `nibbles`, the
   high half of each byte is zero. */
NK_INLINE nk_ints nk_count_bits(nk_ints c, nk_ints bits, int down, int nibbles) {
  (void)nibbles;
  uint32_t x = (uint32_t)bits;
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  const int32_t count = (int32_t)(((x + (x >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24);
  return down ? c - count : c + count;
}
