// Matrix products on tensor cores.
//
// Every output is one chain of `mma` over the slices in order, whatever the tile. No sum is split between warps or
// blocks, so a token's result does not depend on the batch that it is in.
#pragma once
#include "activation.cuh"
#include "groups.cuh"
#include "weights.cuh"

enum Epilogue : u32 { WRITE, ADD, ACTIVATE };

template <typename Format> struct Product {
    Matrix<Format> matrix;
    Operand input;
    // It may be null.
    const float *bias;
    // What each sum starts from, with a number for each token and each row of the matrix. If it is null they start
    // from zero, as they always do in a grouped product.
    const float *initial_sums;
    // For WRITE and ADD.
    float *output;
    // For ACTIVATE.
    Operand activated;
    u32 output_stride;
    u32 tokens;
    Epilogue epilogue;
    Activation activation;
    // Multiplies an activated result, and the sum of any other. It keeps activations within the range of f16.
    float scale;
    u32 initial_sums_stride;

    INLINE u32 outputs() const { return matrix.is_gated ? matrix.rows / 2 : matrix.rows; }
    INLINE float bias_of(u32 row) const { return bias ? bias[row] : 0.0f; }
    INLINE const float *initial_sums_of(u32 token) const { return initial_sums + u64(token) * initial_sums_stride; }

    // The partner and its bias count only if the matrix is gated.
    INLINE void finish(u32 token, u32 column, float sum, float bias, float partner, float partner_bias) const {
        if (epilogue == ACTIVATE) {
            const float factor = matrix.is_gated ? __fmul_rn(activation.gated_input(partner + partner_bias), scale) : scale;
            activated.write(token, column, __fmul_rn(activation(sum + bias), factor));
        } else if (epilogue == WRITE) {
            output[u64(token) * output_stride + column] = fmaf(sum, scale, bias);
        } else {
            // No other thread adds to this number. The atomic only saves waiting for it to be read.
            atomicAdd(&output[u64(token) * output_stride + column], fmaf(sum, scale, bias));
        }
    }
};

// A product in which each group of choices has the matrix of its own expert. The output has a row for each choice.
template <typename Format> struct GroupedProduct {
    // That of the first expert. The other experts' matrices and biases follow at equal distances.
    Product<Format> first;
    const ExpertGroup *groups;
    const u32 *sorted_choices;
    u64 matrix_stride_bytes;
    u32 bias_stride;
    // How many consecutive choices share a row of the input.
    u32 choices_per_input;

    INLINE Product<Format> of_expert(u32 expert) const {
        Product<Format> product = first;
        product.matrix.bytes += expert * matrix_stride_bytes;
        if (product.bias) product.bias += u64(expert) * bias_stride;
        return product;
    }
};

// The tokens of a block of an ordinary product.
struct ConsecutiveTokens {
    u32 first, len;

    INLINE u32 output_row(u32 token) const { return first + token; }
};

// The tokens of a block of a grouped product.
struct GatheredTokens {
    const u32 *choices;
    u32 len, choices_per_input;

    INLINE u32 input_row(u32 token) const { return choices[token] / choices_per_input; }
    INLINE u32 output_row(u32 token) const { return choices[token]; }
};

template <DType DTYPE> INLINE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (DTYPE == BF16) {
        mma_bf16(sums, a, b0, b1);
    } else if constexpr (DTYPE == F16) {
        mma_f16(sums, a, b0, b1);
    } else {
        // tf32 has only the precision of f16. Three products of high and low parts come close to that of f32.
        const auto high = [](u32 x) { return x & 0xffffe000u; };
        const auto low = [&](u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))); };
        const u32 a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
        const u32 a_low[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
        mma_tf32(sums, a_low, high(b0), high(b1));
        mma_tf32(sums, a_high, low(b0), low(b1));
        mma_tf32(sums, a_high, high(b0), high(b1));
    }
}

