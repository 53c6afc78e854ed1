// The rows of a pass, and the KV pages that they read and write. The host's `batch.rs` writes these structures.
#pragma once
#include "common.cuh"

constexpr u32 PAGE_TOKENS = 32;

// Each kind of KV page has a list of rows of its own.
struct Row {
    // The pages of its sequence, of which those that have left the window must not be looked up. It is null only in a
    // row that pads the batch to the size of a CUDA graph.
    u8 *const *pages;
    u32 token;
    u32 position;
    // The positions before this hold an encoder's input.
    u32 input_tokens;
    // If its attention is split over the keys, the index of its first partial result. Otherwise it is NONE.
    u32 first_partial;
    // The segment of keys that the first partial result is for.
    u32 first_segment;
    u32 sequence;
};

// Consecutive rows that belong to one sequence.
struct Sequence {
    // The page with the state of its recurrent layers, if the model has any.
    float *state;
    u32 first_row;
    // It is 0 in a sequence that only pads the batch.
    u32 rows;
    // That of its first row.
    u32 position;
    u32 uses_long_rope;
};

// For each layer and KV head, a page has a plane of keys and then one of values, with a row of f16 for each token.
// Wide keys have a second plane between the two, which holds what rounding to f16 took away.
struct Heads {
    u32 queries;
    u32 kv;
    u32 dim;
    u32 key_planes;

    // Rows are padded with zeros, so that they can be copied 16 bytes at a time.
    INLINE u32 padded_dim() const { return div_ceil(dim, 8) * 8; }
    INLINE u32 plane_len() const { return PAGE_TOKENS * padded_dim(); }
    INLINE u32 group() const { return queries / kv; }

    INLINE u16 *planes(u8 *page, u32 layer, u32 kv_head) const {
        return reinterpret_cast<u16 *>(page) + u64(layer * kv + kv_head) * ((key_planes + 1) * plane_len());
    }
};
