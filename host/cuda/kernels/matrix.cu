// The kernels that touch a matrix. This file is compiled once for each FORMAT, whose weights have WEIGHT_BITS.
#include "batch.cuh"
#include "product.cuh"

using Format = format::FORMAT;
constexpr u32 THREADS = 256;

struct Pack {
    Matrix<Format> matrix;
    // Rows of the matrix from `first_row` on, as the host reads them from a checkpoint.
    const u8 *source;
    u32 first_row;
    DType source_dtype;
};

// A block moves one row into a matrix that started as zeros.
KERNEL(THREADS) pack(Pack p) {
    const u32 row = p.matrix.packed_row(p.first_row + blockIdx.x);
    _Pragma("unroll 1") for (u32 column = threadIdx.x; column < p.matrix.columns; column += THREADS) {
        Format::pack(p.matrix.patch(row, column), row % PANEL_ROWS, p.source, blockIdx.x, column, p.matrix.columns,
                     p.source_dtype);
    }
}

struct Embed {
    Matrix<Format> table;
    const Row *rows;
    // A row for each row of the output, which is added to the table's before that is scaled. It may be null.
    const float *updates;
    float *output;
    // Whether the table has a row for each position, and not for each token.
    u32 by_position;
    // Whether the scaled row is added to the output. Otherwise it replaces the output.
    u32 adds;
    float scale;
    u32 unused;
};

KERNEL(THREADS) embed(Embed e) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= e.table.columns) return;
    const Row row = e.rows[blockIdx.x];
    const u64 at = u64(blockIdx.x) * e.table.columns + column;
    const float weight = e.table.weight(e.by_position ? row.position : row.token, column);
    e.output[at] = fmaf(__fadd_rn(weight, e.updates ? e.updates[at] : 0.0f), e.scale, e.adds ? e.output[at] : 0.0f);
}

// A warp computes the output `blockIdx.x` of one row.
INLINE void multiply_plainly(const Product<Format> &p, u32 input_row, u32 output_row) {
    const u32 output = blockIdx.x, partner = p.matrix.is_gated * p.outputs() + output;
    const auto dot = [&](u32 row) {
        float sum = p.initial_sums && threadIdx.x == 0 ? p.initial_sums_of(input_row)[row] : 0.0f;
        _Pragma("unroll 1") for (u32 column = threadIdx.x; column < p.matrix.columns; column += WARP) {
            sum = fmaf(p.matrix.weight(row, column), p.input.read(input_row, column), sum);
        }
        return reduce_warp(sum, Sum());
    };
    const float sum = dot(output), partner_sum = p.matrix.is_gated ? dot(partner) : 0.0f;
    if (threadIdx.x == 0) p.finish(output_row, output, sum, p.bias_of(output), partner_sum, p.bias_of(partner));
}

// The twins of the tiled products.
KERNEL(WARP) product_plain(Product<Format> p) { multiply_plainly(p, blockIdx.y, blockIdx.y); }

KERNEL(WARP) grouped_plain(GroupedProduct<Format> g) {
    const ExpertGroup group = g.groups[blockIdx.y];
    _Pragma("unroll 1") for (u32 i = group.first; i < group.first + group.len; i++) {
        multiply_plainly(g.of_expert(group.expert), g.sorted_choices[i] / g.choices_per_input, g.sorted_choices[i]);
    }
}

// The host learns which tiles there are from the kernels' names.
#define TILED(name, Parameter, row_warps, token_warps, row_panels, token_panels, slices, stages)                    \
    extern "C" __global__ void __launch_bounds__(row_warps * token_warps * WARP, 1)                                 \
        name##_##row_warps##_##token_warps##_##row_panels##_##token_panels##_##slices##_##stages(Parameter<Format> p) { \
        Tile<Format, row_warps, token_warps, row_panels, token_panels, slices, stages>::run(p);                     \
    }
#define PRODUCT(...) TILED(product, Product, __VA_ARGS__)
#define GROUPED(...) TILED(grouped, GroupedProduct, __VA_ARGS__)

// The driver compiles every tile when it first meets a GPU, so there are few. The host leaves out those that
// need more shared memory than a GPU has. Quantized slices are short, so a stage holds more of them.
#if WEIGHT_BITS == 32
PRODUCT(2, 1, 1, 1, 8, 4)
PRODUCT(2, 2, 1, 2, 4, 4)
PRODUCT(2, 2, 2, 4, 2, 4)
#elif WEIGHT_BITS == 16
PRODUCT(2, 1, 1, 1, 8, 4)
PRODUCT(2, 2, 1, 1, 8, 4)
PRODUCT(2, 2, 1, 2, 4, 6)
PRODUCT(4, 2, 1, 4, 4, 3)
PRODUCT(2, 2, 4, 8, 2, 3)
PRODUCT(4, 2, 4, 8, 2, 3)
#else
PRODUCT(2, 1, 1, 1, 16, 3)
PRODUCT(2, 1, 1, 2, 8, 4)
PRODUCT(2, 2, 1, 2, 8, 3)
PRODUCT(4, 2, 1, 4, 4, 3)
PRODUCT(2, 2, 4, 8, 2, 3)
#endif

// Every format has a tile for groups of 8, of 32 and of 64 choices, and each fits in the shared memory of any GPU.
GROUPED(2, 1, 1, 1, 8, 4)
GROUPED(2, 2, 1, 2, 4, 4)
GROUPED(4, 2, 2, 4, 2, 3)
