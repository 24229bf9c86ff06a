/* Matrix products, and convolutions as products whose left operand is found on the way.

   A block computes one tile. Both operands pass through a ring of stages in shared memory, depth
   first, in chunks of 16 bytes. Counted in bytes, every element type has the same layout there and
   in the tensor cores' registers, so one loop serves them all. */
#ifndef NK_PRODUCT_CUH
#define NK_PRODUCT_CUH

/* The kinds of arithmetic. `dot` multiplies one word of each operand without the tensor cores. */

struct nk_f32 {
    typedef float Element;
    typedef float Sum;
    static const bool TENSOR = false;
    NK_DEVICE float dot(uint32_t a, uint32_t b, float sum) {
        return fmaf(__uint_as_float(a), __uint_as_float(b), sum);
    }
    NK_DEVICE uint32_t rounded(uint32_t word) { return word; }
};

struct nk_tf32 : nk_f32 {
    static const bool TENSOR = true;
    NK_DEVICE uint32_t rounded(uint32_t word) { return nk_round_to_tf32(word); }
    template <typename... T> NK_DEVICE void mma(T &...x) { nk_mma_tf32(x...); }
};

struct nk_f16 : nk_f32 {
    typedef uint16_t Element;
    static const bool TENSOR = true;
    NK_DEVICE float dot(uint32_t a, uint32_t b, float sum) {
        sum = fmaf(nk_widen_half((uint16_t)a), nk_widen_half((uint16_t)b), sum);
        return fmaf(nk_widen_half((uint16_t)(a >> 16)), nk_widen_half((uint16_t)(b >> 16)), sum);
    }
    template <typename... T> NK_DEVICE void mma(T &...x) { nk_mma_f16(x...); }
};

struct nk_s8 : nk_f32 {
    typedef uint8_t Element;
    typedef int32_t Sum;
    static const bool TENSOR = true;
    NK_DEVICE int32_t dot(uint32_t a, uint32_t b, int32_t sum) { return nk_dot_s8(a, b, sum); }
    template <typename... T> NK_DEVICE void mma(T &...x) { nk_mma_s8(x...); }
};

struct nk_u8 : nk_s8 {
    NK_DEVICE int32_t dot(uint32_t a, uint32_t b, int32_t sum) { return nk_dot_u8(a, b, sum); }
    template <typename... T> NK_DEVICE void mma(T &...x) { nk_mma_u8(x...); }
};

/* An operand is a function of a line (a row of the left one, a column of the right) and a depth.
   It gives an aligned chunk to copy or, where memory has no such chunks, one element. */
struct nk_chunk {
    const void *source;
    bool inside;
};

template <typename Math, int ROWS, int COLUMNS, int WARP_ROWS, int WARP_COLUMNS, int CHUNKS,
          int STAGES>
struct nk_product {
    typedef typename Math::Element Element;
    typedef typename Math::Sum Sum;
    static const int THREADS = 32 * (ROWS / WARP_ROWS) * (COLUMNS / WARP_COLUMNS);
    static const int IN_CHUNK = 16 / sizeof(Element), DEPTH = CHUNKS * IN_CHUNK;
    static const int DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;
    /* Columns are shuffled on their way in, so that a thread ends with runs of this many. */
    static const int RUN = ACROSS < 4 ? 2 * ACROSS : 8;
    typedef Sum Sums[DOWN][ACROSS][4];

    /* Where a chunk lies in a stage. The same chunk of eight lines covers all the banks. */
    NK_DEVICE int slot(int line, int chunk) {
        return line * CHUNKS + (chunk ^ (line / (8 / CHUNKS) % CHUNKS));
    }

    NK_DEVICE int column_of(int line) {
        return line / (4 * RUN) * (4 * RUN) + line % 8 / 2 * RUN + line % (4 * RUN) / 8 * 2 + line % 2;
    }

