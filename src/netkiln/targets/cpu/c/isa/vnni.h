/* The dot products of VNNI, which sum straight into 32 bits. NK_VNNI selects their encoding. */
#undef NK_SUMS_IN_SHORTS

#define nk_dot_shorts nk_vnni_dot_shorts
NK_ACCUMULATING(nk_dot_shorts, nk_ints, NK_VNNI "vpdpwssd")
NK_ACCUMULATING(nk_vpdpbusd, nk_ints, NK_VNNI "vpdpbusd")

#define nk_dot_bytes nk_vnni_dot_bytes
NK_INLINE nk_ints nk_dot_bytes(nk_ints c, nk_ints a, nk_ints w, int is_signed, int small) {
  (void)small;
  return is_signed ? nk_dot_widened(c, a, w, 1) : nk_vpdpbusd(c, a, w);
}
