/* What AVX2 and AVX-512 share. NK_REGISTER is the assembler's constraint for a vector register.
   The instructions are written in assembly, because including <immintrin.h> takes longer than
   compiling a kernel. */

#define NK_IN_REGISTER(vector) __asm__("" : "+" NK_REGISTER(vector))

#define NK_BINARY(name, instruction)                                                          \
  NK_INLINE nk_ints name(nk_ints a, nk_ints b) {                                              \
    nk_ints y;                                                                                \
    __asm__(instruction " %2, %1, %0" : "=" NK_REGISTER(y) : NK_REGISTER(a), NK_REGISTER(b)); \
    return y;                                                                                 \
  }
#define NK_ACCUMULATING(name, type, instruction)                                              \
  NK_INLINE type name(type c, type a, type b) {                                               \
    __asm__(instruction " %2, %1, %0" : "+" NK_REGISTER(c) : NK_REGISTER(a), NK_REGISTER(b)); \
    return c;                                                                                 \
  }
/* Instructions that add a product to `c` by way of one more register. Written apart, they get
   reordered until the sums no longer fit in registers. */
#define NK_MULTIPLYING(name, instructions)                                                    \
  NK_INLINE nk_ints name(nk_ints c, nk_ints a, nk_ints w) {                                   \
    nk_ints product;                                                                          \
    __asm__(instructions : "+" NK_REGISTER(c), "=&" NK_REGISTER(product)                      \
                         : NK_REGISTER(a), NK_REGISTER(w));                                   \
    return c;                                                                                 \
  }

/* Sets a to a > b ? a : b, for floats in any register. */
#define NK_KEEP_GREATER(a, b) __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b))

NK_BINARY(nk_lesser, "vpminsd")
NK_BINARY(nk_larger, "vpmaxsd")
NK_BINARY(nk_vpaddb, "vpaddb")
NK_BINARY(nk_vpsubb, "vpsubb")
NK_BINARY(nk_vpshufb, "vpshufb")
NK_BINARY(nk_vpermd, "vpermd")
NK_BINARY(nk_vpackssdw, "vpackssdw")
NK_BINARY(nk_vpacksswb, "vpacksswb")
NK_BINARY(nk_vpackuswb, "vpackuswb")
NK_BINARY(nk_vpmaddubsw, "vpmaddubsw")
NK_ACCUMULATING(nk_vfmadd231ps, nk_floats, "vfmadd231ps")
NK_MULTIPLYING(nk_dot_shorts, "vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0")

#define NK_SUMS_IN_SHORTS 1
#define nk_dot_to_shorts nk_x86_dot_to_shorts
NK_MULTIPLYING(nk_dot_to_shorts, "vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0")

#define nk_scale_byte nk_dot_shorts
#define nk_add_bytes(c, x, is_signed)                         \
  ((is_signed) ? nk_dot_bytes(c, nk_all(0x01010101), x, 0, 1) \
               : nk_dot_bytes(c, x, nk_all(0x01010101), 0, 1))

NK_INLINE nk_floats nk_fma(nk_floats a, nk_floats b, nk_floats c) {
  return nk_vfmadd231ps(c, a, b);
}

NK_INLINE nk_ints nk_widen(const void *from, int is_signed) {
  typedef struct { uint8_t bytes[NK_WIDTH]; } __attribute__((may_alias)) run;
  nk_ints x;
  if (is_signed) __asm__("vpmovsxbd %1, %0" : "=" NK_REGISTER(x) : "m"(*(const run *)from));
  else __asm__("vpmovzxbd %1, %0" : "=" NK_REGISTER(x) : "m"(*(const run *)from));
  return x;
}

#define nk_pick_bytes nk_x86_pick_bytes
NK_INLINE nk_ints nk_pick_bytes(const uint8_t *from, const int32_t *picks) {
  nk_ints x;
  __asm__(NK_BROADCAST_16_BYTES " %1, %0" : "=" NK_REGISTER(x) : "m"(*(const uint8_t(*)[16])from));
  return nk_vpshufb(x, nk_load_ints(picks));
}

typedef struct { uint16_t lanes[NK_WIDTH]; } __attribute__((may_alias, packed)) nk_stored_halves;

#define nk_widen_float16 nk_x86_widen_float16
NK_INLINE nk_floats nk_widen_float16(const void *from) {
  nk_floats x;
  __asm__("vcvtph2ps %1, %0" : "=" NK_REGISTER(x) : "m"(*(const nk_stored_halves *)from));
  return x;
}

#define nk_narrow_float16(to, from)                           \
  __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(nk_stored_halves *)(to)) \
                                 : NK_REGISTER(nk_load_ints(from)))

NK_INLINE nk_floats nk_widen_bfloat16(const void *from) {
  nk_words x;
  __asm__("vpmovzxwd %1, %0" : "=" NK_REGISTER(x) : "m"(*(const nk_stored_halves *)from));
  return (nk_floats)(x << 16);
}

NK_INLINE nk_ints nk_pack(nk_ints a, nk_ints b, nk_ints c, nk_ints d, int is_signed) {
  const nk_ints first = nk_vpackssdw(a, b), second = nk_vpackssdw(c, d);
  return is_signed ? nk_vpacksswb(first, second) : nk_vpackuswb(first, second);
}

/* Tables for vpshufb, which are the same in each 16 bytes. */
#define NK_FOUR_TIMES(...) {__VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__}

NK_INLINE nk_ints nk_by_lane(nk_ints x) {
  static const int32_t order[] = NK_FOUR_TIMES(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703);
  return nk_vpshufb(x, nk_load_ints(order));
}

/* vpmaddubsw saturates unless the products are small. */
NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  if (is_signed || !small) return nk_dot_widened(c, a, w, is_signed);
  return nk_dot_shorts(c, nk_vpmaddubsw(a, w), nk_all(0x10001));
}

#define NK_COUNTS_BY_BYTE 1

NK_INLINE nk_ints nk_count_bits(nk_ints c, nk_ints x, int down, int nibbles) {
  static const int32_t counts[] = NK_FOUR_TIMES(0x02010100, 0x03020201, 0x03020201, 0x04030302);
  const nk_ints table = nk_load_ints(counts);
  nk_ints count = nk_vpshufb(table, nibbles ? x : x & 0x0f0f0f0f);
  if (!nibbles) count += nk_vpshufb(table, x >> 4 & 0x0f0f0f0f);
  return down ? nk_vpsubb(c, count) : nk_vpaddb(c, count);
}
