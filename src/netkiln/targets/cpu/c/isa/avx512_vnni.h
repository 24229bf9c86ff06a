/* AVX-512 with VNNI. */
#include "avx512.h"
#define NK_VNNI ""
#include "vnni.h"
