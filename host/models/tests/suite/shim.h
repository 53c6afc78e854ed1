// Enough of CUDA to run the kernels' own source on a CPU.
//
// Blocks run one after another. Each thread of a block is a fiber, which runs until it meets a barrier or
// a shuffle, and a warp goes on until all its threads wait for other warps. So each is as far ahead of the
// others as CUDA allows, and a missing barrier shows. Turns go upwards in one block and downwards in the next.

#include <cmath>
#include <csetjmp>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

struct Index {
    unsigned x;
};
static Index threadIdx, blockIdx, blockDim;

namespace shim {

constexpr unsigned MAX_THREADS = 1024, WARP = 32, STACK_BYTES = 64 << 10;

struct Barrier {
    unsigned arrived, round;
};

static struct {
    jmp_buf context;
    bool is_made, is_done;
    unsigned shuffles;
} fibers[MAX_THREADS];

static jmp_buf scheduler;
static std::function<void()> body;
static Barrier of_block, of_warps[MAX_THREADS / WARP];
static uint64_t mailboxes[2][MAX_THREADS];
static bool has_moved, goes_down;

// Unlike swapcontext, these jumps make no system call.
__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static void yield() { jump(fibers[threadIdx.x].context, scheduler); }

static void fiber() {
    for (;;) {
        yield();
        body();
        fibers[threadIdx.x].is_done = has_moved = true;
    }
}

__attribute__((noinline)) static void make_fiber() {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = malloc(STACK_BYTES);
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
}

static void meet(Barrier &barrier, unsigned threads) {
    const unsigned round = barrier.round;
    has_moved = true;
    if (++barrier.arrived == threads) barrier = {0, round + 1};
    // Even the last to arrive yields, so that the order of turns stays the same.
    do yield();
    while (barrier.round == round);
}

// Returns whether it got anywhere. `left` counts the block's threads that have not ended.
static bool run_warp(unsigned first_turn, unsigned &left) {
    for (bool any_moved = false;; any_moved = true) {
        has_moved = false;
        for (unsigned turn = first_turn; turn < first_turn + WARP; turn++) {
            threadIdx.x = goes_down ? blockDim.x - 1 - turn : turn;
            if (fibers[threadIdx.x].is_done) continue;
            jump(scheduler, fibers[threadIdx.x].context);
            left -= fibers[threadIdx.x].is_done;
        }
        if (!has_moved) return any_moved;
    }
}

// Returns why the launch is wrong, if it is.
static const char *run(unsigned blocks, unsigned threads) {
    if (blocks == 0 || threads == 0 || threads > MAX_THREADS || threads % WARP) return "the grid is not valid";
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        goes_down = !goes_down;
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
            auto &own = fibers[threadIdx.x];
            if (!own.is_made) make_fiber();
            own.is_made = true, own.is_done = false, own.shuffles = 0;
        }
        for (unsigned left = threads; left > 0;) {
            bool any_moved = false;
            for (unsigned first = 0; first < threads; first += WARP) any_moved |= run_warp(first, left);
            if (!any_moved) {
                for (auto &own : fibers) own.is_made = false;
                for (auto &barrier : of_warps) barrier = of_block = {};
                return "threads wait at a barrier that others never reach";
            }
        }
    }
    return nullptr;
}

template <typename Arguments>
const char *launch(void (*function)(Arguments), unsigned blocks, unsigned threads, const void *bytes, size_t len) {
    if (len != sizeof(Arguments)) return "the arguments have another size";
    Arguments arguments;
    memcpy(&arguments, bytes, len);
    body = [&] { function(arguments); };
    return run(blocks, threads);
}

template <typename To, typename From> To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace shim

#define EXPORT(function)                                                                                     \
    extern "C" const char *launch_##function(unsigned blocks, unsigned threads, const void *bytes, size_t len) { \
        return shim::launch(function, blocks, threads, bytes, len);                                          \
    }

inline void __syncthreads() { shim::meet(shim::of_block, blockDim.x); }
inline void __syncwarp() { shim::meet(shim::of_warps[threadIdx.x / shim::WARP], shim::WARP); }

// Two mailboxes take turns, so that a lane that is one shuffle ahead overwrites nothing that is still wanted.
template <typename T> T __shfl_xor_sync(unsigned, T value, unsigned distance) {
    uint64_t *mailbox = shim::mailboxes[shim::fibers[threadIdx.x].shuffles++ % 2];
    memcpy(&mailbox[threadIdx.x], &value, sizeof value);
    __syncwarp();
    memcpy(&value, &mailbox[threadIdx.x ^ distance], sizeof value);
    return value;
}

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return shim::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float number) { return shim::bit_cast<unsigned>(number); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

// Both are for finite numbers, which is all that pages and factors hold.
inline float from_f16(unsigned short bits) {
    return __uint_as_float(unsigned(bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

inline unsigned short to_f16(float number) {
    const int exponent = ilogbf(fmaxf(fabsf(number), 0x1p-14f));
    return (std::signbit(number) ? 0x8000 : 0) | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(number), 10 - exponent)));
}
