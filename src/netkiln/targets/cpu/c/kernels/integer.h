/* The integer micro-kernels: a register tile of dot products, and the steps that its sums take.
   Where registers are narrower than NK_LANES, a tile is done in turns, each for the lanes from
   `part` on. */
#include "../nk_vector.h"

/* What a 32-bit word of activations holds, and how it meets a column's word of weights. */
typedef enum {
  NK_UNSIGNED_BYTES,
  NK_SIGNED_BYTES,
  NK_SIGNED_MATRICES, /* the same in words of 64 bits: see nk_add_matrices */
  NK_SHORTS,
  NK_BITS,        /* counts the bits that differ */
  NK_MASKED_BITS, /* the same, where a second word of weights has ones */
  NK_DEPTHWISE,   /* no words: each column has a byte of its own */
  NK_UNSIGNED_PAIRS, /* depthwise too: see nk_add_pairs */
  NK_SIGNED_PAIRS
} nk_dot;

typedef struct {
  nk_dot dot;
  int burst; /* the sums of this many words fit narrow lanes: see nk_is_narrow */
  int rows, vectors;
  int runs;  /* a row is this many runs of words */
  int prefetch; /* the bytes to fetch ahead for each word */
  int planes;   /* this many words of activations meet each word of weights */
  int negative; /* and this many of those, the first, count down */
  int nibbles;  /* bits lie four to a byte, ready to be looked up in a table of counts */
} nk_integer_form;

#define NK_MAX_TILE 8

NK_INLINE nk_ints nk_held(nk_ints x) {
  NK_IN_REGISTER(x);
  return x;
}

/* In each lane, that half of `a` and then that half of `b`. */
NK_INLINE nk_ints nk_low_halves(nk_ints a, nk_ints b) {
  return (a & 0xffff) | (nk_ints)((nk_words)b << 16);
}

NK_INLINE nk_ints nk_high_halves(nk_ints a, nk_ints b) {
  return (nk_ints)((nk_words)a >> 16) | (b & ~0xffff);
}

NK_INLINE int nk_counts_bits(nk_integer_form form) {
  return form.dot == NK_BITS || form.dot == NK_MASKED_BITS;
}

/* Whether sums run in narrow lanes, bytes for bits and shorts for bytes, and are widened only
   after a burst of words. That pays where no one instruction gives a sum of 32 bits. */
NK_INLINE int nk_is_narrow(nk_integer_form form) {
  if (nk_counts_bits(form)) return NK_COUNTS_BY_BYTE;
  return NK_SUMS_IN_SHORTS && form.dot == NK_UNSIGNED_BYTES && form.burst >= 4;
}

NK_INLINE nk_ints nk_add_narrow(nk_integer_form form, nk_ints c, nk_ints narrow) {
  if (nk_counts_bits(form)) return nk_add_bytes(c, narrow, form.negative > 0);
  return nk_dot_shorts(c, narrow, nk_all(0x10001));
}

/* `c` plus the product of the word at `x` with a vector of weights. */
NK_INLINE nk_ints nk_step(nk_integer_form form, nk_ints c, const uint8_t *x, int column, nk_ints w,
                          nk_ints mask, int down) {
  if (form.dot == NK_DEPTHWISE) return nk_scale_byte(c, nk_widen(x + column, 0), w);
  int32_t word;
  memcpy(&word, x, sizeof word);
  const nk_ints a = nk_all(word);
  if (form.dot == NK_SHORTS) return nk_dot_shorts(c, a, w);
  if (form.dot == NK_BITS) return nk_count_bits(c, a ^ w, down, form.nibbles);
  if (form.dot == NK_MASKED_BITS)
    return nk_count_bits(c, nk_masked_difference(x, a, w, mask), down, form.nibbles);
  if (nk_is_narrow(form)) return nk_dot_to_shorts(c, a, w);
  return nk_dot_word(c, word, w, form.dot != NK_UNSIGNED_BYTES, form.burst > 0);
}

