/* Softmax and normalisation of a few rows in scratch memory, each filled up to `padded` floats, a
   whole number of vectors. The rows go through each step together, so that one's latencies hide
   behind the others' work. A row's results are what it ends as, times its entry in `scales`; those
   of a log-softmax are less that entry. */
#ifndef NK_ROWS_H
#define NK_ROWS_H

#include "float.h"
#define N NK_LANES
#define NK_FOR_EACH_ROW NK_ROLLED for (int64_t r = 0; r < rows; r++)
/* Sums go in runs of this many floats, so that a long row keeps its accuracy. */
#define NK_FOR_EACH_RUN(count)                                                         \
  for (int64_t first = 0, end = nk_dim_min(count, 512 * N); first < (count);           \
       first = end, end = nk_dim_min(count, end + 512 * N))

/* Comes before a row is written, and leaves `value` in its padding. */
NK_INLINE void nk_pad_row(float *row, int64_t count, int64_t padded, float value) {
  if (padded != count) NK_STORE(row + padded - N, (nk_vector){0} + value);
}

/* The sum of x - offset, or of its squares. Four sums at a time hide an addition's latency. */
NK_INLINE float nk_row_sum(const float *row, int64_t padded, float offset, int squares) {
  nk_vector total = {0};
  NK_FOR_EACH_RUN(padded) {
    nk_vector runs[4] = {0};
    int64_t j = first;
    NK_ROLLED
    for (; j < end - 3 * N; j += 4 * N) NK_FOR(i, 4) {
      const nk_vector x = NK_LOAD(row + j + i * N) - offset;
      runs[i] += squares ? x * x : x;
    }
    NK_ROLLED
    for (; j < end; j += N) {
      const nk_vector x = NK_LOAD(row + j) - offset;
      total += squares ? x * x : x;
    }
    if (padded >= 4 * N) total += (runs[0] + runs[1]) + (runs[2] + runs[3]);
  }
  return NK_N(nk_sum)(total);
}

NK_INLINE float nk_row_peak(const float *row, int64_t padded) {
  nk_vector even = NK_LOAD(row + padded - N), odd = even;
  for (int64_t j = 0; j < padded - N; j += 2 * N) {
    even = NK_N(nk_greater)(NK_LOAD(row + j), even);
    odd = NK_N(nk_greater)(NK_LOAD(row + j + N), odd);
  }
  return NK_N(nk_peak)(NK_N(nk_greater)(even, odd));
}

/* Each of `count` vectors becomes e^x times 2^32, for x <= 0. No probability that float32 can hold
   is then denormal, and so slow. At the least x, the exponent's bits are 0. The polynomial is that
   of nk_half_expf. The vectors take each step together, which hides its latency. */
NK_INLINE void nk_weights(nk_vector *x, int count) {
  const float shifter = 0x1.8p23f + (127 + 32);
  const float terms[] = {0.041898392f, 0.1666764f, 0.49999144f, 0.9999997f, 1.0f};
  nk_vector shifted[4], p[4];
  NK_FOR(i, count) x[i] = NK_N(nk_greater)((nk_vector){0} - 110.2f, x[i]);
  NK_FOR(i, count) shifted[i] = NK_N(nk_held)(x[i] * 1.44269504f + shifter);
  NK_FOR(i, count) x[i] = NK_N(nk_held)(x[i] - (shifted[i] - shifter) * 0.693147181f);
  NK_FOR(i, count) p[i] = (nk_vector){0} + 0.00829022944f;
  NK_FOR(term, 5) NK_FOR(i, count) p[i] = NK_N(nk_held)(p[i] * x[i] + terms[term]);
#if N > 1
  NK_FOR(i, count) x[i] = p[i] * (nk_vector)((NK_VECTOR_OF(uint32_t, 4 * N))shifted[i] << 23);
#else
  NK_FOR(i, count) x[i] = p[i] * nk_from_bits(nk_bits(shifted[i]) << 23);
#endif
}

typedef NK_VECTOR_OF(int32_t, 4 * N) nk_counts;

/* Adds the weights of 1 or 4 vectors of scores to `sum`, and puts them in their place. Given
   `peaks`, it instead leaves the scores less their peak, and counts the weights of 1 apart. */
NK_INLINE void nk_weigh(float *scores, int count, float peak, nk_vector *sum, nk_counts *peaks) {
  nk_vector x[4];
  NK_FOR(i, count) x[i] = NK_LOAD(scores + i * N) - peak;
  if (peaks) NK_FOR(i, count) NK_STORE(scores + i * N, x[i]);
  nk_weights(x, count);
  if (!peaks) NK_FOR(i, count) NK_STORE(scores + i * N, x[i]);
  if (peaks) NK_FOR(i, count) {
#if N > 1
    const nk_counts is_peak = x[i] == 0x1p32f;
    *peaks -= is_peak, x[i] = (nk_vector)(~is_peak & (nk_counts)x[i]);
#else
    if (x[i] == 0x1p32f) (*peaks)[0]++, x[i] = 0;
#endif
  }
  *sum += count == 4 ? (x[0] + x[1]) + (x[2] + x[3]) : x[0];
}

