/* Each integer micro-kernel and step against a plain loop. */
#include "expect.h"
#include "kernels/integer.h"

#define ROWS 3
#define COLUMNS (4 * NK_LANES)
#define EACH_PART for (int part = 0; part < NK_LANES; part += NK_WIDTH)
#define FORM(...) ((nk_integer_form){.rows = ROWS, .vectors = 4, __VA_ARGS__})
#define STEP FORM(.runs = 1)

static _Alignas(64) uint8_t x[4096], w[1 << 16], bytes[(ROWS + 1) * COLUMNS];
static int32_t sums[ROWS][COLUMNS], before[ROWS][COLUMNS], table[5][COLUMNS];
static const void *const rows[ROWS] = {x, x + 100, x + 1001};
static const int64_t runs[] = {0, 700, 320, 1500};

static void draw(int most_x, int least_w, int most_w) {
  FOR(i, 4096) x[i] = between(0, most_x);
  FOR(i, 1 << 16) w[i] = between(least_w, most_w);
}

/* What the word at `a` adds with the word of weights at `b`, whose mask lies COLUMNS words on. */
static int64_t dot(nk_dot kind, const uint8_t *a, const uint8_t *b) {
  int64_t total = 0;
  FOR(i, 4) {
    if (kind == NK_UNSIGNED_BYTES) total += a[i] * (int8_t)b[i];
    if (kind == NK_SIGNED_BYTES) total += (int8_t)a[i] * (int8_t)b[i];
    if (kind == NK_SHORTS && i % 2) total += (int16_t)(a[i - 1] | a[i] << 8) * (int16_t)(b[i - 1] | b[i] << 8);
    if (kind == NK_BITS) total += __builtin_popcount(a[i] ^ b[i]);
    if (kind == NK_MASKED_BITS) total += __builtin_popcount((a[i] ^ b[i]) & b[i + 4 * COLUMNS]);
  }
  return total;
}

TEST products(nk_integer_form form, int words, const int32_t *outliers) {
  EACH_PART {
    nk_ints c[NK_MAX_SUMS];
    nk_start(form, c, NULL);
    nk_integer_tile(form, c, part, rows, runs, words, w, outliers, NULL);
    nk_store_sums(form, c, part, sums[0]);
  }
  FOR(r, ROWS) FOR(j, COLUMNS) {
    int64_t total = 0;
    FOR(run, form.runs) FOR(k, words) FOR(plane, form.planes) {
      const uint8_t *a = (const uint8_t *)rows[r] + runs[run] + 4 * (k * form.planes + plane);
      const uint8_t *b = w + 4 * ((run * words + k) * (COLUMNS << (form.dot == NK_MASKED_BITS)) + j);
      if (form.dot == NK_DEPTHWISE) total += a[j] * *(const int32_t *)b;
      total += (plane < form.negative ? -1 : 1) * dot(form.dot, a, b);
    }
    if (outliers && j / NK_LANES == 1) {
      const nk_outliers *entry = (const nk_outliers *)(outliers + 5);
      const uint8_t *a = (const uint8_t *)rows[r] + runs[entry->run] + entry->offset;
      const int32_t picks = entry->picks[j % NK_LANES], weights = entry->weights[j % NK_LANES];
      total += a[picks & 15] * (int16_t)weights + a[picks >> 16 & 15] * (weights >> 16);
    }
    expect(sums[r][j], (int32_t)total, 0);
  }
}

TEST matrices(int words) {
  const nk_integer_form form = FORM(.dot = NK_SIGNED_MATRICES, .runs = 2, .planes = 1);
  FOR(j, COLUMNS) table[0][j] = between(-99, 99);
  EACH_PART {
    nk_ints c[NK_MAX_SUMS];
    nk_start(form, c, table[0] + part);
    nk_integer_tile(form, c, part, rows, runs, words, w, NULL, NULL);
    nk_store_sums(form, c, part, sums[0]);
  }
  FOR(r, ROWS) FOR(j, COLUMNS) {
    int total = table[0][j];
    FOR(run, 2) FOR(k, 8 * words)
      total += ((const int8_t *)rows[r])[runs[run] + k] *
               (int8_t)w[8 * ((run * words + k / 8) * COLUMNS + j) + k % 8];
    expect(sums[r][j], total, 0);
  }
}