/* Where a tile is in its panel, and how far its prefetching has got. */
typedef struct {
  const uint8_t *weights;
  const char *ahead;
} nk_cursor;

/* Adds the products of the words that lie from `begin` to `end` bytes into each row. A panel is
   [word][1 or 2][column] words, of which each vector takes the lanes from `part`. */
NK_INLINE void nk_add_run(nk_integer_form form, nk_ints *c, int part, const uint8_t *const *x,
                          int64_t begin, int64_t end, nk_cursor *at) {
  const int columns = form.vectors * NK_LANES, masked = form.dot == NK_MASKED_BITS;
  NK_ROLLED
  for (int64_t k = begin; k != end; k += 4 * form.planes) {
    nk_ints weights[NK_MAX_TILE], masks[NK_MAX_TILE];
    NK_FOR_VECTORS(form) {
      weights[j] = nk_load_ints(at->weights + 4 * (j * NK_LANES + part));
      masks[j] = nk_load_ints(at->weights + 4 * (masked * columns + j * NK_LANES + part));
    }
    at->weights += 4 * columns << masked;
    if (form.prefetch) __builtin_prefetch(at->ahead += form.prefetch, 0, 2);
    NK_UNROLLED
    for (int plane = 0; plane < form.planes; plane++) {
      NK_FOR_ROWS(form) {
        NK_FOR_VECTORS(form) {
          nk_ints *const sum = c + r * form.vectors + j;
          *sum = nk_step(form, *sum, x[r] + k + 4 * plane, j * NK_LANES + part, weights[j],
                         masks[j], plane < form.negative);
          if (form.planes > 1) *sum = nk_held(*sum);
        }
        NK_IN_ORDER();
      }
    }
  }
}

/* Adds the products of `words` words of eight bytes, from `begin` bytes into each row. Where an
   instruction takes two rows by two columns, `c` must be as nk_swap_blocks leaves it. */
NK_INLINE void nk_add_matrices(nk_integer_form form, nk_ints *c, int part, const uint8_t *const *x,
                               int64_t begin, int64_t words, nk_cursor *at) {
  NK_ROLLED
  for (int64_t k = begin; k != begin + 8 * words; k += 8) {
    const uint8_t *const w = at->weights + 8 * part;
    nk_ints weights[NK_MAX_TILE][2];
    at->weights += 8 * form.vectors * NK_LANES;
    if (form.prefetch) __builtin_prefetch(at->ahead += form.prefetch, 0, 2);
#ifdef nk_dot_matrices
    NK_FOR_VECTORS(form) NK_FOR(half, 2)
      weights[j][half] = nk_load_ints(w + 8 * j * NK_LANES + 16 * half);
    NK_FOR(pair, (form.rows + 1) / 2) {
      const int r = 2 * pair;
      const nk_ints a = nk_load_halves(x[r] + k, x[r + 1 < form.rows ? r + 1 : r] + k);
      NK_FOR_VECTORS(form) NK_FOR(half, 2) {
        nk_ints *const sum = c + (r + half) * form.vectors + j;
        *sum = nk_dot_matrices(*sum, a, weights[j][half]);
      }
      NK_IN_ORDER();
    }
#else
    NK_FOR_VECTORS(form) NK_FOR(half, 2) NK_FOR(lane, NK_WIDTH)
      memcpy((char *)&weights[j][half] + 4 * lane, w + 8 * (j * NK_LANES + lane) + 4 * half, 4);
    NK_FOR_ROWS(form) NK_FOR_VECTORS(form) NK_FOR(half, 2) {
      nk_ints *const sum = c + r * form.vectors + j;
      *sum = nk_step(form, *sum, x[r] + k + 4 * half, 0, weights[j][half], nk_all(0), 0);
    }
#endif
  }
}

