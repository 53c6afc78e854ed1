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
    float *hidden;
    // Whether the table has learned positions, which are added, and not the tokens' embeddings.
    u32 adds_positions;
    u32 unused;
};

KERNEL(THREADS) embed(Embed e) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= e.table.columns) return;
    const Row row = e.rows[blockIdx.x];
    float &hidden = e.hidden[u64(blockIdx.x) * e.table.columns + column];
    const float weight = e.table.weight(e.adds_positions ? row.position : row.token, column);
    hidden = e.adds_positions ? hidden + weight : weight;
}

// The twin of the tiled products, with a warp for each result.
KERNEL(WARP) product_plain(Product<Format> p) {
    const u32 output = blockIdx.x, token = blockIdx.y, partner = p.matrix.is_gated * p.outputs() + output;
    const auto dot = [&](u32 row) {
        float sum = 0.0f;
        _Pragma("unroll 1") for (u32 column = threadIdx.x; column < p.matrix.columns; column += WARP) {
            sum = fmaf(p.matrix.weight(row, column), p.input.read(token, column), sum);
        }
        return reduce_warp(sum, Sum());
    };
    const float sum = dot(output), partner_sum = p.matrix.is_gated ? dot(partner) : 0.0f;
    if (threadIdx.x == 0) p.finish(token, output, sum, p.bias_of(output), partner_sum, p.bias_of(partner));
}

// The host learns which tiles there are from the kernels' names.
#define PRODUCT(row_warps, token_warps, row_panels, token_panels, slices, stages)                                   \
    extern "C" __global__ void __launch_bounds__(row_warps * token_warps * WARP, 1)                                 \
        product_##row_warps##_##token_warps##_##row_panels##_##token_panels##_##slices##_##stages(Product<Format> p) { \
        Tile<Format, row_warps, token_warps, row_panels, token_panels, slices, stages>::run(p);                     \
    }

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
