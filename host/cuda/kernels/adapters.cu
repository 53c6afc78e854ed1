// The low-rank products of LoRA adapters. `shrink` multiplies each row by the A of its own adapter, and `expand`
// multiplies that by B. The base's product then starts its sums from the result.
//
// Adapters are held in f32. The order of a sum depends only on the adapter and the target, and never on the batch.
#include "batch.cuh"
#include "product.cuh"

constexpr u32 THREADS = 512, WARPS = THREADS / WARP;
// These are the sides of one `mma`. Ranks are padded with zeros to whole panels.
constexpr u32 SEGMENT_ROWS = 16, PANEL = 8;
// A warp of `shrink` takes this many columns at a time, and the rows of A are padded with zeros to a multiple of it.
constexpr u32 STEP_COLUMNS = 16;
// The panels of outputs that a warp of `expand` computes.
constexpr u32 WARP_PANELS = 4;

// What an adapter adds to one of the modules that are fused in a matrix.
struct Update {
    // A row of `rank` numbers for each output, with the adapter's scale in them.
    const float *b;
    u32 first_output;
    u32 outputs;
    // Where its rows of A are among those of all the target's updates.
    u32 first_rank;
    u32 rank;
};

// A target is the embedding, or a matrix of the base.
struct TargetUpdates {
    // The A of every update, one after another.
    const float *a;
    const Update *list;
    u32 len;
    u32 rank;
};

// Up to SEGMENT_ROWS consecutive rows with the same adapter.
struct Segment {
    // An entry for each target, up to the last that the adapter has updates for. Rows without an adapter have none.
    const TargetUpdates *table;
    u64 table_len;
    u32 first_row;
    // It is 0 in a segment that only pads the list.
    u32 rows;

    INLINE TargetUpdates updates(u32 target) const { return target < table_len ? table[target] : TargetUpdates{}; }
    // A short segment repeats its last row, and the results for the repeats are not stored.
    INLINE u32 row(u32 index) const { return first_row + min(index, rows - 1); }
};

// Every kernel here has a row of blocks for each segment.
struct LowRank {
    const Segment *segments;
    Operand input;
    // For the embedding, whose input is these rows' tokens.
    const Row *rows;
    // What `shrink` gives to `expand`.
    float *shrunk;
    // A row of `outputs` numbers for each row of the input. It is zero where the row's adapter has no update.
    float *output;
    u32 target;
    u32 columns;
    u32 outputs;
    u32 shrunk_stride;

    INLINE u32 padded_columns() const { return div_ceil(columns, STEP_COLUMNS) * STEP_COLUMNS; }
    INLINE float *shrunk_row(u32 row) const { return shrunk + u64(row) * shrunk_stride; }
    INLINE float *output_row(u32 row) const { return output + u64(row) * outputs; }
};

// Has one thread compute each number of a segment's shrunk rows, from the index of the row and a row of A.
template <typename Compute> INLINE void each_shrunk(const LowRank &p, Compute compute) {
    const Segment segment = p.segments[blockIdx.x];
    const TargetUpdates updates = segment.updates(p.target);
    _Pragma("unroll 1") for (u32 i = blockIdx.y * THREADS + threadIdx.x; i < segment.rows * updates.rank; i += gridDim.y * THREADS) {
        const u32 row = segment.first_row + i / updates.rank, rank = i % updates.rank;
        p.shrunk_row(row)[rank] = compute(row, updates.a + u64(rank) * p.padded_columns());
    }
}

// Four inputs, as the bits of f32.
template <DType DTYPE> INLINE Vector<u32, 4> load_inputs(Operand input, u32 row, u32 column) {
    input.dtype = DTYPE;
    if (DTYPE == F32) return load<u32, 4>(input.address(row, column));
    const Vector<u16, 4> narrow = load<u16, 4>(input.address(row, column));
    Vector<u32, 4> wide;
    UNROLL for (u32 i = 0; i < 4; i++) wide.at[i] = __float_as_uint(read_number(DTYPE, &narrow.at[i]));
    return wide;
}

// A warp's share of the products of a segment's rows with the panel of A that starts at `a`.
template <DType DTYPE> INLINE void shrink_share(const LowRank &p, Segment segment, const float *a, float (&sums)[4]) {
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, columns = p.padded_columns();
    _Pragma("unroll 4") for (u32 first = threadIdx.x / WARP * STEP_COLUMNS; first < columns; first += WARPS * STEP_COLUMNS) {
        const auto upper = load_inputs<DTYPE>(p.input, segment.row(g), first + 4 * t);
        const auto lower = load_inputs<DTYPE>(p.input, segment.row(g + 8), first + 4 * t);
        const auto weights = load<u32, 4>(a + u64(g) * columns + first + 4 * t);
        UNROLL for (u32 i = 0; i < 4; i += 2) {
            const u32 inputs[4] = {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]};
            multiply<F32>(sums, inputs, weights.at[i], weights.at[i + 1]);
        }
    }
}

