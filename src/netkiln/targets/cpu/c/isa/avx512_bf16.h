/* AVX-512 as of Ice Lake, with BF16. */
#include "avx512_icl.h"

#define nk_dot_bf16 nk_vdpbf16ps
NK_ACCUMULATING(nk_vdpbf16ps, nk_floats, "vdpbf16ps")
