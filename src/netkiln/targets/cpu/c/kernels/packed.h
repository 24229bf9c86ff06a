/* The micro-kernels for weights that stay packed: levels of 2, 4 or 8 bits, or floats of 16.

   A panel is a few strips, each as wide as a vector. The strips lie far apart, because memory
   serves several streams faster than one. A strip is a run of blocks, and a block is a scale for
   each column, a zero point for each, and then lines of 32 bits a column. A line holds a word for
   each column, whose lowest bits are its first term; or two terms of 16-bit floats, one by one. */
#ifndef NK_PACKED_H
#define NK_PACKED_H

#include "float.h"

typedef enum { NK_ABSENT, NK_UINT8, NK_FLOAT16, NK_BFLOAT16, NK_FLOAT32 } nk_number;

/* A weight is (level - zero point) * scale, with its palette's entry for the level if it has one. */
typedef struct {
  int strips, lanes;
  int bits, block;         /* of one weight, and the terms in a block */
  nk_number halves;        /* the type of weights of 16 bits */
  nk_number scales, zeros; /* if absent, they are 1 and `zero` */
  float zero;
  int entries, group; /* the floats in a palette, and the columns that share it */
} nk_packing;

/* A panel, from the start of a block. `column` is the number of its first. */
typedef struct {
  const uint8_t *strips;
  int64_t pitch;
  const float *palettes;
  int64_t column;
} nk_panel;

NK_INLINE int nk_bytes_of(nk_number type) { return type == NK_FLOAT32 ? 4 : nk_dim_min(type, 2); }
NK_INLINE int nk_zeros_start(nk_packing p) { return p.lanes * nk_bytes_of(p.scales); }
NK_INLINE int nk_lines_start(nk_packing p) {
  return nk_zeros_start(p) + p.lanes * nk_bytes_of(p.zeros);
}
NK_INLINE int nk_block_bytes(nk_packing p) {
  return nk_lines_start(p) + p.lanes * p.block * p.bits / 8;
}

/* One weight at a time. */

NK_INLINE float nk_number_at(nk_number type, const uint8_t *from, int i, float absent) {
  uint32_t bits = 0;
  if (type == NK_ABSENT) return absent;
  memcpy(&bits, from + i * nk_bytes_of(type), (size_t)nk_bytes_of(type));
  if (type == NK_FLOAT16) return nk_load_float16((uint16_t)bits);
  return type == NK_UINT8 ? (float)bits : nk_from_bits(type == NK_BFLOAT16 ? bits << 16 : bits);
}

NK_INLINE float nk_packed_weight(nk_packing p, nk_panel w, int64_t term, int column) {
  const int lane = column % p.lanes, k = (int)(term % p.block), terms = 32 / p.bits;
  const uint8_t *block = w.strips + column / p.lanes * w.pitch + term / p.block * nk_block_bytes(p);
  const uint8_t *lines = block + nk_lines_start(p);
  if (p.halves) return nk_number_at(p.halves, lines, k * p.lanes + lane, 0);
  const int bit = k % terms * p.bits;
  const int byte = lines[4 * (k / terms * p.lanes + lane) + bit / 8];
  const int level = byte >> bit % 8 & ((1 << p.bits) - 1);
  const int64_t entry = (w.column + column) / p.group * p.entries + level;
  const float value = p.entries ? w.palettes[entry] : (float)level;
  const float zero = nk_number_at(p.zeros, block + nk_zeros_start(p), lane, p.zero);
  return (value - zero) * nk_number_at(p.scales, block, lane, 1);
}

/* One row of a panel's product, for data that the tiles cannot take. */
NK_RARE void nk_packed_row(nk_packing p, const float *x, nk_panel w, int64_t depth, float *sums) {
  for (int column = 0; column < p.strips * p.lanes; column++) {
    double sum = 0;
    for (int64_t k = 0; k < depth; k++) sum += (double)x[k] * nk_packed_weight(p, w, k, column);
    sums[column] = (float)sum;
  }
}

/* A register of weights at a time: the NK_WIDTH columns of a strip from `lane` on. */

NK_INLINE void nk_store_floats(float *to, nk_floats x) { memcpy(to, &x, sizeof x); }

NK_INLINE nk_floats nk_numbers_at(nk_number type, const uint8_t *from, int i, float absent) {
  nk_floats x = (nk_floats){0} + absent;
  from += i * nk_bytes_of(type);
  if (type == NK_UINT8) x = NK_CONVERT(nk_widen(from, 0), nk_floats);
  if (type == NK_FLOAT16) x = nk_widen_float16(from);
  if (type == NK_BFLOAT16) x = nk_widen_bfloat16(from);
  if (type == NK_FLOAT32) memcpy(&x, from, sizeof x);
  return x;
}

