/* What the generated kernels and their launchers use. Compile with -fmad=false: a model's own
   product is rounded before anything is added to it, and sums of products say fmaf. */
#ifndef NK_KERNELS_CUH
#define NK_KERNELS_CUH

#include "nk_runtime.h"

#define NK_INLINE static __host__ __device__ __forceinline__
#define NK_DEVICE static __device__ __forceinline__
#define NK_WRAPS(bits, x) ((uint##bits##_t)(x))
#include "nk_math.h"
#include "nk_ptx.cuh"
#define nk_load_float16 nk_widen_half
#define nk_store_float16 nk_round_to_half

template <typename To, typename From> NK_DEVICE To nk_as(const From &from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* N neighbouring elements, aligned so that they move together. */
template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) nk_run_of {
    T at[N];
};
template <int N, typename T> NK_DEVICE nk_run_of<T, N> nk_blank(T *) { return {}; }
template <int N, typename T> NK_DEVICE nk_run_of<T, N> nk_read(const T *first) {
    return *(const nk_run_of<T, N> *)first;
}
template <int N, typename T> NK_DEVICE void nk_write(T *first, const nk_run_of<T, N> &run) {
    *(nk_run_of<T, N> *)first = run;
}

/* The whole grid starts to bring weights into the L2 cache. */
NK_DEVICE void nk_prefetch(const void *weights, int bytes) {
    const unsigned LINE = 128, lines = (bytes + LINE - 1) / LINE, block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (unsigned i = block * blockDim.x + threadIdx.x; i < lines; i += gridDim.x * gridDim.y * blockDim.x)
        nk_prefetch_line((const char *)weights + i * LINE);
}

/* Combines the values of LANES threads that lie STRIDE apart, for each of them. All THREADS threads
   of the block must call it. */
template <int THREADS, int LANES, int STRIDE, typename T, typename Combine>
NK_DEVICE T nk_merge(T value, Combine combine) {
    constexpr int SPAN = LANES * STRIDE, APART = STRIDE > 32 ? STRIDE : 32;
#pragma unroll
    for (int offset = STRIDE; offset < SPAN && offset < 32; offset *= 2)
        value = combine(value, (T)__shfl_xor_sync(~0u, +value, offset));
    if constexpr (SPAN > APART) {
        __shared__ T parts[THREADS];
        parts[threadIdx.x] = value;
        __syncthreads();
        const T *mine = parts + threadIdx.x / SPAN * SPAN + threadIdx.x % APART;
        value = mine[0];
#pragma unroll
        for (int offset = APART; offset < SPAN; offset += APART) value = combine(value, mine[offset]);
        __syncthreads();
    }
    return value;
}

/* A row that LANES threads share. Each holds its first KEPT values, and computes the rest anew. */
template <int THREADS, int LANES, int KEPT, typename Load> struct nk_row {
    Load load;
    int count;
    float kept[KEPT];

    __device__ __forceinline__ nk_row(Load load, int count) : load(load), count(count) {
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            const int at = i * LANES + threadIdx.x % LANES;
            kept[i] = at < count ? load(at) : 0;
        }
    }

    template <typename Visit> __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            const int at = i * LANES + threadIdx.x % LANES;
            if (at < count) visit(at, kept[i]);
        }
        for (int at = KEPT * LANES + threadIdx.x % LANES; at < count; at += LANES) visit(at, load(at));
    }

    template <typename T, typename Term> __device__ __forceinline__ T sum(Term term) const {
        T total = 0;
        each([&](int, float x) { total += term(x); });
        return nk_merge<THREADS, LANES, 1>(total, [](T a, T b) { return a + b; });
    }

    template <typename Finish> __device__ __forceinline__ void softmax(Finish finish) const {
        float most = -INFINITY;
        each([&](int, float x) { most = fmaxf(most, x); });
        most = nk_merge<THREADS, LANES, 1>(most, [](float a, float b) { return fmaxf(a, b); });
        const float scale = 1 / sum<float>([=](float x) { return expf(x - most); });
        each([&](int at, float x) { finish(at, expf(x - most) * scale); });
    }

    /* The sums are doubles, which keep a constant row's mean exact and hold any float's square.
       The mean comes off in two parts, which keeps the digits of a row with a large offset. */
    template <typename Finish>
    __device__ __forceinline__ void normalize(float epsilon, Finish finish) const {
        const double mean = sum<double>([](double x) { return x; }) / count;
        const double variance = sum<double>([=](double x) { return (x - mean) * (x - mean); }) / count;
        const float high = mean, low = mean - high, deviation = sqrt(variance + epsilon);
        each([&](int at, float x) { finish(at, (x - high - low) / deviation); });
    }
};

/* How many of a row's `count` elements come before number `own`, or some number from `enough` up.
   NaN is the greatest, and the lower position wins a tie. */
template <bool LARGEST_FIRST, typename Load>
NK_DEVICE int nk_rank(Load load, int own, int count, int enough) {
    const auto mine = load(own);
    int rank = 0;
    for (int first = 0; first < count && rank < enough; first += 16) {
#pragma unroll
        for (int at = first; at < first + 16; at++) {
            const auto other = load(min(at, count - 1));
            const bool above = (other > mine) | ((other != other) & (mine == mine));
            const bool below = (other < mine) | ((other == other) & (mine != mine));
            rank += (at < count) & (above == below ? at < own : above == LARGEST_FIRST);
        }
    }
    return rank;
}

#include "nk_product.cuh"

/* Into how many shares to cut the depth of `tiles` tiles, so that no processor idles. */
static inline int nk_splits(const nk_queue *queue, int64_t tiles, int most) {
    const int64_t blocks = nk_dim_min(2 * queue->processors, NK_MAX_SHARES);
    return (int)nk_dim_max(1, nk_dim_min(most, blocks / nk_dim_max(tiles, 1)));
}

#endif