/* Turns each two rows of sums into blocks of 2 x 2, or back. An odd row gets a spare one. */
NK_INLINE void nk_swap_blocks(nk_integer_form form, nk_ints *c) {
  (void)form, (void)c;
#ifdef nk_dot_matrices
  NK_FOR(pair, (form.rows + 1) / 2) NK_FOR_VECTORS(form) {
    nk_ints *const first = c + 2 * pair * form.vectors + j;
    const nk_ints a = first[0], b = first[form.vectors];
    NK_FOR(half, 2) first[half * form.vectors] = nk_join_halves(a, b, half);
  }
#endif
}

/* The weights that a panel lacks, since they could make a product of bytes saturate. An entry
   has two int16 for each lane of one vector, and picks theirs of the 16 bytes from `offset` into a
   run. */
typedef struct {
  int32_t run, offset, picks[NK_LANES], weights[NK_LANES];
} nk_outliers;

/* `slots[j]` tells how many int32 ahead of itself the entries of vector j start. */
NK_INLINE void nk_add_outliers(nk_integer_form form, nk_ints *c, int part, const uint8_t *const *x,
                             const int64_t *runs, const int32_t *slots) {
  NK_FOR_VECTORS(form) {
    const nk_outliers *entry = (const nk_outliers *)(slots + j + slots[j]);
    NK_ROLLED
    for (; entry != (const nk_outliers *)(slots + j + 1 + slots[j + 1]); entry++) {
      const nk_ints w = nk_load_ints(entry->weights + part);
      const int64_t k = runs[entry->run] + entry->offset;
      NK_FOR_ROWS(form) {
        nk_ints *const sum = c + r * form.vectors + j;
        *sum = nk_dot_shorts(*sum, nk_pick_bytes(x[r] + k, entry->picks + part), w);
      }
    }
  }
}

/* Adds the products of rows whose runs of `words` words start `runs[i]` bytes after `rows[r]`.
   Returns how far the prefetching from `ahead` got. */
NK_INLINE const char *nk_integer_tile(nk_integer_form form, nk_ints *c, int part,
                                      const void *const *rows, const int64_t *runs, int64_t words,
                                      const void *panel, const int32_t *outliers,
                                      const char *ahead) {
  const int step = 4 * form.planes;
  const uint8_t *x[NK_MAX_TILE];
  nk_cursor at = {panel, ahead};
  nk_ints sums[NK_MAX_SUMS];
  NK_FOR_ROWS(form) x[r] = rows[r];
  if (form.dot == NK_SIGNED_MATRICES) {
    NK_FOR(i, (form.rows + form.rows % 2) * form.vectors)
      sums[i] = i < form.rows * form.vectors ? c[i] : nk_all(0);
    nk_swap_blocks(form, sums);
    NK_ROLLED
    for (int run = 0; run < form.runs; run++)
      nk_add_matrices(form, sums, part, x, runs[run], words, &at);
    nk_swap_blocks(form, sums);
    NK_FOR_SUMS(form) c[i] = sums[i];
    return at.ahead;
  }
  if (!nk_is_narrow(form)) {
    NK_FOR_SUMS(form) sums[i] = nk_held(c[i]);
    NK_ROLLED
    for (int run = 0; run < form.runs; run++)
      nk_add_run(form, sums, part, x, runs[run], runs[run] + step * words, &at);
    if (outliers) nk_add_outliers(form, sums, part, x, runs, outliers);
    NK_FOR_SUMS(form) c[i] = nk_held(sums[i]);
    return at.ahead;
  }
  /* A burst is as many whole runs as fit, or a piece of one. */
  const int64_t together = nk_dim_max(form.burst / words, 1);
  NK_ROLLED
  for (int64_t first = 0; first < form.runs; first += together) {
    NK_ROLLED
    for (int64_t begin = 0; begin < words; begin += form.burst) {
      const int64_t end = nk_dim_min(begin + form.burst, words);
      NK_FOR_SUMS(form) sums[i] = nk_held(nk_all(0));
      NK_ROLLED
      for (int64_t run = first; run < nk_dim_min(first + together, form.runs); run++)
        nk_add_run(form, sums, part, x, runs[run] + step * begin, runs[run] + step * end, &at);
      if (form.runs * words > form.burst) NK_OPAQUE(c); /* The wide sums must stay in memory. */
      NK_FOR_SUMS(form) c[i] = nk_add_narrow(form, c[i], nk_held(sums[i]));
    }
  }
  return at.ahead;
}