NK_INLINE nk_floats nk_palette_entries(nk_packing p, nk_panel w, int column, nk_ints levels) {
  const int64_t first = w.column + column;
  if (p.entries == 16 && p.group % NK_WIDTH == 0)
    return nk_look_up_floats(w.palettes + first / p.group * 16, levels);
  int32_t picks[NK_WIDTH];
  float values[NK_WIDTH];
  nk_store_ints(picks, levels);
  NK_FOR(i, NK_WIDTH) values[i] = w.palettes[(first + i) / p.group * p.entries + picks[i]];
  return nk_numbers_at(NK_FLOAT32, (const uint8_t *)values, 0, 0);
}

/* `height` rows of floats times `depth` terms of a panel, whose weights are unpacked in registers.
   With no rows, `out` gets the weights themselves, as the panel that nk_dense_tile takes. */
NK_INLINE void nk_packed_tile(nk_packing p, int height, const float *const *rows, nk_panel w,
                              int64_t depth, float *restrict out) {
  const int terms = 32 / p.bits, columns = p.strips * p.lanes;
  const int sets = height == 1 ? 2 : 1; /* One row's sums alone would wait for each step. */
  NK_ROLLED
  for (int lane = 0; lane < p.lanes; lane += NK_WIDTH) {
    nk_floats c[NK_MAX_SUMS], scale[NK_MAX_SUMS], zero[NK_MAX_SUMS];
    NK_FOR(i, sets * height * p.strips) c[i] = (nk_floats){0};
    const uint8_t *at = w.strips;
    NK_ROLLED
    for (int64_t k = 0; k < depth;) {
      NK_FOR(j, p.strips) {
        scale[j] = nk_numbers_at(p.scales, at + j * w.pitch, lane, 1);
        zero[j] = nk_numbers_at(p.zeros, at + j * w.pitch + nk_zeros_start(p), lane, p.zero);
      }
      at += nk_lines_start(p);
      const int64_t end = nk_dim_min(k + p.block, depth);
      NK_ROLLED
      for (; k < end; k += terms, at += 4 * p.lanes) NK_FOR(t, terms) NK_FOR(j, p.strips) {
        const uint8_t *line = at + j * w.pitch;
        const int column = j * p.lanes + lane;
        nk_floats weights = nk_numbers_at(p.halves, line, t * p.lanes + lane, 0);
        if (!p.halves) {
          const nk_words words = (nk_words)nk_load_ints(line + 4 * lane);
          const nk_ints levels = (nk_ints)(words >> t * p.bits & ((1u << p.bits) - 1));
          weights = NK_CONVERT(levels, nk_floats);
          if (p.entries) weights = nk_palette_entries(p, w, column, levels);
          weights = (weights - zero[j]) * scale[j];
        }
        if (!height) nk_store_floats(out + (k + t) * columns + column, weights);
        NK_FOR(r, height) c[(r + t % sets) * p.strips + j] += rows[r][k + t] * weights;
      }
    }
    NK_FOR(i, height * p.strips)
      nk_store_floats(out + i * p.lanes + lane, sets > 1 ? c[i] + c[p.strips + i] : c[i]);
  }
}

/* Rows in int8. A run is `length` levels, the float that scales them, and an int32 offset: their
   sum times minus the weights' middle level. The levels are ordered so that each four meet the same
   field of a word's four bytes. */

NK_INLINE int32_t nk_word_at(const uint8_t *from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return word;
}

NK_INLINE void nk_round_run(int length, int bits, const float *restrict x, uint8_t *restrict run) {
  int32_t top = 0;
  uint32_t sum = 0;
  uint8_t levels[32];
  NK_ROLLED
  for (int i = 0; i < length; i++) {
    const int32_t size = (int32_t)(nk_bits(x[i]) & 0x7fffffff);
    top = size > top ? size : top;
  }
  const float largest = nk_from_bits((uint32_t)top);
  const int is_usual = largest >= 0x1p-100f && largest < INFINITY;
  const float factor = is_usual ? 127 / largest : 0;
  NK_ROLLED
  for (int i = 0; i < length; i++) {
    const uint32_t level = nk_bits(x[i] * factor + 0x1.8p23f) - 0x4b400000u;
    sum += level;
    levels[i] = (uint8_t)level;
  }
  const int terms = 32 / bits, fields = 8 / bits;
  NK_FOR(i, length) run[i] = levels[i / terms * terms + i % 4 * fields + i % terms / 4];
  const float scale = is_usual || !top ? largest * (1.0f / 127) : NAN;
  const uint32_t tail[] = {nk_bits(scale), 0 - (sum << (bits - 1))};
  memcpy(run + length, tail, sizeof tail);
}

