/* The transforms and register tiles of winograd.h, in vectors of N floats. */

#if N == 1
NK_INLINE float nk_minus_abs1(float x) { return -fabsf(x); }
NK_INLINE float nk_is_less1(float a, float b) { return a < b; }
#else
NK_INLINE nk_vector NK_N(nk_minus_abs)(nk_vector x) {
  return (nk_vector)((NK_N(nk_mask))x | INT32_MIN);
}

/* 1 where a < b, and 0 elsewhere. */
NK_INLINE nk_vector NK_N(nk_is_less)(nk_vector a, nk_vector b) {
  return (nk_vector)((a < b) & (NK_N(nk_mask))((nk_vector){0} + 1));
}
#endif

/* Takes a line of inputs to the points. */
NK_INLINE void NK_N(nk_line_to_points)(nk_axis axis, const nk_vector *x, nk_vector *y) {
  const int count = nk_points(axis), pairs = nk_pairs(axis), zero = count % 2 == 0;
  const float a = nk_power(nk_pair(axis, 0), 2), b = nk_power(nk_pair(axis, 1), 2);
  NK_FOR(p, pairs) {
    const nk_vector even = pairs == 2 ? x[zero + 3] - (p ? a : b) * x[zero + 1] : x[zero + 1];
    const nk_vector odd = pairs == 2 ? x[zero + 2] - (p ? a : b) * x[zero] : x[zero];
    y[2 * p] = even + nk_pair(axis, p) * odd;
    y[2 * p + 1] = even - nk_pair(axis, p) * odd;
  }
  NK_FOR(i, 1 + zero) {
    if (pairs == 2) y[4 + i] = x[i + 4] + a * b * x[i] - (a + b) * x[i + 2];
    else y[2 * pairs + i] = pairs ? x[i + 2] - x[i] : x[i];
  }
}

/* Takes the products at a line of points back to results. */
NK_INLINE void NK_N(nk_line_from_points)(nk_axis axis, const nk_vector *x, nk_vector *y) {
  const int count = nk_points(axis);
  NK_FOR(k, axis.outputs) {
    y[k] = k == axis.outputs - 1 ? x[count - 1] : -(nk_vector){0};
    if (k == 0 && count % 2 == 0) y[k] += x[count - 2];
    NK_FOR(p, nk_pairs(axis)) {
      const nk_vector both = k % 2 ? x[2 * p] - x[2 * p + 1] : x[2 * p] + x[2 * p + 1];
      y[k] += nk_power(nk_pair(axis, p), k) * both;
    }
  }
}

/* A line of a filter at one point, but for that point's scale. Tap k is stored times the k-th power
   of the first point, its tilt, which leaves nothing but additions for the first pair. */
NK_INLINE nk_vector NK_N(nk_filter_at)(nk_axis axis, int point, const nk_vector *taps) {
  if (point >= 2 * nk_pairs(axis)) return taps[point == nk_points(axis) - 1 ? axis.taps - 1 : 0];
  const float ratio = nk_pair(axis, point / 2) / nk_pair(axis, 0);
  nk_vector even = taps[0], odd = taps[1];
  NK_FOR(k, axis.taps) if (k >= 2) *(k % 2 ? &odd : &even) += nk_power(ratio, k / 2 * 2) * taps[k];
  return point % 2 ? even - ratio * odd : even + ratio * odd;
}

/* Takes N channels of a patch to the points. The steps lead from one input to the next that the
   window sees. `energies` keep the sum and the greatest of the channels' sums of squares. */
NK_INLINE void NK_N(nk_to_points)(nk_winograd_form form, const float *restrict x, int64_t line_step,
                                  int64_t pixel_step, float *restrict to, nk_vector energies[2]) {
  const int rows = nk_points(form.down), columns = nk_points(form.across);
  nk_vector half[NK_MAX_POINTS][NK_MAX_POINTS], in[NK_MAX_POINTS], out[NK_MAX_POINTS];
  nk_vector energy = -(nk_vector){0};
  NK_FOR(u, rows) {
    nk_vector squares = -(nk_vector){0};
    NK_FOR(v, columns) {
      in[v] = NK_LOAD(x + u * form.down.stride * line_step + v * form.across.stride * pixel_step);
      squares += in[v] * in[v];
    }
    energy = NK_N(nk_held)(energy + squares);
    NK_N(nk_line_to_points)(form.across, in, half[u]);
  }
  NK_FOR(v, columns) {
    NK_FOR(u, rows) in[u] = half[u][v];
    NK_N(nk_line_to_points)(form.down, in, out);
    NK_FOR(u, rows) NK_STORE(to + (u * columns + v) * form.inputs, out[u]);
  }
  energies[0] += energy;
  energies[1] = NK_N(nk_greater)(energy, energies[1]);
}

/* The sum of a patch's squares. It is infinite if one channel dwarfs all the others: a result that
   has a small weight for that channel would be accurate as a direct sum, but not here. */
NK_INLINE float NK_N(nk_patch_energy)(const nk_vector energies[2]) {
  const float total = NK_N(nk_sum)(energies[0]), peak = NK_N(nk_peak)(energies[1]);
  return peak > 1024 * (total - peak) ? INFINITY : total;
}

