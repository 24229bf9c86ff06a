/* Portable forms of the operations that an instruction set may do better. Its header replaces one
   by defining a macro of that name. */

/* Keeps a vector in a register, and hides its past. Else the compiler loads it again for each use,
   or regroups chains of sums, and that ends in spills. */
#ifndef NK_IN_REGISTER
#define NK_IN_REGISTER(vector) ((void)0)
#endif

/* Keeps the compiler from starting the work of every row of a tile at once. */
#ifndef NK_IN_ORDER
#define NK_IN_ORDER() ((void)0)
#endif

/* Whether small products of unsigned bytes are best summed in 16 bits, by nk_dot_to_shorts. */
#ifndef NK_SUMS_IN_SHORTS
#define NK_SUMS_IN_SHORTS 0
#endif

#ifndef nk_dot_to_shorts
#define nk_dot_to_shorts(c, a, w) (c)
#endif

/* `c` plus the four bytes of each lane. */
#ifndef nk_add_bytes
#define nk_add_bytes(c, x, is_signed) nk_dot_bytes(c, x, nk_all(0x01010101), is_signed, 1)
#endif

/* nk_dot_bytes, with one word of activations for every lane. */
#ifndef nk_dot_word
#define nk_dot_word(c, word, w, is_signed, small) nk_dot_bytes(c, nk_all(word), w, is_signed, small)
#endif

/* `c` plus a lane that holds 0 to 255 times one that holds an int16. */
#ifndef nk_scale_byte
#define nk_scale_byte(c, a, w) ((c) + (a) * (w))
#endif

/* The bits in which `a`, the word at `x` in every lane, differs from `w` under `mask`. */
#ifndef nk_masked_difference
#define nk_masked_difference(x, a, w, mask) (((a) ^ (w)) & (mask))
#endif

NK_INLINE nk_ints nk_even_bytes(nk_ints x, int is_signed) {
  return is_signed ? (nk_ints)((nk_shorts)((nk_ushorts)x << 8) >> 8) : x & 0x00ff00ff;
}

NK_INLINE nk_ints nk_odd_bytes(nk_ints x, int is_signed) {
  return is_signed ? (nk_ints)((nk_shorts)x >> 8) : (nk_ints)((nk_ushorts)x >> 8);
}

NK_INLINE nk_ints nk_dot_widened(nk_ints c, nk_ints a, nk_ints w, int is_signed) {
  c = nk_dot_shorts(c, nk_even_bytes(a, is_signed), nk_even_bytes(w, 1));
  return nk_dot_shorts(c, nk_odd_bytes(a, is_signed), nk_odd_bytes(w, 1));
}

#ifndef nk_floor_fma
/* floor(a * b + c), with nothing rounded before. The nearest integer is the floor or the next, and
   the exact remainder tells which. */
NK_INLINE nk_ints nk_floor_fma(nk_floats a, nk_floats b, nk_floats c) {
  const float big = 0x1.8p23f;
  const nk_floats shifted = nk_fma(a, b, c) + big, nearest = shifted - big;
  const nk_ints is_next = nk_fma(a, -b, nearest) > c; /* -1 in a vector, else 1 */
  return NK_CONVERT(nearest, nk_ints) + (NK_WIDTH > 1 ? 1 : -1) * is_next;
}
#endif

#ifndef nk_pick_bytes
/* In each half of a lane, that one of the 16 bytes at `from` whose number is in that half of
   `picks`. As for vpshufb, the top bit of each half is set. */
NK_INLINE nk_ints nk_pick_bytes(const uint8_t *from, const int32_t *picks) {
  int32_t pairs[NK_WIDTH];
  for (int i = 0; i < NK_WIDTH; i++)
    pairs[i] = from[picks[i] & 15] | from[picks[i] >> 16 & 15] << 16;
  return nk_load_ints(pairs);
}
#endif

#ifndef nk_look_up_bytes
/* Replaces each byte with its entry in `table`. It may go on to the end of a vector. */
NK_INLINE void nk_look_up_bytes(uint8_t *bytes, int64_t count, const uint8_t *table) {
  for (int64_t i = 0; i < count; i++) bytes[i] = table[bytes[i]];
}
#endif

#ifndef nk_store_mask
/* Stores the whole bytes of what nk_above gave. */
NK_INLINE void nk_store_mask(uint8_t *to, uint32_t mask) { memcpy(to, &mask, NK_WIDTH / 8); }
#endif

#ifndef nk_widen_float16
/* NK_WIDTH floats of 16 bits, one a lane. */
#define NK_WIDENING(type)                                                      \
  NK_INLINE nk_floats nk_widen_##type(const void *from) {                      \
    uint16_t halves[NK_WIDTH];                                                 \
    union { float lanes[NK_WIDTH]; nk_floats all; } x;                         \
    memcpy(halves, from, sizeof halves);                                       \
    for (int i = 0; i < NK_WIDTH; i++) x.lanes[i] = nk_load_##type(halves[i]); \
    return x.all;                                                              \
  }
NK_WIDENING(float16)
NK_WIDENING(bfloat16)
#endif

#ifndef nk_look_up_floats
/* In each lane, the one of the 16 floats of `table` that `picks` names. */
NK_INLINE nk_floats nk_look_up_floats(const float *table, nk_ints picks) {
  int32_t numbers[NK_WIDTH];
  union { float lanes[NK_WIDTH]; nk_floats all; } x;
  nk_store_ints(numbers, picks);
  for (int i = 0; i < NK_WIDTH; i++) x.lanes[i] = table[numbers[i]];
  return x.all;
}
#endif
