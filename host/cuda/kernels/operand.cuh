// The input of a matrix product, in the type and the order in which the tensor cores take it.
//
// A row is cut into slices of 64 bytes. Eight rows make a panel, which is stored slice after slice. So a product
// copies long runs of bytes, and each lane finds its fragment of a slice at 16 times its number.
#pragma once
#include "instructions.cuh"

constexpr u32 SLICE_BYTES = 64;
constexpr u32 PANEL_TOKENS = 8;
constexpr u32 OPERAND_PATCH_BYTES = PANEL_TOKENS * SLICE_BYTES;

enum DType : u32 { BF16, F16, F32 };

INLINE constexpr u32 size_of(DType dtype) { return dtype == F32 ? 4 : 2; }

INLINE float read_number(DType dtype, const void *address) {
    if (dtype == F32) return *static_cast<const float *>(address);
    const u16 bits = *static_cast<const u16 *>(address);
    return dtype == F16 ? from_f16(bits) : from_bf16(bits);
}

INLINE void write_number(DType dtype, void *address, float number) {
    if (dtype == F32) {
        *static_cast<float *>(address) = number;
    } else {
        *static_cast<u16 *>(address) = dtype == F16 ? to_f16(number) : to_bf16(number);
    }
}

// The columns that pad its last slice are zero, and nothing writes to them.
struct Operand {
    u8 *bytes;
    u32 slices;
    DType dtype;

    INLINE u8 *address(u32 token, u32 column) const {
        const u32 byte = column * size_of(dtype), patch = token / PANEL_TOKENS * slices + byte / SLICE_BYTES;
        return bytes + u64(patch) * OPERAND_PATCH_BYTES + (token % PANEL_TOKENS * SLICE_BYTES + byte % SLICE_BYTES);
    }

    INLINE float read(u32 token, u32 column) const { return read_number(dtype, address(token, column)); }
    INLINE void write(u32 token, u32 column, float number) const { write_number(dtype, address(token, column), number); }

    // `column` is even.
    INLINE void write_pair(u32 token, u32 column, float first, float second) const {
        if (dtype == F32) {
            *reinterpret_cast<Vector<float, 2> *>(address(token, column)) = {{first, second}};
        } else {
            *reinterpret_cast<u32 *>(address(token, column)) =
                dtype == F16 ? to_f16x2(saturate_f16(first), saturate_f16(second)) : to_bf16x2(first, second);
        }
    }
};
