/* Attention with an online softmax: rows of queries meet a block of keys at a time, and each row
   keeps its greatest score so far, with the total and the weighted values measured from that peak.
   Keys lie in the lanes of the scores, and features in the lanes of the sums. */
#ifndef NK_ATTENTION_H
#define NK_ATTENTION_H

#include <float.h>

#include "halves.h"
#include "rows.h"
#include "transpose.h"
#define N NK_LANES

/* The keys or the features in a packed panel. Scores are computed for whole panels. */
#define NK_PANEL (2 * N)
/* A score that is this far below its row's peak has the weight 0. */
#define NK_NEGLIGIBLE 111.0f

typedef struct {
  int64_t depth, features; /* the floats in a key and in a value */
  int64_t width;           /* those in a row of sums, padded to whole panels */
  int64_t block;           /* the most keys at a time, and the pitch of the scores */
  int64_t key_pitch, value_pitch;
  int rows, vectors;       /* the register tile of the sums */
} nk_attention_form;

/* The greatest magnitude, which is NaN if any is. */
NK_RARE float nk_magnitude(const float *x, int64_t count) {
  int32_t most = 0;
  for (int64_t i = 0; i < count; i++) {
    const int32_t bits = (int32_t)(nk_bits(x[i]) & 0x7fffffff);
    most = bits > most ? bits : most;
  }
  return nk_from_bits((uint32_t)most);
}

/* The same for the products of `queries`, at most that large, with a packed block of keys; or NaN
   if a value is not finite, since even a weight of 0 then shows. */
NK_INLINE float nk_score_bound(nk_attention_form form, float queries, int64_t count,
                               const float *key_panels, const float *value_panels) {
  const int64_t padded = (count + NK_PANEL - 1) / NK_PANEL * NK_PANEL;
  if (!nk_is_finite(value_panels, count * NK_PANEL, form.width / NK_PANEL, form.block * NK_PANEL))
    return NAN;
  return queries * nk_magnitude(key_panels, padded * form.depth) * (1.01f * form.depth);
}

/* Panels of keys are [depth][keys], and panels of values [keys][features], padded with zeros. */
NK_INLINE void nk_pack_block(nk_attention_form form, const float *keys, const float *values,
                             int64_t count, float *restrict key_panels,
                             float *restrict value_panels) {
  for (int64_t first = 0; first < (count + NK_PANEL - 1) / NK_PANEL * NK_PANEL; first += N) {
    float *const to = key_panels + first / NK_PANEL * NK_PANEL * form.depth + first % NK_PANEL;
    int64_t k = 0;
#if N > 1
    const int64_t squares = first + N <= count ? form.depth / N * N : 0;
    NK_ROLLED
    for (; k < squares; k += N)
      nk_transpose(keys + first * form.key_pitch + k, form.key_pitch, to + k * NK_PANEL, NK_PANEL);
#endif
    NK_ROLLED
    for (; k < form.depth; k++) {
      NK_STORE(to + k * NK_PANEL, (nk_vector){0});
      NK_ROLLED
      for (int64_t j = first; j < nk_dim_min(first + N, count); j++)
        to[k * NK_PANEL + j - first] = keys[j * form.key_pitch + k];
    }
  }
  for (int64_t j = 0; j < count; j++) {
    for (int64_t f = 0; f < form.width; f += N) {
      float *const to = value_panels + (f / NK_PANEL * form.block + j) * NK_PANEL + f % NK_PANEL;
      const float *const from = values + j * form.value_pitch + f;
      NK_STORE(to, f + N <= form.features ? NK_LOAD(from) : (nk_vector){0});
      if (f == form.features / N * N) memcpy(to, from, form.features % N * sizeof *to);
    }
  }
}

/* Narrows a range of keys that starts at 0 to the panels in which any is `live`. */
NK_INLINE void nk_trim_keys(const int32_t *live, int64_t *first, int64_t *last) {
  const int64_t count = *last;
  *first = count, *last = 0;
  for (int64_t j = 0; j < count; j += NK_PANEL) {
    int32_t any = 0;
    NK_ROLLED
    for (int i = 0; i < NK_PANEL; i++) any |= live[j + i];
    if (any) *first = nk_dim_min(*first, j), *last = nk_dim_min(j + NK_PANEL, count);
  }
}

