/* The positions of a row's least keys, in order. */
#ifndef NK_RANKING_H
#define NK_RANKING_H

#include "../nk_vector.h"

/* Keys in the order of their floats. Both zeros have one key, and every NaN has the greatest. */
NK_INLINE int32_t nk_float_key(float x) {
  const int32_t size = (int32_t)(nk_bits(x) & 0x7fffffff);
  return x != x ? INT32_MAX : x < 0 ? -size : size;
}

/* Merges from both ends at once, since each step waits for the one before. */
NK_INLINE void nk_merge_equal(const int64_t *a, int64_t count, int64_t *restrict to) {
  const int64_t *b = a + count, *a_last = b - 1, *b_last = a_last + count;
  for (int64_t i = 0; i < count; i++) {
    const int low = *b < *a, high = *b_last < *a_last;
    to[i] = low ? *b : *a;
    to[2 * count - 1 - i] = high ? *a_last : *b_last;
    a += !low, b += low, a_last -= high, b_last -= !high;
  }
}

/* Returns whichever of `items` and `spare` ends up with them in order. No two are equal. */
NK_INLINE const int64_t *nk_merge_sort(int64_t *items, int64_t *spare, int64_t count) {
  for (int64_t run = 1; run < count; run *= 2) {
    int64_t *const merged = spare, i = 0;
    for (; i + 2 * run <= count; i += 2 * run) nk_merge_equal(items + i, run, merged + i);
    const int64_t middle = nk_dim_min(i + run, count);
    int64_t a = i, b = middle;
    for (; a < middle && b < count; i++) {
      const int low = items[b] < items[a];
      merged[i] = low ? items[b] : items[a];
      a += !low, b += low;
    }
    memcpy(merged + i, items + (a < middle ? a : b), (size_t)(count - i) * sizeof *items);
    spare = items, items = merged;
  }
  return items;
}

/* Deals the keys out to k groups. At least k are then no greater than the greatest of the groups'
   least, so only those below that need sorting. There is space for k more keys and a vector,
   and `room` holds 2 * count numbers. */
NK_RARE void nk_rank(int32_t *restrict keys, int64_t count, int64_t k, int64_t *restrict room,
                     int64_t *restrict places) {
  int32_t *const least = keys + count, limit = INT32_MIN;
  int64_t found = 0;
  if (k == 0) return;
  memcpy(least, keys, (size_t)k * sizeof *keys);
  for (const int32_t *group = keys + k; group + k <= keys + count; group += k)
    for (int64_t i = 0; i < k; i++) least[i] = group[i] < least[i] ? group[i] : least[i];
  for (int64_t i = 0; i < k; i++) limit = least[i] > limit ? least[i] : limit;
  for (int64_t first = 0; first < count; first += 64) {
    const int64_t size = nk_dim_min(count - first, 64);
    uint64_t below = 0;
    for (int64_t i = 0; i < size; i += NK_WIDTH)
      below |= (uint64_t)nk_above(nk_all(limit), nk_load_ints(keys + first + i)) << i;
    for (below &= ~(uint64_t)0 >> (64 - size); below; below &= below - 1)
      room[found++] = first + __builtin_ctzll(below);
  }
  for (int64_t i = 0; i < found; i++) room[i] += keys[room[i]] * ((int64_t)1 << 32);
  const int64_t *const sorted = nk_merge_sort(room, room + count, found);
  for (int64_t i = 0; i < nk_dim_min(found, k); i++) places[i] = sorted[i] & 0xffffffff;
  for (int64_t i = 0; found < k; i++) {
    places[found] = i;
    found += keys[i] == limit;
  }
}

#endif
