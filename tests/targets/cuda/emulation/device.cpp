/* Runs a grid: block after block, with a fibre for each thread.

   To expose missing barriers, one warp runs as far as it can before the next starts, warps and
   blocks take turns at going backwards, shared memory starts as NaN, and an asynchronous copy
   spoils its slot at once but fills it only when it is waited for. */
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <deque>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
struct Copy { uint4 *slot, value; };
struct Fibre {
    void *resume[5];
    bool started;
    State state;
    int exchanges;
    std::deque<std::vector<Copy>> groups;
};

const size_t STACK = 128 << 10, SHARED = 256 << 10;
Fibre fibres[1024];
Offer offers[2][1024];
void *scheduler[5];
const Work *work;
const char *problem;
int votes, verdict;
size_t awaited;
uint4 *shared;
size_t shared_bytes;

__attribute__((noipa)) void jump(void **to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pause(State state) {
    fibres[threadIdx.x].state = state;
    if (!__builtin_setjmp(fibres[threadIdx.x].resume)) jump(scheduler);
}

void live() {
    for (;;) (*work)(), pause(DONE);
}

__attribute__((noipa)) void enter(unsigned thread) {
    static char *stacks = (char *)mmap(0, 1024 * STACK, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (fibres[thread].started) jump(fibres[thread].resume);
    fibres[thread].started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK, 0, STACK - thread % 64 * 256};
    makecontext(&context, live, 0);
    setcontext(&context);
}

/* Runs a warp to its end or to the block's barrier, and says which. */
State run_warp(unsigned first) {
    for (;;) {
        for (unsigned lane = 0; lane < 32 && !problem; lane++) enter(first + lane);
        for (unsigned lane = 0; lane < 32 && !problem; lane++)
            if (fibres[first + lane].state != fibres[first].state) problem = "a warp diverged at a barrier";
        if (problem || fibres[first].state != AT_WARP) return fibres[first].state;
    }
}

void run_block(unsigned threads, bool backwards) {
    memset(shared, 0xff, shared_bytes);
    for (unsigned i = 0; i < threads; i++) fibres[i].exchanges = 0, fibres[i].groups.clear();
    for (State first = READY; first != DONE && !problem; verdict = votes, votes = 0)
        for (unsigned i = 0; i < threads && !problem; i += 32) {
            const State state = run_warp(backwards ? threads - 32 - i : i);
            if (i == 0) first = state;
            else if (state != first && !problem) problem = "only some warps reached a barrier";
        }
}

void require_shared(const uint4 *slot) {
    const bool inside = slot >= shared && (char *)(slot + 1) <= (char *)shared + shared_bytes;
    emulated_require(inside, "an access outside shared memory");
}

/* mma.sync.m16n8k*, for elements that are PER_WORD to a register. */
template <int PER_WORD, typename Sum, typename Left, typename Right>
void multiply(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Left left, Right right) {
    const Offer *warp = emulated_exchange({a[0], a[1], a[2], a[3], b0, b1});
    for (int i = 0; i < 4; i++) {
        const int lane = threadIdx.x % 32, row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 8 * PER_WORD; k++) {
            const int word = k / PER_WORD, shift = k % PER_WORD * (32 / PER_WORD);
            sums[i] += left(warp[row % 8 * 4 + word % 4].words[row / 8 + word / 4 * 2] >> shift) *
                       right(warp[column * 4 + word % 4].words[4 + word / 4] >> shift);
        }
    }
}

const auto as_tf32 = [](uint32_t bits) { return __uint_as_float(bits & ~0x1fffu); };
const auto as_half = [](uint16_t bits) { return nk_widen_half(bits); };
const auto as_signed = [](uint32_t bits) -> int { return (int8_t)bits; };
const auto as_unsigned = [](uint32_t bits) -> int { return (uint8_t)bits; };

} // namespace

