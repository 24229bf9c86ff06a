/* Multiply-adds that wait for nothing else. Returns the operations done; the sums go to `out`. */
#include <stdint.h>

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

double nk_multiply_add(int64_t rounds, float factor, float *out) {
  const vector a = (vector){0} + factor;
  vector c[CHAINS];
  for (int i = 0; i < CHAINS; i++) c[i] = a + (float)i;
  for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) c[i] = c[i] * a + a;
  for (int i = 0; i < CHAINS; i++) *(vector *)out += c[i];
  return 2.0 * CHAINS * LANES * rounds;
}