    /* Lines from `end` on repeat the last. */
    template <int LINES, bool SHUFFLED, typename Operand>
    NK_DEVICE void fetch(uint4 *stage, Operand operand, int first, int end, int depth) {
        constexpr bool copied = sizeof(operand(0, 0)) == sizeof(nk_chunk);
#pragma unroll
        for (int turn = 0; turn * THREADS < LINES * CHUNKS; turn++) {
            const unsigned i = turn * THREADS + threadIdx.x % THREADS;
            if (LINES * CHUNKS % THREADS != 0 && i >= LINES * CHUNKS) break;
            const int line = copied ? i / CHUNKS : i % LINES, chunk = copied ? i % CHUNKS : i / LINES;
            const int at = min(first + (SHUFFLED ? column_of(line) : line), end - 1);
            const int k = depth + chunk * IN_CHUNK;
            __builtin_assume(at >= 0 && k >= 0);
            if constexpr (copied) {
                const nk_chunk found = operand(at, k);
                nk_copy_start(stage + slot(line, chunk), found.source, found.inside);
            } else {
                nk_run_of<Element, IN_CHUNK> elements;
#pragma unroll
                for (int j = 0; j < IN_CHUNK; j++) elements.at[j] = operand(at, k + j);
                stage[slot(line, chunk)] = nk_as<uint4>(elements);
            }
        }
    }

    /* The part of a warp's sums that this thread holds, numbered as the tensor cores' lanes are.
       Shared memory gives 16 bytes a thread in half the time if all threads i and i ^ 1, or all i
       and i ^ 2, read the same. So without tensor cores, i ^ 1 has the columns of i, and i ^ 2 its
       rows. */
    NK_DEVICE int own_lane() {
        const int i = threadIdx.x % 32;
        if (Math::TENSOR && NK_TENSOR_CORES) return i;
        return (i & 24) | (i & 1) << 2 | (i & 6) >> 1;
    }

    /* `a` and `b` are this warp's lines of a stage. */
    NK_DEVICE void multiply(Sums &sums, const uint4 *a, const uint4 *b, int lane) {
        if constexpr (Math::TENSOR && NK_TENSOR_CORES) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
                uint32_t left[DOWN][4], right[ACROSS / 2][4];
#pragma unroll
                for (int i = 0; i < DOWN; i++)
                    load(left[i], a + 16 * CHUNKS * i + slot(lane % 16, chunk + lane / 16));
#pragma unroll
                for (int j = 0; j < ACROSS / 2; j++)
                    load(right[j],
                         b + 16 * CHUNKS * j + slot(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
                for (int n = 0; n < DOWN * ACROSS; n++) {
                    const int i = n / ACROSS, j = n % ACROSS;
                    Math::mma(sums[i][j], left[i], right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
                }
            }
        } else {
#pragma unroll 2
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                uint4 left[2 * DOWN];
#pragma unroll
                for (int i = 0; i < 2 * DOWN; i++) left[i] = a[8 * CHUNKS * i + slot(lane / 4, chunk)];
#pragma unroll
                for (int j = 0; j < 2 * ACROSS; j++) {
                    const uint4 y = b[8 * CHUNKS * (j / 2) + slot(lane % 4 * 2 + j % 2, chunk)];
#pragma unroll
                    for (int i = 0; i < 2 * DOWN; i++) {
                        Sum &sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                        sum = Math::dot(left[i].y, y.y, Math::dot(left[i].x, y.x, sum));
                        sum = Math::dot(left[i].w, y.w, Math::dot(left[i].z, y.z, sum));
                    }
                }
            }
        }
    }

    NK_DEVICE void load(uint32_t (&words)[4], const uint4 *row) {
        nk_load_matrices(words, row);
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = Math::rounded(words[i]);
    }