// Copies a block's panels to shared memory, a stage at a time. A thread keeps to one panel, so it needs one pointer.
template <u32 THREADS, u32 PANELS, u32 RUN_BYTES> struct PanelCopier {
    static constexpr u32 PANEL_THREADS = THREADS / PANELS, STRIDE = 16 * PANEL_THREADS;
    static_assert(THREADS % PANELS == 0 && RUN_BYTES % 16 == 0);
    const u8 *source;
    u32 target;
    int left_bytes;

    // Whatever lies beyond the last panel, or beyond the end of a panel, is copied as zeros.
    INLINE PanelCopier(const u8 *bytes, u32 first_panel, u32 panels, u32 panel_bytes) {
        const u32 panel = threadIdx.x / PANEL_THREADS, offset = threadIdx.x % PANEL_THREADS * 16;
        source = bytes + u64(first_panel + panel) * panel_bytes + offset;
        target = panel * RUN_BYTES + offset;
        left_bytes = first_panel + panel < panels ? panel_bytes - offset : 0;
    }

    INLINE void copy_next(u32 stage) {
        UNROLL for (u32 at = 0; at < RUN_BYTES; at += STRIDE) {
            if (at + STRIDE <= RUN_BYTES || at + threadIdx.x % PANEL_THREADS * 16 < RUN_BYTES) {
                copy_async(stage + target + at, source + at, int(at) < left_bytes);
            }
        }
        source += RUN_BYTES, left_bytes -= RUN_BYTES;
    }
};

// A block has ROW_WARPS x TOKEN_WARPS warps, and a warp multiplies ROW_PANELS x TOKEN_PANELS panels. Shared memory is
// a ring of STAGES stages, each with SLICES slices of all the block's panels. The host's `tile.rs` works out the same sizes.
template <typename Format, u32 ROW_WARPS, u32 TOKEN_WARPS, u32 ROW_PANELS, u32 TOKEN_PANELS, u32 SLICES, u32 STAGES>
struct Tile {
    static constexpr u32 THREADS = ROW_WARPS * TOKEN_WARPS * WARP;
    static constexpr u32 ROWS = ROW_WARPS * ROW_PANELS * PANEL_ROWS, TOKENS = TOKEN_WARPS * TOKEN_PANELS * PANEL_TOKENS;
    static constexpr u32 WEIGHT_RUN = SLICES * Format::PATCH_BYTES, INPUT_RUN = SLICES * OPERAND_PATCH_BYTES;
    static constexpr u32 INPUTS_AT = ROWS / PANEL_ROWS * WEIGHT_RUN;
    static constexpr u32 STAGE_BYTES = INPUTS_AT + TOKENS / PANEL_TOKENS * INPUT_RUN;
    // The padding spreads a warp's sums over all the banks.
    static constexpr u32 SUMS_STRIDE = ROWS + 4;
    static_assert(THREADS % ROWS == 0 && SLICES % 2 == 0);

    using Sums = float[ROW_PANELS][TOKEN_PANELS][4];

    static INLINE u32 row_warp() { return threadIdx.x / WARP % ROW_WARPS; }
    static INLINE u32 token_warp() { return threadIdx.x / WARP / ROW_WARPS; }

    using InputCopier = PanelCopier<THREADS, TOKENS / PANEL_TOKENS, INPUT_RUN>;

    static INLINE void run(const Product<Format> &p) {
        // Blocks that run together take the same weights, which then come from memory once.
        const u32 token_blocks = div_ceil(p.tokens, TOKENS), first_token = blockIdx.x % token_blocks * TOKENS;
        run(p, blockIdx.x / token_blocks * ROWS, ConsecutiveTokens{first_token, min(TOKENS, p.tokens - first_token)});
    }

    // An expert's groups are neighbours, so here too the blocks that take the same weights run together.
    static INLINE void run(const GroupedProduct<Format> &g) {
        const ExpertGroup group = g.groups[blockIdx.x];
        if (group.len == 0) return;
        const GatheredTokens tokens = {g.sorted_choices + group.first, group.len, g.choices_per_input};
        run(g.of_expert(group.expert), blockIdx.y * ROWS, tokens);
    }