/* One entry, for the second vector. */
TEST outliers(void) {
  enum { SIZE = 2 + 2 * NK_LANES };
  int32_t list[5 + SIZE] = {5, 4, 3 + SIZE, 2 + SIZE, 1 + SIZE, 1, 8};
  FOR(i, NK_LANES) {
    list[7 + i] = (int32_t)(0x80008000 | between(0, 15) | between(0, 15) << 16);
    list[7 + NK_LANES + i] = between(-128, 127) * 65536 + between(-128, 127);
  }
  products(FORM(.dot = NK_UNSIGNED_BYTES, .burst = 1, .runs = 2, .planes = 1), 20, list);
}

TEST pairs(nk_dot kind) {
  const nk_integer_form form = FORM(.dot = kind, .runs = 4);
  int8_t taps[4][COLUMNS];
  memset(w, 0, 8 * COLUMNS);
  FOR(tap, 4) FOR(j, COLUMNS)
    w[4 * (tap / 2 * COLUMNS + j % 4 * NK_LANES + j / 4) + tap % 2 * 2 + j % 2] = taps[tap][j] = between(-1, 1);
  FOR(i, 4096) x[i] = between(0, 31) - 16 * (kind == NK_SIGNED_PAIRS);
  EACH_PART {
    nk_ints c[NK_MAX_SUMS];
    nk_start(form, c, NULL);
    nk_paired_tile(form, c, part, rows, runs, w);
    nk_store_bytes(form, c, part, 1, bytes);
  }
  FOR(r, ROWS) FOR(j, COLUMNS) {
    int total = 0;
    FOR(tap, 4) total += ((const int8_t *)rows[r])[runs[tap] + j] * taps[tap][j];
    expect((int8_t)bytes[r * COLUMNS + j], total, 0);
  }
}

TEST points(void) {
  const nk_integer_form form = {.rows = 4, .vectors = 1};
  const int d[6] = {7, -30, 200, 9, -111, 54}, g[3] = {100, -7, 31};
  const int u[6] = {4 * d[0] - 5 * d[2] + d[4], -4 * (d[1] + d[2]) + d[3] + d[4], 4 * (d[1] - d[2]) - d[3] + d[4],
                    2 * (d[3] - d[1]) - d[2] + d[4], 2 * (d[1] - d[3]) - d[2] + d[4], 4 * d[1] - 5 * d[3] + d[5]};
  const int v[6] = {g[0], g[0] + g[1] + g[2], g[0] - g[1] + g[2],
                    g[0] + 2 * g[1] + 4 * g[2], g[0] - 2 * g[1] + 4 * g[2], g[2]};
  nk_ints m[6], c[4];
  FOR(i, 6) m[i] = nk_all(u[i] * v[i]);
  nk_start(form, c, NULL);
  nk_add_points(form, c, m, 1, 1);
  nk_store_sums(form, c, 0, sums[0]);
  FOR(r, 4) expect(sums[0][r * NK_LANES], d[r] * g[0] + d[r + 1] * g[1] + d[r + 2] * g[2], 0);
}

/* Takes `before` through `step` to `sums`, each of which should be `wanted`. */
#define CHECK_STEP(step, wanted)                                        \
  running = #step;                                                      \
  EACH_PART {                                                           \
    nk_ints c[NK_MAX_SUMS];                                             \
    const int32_t *const row = table[0] + part;                         \
    FOR(i, 4 * ROWS) c[i] = nk_load_ints(before[i / 4] + i % 4 * NK_LANES + part); \
    step, (void)row;                                                    \
    nk_store_sums(STEP, c, part, sums[0]);                              \
  }                                                                     \
  FOR(r, ROWS) FOR(j, COLUMNS) {                                        \
    const int64_t sum = before[r][j];                                   \
    expect(sums[r][j], ((void)sum, wanted), 0);                         \
  }

