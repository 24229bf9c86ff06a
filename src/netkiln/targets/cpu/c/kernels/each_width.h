/* Includes the header that NK_EACH_WIDTH names once for each width N of vector. */
#define N 1
#include NK_EACH_WIDTH
#undef N
#if NK_LANES >= 4
#define N 2
#include NK_EACH_WIDTH
#undef N
#define N 4
#include NK_EACH_WIDTH
#undef N
#endif
#if NK_LANES >= 8
#define N 8
#include NK_EACH_WIDTH
#undef N
#endif
#if NK_LANES >= 16
#define N 16
#include NK_EACH_WIDTH
#undef N
#endif
#undef NK_EACH_WIDTH