    template <typename Tokens> static INLINE void run(const Product<Format> &p, u32 first_row, Tokens tokens) {
        extern __shared__ __align__(16) u8 shared[];
        Sums sums = {};
        start_sums(p, first_row, tokens, sums);
        accumulate(p, first_row, input_copier(p, tokens), shared, sums);
        wait_for_copies<0>();
        __syncthreads();
        finish(p, first_row, tokens, reinterpret_cast<float *>(shared), sums);
    }

    // Rows and tokens beyond the edge start from the last that exists, and their sums are never stored.
    static INLINE void start_sums(const Product<Format> &p, u32 first_row, ConsecutiveTokens tokens, Sums &sums) {
        if (!p.initial_sums) return;
        const u32 lane = threadIdx.x % WARP, gated = p.matrix.is_gated;
        UNROLL for (u32 i = 0; i < TOKEN_PANELS * 2; i++) {
            const u32 token = (token_warp() * TOKEN_PANELS + i / 2) * PANEL_TOKENS + lane % 4 * 2 + i % 2;
            const float *of_token = p.initial_sums_of(tokens.first + min(token, tokens.len - 1));
            UNROLL for (u32 j = 0; j < ROW_PANELS * 2; j++) {
                const u32 panel_row = first_row + (row_warp() * ROW_PANELS + j / 2) * PANEL_ROWS, half = j % 2;
                const u32 output = (gated ? panel_row / 2 : panel_row + half * 8) + lane / 4;
                sums[j / 2][i / 2][half * 2 + i % 2] = of_token[min(output, p.outputs() - 1) + gated * half * p.outputs()];
            }
        }
    }

    static INLINE void start_sums(const Product<Format> &, u32, GatheredTokens, Sums &) {}

    static INLINE InputCopier input_copier(const Product<Format> &p, ConsecutiveTokens tokens) {
        InputCopier copier(p.input.bytes, tokens.first / PANEL_TOKENS, div_ceil(p.tokens, PANEL_TOKENS),
                           p.matrix.slices() * OPERAND_PATCH_BYTES);
        // In a tile of one token panel, a thread always copies the token lane / 4. If the batch has no such token,
        // the thread writes zeros and reads nothing.
        if (TOKENS == PANEL_TOKENS && threadIdx.x % WARP / 4 >= tokens.len) copier.left_bytes = 0;
        return copier;
    }

    // Where whole warps copy each panel, a thread keeps to one token. So it can take that token from any row of the
    // input, and gathering the rows costs nothing.
    static INLINE InputCopier input_copier(const Product<Format> &p, GatheredTokens tokens) {
        static_assert(InputCopier::PANEL_THREADS % WARP == 0);
        InputCopier copier(p.input.bytes, 0, TOKENS / PANEL_TOKENS, p.matrix.slices() * OPERAND_PATCH_BYTES);
        const u32 within = threadIdx.x % InputCopier::PANEL_THREADS;
        const u32 token = threadIdx.x / InputCopier::PANEL_THREADS * PANEL_TOKENS + within % WARP / 4;
        if (token >= tokens.len) copier.left_bytes = 0;
        copier.source = p.input.address(tokens.input_row(min(token, tokens.len - 1)), 0) +
                        (within / WARP * OPERAND_PATCH_BYTES + within % 4 * 16);
        return copier;
    }