/* Returns NULL, or what the kernel did wrong. */
const char *emulated_grid(const cudaLaunchConfig_t &config, const Work &kernel, bool overlaps) {
    static unsigned launches;
    static char *end = (char *)mmap(0, SHARED + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + SHARED;
    mprotect(end, 4096, PROT_NONE);
    shared_bytes = config.dynamicSmemBytes, shared = (uint4 *)(end - shared_bytes);
    work = &kernel, problem = nullptr, blockDim = config.blockDim, gridDim = config.gridDim, awaited = 0, launches++;
    const size_t blocks = (size_t)gridDim.x * gridDim.y;
    for (size_t i = 0; i < blocks && !problem; i++) {
        const size_t block = launches % 2 ? i : blocks - 1 - i;
        blockIdx = dim3(block % gridDim.x, block / gridDim.x, 0);
        run_block(config.blockDim.x, i % 2);
    }
    if (!problem && overlaps && awaited != blocks * blockDim.x) problem = "a thread did not await the kernel before";
    if (problem)
        for (Fibre &fibre : fibres) fibre.started = false;
    return problem;
}

void emulated_stop(const char *reason) { problem = reason, pause(DONE); }

int __syncthreads_or(int vote) {
    votes |= vote != 0;
    pause(AT_BLOCK);
    return verdict;
}

const Offer *emulated_exchange(Offer mine) {
    Offer *table = offers[fibres[threadIdx.x].exchanges++ % 2];
    table[threadIdx.x] = mine;
    pause(AT_WARP);
    return table + threadIdx.x / 32 * 32;
}

bool nk_await_previous() { return awaited++, true; }
void nk_prefetch_line(const void *address) { emulated_require(*(volatile const char *)address | 1, ""); }
uint4 *nk_shared_memory() { return shared; }

void nk_copy_start(uint4 *slot, const void *source, bool inside) {
    require_shared(slot);
    emulated_require(!inside || (uintptr_t)source % 16 == 0, "a misaligned copy");
    auto &groups = fibres[threadIdx.x].groups;
    if (groups.empty()) groups.emplace_back();
    groups.back().push_back({slot, inside ? *(const uint4 *)source : uint4{}});
    memset(slot, 0xff, sizeof *slot);
}

/* The last of a thread's groups is the one still open. */
void nk_copy_commit() {
    auto &groups = fibres[threadIdx.x].groups;
    groups.resize(groups.empty() ? 2 : groups.size() + 1);
}

void emulated_copy_wait(size_t pending) {
    for (auto &groups = fibres[threadIdx.x].groups; groups.size() > pending + 1; groups.pop_front())
        for (const Copy &copy : groups.front()) *copy.slot = copy.value;
}

void nk_load_matrices(uint32_t (&words)[4], const uint4 *row) {
    require_shared(row);
    const Offer *warp = emulated_exchange({row->x, row->y, row->z, row->w, (uintptr_t)row});
    for (int i = 0; i < 4; i++) {
        unsigned banks = 0;
        for (int r = 0; r < 8; r++) banks |= 1 << warp[8 * i + r].words[4] / 16 % 8;
        emulated_require(banks == 0xff, "a bank conflict");
        words[i] = warp[8 * i + threadIdx.x % 32 / 4].words[threadIdx.x % 4];
    }
}

#define MMA(name, Sum, per_word, left, right)                                                      \
    void name(Sum(&sums)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) {                    \
        multiply<per_word>(sums, a, b0, b1, left, right);                                          \
    }
MMA(nk_mma_tf32, float, 1, as_tf32, as_tf32)
MMA(nk_mma_f16, float, 2, as_half, as_half)
MMA(nk_mma_s8, int32_t, 4, as_signed, as_signed)
MMA(nk_mma_u8, int32_t, 4, as_unsigned, as_signed)

int32_t nk_dot_s8(uint32_t a, uint32_t b, int32_t sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += as_signed(a >> shift) * as_signed(b >> shift);
    return sum;
}

int32_t nk_dot_u8(uint32_t a, uint32_t b, int32_t sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += as_unsigned(a >> shift) * as_signed(b >> shift);
    return sum;
}

uint32_t nk_round_to_tf32(uint32_t bits) { return isnan(__uint_as_float(bits)) ? bits : (bits + 0x1000) & ~0x1fffu; }

float nk_widen_half(uint16_t stored) {
    _Float16 x;
    memcpy(&x, &stored, sizeof x);
    return x;
}

uint16_t nk_round_to_half(float x) {
    const _Float16 rounded = (_Float16)x;
    uint16_t stored;
    memcpy(&stored, &rounded, sizeof stored);
    return stored;
}
