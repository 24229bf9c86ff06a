/* What the micro-kernels' tests share: seeded data, and a count of the results that are wrong. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#define FOR(i, count) for (int i = 0; i < (count); i++)
/* A test is inlined, so that its form is as constant as in generated code. */
#define TEST static inline __attribute__((always_inline)) void
#define RUN(call) (running = #call, call)

static const char *running;
static int failures;

static uint32_t random_word(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (uint32_t)(state >> 32);
}

static int between(int low, int high) { return low + (int)(random_word() % (high - low + 1u)); }

static __attribute__((noinline)) void expect(double actual, double wanted, double slack) {
  if (fabs(actual - wanted) <= slack || (isnan(actual) && isnan(wanted))) return;
  if (failures++ < 20) printf("%s: got %.9g, not %.9g\n", running, actual, wanted);
}