/* A tile of queries times the packed keys from `first`, which starts a panel, up to `last`. */
NK_INLINE void nk_score_packed(nk_attention_form form, const float *queries,
                               const float *key_panels, int64_t first, int64_t last,
                               float *restrict scores) {
  const nk_float_form tile = {.rows = form.rows, .vectors = 2, .sums_pitch = form.block};
  const float *rows[NK_MAX_SUMS];
  NK_FOR_ROWS(form) rows[r] = queries + r * form.depth;
  NK_ROLLED
  for (int64_t j = first; j < last; j += NK_PANEL)
    NK_N(nk_dense_tile)(tile, rows, NULL, 1, form.depth, key_panels + j * form.depth, NK_PANEL,
                        NULL, 0, scores + j);
}

NK_INLINE void nk_weigh_packed(nk_attention_form form, const float *weights,
                               const float *value_panels, int64_t first, int64_t last,
                               float *restrict sums) {
  const nk_float_form tile = {.rows = form.rows, .vectors = 2, .sums_pitch = form.width};
  const float *rows[NK_MAX_SUMS];
  NK_FOR_ROWS(form) rows[r] = weights + r * form.block + first;
  NK_ROLLED
  for (int64_t f = 0; f < form.width; f += NK_PANEL)
    NK_N(nk_dense_tile)(tile, rows, NULL, 1, last - first,
                        value_panels + f * form.block + first * NK_PANEL, NK_PANEL, NULL, 1,
                        sums + f);
}

/* Lane i of the result is the sum of the lanes of c[i]. */
NK_INLINE nk_vector nk_sum_each(nk_vector *c) {
#if N > 1
  NK_FOR(i, N / 2)
    c[i] = nk_zip_singles(c[2 * i], c[2 * i + 1], 0) + nk_zip_singles(c[2 * i], c[2 * i + 1], 1);
  NK_FOR(i, N / 4)
    c[i] = nk_zip_pairs(c[2 * i], c[2 * i + 1], 0) + nk_zip_pairs(c[2 * i], c[2 * i + 1], 1);
  NK_FOR(round, N / 8) NK_FOR(i, N / 8 - round)
    c[i] = nk_unzip_fours(c[2 * i], c[2 * i + 1], 0) + nk_unzip_fours(c[2 * i], c[2 * i + 1], 1);
#endif
  return c[0];
}

/* A block of keys or values as it is stored: a token takes `bytes`, and the next is `pitch` on. */
typedef struct {
  const void *first;
  int64_t bytes, pitch;
} nk_tokens;

NK_INLINE void nk_widen_tokens(nk_tokens from, int64_t count,
                               void (*cast)(const uint16_t *, int64_t, float *),
                               float *restrict to) {
  const int64_t size = from.bytes / 2, run = from.pitch == from.bytes ? count : 1;
  for (int64_t j = 0; j < count; j += run)
    cast((const uint16_t *)from.first + j * from.pitch / 2, run * size, to + j * size);
}

/* Fetches one of `steps` shares of the next block's first and third quarters, or if `is_late` of
   its second and fourth. */
NK_INLINE void nk_fetch_next(nk_tokens x, int64_t block, int is_late, int64_t step, int64_t steps) {
  const int64_t quarter = block * x.bytes / 4, share = (quarter + steps - 1) / steps;
  for (int64_t i = 0; i < share; i += 64) {
    const uint64_t at = is_late * quarter + step * share + i;
    const int64_t offset = x.pitch == x.bytes ? at : at / x.bytes * x.pitch + at % x.bytes;
    nk_fetch((const char *)x.first + block * x.pitch + offset, 1);
    nk_fetch((const char *)x.first + block * 3 / 2 * x.pitch + offset, 1);
  }
}

/* Few queries do not earn back the packing, and wait for memory. So these two read keys and values
   where they lie, in whole vectors. Each fetches half of the next block, a little at every step and
   in four streams, which keeps memory busy while it computes. */
NK_INLINE void nk_score_in_place(nk_attention_form form, const float *queries, const float *keys,
                                 int64_t count, nk_tokens stored_keys, nk_tokens stored_values,
                                 float *restrict scores) {
  const int64_t steps = form.block / N * form.rows * (form.depth / N);
  int64_t step = 0;
  NK_ROLLED
  for (int64_t j = 0; j < count; j += N) {
    const float *key[N];
    NK_FOR(i, N) key[i] = keys + nk_dim_min(j + i, count - 1) * form.key_pitch;
    NK_ROLLED
    for (int r = 0; r < form.rows; r++) {
      nk_vector c[N];
      NK_FOR(i, N) c[i] = (nk_vector){0};
      NK_ROLLED
      for (int64_t k = 0; k < form.depth; k += N, step++) {
        nk_fetch_next(stored_keys, form.block, 0, step, steps);
        nk_fetch_next(stored_values, form.block, 0, step, steps);
        NK_FOR(i, N) c[i] += NK_LOAD(queries + r * form.depth + k) * NK_LOAD(key[i] + k);
      }
      NK_STORE(scores + r * form.block + j, nk_sum_each(c));
    }
  }
}

