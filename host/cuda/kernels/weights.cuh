// How a matrix is held: in patches that a warp reads straight into the fragments of `mma`.
//
// Sixteen rows make a panel, which is stored patch after patch. A patch has the columns of one slice of the operand.
// Lane 4g + t owns the patch's rows g and g + 8, and of each the quarter t of the columns, as four words. Which
// column takes which place in a sum does not matter, as long as the operand agrees.
#pragma once
#include "operand.cuh"

constexpr u32 PANEL_ROWS = 16;
constexpr u32 GROUP_COLUMNS = 32;

// A lane's part of a patch, for the two `mma` that the patch takes.
struct Fragments {
    u32 of_step[2][4];
};

// Where a weight is in its patch.
struct Owner {
    u32 lane;
    // 0 for the rows g, and 1 for the rows g + 8.
    u32 half;
    u32 word;
    // Which of the numbers in that word.
    u32 part;

    INLINE Owner(u32 row, u32 column, u32 word_columns)
        : lane(row % 8 * 4 + column / word_columns / 4), half(row / 8), word(column / word_columns % 4),
          part(column % word_columns) {}
};

template <DType TYPE> struct Floats {
    static constexpr DType DTYPE = TYPE;
    static constexpr u32 COLUMNS = SLICE_BYTES / size_of(TYPE);
    static constexpr u32 PATCH_BYTES = PANEL_ROWS * SLICE_BYTES;

    struct Raw {
        Vector<u32, 4> of_step[2];
    };

    static INLINE Raw read(const u8 *patch, u32 lane) {
        return {{load<u32, 4>(patch + 16 * lane), load<u32, 4>(patch + 16 * (WARP + lane))}};
    }

    static INLINE Fragments widen(const Raw &raw, u32) {
        Fragments fragments;
        UNROLL for (u32 i = 0; i < 8; i++) fragments.of_step[i / 4][i % 4] = raw.of_step[i / 4].at[i % 4];
        return fragments;
    }

    static INLINE u32 offset(u32 row, u32 column) {
        const Owner owner(row, column, 4 / size_of(TYPE));
        return 16 * (owner.word / 2 * WARP + owner.lane) + 4 * (owner.word % 2 * 2 + owner.half) + 2 * owner.part;
    }

    static INLINE float weight(const u8 *patch, u32 row, u32 column) {
        return read_number(TYPE, patch + offset(row, column));
    }

    // `source` has rows of `columns` numbers of `source_dtype`.
    static INLINE void pack(u8 *patch, u32 row, const u8 *source, u32 source_row, u32 column, u32 columns,
                            DType source_dtype) {
        const float number = read_number(source_dtype, source + (source_row * columns + column) * size_of(source_dtype));
        write_number(TYPE, patch + offset(row, column % COLUMNS), number);
    }
};

// WIDTH bits of each code in a patch. The low half of a word has even columns and the high half odd ones, so that one
// shift and one mask give a pair of codes.
template <u32 WIDTH> struct BitPlane {
    static constexpr u32 BYTES = PANEL_ROWS * GROUP_COLUMNS * WIDTH / 8;
    static constexpr u32 MASK = (1u << WIDTH) - 1;
    // Two lanes share a word of single bits.
    static constexpr u32 LANE_WORDS = WIDTH < 2 ? 1 : WIDTH / 2;
    using Words = Vector<u32, LANE_WORDS>;

    static INLINE Words read(const u8 *plane, u32 lane) {
        if (WIDTH == 0) return {};
        Words words = load<u32, LANE_WORDS>(plane + 4 * (lane * WIDTH / 2));
        if (WIDTH == 1) words.at[0] >>= lane % 2 * 8;
        return words;
    }

    // `bits` with a pair of fields added, from bit AT of each half.
    template <u32 AT> static INLINE u32 add_pair(const Words &words, u32 half, u32 word, u32 bits) {
        if (WIDTH == 0) return bits;
        const u32 first = (4 * half + word) * WIDTH, own = words.at[first / 16];
        const int shift = int(first % 16) - int(AT);
        return and_or(shift < 0 ? own << -shift : own >> shift, MASK * 0x10001 << AT, bits);
    }

    static INLINE u32 first_bit(Owner owner) {
        const u32 first = (8 * owner.lane + 4 * owner.half + owner.word) * WIDTH;
        return first / 16 * 32 + owner.part * 16 + first % 16;
    }

    static INLINE u32 get(const u8 *plane, Owner owner) {
        return WIDTH == 0 ? 0 : plane[first_bit(owner) / 8] >> first_bit(owner) % 8 & MASK;
    }

    // The plane starts as zeros.
    static INLINE void set(u8 *plane, Owner owner, u32 field) {
        if (WIDTH == 0) return;
        atomicOr(reinterpret_cast<u32 *>(plane) + first_bit(owner) / 32, (field & MASK) << first_bit(owner) % 32);
    }
};

