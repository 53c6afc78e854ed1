// The PTX instructions that CUDA C++ has no spelling for. All of them exist from sm_80 on.
#pragma once
#include "common.cuh"

INLINE float from_f16(u16 bits) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
}

INLINE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

// Clamps to the range of f16, and turns NaN into its lowest number. A KV page then holds only finite values, so a
// masked key adds exactly zero.
INLINE float saturate_f16(float number) { return fminf(fmaxf(number, -65504.0f), 65504.0f); }

INLINE u16 to_f16(float number) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(saturate_f16(number)));
    return bits;
}

INLINE u16 to_bf16(float number) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    return bits;
}

// Unlike `to_f16`, it leaves saturating to the caller.
INLINE u32 to_f16x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 to_bf16x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 splat_f16x2(u16 bits) {
    u32 pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
    return pair;
}

INLINE u32 fma_f16x2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// (a & mask) | b. With two constants, the compiler would spend two instructions on it.
INLINE u32 and_or(u32 a, u32 mask, u32 b) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
    return result;
}

INLINE float exp2_approx(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

INLINE void prefetch(const void *address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

INLINE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts to copy 16 bytes to shared memory. If the source does not exist, it is not read and zeros are written.
INLINE void copy_async(u32 target, const void *source, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(exists ? 16 : 0)
                 : "memory");
}

// Closes a group of copies, which may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest PENDING groups of this thread's copies. Other threads see them after a barrier.
template <u32 PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit numbers. Lane i names row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&fragments)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(row)
                 : "memory");
}

INLINE void load_matrices_transposed(u32 (&fragments)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(row)
                 : "memory");
}

// sums += a b, for a matrix `a` of 16 rows and a matrix `b` of 8 columns.
//
// With g = lane / 4 and t = lane % 4, a lane has the sums (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
// Of `a`, it holds parts of row g in a[0] and a[2], and of row g + 8 in a[1] and a[3]. Of `b`, it holds parts of
// column g. Among the lanes with one t, a[0] and a[1] are multiplied by b0, and a[2] and a[3] by b1.
#define DEFINE_MMA(name, shape, type)                                                                               \
    INLINE void name(float(&sums)[4], const u32(&a)[4], u32 b0, u32 b1) {                                           \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                                \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                   \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                               \
    }
DEFINE_MMA(mma_f16, "m16n8k16", "f16")
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