/* A run with a NaN or an infinity, or with nothing but tiny values, gets NaN for its scale. */
NK_INLINE void nk_round_row(int length, int bits, const float *x, int64_t depth, uint8_t *runs) {
  NK_ROLLED
  for (; depth >= length; depth -= length, x += length, runs += length + 8)
    nk_round_run(length, bits, x, runs);
  if (depth > 0) {
    float padded[32] = {0};
    memcpy(padded, x, (size_t)depth * sizeof *x);
    nk_round_run(length, bits, padded, runs);
  }
}

/* The products of one run of each row with its levels, which lie from `at` on, less the middle
   level's. The levels are the dot product's unsigned side, or with `is_signed` its signed one. */
NK_INLINE void nk_dot_run(nk_packing p, int height, int length, int is_signed,
                          const uint8_t *const *runs, const uint8_t *at, int64_t pitch,
                          nk_ints *c) {
  const int fields = 8 / p.bits, is_small = p.bits < 8, is_centred = is_signed && !is_small;
  const int in_shorts = NK_SUMS_IN_SHORTS && is_small && !is_signed; /* 16 * 15 * 127 fits. */
  const uint32_t mask = 0x01010101u * ((1u << p.bits) - 1), flip = is_centred ? 0x80808080u : 0;
  nk_ints levels[NK_MAX_SUMS];
  NK_FOR(r, height) NK_FOR(j, p.strips)
    c[r * p.strips + j] = nk_all(in_shorts || is_centred ? 0 : nk_word_at(runs[r] + length + 4));
  NK_FOR(four, length / 4) {
    NK_FOR(j, p.strips) {
      const nk_words words = (nk_words)nk_load_ints(at + j * pitch + four / fields * 4 * p.lanes);
      levels[j] = (nk_ints)((words >> four % fields * p.bits & mask) ^ flip);
    }
    NK_FOR(r, height) NK_FOR(j, p.strips) {
      const nk_ints x = nk_all(nk_word_at(runs[r] + 4 * four));
      nk_ints *const sum = c + r * p.strips + j;
      *sum = in_shorts ? nk_dot_to_shorts(*sum, levels[j], x)
                       : nk_dot_bytes(*sum, levels[j], x, is_signed, is_small);
    }
  }
  NK_FOR(i, in_shorts * height * p.strips) {
    const nk_ints offset = nk_all(nk_word_at(runs[i / p.strips] + length + 4));
    c[i] = nk_dot_shorts(offset, c[i], nk_all(0x10001));
  }
}

/* A row or two wait for memory, and so fetch their weights this many bytes ahead. */
#define NK_LEAD 2048

/* `height` rows in int8 times `depth` terms of a panel. A row is right if its sums are finite. */
NK_INLINE void nk_packed_int8_tile(nk_packing p, int height, int length, int is_signed,
                                   const uint8_t *const *rows, nk_panel w, int64_t depth,
                                   float *restrict sums) {
  const float middle = (float)(1 << (p.bits - 1));
  const int run_bytes = nk_block_bytes(p) * length / p.block;
  NK_ROLLED
  for (int lane = 0; lane < p.lanes; lane += NK_WIDTH) {
    nk_floats totals[NK_MAX_SUMS];
    const uint8_t *runs[NK_MAX_SUMS], *block = w.strips;
    NK_FOR(i, height * p.strips) totals[i] = (nk_floats){0};
    NK_FOR(r, height) runs[r] = rows[r];
    NK_ROLLED
    for (int64_t k = 0; k < depth; k += length) {
      const int done = (int)(k % p.block);
      const uint8_t *at = block + nk_lines_start(p) + done * p.bits / 8 * p.lanes + 4 * lane;
      nk_ints c[NK_MAX_SUMS];
      if (height <= 2) NK_FOR(j, p.strips) nk_fetch(at + j * w.pitch + NK_LEAD, run_bytes);
      nk_dot_run(p, height, length, is_signed, runs, at, w.pitch, c);
      NK_FOR(r, height) NK_FOR(j, p.strips) {
        const uint8_t *own = block + j * w.pitch;
        const nk_floats zero = nk_numbers_at(p.zeros, own + nk_zeros_start(p), lane, p.zero);
        const nk_floats offset = NK_CONVERT(nk_all(nk_word_at(runs[r] + length + 4)), nk_floats);
        nk_floats dot = NK_CONVERT(c[r * p.strips + j], nk_floats);
        if (p.zeros || p.zero != middle) dot += (zero / middle - 1) * offset;
        dot *= nk_number_at(NK_FLOAT32, runs[r] + length, 0, 0);
        totals[r * p.strips + j] += dot * nk_numbers_at(p.scales, own, lane, 1);
      }
      NK_FOR(r, height) runs[r] += length + 8;
      block += done + length == p.block ? nk_block_bytes(p) : 0;
    }
    NK_FOR(i, height * p.strips) nk_store_floats(sums + i * p.lanes + lane, totals[i]);
  }
}

#endif