static void steps(void) {
  FOR(r, ROWS) FOR(j, COLUMNS) before[r][j] = between(-300, 300);
  FOR(j, COLUMNS) table[0][j] = between(-99, 99), table[1][j] = -between(0, 1);
  CHECK_STEP(nk_start(STEP, c, row), table[0][j]);
  CHECK_STEP(nk_flip(STEP, c, row), sum ^ table[0][j]);
  CHECK_STEP(nk_affine(STEP, c, row, -2), -2 * sum + table[0][j]);
  CHECK_STEP(nk_clamp(STEP, c, -8, 100), sum < -8 ? -8 : sum > 100 ? 100 : sum);
  int32_t best[ROWS * COLUMNS];
  CHECK_STEP((nk_start_pool(STEP, best), nk_keep_larger(STEP, c, best), nk_start(STEP, c, row),
              nk_keep_larger(STEP, c, best), nk_end_pool(STEP, c, best)),
             sum > table[0][j] ? sum : table[0][j]);

  CHECK_STEP(nk_store_bytes(STEP, c, part, 0, bytes), sum);
  FOR(r, ROWS) FOR(j, COLUMNS) expect(bytes[r * COLUMNS + j], fmin(fmax(before[r][j], 0), 255), 0);
  nk_look_up_bytes(bytes, ROWS * COLUMNS, w + 999);
  FOR(r, ROWS) FOR(j, COLUMNS) expect(bytes[r * COLUMNS + j], w[999 + (int)fmin(fmax(before[r][j], 0), 255)], 0);
  FOR(nibbles, 2) {
    const int per_byte = nibbles ? 4 : 8;
    CHECK_STEP(nk_store_plane(STEP, c, row, 1, 1, nibbles, part, bytes, COLUMNS), sum);
    FOR(r, ROWS) FOR(j, COLUMNS)
      expect(bytes[r * COLUMNS + j / per_byte] >> j % per_byte & 1, (before[r][j] ^ table[1][j]) > table[0][j], 0);
  }

  FOR(j, COLUMNS) table[0][j] = nk_bits(j / 8.0f), table[1][j] = nk_bits(0.5f), table[2][j] = 3;
  CHECK_STEP(nk_requantize(STEP, c, row, 0, 0), floor(sum * j / 8.0 + 0.5) + 3);
  CHECK_STEP(nk_requantize(STEP, c, row, 1, 1), rint(sum * j / 8.0) + 3);
  /* (5 sum + 3 skip) / 4, rounded to even: the multipliers are 5 << 12 and 3 << 12. */
  FOR(j, COLUMNS) table[0][j] = table[2][j] = 0, table[1][j] = 5 | 3 << 16, table[3][j] = table[4][j] = 2;
  CHECK_STEP(nk_add_residual(STEP, c, row, 1, 0, 1, 1, w + 999 + part),
             rint((5 * sum + 3 * (int8_t)w[999 + r * COLUMNS + j]) / 4.0));
}

int main(void) {
#define PRODUCTS(words, ...) RUN(products(FORM(__VA_ARGS__), words, NULL))
  draw(255, 0, 255);
  PRODUCTS(9, .dot = NK_UNSIGNED_BYTES, .runs = 3, .planes = 1);
  PRODUCTS(9, .dot = NK_SIGNED_BYTES, .runs = 2, .planes = 1);
  RUN(matrices(5));
  PRODUCTS(5, .dot = NK_SHORTS, .runs = 1, .planes = 1);
  PRODUCTS(40, .dot = NK_BITS, .burst = 31, .runs = 2, .planes = 1);
  PRODUCTS(20, .dot = NK_MASKED_BITS, .burst = 15, .runs = 2, .planes = 2, .negative = 1);
  draw(15, 0, 15);
  PRODUCTS(7, .dot = NK_BITS, .burst = 63, .runs = 4, .planes = 1, .nibbles = 1);
  draw(15, -128, 127);
  PRODUCTS(19, .dot = NK_UNSIGNED_BYTES, .burst = 8, .runs = 2, .planes = 1);
  PRODUCTS(3, .dot = NK_SIGNED_BYTES, .burst = 8, .runs = 2, .planes = 1);
  draw(255, -64, 64);
  RUN(outliers());
  FOR(i, 4 * COLUMNS) ((int32_t *)w)[i] = between(-30000, 30000);
  PRODUCTS(1, .dot = NK_DEPTHWISE, .runs = 4, .planes = 1);
  RUN(pairs(NK_UNSIGNED_PAIRS)), RUN(pairs(NK_SIGNED_PAIRS)), RUN(points());
  draw(255, 0, 255);
  steps();
  return failures != 0;
}