    /* Blocks that share a tile's depth leave their sums in `shares`. The last to arrive adds them
       up, always in the same order, and alone returns true. It leaves the counter at 0 again. */
    NK_DEVICE bool gather(Sums &sums, uint4 *shares, unsigned *counter) {
        const int QUADS = DOWN * ACROSS;
        shares += blockIdx.x * gridDim.y * QUADS * THREADS + threadIdx.x;
#pragma unroll
        for (int n = 0; n < QUADS; n++)
            __stcg(shares + (blockIdx.y * QUADS + n) * THREADS, nk_as<uint4>(sums[n / ACROSS][n % ACROSS]));
        __threadfence();
        __syncthreads();
        const bool last = threadIdx.x == 0 && atomicInc(counter, gridDim.y - 1) == gridDim.y - 1;
        if (!__syncthreads_or(last)) return false;
        __threadfence();
        clear(sums);
#pragma unroll 4
        for (unsigned split = 0; split < gridDim.y; split++) {
#pragma unroll
            for (int n = 0; n < QUADS; n++) {
                const auto share = nk_as<nk_run_of<Sum, 4>>(__ldcg(shares + (split * QUADS + n) * THREADS));
#pragma unroll
                for (int i = 0; i < 4; i++) sums[n / ACROSS][n % ACROSS][i] += share.at[i];
            }
        }
        return true;
    }

    NK_DEVICE void clear(Sums &sums) {
#pragma unroll
        for (int n = 0; n < 4 * DOWN * ACROSS; n++) sums[n / 4 / ACROSS][n / 4 % ACROSS][n % 4] = 0;
    }

    /* Computes tile number `tile` of a rows x columns result, and calls finish(row, group, sums)
       for each group of WIDTH columns. With SPLIT, blockIdx.y picks a share of the depth.
       The loop over the depth is unrolled UNROLL times. */
    template <int WIDTH, bool SPLIT, int UNROLL, typename Left, typename Right, typename Finish>
    NK_DEVICE void run(unsigned tile, int rows, int columns, int depth, Left left, Right right,
                       Finish finish, uint4 *shares, unsigned *counters) {
        const unsigned tiles_across = (columns + COLUMNS - 1) / COLUMNS;
        const int top = tile / tiles_across * ROWS, side = tile % tiles_across * COLUMNS;
        const int warp = threadIdx.x % THREADS / 32, lane = own_lane();
        const int warp_top = warp / (COLUMNS / WARP_COLUMNS) * WARP_ROWS;
        const int warp_side = warp % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
        const unsigned steps = (depth + DEPTH - 1) / DEPTH;
        const int first = SPLIT ? steps * blockIdx.y / gridDim.y : 0;
        const int count = SPLIT ? steps * (blockIdx.y + 1) / gridDim.y - first : steps;
        const auto stage = [](unsigned step) {
            return nk_shared_memory() + step % STAGES * ((ROWS + COLUMNS) * CHUNKS);
        };

        Sums sums;
        clear(sums);
#pragma unroll UNROLL
        for (int ahead = 0; ahead < count + STAGES - 1; ahead++) {
            const int step = ahead - (STAGES - 1);
            if (step >= 0) {
                nk_copy_wait<STAGES - 2>();
                __syncthreads(); /* `step` has arrived, and nobody still reads the one before it */
            }
            if (ahead < count) {
                const int k = (first + ahead) * DEPTH;
                fetch<ROWS, false>(stage(ahead), left, top, rows, k);
                fetch<COLUMNS, true>(stage(ahead) + ROWS * CHUNKS, right, side, columns, k);
            }
            nk_copy_commit();
            if (step >= 0)
                multiply(sums, stage(step) + warp_top * CHUNKS,
                         stage(step) + (ROWS + warp_side) * CHUNKS, lane);
        }
        if constexpr (SPLIT)
            if (gridDim.y > 1 && !gather(sums, shares, counters + blockIdx.x)) return;

        /* A spare row stores the last row's results once more. With no branch between the rows,
           all that `finish` loads for them can be on its way at once. */
#pragma unroll
        for (int n = 0; n < 2 * ACROSS; n += WIDTH) {
            const int column = side + warp_side + (n / RUN * 4 + lane % 4) * RUN + n % RUN;
            if (column >= columns) break;
#pragma unroll
            for (int i = 0; i < 2 * DOWN; i++) {
                const int row = min(top + warp_top + 8 * i + lane / 4, rows - 1);
                Sum mine[WIDTH];
#pragma unroll
                for (int j = 0; j < WIDTH; j++)
                    mine[j] = sums[i / 2][(n + j) / 2][i % 2 * 2 + (n + j) % 2];
                __builtin_assume(row >= 0 && column >= 0);
                finish(row, column / WIDTH, mine);
            }
        }
    }
};

#endif
