/* What a kernel sees: threads, barriers, and the instructions of nk_ptx.cuh as the PTX ISA defines
   them. Whatever a GPU would leave undefined stops the launch. */
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __builtin_assume(condition) emulated_require(condition, "a false assumption")

struct alignas(16) uint4 { unsigned x, y, z, w; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

/* What each lane of a warp has offered to the others. */
struct Offer { uint64_t words[6]; };

void emulated_stop(const char *reason);
int __syncthreads_or(int);
const Offer *emulated_exchange(Offer mine);
bool nk_await_previous();
void nk_prefetch_line(const void *address);
uint4 *nk_shared_memory();
void nk_copy_start(uint4 *slot, const void *source, bool inside);
void nk_copy_commit();
void emulated_copy_wait(size_t pending);
void nk_load_matrices(uint32_t (&words)[4], const uint4 *row);
void nk_mma_tf32(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void nk_mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void nk_mma_s8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void nk_mma_u8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
int32_t nk_dot_s8(uint32_t a, uint32_t b, int32_t sum);
int32_t nk_dot_u8(uint32_t a, uint32_t b, int32_t sum);
uint32_t nk_round_to_tf32(uint32_t bits);
float nk_widen_half(uint16_t stored);
uint16_t nk_round_to_half(float x);

#define NK_PTX_CUH
#ifndef NK_TENSOR_CORES
#define NK_TENSOR_CORES true
#endif

static inline void emulated_require(bool holds, const char *otherwise) {
    if (!holds) emulated_stop(otherwise);
}
template <int PENDING> static void nk_copy_wait() { emulated_copy_wait(PENDING); }
static inline void __syncthreads() { __syncthreads_or(0); }
static inline void __threadfence() {}
static inline int min(int a, int b) { return a < b ? a : b; }
static inline uint4 __ldcg(const uint4 *address) { return *address; }
static inline void __stcg(uint4 *address, uint4 value) { *address = value; }

static inline float __uint_as_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline unsigned atomicInc(unsigned *counter, unsigned most) {
    const unsigned old = *counter;
    *counter = old >= most ? 0 : old + 1;
    return old;
}

template <typename T> static T __shfl_xor_sync(unsigned, T value, int offset) {
    Offer mine;
    memcpy(&mine, &value, sizeof value);
    memcpy(&value, emulated_exchange(mine) + (threadIdx.x % 32 ^ offset), sizeof value);
    return value;
}
