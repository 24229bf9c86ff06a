/* The machine instructions that kernels name. Each has a meaning on every GPU from sm_75 on,
   except those of the tensor cores, which exist where NK_TENSOR_CORES says so. */
#ifndef NK_PTX_CUH
#define NK_PTX_CUH

#if defined(NK_TENSOR_CORES)
#elif __CUDA_ARCH__ >= 800
#define NK_TENSOR_CORES true
#else
#define NK_TENSOR_CORES false
#endif

/* From sm_90 on, a graph starts each kernel while the one before it still runs (programmatic
   dependent launch). This waits for that one's results, and lets the next start in turn.

   It is always true, but the compiler cannot tell. Otherwise it would move loads through
   __restrict__ pointers ahead of the wait. */
NK_DEVICE bool nk_await_previous() {
    unsigned one = 1;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, %%nctaid.z;"
                 : "=r"(one)::"memory");
#endif
    return one == 1;
}

NK_DEVICE void nk_prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

NK_DEVICE uint4 *nk_shared_memory() {
    extern __shared__ uint4 nk_shared[];
    return nk_shared;
}

/* Starts to copy 16 bytes to shared memory or, unless `inside`, to zero them without reading. */
NK_DEVICE void nk_copy_start(uint4 *slot, const void *source, bool inside) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     (unsigned)__cvta_generic_to_shared(slot)),
                 "l"(source), "r"(inside ? 16 : 0));
#else
    *slot = inside ? *(const uint4 *)source : make_uint4(0, 0, 0, 0);
#endif
}

/* Makes a group of the copies that this thread has started since the last group. */
NK_DEVICE void nk_copy_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/* Waits for all of this thread's groups but the last PENDING. */
template <int PENDING> NK_DEVICE void nk_copy_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/* Lane 8i + r names row r of matrix i. Lane 4r + w gets word w of row r of each matrix. */
NK_DEVICE void nk_load_matrices(uint32_t (&words)[4], const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row)));
}

/* A warp adds a 16 x 8 product over 32 bytes of depth. Lane 4g + t holds word t of rows g and
   g + 8 in a[0] and a[1], and their word t + 4 in a[2] and a[3]; words t and t + 4 of column g in
   b0 and b1; and the sums of rows g and g + 8 at columns 2t and 2t + 1. */
#define NK_MMA(name, Sum, kind, shape, types)                                                      \
    NK_DEVICE void name(Sum(&sums)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) {          \
        asm volatile("mma.sync.aligned." shape ".row.col." types                                   \
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
                     : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                  \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));              \
    }
NK_MMA(nk_mma_tf32, float, "+f", "m16n8k8", "f32.tf32.tf32.f32")
NK_MMA(nk_mma_f16, float, "+f", "m16n8k16", "f32.f16.f16.f32")
NK_MMA(nk_mma_s8, int32_t, "+r", "m16n8k32", "s32.s8.s8.s32")
NK_MMA(nk_mma_u8, int32_t, "+r", "m16n8k32", "s32.u8.s8.s32")

/* Four products of bytes, added to `sum`. The bytes of `b` are signed. */
#define NK_DOT(name, type)                                                                         \
    NK_DEVICE int32_t name(uint32_t a, uint32_t b, int32_t sum) {                                  \
        asm("dp4a." type ".s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));                     \
        return sum;                                                                                \
    }
NK_DOT(nk_dot_s8, "s32")
NK_DOT(nk_dot_u8, "u32")

NK_DEVICE uint32_t nk_round_to_tf32(uint32_t bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

NK_DEVICE float nk_widen_half(uint16_t stored) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(stored));
    return x;
}

NK_DEVICE uint16_t nk_round_to_half(float x) {
    uint16_t stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(x));
    return stored;
}

#endif