/* Takes N filters' products back to a patch of results, [down][across][column]. */
NK_INLINE void NK_N(nk_from_points)(nk_winograd_form form, const float *restrict from,
                                    float *restrict to) {
  const int rows = nk_points(form.down), columns = nk_points(form.across);
  nk_vector half[NK_MAX_POINTS][NK_MAX_POINTS], in[NK_MAX_POINTS], out[NK_MAX_POINTS];
  NK_FOR(u, rows) {
    NK_FOR(v, columns) in[v] = NK_LOAD(from + (u * columns + v) * form.products);
    NK_N(nk_line_from_points)(form.across, in, half[u]);
  }
  NK_FOR(v, form.across.outputs) {
    NK_FOR(u, rows) in[u] = half[u][v];
    NK_N(nk_line_from_points)(form.down, in, out);
    NK_FOR(u, form.down.outputs)
      NK_STORE(to + (u * form.across.outputs + v) * form.columns, out[u]);
  }
}

/* One point's product, on weights that are already at the points. */
NK_INLINE const char *NK_N(nk_point_tile)(nk_float_form tile, int64_t depth, const float *x,
                                          const float *w, const char *ahead, float *restrict sums) {
  const float *rows[NK_MAX_SUMS];
  NK_ROLLED
  for (int64_t done = 0; done < depth; done += tile.chain) {
    NK_FOR_ROWS(tile) rows[r] = x + r * depth + done;
    ahead = NK_N(nk_dense_tile)(tile, rows, NULL, 1, nk_dim_min(tile.chain, depth - done),
                                w + done * tile.sums_pitch, tile.sums_pitch, ahead, done > 0, sums);
  }
  return ahead;
}

/* Takes a panel of plain weights, [depth][down][across][column], to one line of points. That line
   is the rows of each filter times `factors`, and `scales` are those of the points along it. */
NK_INLINE void NK_N(nk_stage_weights)(nk_winograd_form form, const float *restrict w,
                                      const float *restrict factors, const float *restrict scales,
                                      float *restrict to) {
  nk_vector taps[NK_MAX_POINTS];
  NK_ROLLED
  for (int64_t k = 0; k < form.depth; k++, w += form.down.taps * form.across.taps * form.columns)
    for (int j = 0; j < form.columns; j += N, to += N) {
      NK_FOR(v, form.across.taps) {
        taps[v] = -(nk_vector){0};
        NK_FOR(u, form.down.taps)
          taps[v] += factors[u] * NK_LOAD(w + (u * form.across.taps + v) * form.columns + j);
      }
      NK_FOR(p, nk_points(form.across))
        NK_STORE(to + p * form.staged, scales[p] * NK_N(nk_filter_at)(form.across, p, taps));
    }
}

/* The terms from `x` to `end` of up to `tile.vectors` points of one line, from the `first`. */
NK_INLINE const char *NK_N(nk_late_points)(nk_float_form tile, nk_winograd_form form, int line,
                                           int first, const float *x, const float *end,
                                           const float *w, const float *scales, const char *ahead,
                                           int adds, float *restrict sums) {
  const int count = nk_dim_min(tile.vectors, nk_points(form.across) - first);
  const int point = line * nk_points(form.across) + first;
  nk_vector c[NK_MAX_SUMS], column[NK_MAX_POINTS], taps[NK_MAX_POINTS];
  NK_FOR_SUMS(tile) c[i] = (nk_vector){0};
  NK_ROLLED
  do {
    nk_fetch(ahead, tile.prefetch);
    NK_FOR(v, form.across.taps) {
      NK_FOR(u, form.down.taps) column[u] = NK_LOAD(w + (u * form.across.taps + v) * N);
      taps[v] = NK_N(nk_filter_at)(form.down, line, column);
    }
    NK_FOR(j, count) {
      const nk_vector weights = NK_N(nk_filter_at)(form.across, first + j, taps);
      NK_FOR_ROWS(tile)
        c[r * tile.vectors + j] += x[(point + j) * form.inputs + r * form.depth] * weights;
    }
    w += form.down.taps * form.across.taps * N, ahead += tile.prefetch;
  } while (++x < end);
  NK_FOR(j, count) NK_FOR_ROWS(tile) {
    float *const to = sums + (point + j) * form.products + r * N;
    const nk_vector before = adds ? NK_LOAD(to) : (nk_vector){0};
    NK_STORE(to, before + scales[point + j] * c[r * tile.vectors + j]);
  }
  return ahead;
}

/* Every point's product on one vector of plain weights, which go to the points in registers. A
   chain's weights pass through all the points while they are in the cache. */
NK_INLINE const char *NK_N(nk_late_tile)(nk_float_form tile, nk_winograd_form form,
                                         const float *scales, const float *x, const float *w,
                                         const char *ahead, float *restrict sums) {
  NK_ROLLED
  for (int64_t done = 0; done < form.depth; done += tile.chain) {
    const float *const end = x + nk_dim_min(done + tile.chain, form.depth);
    const float *const chain = w + done * form.down.taps * form.across.taps * N;
    NK_FOR(line, nk_points(form.down))
      NK_FOR(group, (nk_points(form.across) + tile.vectors - 1) / tile.vectors)
        ahead = NK_N(nk_late_points)(tile, form, line, group * tile.vectors, x + done, end, chain,
                                     scales, ahead, done > 0, sums);
  }
  return ahead;
}