    static INLINE void accumulate(const Product<Format> &p, u32 first_row, InputCopier inputs, u8 *shared, Sums &sums) {
        const u32 slices = p.matrix.slices(), lane = threadIdx.x % WARP;
        PanelCopier<THREADS, ROWS / PANEL_ROWS, WEIGHT_RUN> weights(p.matrix.bytes, first_row / PANEL_ROWS,
                                                                    p.matrix.panels, slices * Format::PATCH_BYTES);
        const auto refill = [&](u32 stage) {
            weights.copy_next(shared_address(shared) + stage);
            inputs.copy_next(shared_address(shared) + stage + INPUTS_AT);
            commit_copies();
        };
        const u8 *own_weights = shared + row_warp() * ROW_PANELS * WEIGHT_RUN;
        const u8 *own_inputs = shared + INPUTS_AT + token_warp() * TOKEN_PANELS * INPUT_RUN + 16 * lane;

        // Fragments are read one panel ahead of their use, also across the barrier between two stages.
        typename Format::Raw next;
        Vector<u32, 4> tokens[2][TOKEN_PANELS];
        const auto read_ahead = [&](u32 stage, u32 slice, u32 panel) {
            next = Format::read(own_weights + stage + panel * WEIGHT_RUN + slice * Format::PATCH_BYTES, lane);
            if (panel > 0) return;
            UNROLL for (u32 i = 0; i < TOKEN_PANELS; i++) {
                tokens[slice % 2][i] = load<u32, 4>(own_inputs + stage + i * INPUT_RUN + slice * OPERAND_PATCH_BYTES);
            }
        };

        _Pragma("unroll 1") for (u32 stage = 0; stage < STAGES; stage++) refill(stage * STAGE_BYTES);
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        read_ahead(0, 0, 0);

        _Pragma("unroll 1") for (u32 done = 0, stage = 0; done < slices; done += SLICES) {
            const u32 next_stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            UNROLL for (u32 i = 0; i < SLICES * ROW_PANELS; i++) {
                const u32 slice = i / ROW_PANELS, panel = i % ROW_PANELS;
                const Fragments fragments = Format::widen(next, lane);
                if (i + 1 < SLICES * ROW_PANELS) {
                    read_ahead(stage, (i + 1) / ROW_PANELS, (i + 1) % ROW_PANELS);
                } else {
                    // After this barrier the next stage is whole, and no warp reads this one any more.
                    wait_for_copies<STAGES - 2>();
                    __syncthreads();
                    read_ahead(next_stage, 0, 0);
                }
                UNROLL for (u32 step = 0; step < 2; step++) {
                    UNROLL for (u32 j = 0; j < TOKEN_PANELS; j++) {
                        const u32(&words)[4] = tokens[slice % 2][j].at;
                        multiply<Format::DTYPE>(sums[panel][j], fragments.of_step[step], words[2 * step], words[2 * step + 1]);
                    }
                }
            }
            refill(stage);
            stage = next_stage;
        }
    }

    // The sums go by way of shared memory, so that neighbouring threads write neighbouring outputs.
    template <typename Tokens>
    static INLINE void finish(const Product<Format> &p, u32 first_row, Tokens tokens, float *shared, const Sums &sums) {
        const u32 lane = threadIdx.x % WARP;
        float *own = shared + (token_warp() * TOKEN_PANELS * PANEL_TOKENS + lane % 4 * 2) * SUMS_STRIDE +
                     row_warp() * ROW_PANELS * PANEL_ROWS + lane / 4;
        UNROLL for (u32 i = 0; i < ROW_PANELS * TOKEN_PANELS * 4; i++) {
            const u32 panel = i / 4 / TOKEN_PANELS, token_panel = i / 4 % TOKEN_PANELS;
            own[(token_panel * PANEL_TOKENS + i % 2) * SUMS_STRIDE + panel * PANEL_ROWS + i / 2 % 2 * 8] =
                sums[panel][token_panel][i % 4];
        }
        __syncthreads();

        const u32 gated = p.matrix.is_gated, width = ROWS >> gated, within = threadIdx.x & (width - 1);
        const u32 column = (first_row >> gated) + within;
        if (column >= p.outputs()) return;
        const float bias = p.bias_of(column), partner_bias = p.bias_of(gated * p.outputs() + column);
        const float *of_column = shared + within + gated * (within / 8 * 8);
        _Pragma("unroll 4") for (u32 token = (threadIdx.x << gated) / ROWS; token < tokens.len; token += THREADS / ROWS << gated) {
            const float *sum = of_column + token * SUMS_STRIDE;
            p.finish(tokens.output_row(token), column, sum[0], bias, sum[gated * 8], partner_bias);
        }
    }
};
