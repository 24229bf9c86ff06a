/* AVX2 with AVX-VNNI. */
#include "avx2.h"
#define NK_VNNI "%{vex%} "
#include "vnni.h"
