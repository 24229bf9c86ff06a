/* The register tiles of float.h, in vectors of N floats. */

typedef nk_vector __attribute__((aligned(4), may_alias)) NK_N(nk_unaligned);

NK_INLINE nk_vector NK_LOAD(const void *from) { return *(const NK_N(nk_unaligned) *)from; }
NK_INLINE void NK_STORE(float *to, nk_vector x) { *(NK_N(nk_unaligned) *)to = x; }

NK_INLINE nk_vector NK_N(nk_held)(nk_vector x) {
#if N >= 4 && N <= NK_WIDTH
  NK_IN_REGISTER(x);
#endif
  return x;
}

#if N == 1
NK_INLINE float nk_greater1(float a, float b) { return a > b ? a : b; }
NK_INLINE float nk_max1(float a, float b) { return nk_maxf(a, b); }
NK_INLINE float nk_sum1(float x) { return x; }
NK_INLINE float nk_peak1(float x) { return x; }
#else
typedef NK_VECTOR_OF(int32_t, 4 * N) NK_N(nk_mask);

/* Each lane's number. */
NK_INLINE NK_N(nk_mask) NK_N(nk_lanes)(void) {
  static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (NK_N(nk_mask))NK_LOAD(lanes);
}

/* In each lane, the one of a's lanes and then b's that the constant `picks` names. */
NK_INLINE nk_vector NK_N(nk_shuffle)(nk_vector a, nk_vector b, NK_N(nk_mask) picks) {
#ifdef __clang__
  nk_vector y;
  NK_FOR(i, N) y[i] = picks[i] < N ? a[picks[i] % N] : b[picks[i] % N];
  return y;
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

NK_INLINE nk_vector NK_N(nk_greater)(nk_vector a, nk_vector b) {
#if defined(NK_KEEP_GREATER) && N >= 4 && N <= NK_WIDTH
  NK_KEEP_GREATER(a, b);
  return a;
#else
  return (nk_vector)(((a > b) & (NK_N(nk_mask))a) | (~(a > b) & (NK_N(nk_mask))b));
#endif
}

/* Unlike nk_greater, this passes on a NaN in `a` too. */
NK_INLINE nk_vector NK_N(nk_max)(nk_vector a, nk_vector b) {
  return (nk_vector)((NK_N(nk_mask))NK_N(nk_greater)(a, b) | (a != a));
}

/* The sum and the greatest of a vector's lanes, half by half. */
#define NK_HALF(name) NK_JOIN(name, NK_N(NK_HALF_OF_))
typedef union { nk_vector whole; NK_HALF(nk_f) half[2]; } NK_N(nk_halves);

NK_INLINE float NK_N(nk_sum)(nk_vector x) {
  const NK_N(nk_halves) v = {x};
  return NK_HALF(nk_sum)(v.half[0] + v.half[1]);
}

NK_INLINE float NK_N(nk_peak)(nk_vector x) {
  const NK_N(nk_halves) v = {x};
  return NK_HALF(nk_peak)(NK_HALF(nk_greater)(v.half[0], v.half[1]));
}
#endif

NK_INLINE void NK_N(nk_store_tile)(nk_float_form form, const nk_vector *c, int adds, float *sums) {
  NK_FOR_ROWS(form) NK_FOR_VECTORS(form) {
    float *const to = sums + r * form.sums_pitch + j * N;
    NK_STORE(to, adds ? NK_LOAD(to) + c[r * form.vectors + j] : c[r * form.vectors + j]);
  }
}

/* The step of every product: each row's float, rows[r][k], times the vectors at `w`. */
NK_INLINE void NK_N(nk_add_term)(nk_float_form form, nk_vector *c, const float *const *rows,
                                 int64_t k, const float *w) {
  NK_FOR_ROWS(form) NK_FOR_VECTORS(form) c[r * form.vectors + j] += rows[r][k] * NK_LOAD(w + j * N);
}

/* Dense: each row is `run_count` runs of `run_length` floats, which start `runs[i]` after
   `rows[r]`; the first at 0. The panel has a line for each term, `panel_pitch` apart. Returns how
   far the prefetching from `ahead` got. */
NK_INLINE const char *NK_N(nk_dense_tile)(nk_float_form form, const float *const *rows,
                                          const int64_t *runs, int64_t run_count,
                                          int64_t run_length, const float *panel,
                                          int64_t panel_pitch, const char *ahead, int adds,
                                          float *restrict sums) {
  nk_vector c[NK_MAX_SUMS];
  const float *x[NK_MAX_SUMS];
  NK_FOR_SUMS(form) c[i] = (nk_vector){0};
  NK_FOR_ROWS(form) x[r] = rows[r];
  NK_ROLLED
  for (int64_t run = 0; run < run_count; run++) {
    const int64_t first = run ? runs[run] : 0;
    NK_ROLLED
    for (int64_t k = first; k < first + run_length; k++, panel += panel_pitch) {
      nk_fetch(ahead, form.prefetch);
      ahead += form.prefetch;
      NK_N(nk_add_term)(form, c, x, k, panel);
    }
  }
  NK_N(nk_store_tile)(form, c, adds, sums);
  return ahead;
}

/* The same for one row of one run, which only waits for its weights. It reads both halves of the
   panel at once, because memory serves two streams faster than one. */
NK_INLINE void NK_N(nk_row_tile)(nk_float_form form, const float *const *rows, int64_t length,
                                 const float *panel, int64_t panel_pitch, float *restrict sums) {
  const int second = form.vectors > 4 ? 0 : form.vectors; /* A narrow panel gets more sums. */
  const int64_t half = length / 2;
  nk_vector c[NK_MAX_SUMS];
  NK_FOR(i, form.vectors + second) c[i] = (nk_vector){0};
  NK_ROLLED
  for (int64_t k = 0; k < half; k++, panel += panel_pitch) {
    NK_N(nk_add_term)(form, c, rows, k, panel);
    NK_N(nk_add_term)(form, c + second, rows, half + k, panel + half * panel_pitch);
  }
  if (length % 2) NK_N(nk_add_term)(form, c, rows, length - 1, panel + half * panel_pitch);
  NK_FOR(j, second) c[j] += c[second + j];
  NK_N(nk_store_tile)(form, c, 0, sums);
}

/* Sparse, with filters in the vectors: one `row` of blocks, for pixels that lie `pitch` apart. */
NK_INLINE void NK_N(nk_block_sparse_tile)(nk_float_form form, const nk_sparse *w, int64_t row,
                                          const float *x, int64_t pitch, float *restrict sums) {
  const int block = form.vectors * N;
  const float *values = w->values + w->starts[row] * (int64_t)block, *pixels[NK_MAX_SUMS];
  nk_vector c[NK_MAX_SUMS], other = {0};
  NK_FOR_SUMS(form) c[i] = (nk_vector){0};
  int64_t i = w->starts[row];
  if (form.rows * form.vectors == 1) { /* One sum alone would wait for each step. */
    for (; i + 1 < w->starts[row + 1]; i += 2, values += 2 * block) {
      c[0] += x[nk_offset(w->offsets, form.wide_offsets, i)] * NK_LOAD(values);
      other += x[nk_offset(w->offsets, form.wide_offsets, i + 1)] * NK_LOAD(values + block);
    }
    c[0] += other;
  }
  NK_ROLLED
  for (; i < w->starts[row + 1]; i++, values += block) {
    const float *first = x + nk_offset(w->offsets, form.wide_offsets, i);
    NK_OPAQUE(first);
    NK_FOR_ROWS(form) pixels[r] = first + r * pitch;
    NK_N(nk_add_term)(form, c, pixels, 0, values);
  }
  NK_N(nk_store_tile)(form, c, 0, sums);
}

/* Sparse, with pixels in the vectors: one `row` of blocks, each of `form.rows` filters. */
NK_INLINE void NK_N(nk_planar_tile)(nk_float_form form, const nk_sparse *w, int64_t row,
                                    const float *planes, float *restrict sums) {
  const int64_t first = w->starts[row], last = w->starts[row + 1];
  const float *values = w->values + first * form.rows;
  int64_t k = first;
  do {
    const int adds = form.chain && k != first;
    const int64_t end = form.chain ? nk_dim_min(k + form.chain, last) : last;
    nk_vector c[NK_MAX_SUMS], x[NK_MAX_SUMS];
    NK_FOR_SUMS(form) c[i] = (nk_vector){0};
    NK_ROLLED
    for (; k < end; k++, values += form.rows) {
      const float *pixels = planes + nk_offset(w->offsets, form.wide_offsets, k);
      NK_OPAQUE(pixels);
      /* The fewer of the weights and the vectors wait in registers, and the others stream past. */
      NK_FOR_VECTORS(form) {
        x[j] = form.rows > 1 ? NK_N(nk_held)(NK_LOAD(pixels + j * N)) : NK_LOAD(pixels + j * N);
        if (form.vectors > form.rows) NK_FOR_ROWS(form) c[r * form.vectors + j] += values[r] * x[j];
      }
      if (form.vectors <= form.rows)
        NK_FOR_ROWS(form) NK_FOR_VECTORS(form) c[r * form.vectors + j] += values[r] * x[j];
    }
    NK_N(nk_store_tile)(form, c, adds, sums);
  } while (form.chain && k < last);
}

/* One run of a depthwise window, for vector j. Each input is loaded once for all that see it. */
NK_INLINE void NK_N(nk_slide)(nk_float_form form, nk_vector *c, int j, int member, const float *x,
                              int64_t pixel, const float *w, int64_t first, int64_t tap_pitch) {
  nk_vector weights[NK_MAX_SUMS];
  if (form.combine == NK_CONVOLVE)
    NK_FOR(t, form.taps) weights[t] = NK_LOAD(w + first + t * tap_pitch);
  NK_FOR(column, (form.rows - 1) * form.stride + (form.taps - 1) * form.dilation + 1) {
    nk_vector seen = NK_LOAD(x + column * pixel);
#if N > 1
    if (form.members > 1)
      seen = NK_N(nk_shuffle)(seen, seen, (NK_N(nk_lanes)() & -form.members) + member);
#endif
    if (form.taps > 1 && form.rows > 1) seen = NK_N(nk_held)(seen);
    NK_FOR(t, form.taps) {
      const int from = column - t * form.dilation, r = from / form.stride;
      if (from < 0 || from % form.stride || r >= form.rows) continue;
      nk_vector *const sum = c + r * form.vectors + j;
      if (form.combine == NK_MAX) *sum = NK_N(nk_max)(seen, *sum);
      else *sum += form.combine == NK_ADD ? seen : seen * weights[t];
    }
  }
  (void)member;
}

/* Depthwise convolutions and pools, with channels in the vectors and neighbouring outputs as rows.
   The window is `run_count` runs of taps, from `runs[i]` after x, where pixels lie `pixel` apart.
   Weights are [run][tap][member][channels]. */
NK_INLINE void NK_N(nk_depthwise_tile)(nk_float_form form, const float *x, int64_t pixel,
                                       const int64_t *runs, int64_t run_count, const float *w,
                                       int64_t channels, float *restrict sums) {
  const int64_t tap_pitch = form.members * channels;
  nk_vector c[NK_MAX_SUMS];
  NK_FOR_SUMS(form) c[i] = (nk_vector){0} + (form.combine == NK_MAX ? -INFINITY : 0.0f);
  NK_ROLLED
  for (int64_t run = 0; run < run_count; run++) {
    const float *line = x + runs[run];
    NK_FOR(member, form.members) NK_FOR_VECTORS(form) {
      if (form.members > 1) NK_OPAQUE(line); /* Else all the loads wait in registers. */
      const int64_t at = run * form.taps * tap_pitch + member * channels + j * N;
      NK_N(nk_slide)(form, c, j, member, line + j * N, pixel, w, at, tap_pitch);
    }
  }
  NK_N(nk_store_tile)(form, c, 0, sums);
}