// What a group's codes are multiplied by. The host's `Quant` defines these.
enum Factors {
    // a * (code - zero)
    SCALE,
    // a * (code - zero) in the first half of the group, and b * (code - zero) in the second
    TWO_SCALES,
    // a * code + b
    SCALE_AND_OFFSET,
};

// A group as the host reads it from a file.
struct Group {
    u8 codes[GROUP_COLUMNS];
    u16 factors[2];
};

// A patch is a plane of the codes' low bits, a plane of their high bits, and the factors of each pair of rows g and
// g + 8. Codes are widened to f16 in registers.
template <u32 BITS, Factors FACTORS> struct Quantized {
    static constexpr DType DTYPE = F16;
    static constexpr u32 COLUMNS = GROUP_COLUMNS;
    static constexpr u32 ROW_FACTORS = FACTORS == SCALE ? 1 : 2;
    static constexpr u32 ZERO = FACTORS == SCALE_AND_OFFSET ? 0 : 1 << (BITS - 1);
    static constexpr u32 LOW_BITS = BITS == 8 ? 8 : 4;
    using Low = BitPlane<LOW_BITS>;
    using High = BitPlane<BITS - LOW_BITS>;
    static constexpr u32 FACTORS_AT = Low::BYTES + High::BYTES;
    static constexpr u32 PATCH_BYTES = FACTORS_AT + PANEL_ROWS * ROW_FACTORS * 2;

    struct Raw {
        typename Low::Words low;
        typename High::Words high;
        Vector<u16, 2 * ROW_FACTORS> factors;
    };

    static INLINE u32 factor_offset(u32 row, u32 factor) {
        return FACTORS_AT + 2 * ((row % 8 * 2 + row / 8) * ROW_FACTORS + factor);
    }

    static INLINE Raw read(const u8 *patch, u32 lane) {
        return {Low::read(patch, lane), High::read(patch + Low::BYTES, lane),
                load<u16, 2 * ROW_FACTORS>(patch + factor_offset(lane / 4, 0))};
    }

    // A pair of codes less ZERO, exactly. Put into the low bits of the f16 for 1024, a code adds itself to that.
    // Four bits further up, it does the same to the f16 for 64, which saves shifting every other pair of nibbles.
    static INLINE u32 codes(const Raw &raw, u32 half, u32 word) {
        constexpr u32 PAIR = 0x10001, ONE = 0x3c00, BASE_1024 = 0x6400, BASE_64 = 0x5400, NEGATIVE = 0x8000;
        if (BITS < 8 && word % 2 == 1) {
            const u32 low = Low::template add_pair<4>(raw.low, half, word, BASE_64 * PAIR);
            const u32 biased = High::template add_pair<8>(raw.high, half, word, low);
            return fma_f16x2(biased, ONE * PAIR, (NEGATIVE | BASE_64 | ZERO << 4) * PAIR);
        }
        const u32 low = Low::template add_pair<0>(raw.low, half, word, BASE_1024 * PAIR);
        const u32 biased = High::template add_pair<4>(raw.high, half, word, low);
        return fma_f16x2(biased, ONE * PAIR, (NEGATIVE | BASE_1024 | ZERO) * PAIR);
    }

    static INLINE Fragments widen(const Raw &raw, u32 lane) {
        Fragments fragments;
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u16 a = raw.factors.at[half * ROW_FACTORS], b = raw.factors.at[(half + 1) * ROW_FACTORS - 1];
            const u32 scale = splat_f16x2(FACTORS == TWO_SCALES && lane % 4 >= 2 ? b : a);
            const u32 offset = FACTORS == SCALE_AND_OFFSET ? splat_f16x2(b) : 0;
            UNROLL for (u32 word = 0; word < 4; word++) {
                fragments.of_step[word / 2][word % 2 * 2 + half] = fma_f16x2(codes(raw, half, word), scale, offset);
            }
        }
        return fragments;
    }

    static INLINE float weight(const u8 *patch, u32 row, u32 column) {
        const Owner owner(row, column, 2);
        const float code = Low::get(patch, owner) | High::get(patch + Low::BYTES, owner) << LOW_BITS;
        const float a = read_number(F16, patch + factor_offset(row, 0));
        const float b = read_number(F16, patch + factor_offset(row, ROW_FACTORS - 1));
        if (FACTORS == SCALE_AND_OFFSET) return fmaf(a, code, b);
        return (FACTORS == TWO_SCALES && column >= COLUMNS / 2 ? b : a) * (code - ZERO);
    }

    // `source` has rows of groups.
    static INLINE void pack(u8 *patch, u32 row, const u8 *source, u32 source_row, u32 column, u32 columns, DType) {
        const Group &group = reinterpret_cast<const Group *>(source)[(source_row * columns + column) / COLUMNS];
        column %= COLUMNS;
        // The host's 8-bit codes are signed.
        const u32 code = group.codes[column] ^ (BITS == 8 ? ZERO : 0);
        const Owner owner(row, column, 2);
        Low::set(patch, owner, code);
        High::set(patch + Low::BYTES, owner, code >> LOW_BITS);
        if (column < ROW_FACTORS) *reinterpret_cast<u16 *>(patch + factor_offset(row, column)) = group.factors[column];
    }
};