/* The same for a row. That takes long enough to fetch the two rows at `ahead`, if they are given. */
NK_INLINE float nk_weigh_row(float *row, int64_t padded, float peak, nk_counts *peaks,
                             const float *const *ahead) {
  nk_vector total = {0};
  NK_FOR_EACH_RUN(padded) {
    nk_vector run = {0};
    int64_t j = first;
    NK_ROLLED
    for (; j < end - 3 * N; j += 4 * N) {
      if (ahead) NK_FOR(i, 2) nk_fetch(ahead[i] + j, 16 * N);
      nk_weigh(row + j, 4, peak, &run, peaks);
    }
    NK_ROLLED
    for (; j < end; j += N) nk_weigh(row + j, 1, peak, &run, peaks);
    total += run;
  }
  return NK_N(nk_sum)(total);
}

/* The padding is minus infinity. */
NK_INLINE void nk_softmax_rows(float *restrict x, int64_t rows, int64_t padded,
                               float *restrict scales) {
  NK_FOR_EACH_ROW scales[r] = nk_row_peak(x + r * padded, padded);
  NK_FOR_EACH_ROW scales[r] = 1.0f / nk_weigh_row(x + r * padded, padded, scales[r], NULL, NULL);
}

/* The largest terms, 1, are counted apart from the rest, so that a small loss keeps its digits.
   The `next` rows of the input and the rows of the `results` are only fetched. */
NK_INLINE void nk_log_softmax_rows(float *restrict x, int64_t rows, int64_t padded,
                                   float *restrict scales, const float *next,
                                   const float *results) {
  NK_FOR_EACH_ROW scales[r] = nk_row_peak(x + r * padded, padded);
  NK_FOR_EACH_ROW {
    nk_counts peaks = {0};
    int32_t ties = -1;
    const float *const ahead[] = {next + r * padded, results + r * padded};
    const float rest = nk_weigh_row(x + r * padded, padded, scales[r], &peaks, ahead);
    NK_FOR(i, N) ties += peaks[i];
    scales[r] = (float)ties + rest * 0x1p-32f;
  }
  NK_FOR_EACH_ROW scales[r] = nk_log1pf(scales[r]);
}

/* The plain path, for a row whose sums leave the range of float32. */
NK_RARE void nk_normalize_wide(float *row, int64_t count, double epsilon) {
  double mean = 0, squares = 0;
  for (int64_t j = 0; j < count; j++) mean += row[j];
  mean /= count;
  for (int64_t j = 0; j < count; j++) squares += (row[j] - mean) * (row[j] - mean);
  const double deviation = sqrt(squares / count + epsilon);
  for (int64_t j = 0; j < count; j++) row[j] = (float)((row[j] - mean) / deviation);
}

/* The mean of x - offset. */
NK_INLINE float nk_row_mean(const float *row, int64_t count, float offset) {
  float sum = nk_row_sum(row, count / N * N, offset, 0);
  for (int64_t j = count / N * N; j < count; j++) sum += row[j] - offset;
  return sum / count;
}

/* The padding is zero. A rough mean is measured from the first element, so that a constant row
   comes out as exactly zero. The rest is measured from that, so that neither a large offset nor an
   outlier costs digits. */
NK_INLINE void nk_normalize_rows(float *restrict x, int64_t rows, int64_t count, int64_t padded,
                                 float epsilon, float *restrict scales) {
  NK_FOR_EACH_ROW scales[r] = x[r * padded] + nk_row_mean(x + r * padded, count, x[r * padded]);
  NK_FOR_EACH_ROW {
    float *const row = x + r * padded;
    const float rough = scales[r], rest = nk_row_mean(row, count, rough);
    scales[r] = NAN;
    if (!(fabsf(rough) < 0x1p60f && fabsf(rest) < 0x1p60f)) continue;
    NK_ROLLED
    for (int64_t j = 0; j < count; j++) row[j] = row[j] - rough - rest;
    scales[r] = 0;
  }
  NK_FOR_EACH_ROW {
    const float variance = nk_row_sum(x + r * padded, padded, 0, 1) / count + epsilon;
    const int is_tame = scales[r] == 0 && variance > 0x1p-100f && variance < 0x1p100f;
    if (!is_tame) nk_normalize_wide(x + r * padded, count, epsilon);
    scales[r] = is_tame ? 1.0f / sqrtf(variance) : 1.0f;
  }
}

#undef N
#endif
