/* Softmax and normalisation of a few rows in scratch memory, each filled up to `padded` floats, a
   whole number of vectors. The rows go through each step together, so that one's latencies hide
   behind the others' work. A row's results are what it ends as, times its entry in `scales`. */
#include "float.h"
#define N NK_LANES
#define NK_FOR_EACH_ROW NK_ROLLED for (int64_t r = 0; r < rows; r++)

/* Comes before a row is written, and leaves `value` in its padding. */
NK_INLINE void nk_pad_row(float *row, int64_t count, int64_t padded, float value) {
  if (padded != count) NK_STORE(row + padded - N, (nk_vector){0} + value);
}

/* The sum of x - offset, or of its squares. It goes in runs, so a long row keeps its accuracy. */
NK_INLINE float nk_row_sum(const float *row, int64_t padded, float offset, int squares) {
  nk_vector total = {0};
  for (int64_t first = 0; first < padded; first += 512 * N) {
    nk_vector run = {0};
    const int64_t end = nk_dim_min(padded, first + 512 * N);
    NK_ROLLED
    for (int64_t j = first; j < end; j += N) {
      const nk_vector x = NK_LOAD(row + j) - offset;
      run += squares ? x * x : x;
    }
    total += run;
  }
  return NK_N(nk_sum)(total);
}

/* The padding is minus infinity. */
NK_INLINE void nk_softmax_rows(float *restrict x, int64_t rows, int64_t padded,
                               float *restrict scales) {
  NK_FOR_EACH_ROW {
    nk_vector peak = NK_LOAD(x + r * padded);
    for (int64_t j = N; j < padded; j += N)
      peak = NK_N(nk_greater)(NK_LOAD(x + r * padded + j), peak);
    scales[r] = NK_N(nk_peak)(peak);
  }
  NK_FOR_EACH_ROW {
    NK_ROLLED
    for (int64_t j = 0; j < padded; j++) x[r * padded + j] = nk_expf(x[r * padded + j] - scales[r]);
  }
  NK_FOR_EACH_ROW scales[r] = 1.0f / nk_row_sum(x + r * padded, padded, 0, 0);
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
