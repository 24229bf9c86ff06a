/* Floats of 16 bits and fewer: nk_load_TYPE widens the stored bits, and nk_store_TYPE rounds to
   nearest even. Overflow gives infinity, or else NaN, or else the largest value. */
#ifndef NK_NARROW_H
#define NK_NARROW_H

/* `largest`, `overflow` and `nan` are codes. A NaN whose code is the sign bit replaces -0. */
#define NK_NARROW_FLOAT(name, T, exponent, mantissa, bias, largest, overflow, nan)                 \
    NK_INLINE float nk_load_##name(T stored) {                                                     \
        const uint32_t sign = 1u << (exponent + mantissa), code = stored & (sign - 1);             \
        float step = nk_from_bits((128 - bias - mantissa) << 23);                                  \
        uint32_t normal = (code << (23 - mantissa)) + ((127 - bias) << 23);                        \
        uint32_t bits = code >> mantissa ? normal : nk_bits((float)(int32_t)code * step);          \
        bits = code > largest ? (code == overflow && overflow != nan ? 0x7f800000 : 0x7fc00000)    \
                              : bits;                                                              \
        bits = nan == sign && overflow == nan && stored == nan ? 0x7fc00000 : bits;                \
        return nk_from_bits(bits | (stored & sign) << (31 - exponent - mantissa));                 \
    }                                                                                              \
    NK_INLINE T nk_store_##name(float x) {                                                         \
        const uint32_t sign = 1u << (exponent + mantissa), bits = nk_bits(x) & 0x7fffffff;         \
        const uint32_t shifter = (151 - bias - mantissa) << 23, dropped = 23 - mantissa;           \
        uint32_t half = (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);                         \
        uint32_t normal = (bits - ((127 - bias) << 23) + half) >> dropped;                         \
        uint32_t denormal = nk_bits(nk_from_bits(bits) + nk_from_bits(shifter)) - shifter;         \
        uint32_t code = bits < (128 - bias) << 23 ? denormal : normal;                             \
        code = x != x ? nan : code > largest ? overflow : code;                                    \
        int no_sign = nan == sign && overflow == nan && code == 0;                                 \
        return (T)(no_sign ? 0 : code ^ (nk_bits(x) >> 31 ? sign & ~(code & overflow) : 0));       \
    }
NK_NARROW_FLOAT(float16, uint16_t, 5, 10, 15, 0x7bff, 0x7c00, 0x7e00)
NK_NARROW_FLOAT(float8_e4m3fn, uint8_t, 4, 3, 7, 0x7e, 0x7f, 0x7f)
NK_NARROW_FLOAT(float8_e4m3fnuz, uint8_t, 4, 3, 8, 0x7f, 0x80, 0x80)
NK_NARROW_FLOAT(float8_e5m2, uint8_t, 5, 2, 15, 0x7b, 0x7c, 0x7e)
NK_NARROW_FLOAT(float8_e5m2fnuz, uint8_t, 5, 2, 16, 0x7f, 0x80, 0x80)
NK_NARROW_FLOAT(float6_e2m3fn, uint8_t, 2, 3, 1, 0x1f, 0x1f, 0x20)
NK_NARROW_FLOAT(float6_e3m2fn, uint8_t, 3, 2, 3, 0x1f, 0x1f, 0x20)
NK_NARROW_FLOAT(float4_e2m1fn, uint8_t, 2, 1, 1, 0x7, 0x7, 0x8)

NK_INLINE float nk_load_bfloat16(uint16_t stored) { return nk_from_bits((uint32_t)stored << 16); }
NK_INLINE uint16_t nk_store_bfloat16(float x) {
    uint32_t bits = nk_bits(x);
    return (uint16_t)((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Powers of two alone: ties round up, and whatever is not positive is NaN. */
NK_INLINE float nk_load_float8_e8m0fnu(uint8_t stored) {
    return nk_from_bits((uint32_t)stored << 23 | (stored == 0 || stored == 255 ? 0x400000 : 0));
}
NK_INLINE uint8_t nk_store_float8_e8m0fnu(float x) {
    uint32_t code = x >= 0x1.8p-127f ? (nk_bits(x) + 0x400000) >> 23 : 0;
    return (uint8_t)(x > 0 ? code : 255);
}

/* A float that rounds to a narrow type just as x itself does. */
NK_INLINE float nk_round_to_odd(double x) {
    float near = (float)x;
    uint32_t toward_zero = nk_bits(near) - (fabs((double)near) > fabs(x));
    return nk_from_bits(toward_zero | ((double)near != x));
}

#endif