/* A depthwise convolution, two taps at a time, with no widening. A word holds two channels of both
   taps, and zeros among the weights pick one. So lane i of a row's vector j is channel 4 i + j. */
NK_INLINE void nk_paired_tile(nk_integer_form form, nk_ints *c, int part, const void *const *rows,
                            const int64_t *runs, const void *panel) {
  const uint8_t *x[NK_MAX_TILE], *w = (const uint8_t *)panel + 4 * part;
  NK_FOR_ROWS(form) x[r] = (const uint8_t *)rows[r] + 4 * part;
  NK_ROLLED
  for (int run = 0; run < form.runs; run += 2, w += 16 * NK_LANES) {
    nk_ints weights[4];
    NK_FOR_VECTORS(form) weights[j] = nk_load_ints(w + 4 * j * NK_LANES);
    NK_FOR_ROWS(form) {
      const nk_ints a = nk_load_ints(x[r] + runs[run]), b = nk_load_ints(x[r] + runs[run + 1]);
      const nk_ints halves[2] = {nk_low_halves(a, b), nk_high_halves(a, b)};
      NK_FOR_VECTORS(form) c[4 * r + j] =
          nk_dot_bytes(c[4 * r + j], halves[j / 2], weights[j], form.dot == NK_SIGNED_PAIRS, 1);
    }
  }
}

/* Winograd's F(4, 3): from six sums, four results that are 24 times too large. Both lie `pitch`
   vectors apart, and may have wrapped. */
NK_INLINE void nk_from_points(const nk_ints *m, int pitch, nk_ints *y, int y_pitch) {
  const nk_ints even = 4 * (m[pitch] + m[2 * pitch]), far_even = m[3 * pitch] + m[4 * pitch];
  const nk_ints odd = 4 * (m[2 * pitch] - m[pitch]), far_odd = m[3 * pitch] - m[4 * pitch];
  const nk_ints first = 6 * m[0], last = 24 * m[5 * pitch];
  y[0] = first - even + far_even;
  y[y_pitch] = odd + 2 * far_odd;
  y[2 * y_pitch] = 4 * far_even - even;
  y[3 * y_pitch] = odd + 8 * far_odd + last;
}

/* Turns six lines of points, of `pitch` vectors each, into four lines. */
NK_INLINE void nk_points_to_lines(nk_ints *points, int pitch) {
  NK_ROLLED
  for (int i = 0; i < pitch; i++) nk_from_points(points + i, pitch, points + i, pitch);
}

/* Adds to four rows the results of a line of points. Each of the transformed `axes` has made them
   24 times too large: the inverse of 3 and a shift undo that. */
NK_INLINE void nk_add_points(nk_integer_form form, nk_ints *c, const nk_ints *points, int pitch,
                             int axes) {
  const int32_t third = -0x55555555, ninth = 0x38e38e39;
  NK_FOR_VECTORS(form) {
    nk_ints y[4];
    nk_from_points(points + j, pitch, y, 1);
    NK_FOR_ROWS(form) c[r * form.vectors + j] += y[r] * (axes == 1 ? third : ninth) >> 3 * axes;
  }
}

/* The steps. Each takes its parameters from some rows of a `table`, which has a column for each of
   the tile's and starts at `part`. */
