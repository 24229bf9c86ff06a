/* Walking decision trees, several at a time and without branches.

   A slot is two integers: a threshold, and `child << shift | column`. The next slot is `child`, or
   the one after it if the row's key in that column is over the threshold. Column 0 holds the least
   integer, so a leaf, which names that column and itself, never moves. Its threshold is its row in
   the table of leaves. */
#ifndef NK_TREES_H
#define NK_TREES_H

#include "../nk_vector.h"

/* Enough walks to hide one another's loads, and few enough to stay in registers. */
#define NK_WALKS 8

/* Takes the trees whose roots are the NK_WALKS slots from `first` down, by at most `depth` steps.
   If they are `ragged`, it stops when all have arrived. */
#define NK_DEFINE_WALK(bits)                                                                    \
  NK_INLINE void nk_walk_trees##bits(int shift, int ragged, const int##bits##_t *slots,         \
                                     size_t first, int depth, const int##bits##_t *keys,        \
                                     size_t *leaves) {                                          \
    size_t at[NK_WALKS];                                                                        \
    NK_FOR(i, NK_WALKS) at[i] = first + i;                                                      \
    for (; depth > 0; depth--) {                                                                \
      size_t columns = 0;                                                                       \
      NK_FOR(i, NK_WALKS) {                                                                     \
        const uint##bits##_t link = (uint##bits##_t)slots[2 * at[i] + 1];                       \
        const size_t column = link & (((uint##bits##_t)1 << shift) - 1);                        \
        at[i] = (size_t)(link >> shift) + (keys[column] > slots[2 * at[i]]);                    \
        NK_OPAQUE(at[i]);                                                                       \
        columns |= column;                                                                      \
      }                                                                                         \
      if (ragged && !columns) break;                                                            \
    }                                                                                           \
    NK_FOR(i, NK_WALKS) leaves[i] = (uint##bits##_t)slots[2 * at[i]];                           \
  }

NK_DEFINE_WALK(32)
NK_DEFINE_WALK(64)

#endif