namespace format {
using bf16 = Floats<BF16>;
using f16 = Floats<F16>;
using f32 = Floats<F32>;
using q8 = Quantized<8, SCALE>;
using q6 = Quantized<6, TWO_SCALES>;
using q5 = Quantized<5, SCALE>;
using q4 = Quantized<4, SCALE>;
using q5_offset = Quantized<5, SCALE_AND_OFFSET>;
using q4_offset = Quantized<4, SCALE_AND_OFFSET>;
} // namespace format

template <typename Format> struct Matrix {
    u8 *bytes;
    u32 rows;
    u32 columns;
    // Whether its first half are gates and its second half what they multiply. A panel then has eight rows of
    // each, so that the block which computes a gate has its partner too.
    u32 is_gated;
    u32 panels;

    INLINE u32 slices() const { return div_ceil(columns, Format::COLUMNS); }

    // Where a row of the checkpoint is among the panels' rows.
    INLINE u32 packed_row(u32 row) const {
        if (!is_gated) return row;
        const u32 half = row >= rows / 2, gate = row - half * (rows / 2);
        return gate / 8 * PANEL_ROWS + half * 8 + gate % 8;
    }

    INLINE u8 *patch(u32 packed_row, u32 column) const {
        return bytes + (u64(packed_row / PANEL_ROWS) * slices() + column / Format::COLUMNS) * Format::PATCH_BYTES;
    }

    INLINE float weight(u32 row, u32 column) const {
        const u32 packed = packed_row(row);
        return Format::weight(patch(packed, column), packed % PANEL_ROWS, column % Format::COLUMNS);
    }
};