#define NK_FOR_EACH_SUM(form) NK_FOR_VECTORS(form) NK_FOR_ROWS(form)
#define NK_SUM c[r * form.vectors + j]
#define NK_PARAMETER(row) nk_load_ints(table + ((row) * form.vectors + j) * NK_LANES)
/* The place of a sum in an array of [row][column], less `part`. */
#define NK_PLACE ((r * form.vectors + j) * NK_LANES)

NK_INLINE void nk_start(nk_integer_form form, nk_ints *c, const int32_t *table) {
  NK_FOR_EACH_SUM(form) NK_SUM = table ? NK_PARAMETER(0) : nk_all(0);
}

NK_INLINE void nk_flip(nk_integer_form form, nk_ints *c, const int32_t *table) {
  NK_FOR_EACH_SUM(form) NK_SUM ^= NK_PARAMETER(0);
}

NK_INLINE void nk_affine(nk_integer_form form, nk_ints *c, const int32_t *table, int32_t scale) {
  NK_FOR_EACH_SUM(form) NK_SUM = NK_SUM * scale + NK_PARAMETER(0);
}

NK_INLINE void nk_clamp(nk_integer_form form, nk_ints *c, int32_t low, int32_t high) {
  NK_FOR_EACH_SUM(form) {
    if (low > INT32_MIN) NK_SUM = nk_larger(NK_SUM, nk_all(low));
    if (high < INT32_MAX) NK_SUM = nk_lesser(NK_SUM, nk_all(high));
  }
}

/* A max pool keeps the `best` sums of its places. They must stay in memory, or they push the sums
   at work out of registers. */
NK_INLINE void nk_start_pool(nk_integer_form form, int32_t *best) {
  NK_FOR_EACH_SUM(form) nk_store_ints(best + NK_PLACE, nk_all(INT32_MIN));
}

NK_INLINE void nk_keep_larger(nk_integer_form form, const nk_ints *c, int32_t *best) {
  NK_OPAQUE(best);
  NK_FOR_EACH_SUM(form)
    nk_store_ints(best + NK_PLACE, nk_larger(NK_SUM, nk_load_ints(best + NK_PLACE)));
}

NK_INLINE void nk_end_pool(nk_integer_form form, nk_ints *c, const int32_t *best) {
  NK_OPAQUE(best);
  NK_FOR_EACH_SUM(form) NK_SUM = nk_load_ints(best + NK_PLACE);
}

/* `y` was rounded half up, and then got a zero point. Where `tie`, it goes to even instead. */
NK_INLINE nk_ints nk_to_even(nk_ints y, nk_ints tie, int32_t zero_point) {
  return y - (tie & (y ^ zero_point) & 1);
}