NK_INLINE void nk_weigh_in_place(nk_attention_form form, const float *weights, const float *values,
                                 int64_t count, nk_tokens stored_keys, nk_tokens stored_values,
                                 float *restrict sums) {
  const nk_float_form tile = {.rows = form.rows, .vectors = form.vectors, .sums_pitch = form.width};
  const int64_t steps = form.features / (form.vectors * N) * form.block;
  const float *rows[NK_MAX_SUMS];
  int64_t step = 0;
  NK_FOR_ROWS(form) rows[r] = weights + r * form.block;
  NK_ROLLED
  for (int64_t f = 0; f < form.features; f += form.vectors * N) {
    nk_vector c[NK_MAX_SUMS];
    NK_FOR_SUMS(form) c[i] = (nk_vector){0};
    NK_ROLLED
    for (int64_t j = 0; j < count; j++, step++) {
      nk_fetch_next(stored_keys, form.block, 1, step, steps);
      nk_fetch_next(stored_values, form.block, 1, step, steps);
      NK_N(nk_add_term)(tile, c, rows, j, values + j * form.value_pitch + f);
    }
    NK_N(nk_store_tile)(tile, c, 1, sums + f);
  }
}

/* Turns `rows` rows of scores from `first` up to `last` into weights, and moves each row's total
   and sums to its new peak. */
NK_RARE void nk_softmax_step(float *restrict scores, int64_t pitch, int64_t rows, int64_t first,
                             int64_t last, float *restrict peaks, float *restrict totals,
                             float *restrict sums, int64_t width) {
  const int64_t padded = (last - first + NK_PANEL - 1) / NK_PANEL * NK_PANEL;
  float factors[NK_MAX_SUMS] = {0};
  for (int64_t r = 0; r < rows; r++) {
    float *const row = scores + r * pitch;
    for (int64_t j = last; j < first + padded; j++) row[j] = -INFINITY;
    const float peak = nk_greater1(nk_row_peak(row + first, padded), peaks[r]);
    factors[r] = peaks[r] - peak;
    peaks[r] = peak;
  }
  for (int64_t r = 0; r < rows; r += N) {
    NK_ROLLED
    for (int i = 0; i < N; i++) factors[r + i] = nk_expf(factors[r + i]);
  }
  for (int64_t r = 0; r < rows; r++) {
    float *const row = scores + r * pitch, *const sum = sums + r * width;
    totals[r] = totals[r] * factors[r] + nk_weigh_row(row + first, padded, peaks[r], NULL, NULL);
    for (int64_t f = 0; f < width; f += N) NK_STORE(sum + f, NK_LOAD(sum + f) * factors[r]);
  }
}

/* Divides the sums by their totals. Returns whether all are finite, and else clears them. */
NK_RARE int nk_softmax_finish(float *restrict sums, int64_t rows, int64_t width,
                              const float *totals) {
  for (int64_t r = 0; r < rows; r++) {
    const float scale = 1.0f / totals[r];
    for (float *x = sums + r * width; x < sums + (r + 1) * width; x += N)
      NK_STORE(x, NK_LOAD(x) * scale);
  }
  if (nk_is_finite(sums, rows * width, 1, 0)) return 1;
  memset(sums, 0, (size_t)(rows * width) * sizeof *sums);
  return 0;
}

/* The plain path: given the final peaks and totals, scores become the model's own probabilities.
   A negative total stands for a row of zeros. */
NK_RARE void nk_softmax_plain(float *restrict scores, int64_t pitch, int64_t rows, int64_t count,
                              const float *peaks, const float *totals) {
  for (int64_t r = 0; r < rows; r++, scores += pitch)
    for (int64_t j = 0; j < count; j++)
      scores[j] = totals[r] < 0 ? 0 : nk_expf(scores[j] - peaks[r]) / (totals[r] * 0x1p-32f);
}

#undef N
#endif