// A block takes one panel of ranks at a time. There are few panels, so its warps share the columns between them, and
// their sums are added in the order of the warps.
KERNEL(THREADS) shrink(LowRank p) {
    __shared__ float of_warps[WARPS][SEGMENT_ROWS * PANEL];
    const Segment segment = p.segments[blockIdx.x];
    const TargetUpdates updates = segment.updates(p.target);
    _Pragma("unroll 1") for (u32 first_rank = blockIdx.y * PANEL; first_rank < updates.rank; first_rank += gridDim.y * PANEL) {
        const float *a = updates.a + u64(first_rank) * p.padded_columns();
        float sums[4] = {};
        if (p.input.dtype == BF16) shrink_share<BF16>(p, segment, a, sums);
        if (p.input.dtype == F16) shrink_share<F16>(p, segment, a, sums);
        if (p.input.dtype == F32) shrink_share<F32>(p, segment, a, sums);
        UNROLL for (u32 i = 0; i < 4; i++) {
            of_warps[threadIdx.x / WARP][i / 2 * 8 * PANEL + threadIdx.x % WARP * 2 + i % 2] = sums[i];
        }
        __syncthreads();
        if (threadIdx.x < segment.rows * PANEL) {
            float sum = 0.0f;
            UNROLL for (u32 warp = 0; warp < WARPS; warp++) sum += of_warps[warp][threadIdx.x];
            p.shrunk_row(segment.first_row + threadIdx.x / PANEL)[first_rank + threadIdx.x % PANEL] = sum;
        }
        // The next panel reuses the array.
        __syncthreads();
    }
}

// Takes the place of `shrink` for the embedding. A token picks its column of A.
KERNEL(THREADS) shrink_tokens(LowRank p) {
    each_shrunk(p, [&](u32 row, const float *weights) { return weights[p.rows[row].token]; });
}

// A block computes THREADS outputs of a segment's rows.
KERNEL(THREADS) expand(LowRank p) {
    static_assert(WARP_PANELS * PANEL == WARP);
    const Segment segment = p.segments[blockIdx.x];
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, first = blockIdx.y * THREADS + threadIdx.x / WARP * WARP;
    if (segment.rows == 0 || first >= p.outputs) return;
    const TargetUpdates updates = segment.updates(p.target);

    float sums[WARP_PANELS][4] = {};
    _Pragma("unroll 1") for (u32 index = 0; index < updates.len; index++) {
        const Update update = updates.list[index];
        if (update.first_output >= first + WARP || update.first_output + update.outputs <= first) continue;
        _Pragma("unroll 2") for (u32 rank = 0; rank < update.rank; rank += PANEL) {
            const auto upper = load<u32, 2>(p.shrunk_row(segment.row(g)) + update.first_rank + rank + 2 * t);
            const auto lower = load<u32, 2>(p.shrunk_row(segment.row(g + 8)) + update.first_rank + rank + 2 * t);
            const u32 inputs[4] = {upper.at[0], lower.at[0], upper.at[1], lower.at[1]};
            UNROLL for (u32 panel = 0; panel < WARP_PANELS; panel++) {
                // An output before the update's first wraps around, and so lies outside it too.
                const u32 output = first + panel * PANEL + g - update.first_output;
                Vector<u32, 2> weights = {};
                if (output < update.outputs) weights = load<u32, 2>(update.b + u64(output) * update.rank + rank + 2 * t);
                multiply<F32>(sums[panel], inputs, weights.at[0], weights.at[1]);
            }
        }
    }
    UNROLL for (u32 i = 0; i < WARP_PANELS * 4; i++) {
        const u32 row = g + i / 2 % 2 * 8, output = first + i / 4 * PANEL + 2 * t + i % 2;
        if (row < segment.rows && output < p.outputs) p.output_row(segment.first_row + row)[output] = sums[i / 4][i % 4];
    }
}

// The twins of `shrink` and `expand`, on the same grids.
KERNEL(THREADS) shrink_plain(LowRank p) {
    each_shrunk(p, [&](u32 row, const float *weights) {
        float sum = 0.0f;
        _Pragma("unroll 1") for (u32 column = 0; column < p.columns; column++) {
            sum = fmaf(weights[column], p.input.read(row, column), sum);
        }
        return sum;
    });
}

KERNEL(THREADS) expand_plain(LowRank p) {
    const Segment segment = p.segments[blockIdx.x];
    const TargetUpdates updates = segment.updates(p.target);
    const u32 output = blockIdx.y * THREADS + threadIdx.x;
    if (output >= p.outputs) return;
    _Pragma("unroll 1") for (u32 row = segment.first_row; row < segment.first_row + segment.rows; row++) {
        float sum = 0.0f;
        _Pragma("unroll 1") for (u32 index = 0; index < updates.len; index++) {
            const Update update = updates.list[index];
            if (output < update.first_output || output >= update.first_output + update.outputs) continue;
            const float *weights = update.b + u64(output - update.first_output) * update.rank;
            _Pragma("unroll 1") for (u32 rank = 0; rank < update.rank; rank++) {
                sum = fmaf(weights[rank], p.shrunk_row(row)[update.first_rank + rank], sum);
            }
        }
        p.output_row(row)[output] = sum;
    }
}