NK_INLINE nk_floats nk_as_floats(nk_ints bits) {
  nk_floats x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

/* floor(sum * gain + rest) + level, exactly, for floats that are whole multiples of one power of
   two and have 24 bits at most. With `ties`, a whole result is a tie. */
NK_INLINE void nk_requantize(nk_integer_form form, nk_ints *c, const int32_t *table, int ties,
                             int32_t zero_point) {
  NK_FOR_EACH_SUM(form) {
    const nk_floats x = NK_CONVERT(NK_SUM, nk_floats);
    const nk_floats gain = nk_as_floats(NK_PARAMETER(0)), rest = nk_as_floats(NK_PARAMETER(1));
    const nk_ints y = nk_floor_fma(x, gain, rest);
    NK_SUM = y + NK_PARAMETER(2);
    if (ties)
      NK_SUM = nk_to_even(NK_SUM, nk_fma(x, gain, -NK_CONVERT(y, nk_floats)) == -rest, zero_point);
    NK_SUM = nk_held(NK_SUM); /* Else gcc starts on every sum at once, and spills them. */
  }
}

/* (sum * m + skip * n + bias) >> (12 + shift), for a total that is too wide for a lane. The table
   has the low 12 bits of m and n as a pair, their other bits, the same two of the bias, and the
   shift. `skip` holds [row][column] integers of `bytes` each, from `part` on. */
NK_INLINE void nk_add_residual(nk_integer_form form, nk_ints *c, const int32_t *table, int ties,
                               int32_t zero_point, int bytes, int is_signed, const uint8_t *skip) {
  NK_FOR_EACH_SUM(form) {
    const uint8_t *const other = skip + bytes * NK_PLACE;
    const nk_ints b = bytes == 1 ? nk_widen(other, is_signed) : nk_load_ints(other);
    const nk_ints pair = nk_low_halves(NK_SUM, b), shift = NK_PARAMETER(4);
    const nk_ints low = nk_dot_shorts(NK_PARAMETER(2), pair, NK_PARAMETER(0));
    const nk_ints high = nk_dot_shorts(NK_PARAMETER(3) + (low >> 12), pair, NK_PARAMETER(1));
    const nk_ints dropped = (low & 0xfff) | (high & ((nk_all(1) << shift) - 1));
    NK_SUM = ties ? nk_to_even(high >> shift, dropped == 0, zero_point) : high >> shift;
  }
}

NK_INLINE void nk_store_sums(nk_integer_form form, const nk_ints *c, int part, int32_t *to) {
  NK_FOR_EACH_SUM(form) nk_store_ints(to + NK_PLACE + part, NK_SUM);
}

/* The sums as `[row][column]` bytes, saturated. There must be room for three vectors' more. */
NK_INLINE void nk_store_bytes(nk_integer_form form, const nk_ints *c, int part, int is_signed,
                              uint8_t *to) {
  const int count = form.rows * form.vectors;
  NK_UNROLLED
  for (int i = 0; i < count; i += 4) {
    const nk_ints packed = nk_pack(c[i], c[i + 1 < count ? i + 1 : i], c[i + 2 < count ? i + 2 : i],
                                   c[i + 3 < count ? i + 3 : i], is_signed);
    if (form.dot == NK_UNSIGNED_PAIRS || form.dot == NK_SIGNED_PAIRS) {
      nk_store_ints(to + i * NK_LANES + 4 * part, nk_by_lane(packed));
    } else if (NK_WIDTH == NK_LANES) {
      nk_store_ints(to + i * NK_LANES, nk_by_vector(packed));
    } else {
      const nk_ints bytes = nk_by_vector(packed);
      for (int k = 0; k < 4; k++)
        memcpy(to + (i + k) * NK_LANES + part, (const char *)&bytes + k * NK_WIDTH, NK_WIDTH);
    }
  }
}

/* Whether each sum, with its bits flipped by the second row if `flips`, is above the first row: as
   one of `planes` planes of bits, whose words lie between the others'. Rows are `pitch` apart. */
NK_INLINE void nk_store_plane(nk_integer_form form, const nk_ints *c, const int32_t *table,
                              int flips, int planes, int nibbles, int part, uint8_t *plane,
                              int64_t pitch) {
  NK_FOR_EACH_SUM(form) {
    const int column = j * NK_LANES + part, per_byte = nibbles ? 4 : 8;
    const int byte = column / per_byte, bit = column % per_byte;
    uint8_t *const to = plane + r * pitch + byte / 4 * 4 * planes + byte % 4;
    uint32_t bits = nk_above(flips ? NK_SUM ^ NK_PARAMETER(1) : NK_SUM, NK_PARAMETER(0));
    if (NK_WIDTH < 8) {
      *to = (uint8_t)((bit ? *to : 0) | bits << bit);
    } else if (!nibbles) {
      nk_store_mask(to, bits);
    } else {
      if (NK_WIDTH == 16) bits = (bits | bits << 8) & 0x00ff00ff;
      bits = (bits | bits << 4) & 0x0f0f0f0f;
      memcpy(to, &bits, NK_WIDTH / 4);
    }
  }
}
