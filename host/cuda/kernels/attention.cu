// Paged attention on tensor cores.
//
// A sequence's keys are cut into segments at fixed positions. Each segment has a softmax of its own, and the results
// are merged in order. A block that takes a prompt's queries through all the segments merges as it goes. A decoding
// sequence has a block for each segment, and `attention_merge` does the same arithmetic afterwards. So a query's
// result is the same either way.
#include "activation.cuh"
#include "batch.cuh"
#include "operand.cuh"

constexpr u32 THREADS = 128;
constexpr u32 WARP_QUERIES = 16, TASK_QUERIES = THREADS / WARP * WARP_QUERIES;
// It is finite, so that the difference of two is zero and not NaN.
constexpr float NO_SCORE = -1e30f;

// Segments start at 4 pages and double after every 16, so a long context has few more than a short one. The host's
// `batch.rs` counts them in the same way.
constexpr u32 SEGMENT_PAGES = 4, SEGMENTS_OF_A_SIZE = 16;

INLINE u32 first_page_of(u32 segment) {
    const u32 doublings = segment / SEGMENTS_OF_A_SIZE;
    return SEGMENT_PAGES * (((SEGMENTS_OF_A_SIZE + segment % SEGMENTS_OF_A_SIZE) << doublings) - SEGMENTS_OF_A_SIZE);
}

INLINE u32 segment_of(u32 page) {
    const u32 shifted = page / SEGMENT_PAGES + SEGMENTS_OF_A_SIZE, doublings = 31 - __clz(shifted / SEGMENTS_OF_A_SIZE);
    return doublings * SEGMENTS_OF_A_SIZE + (shifted >> doublings) - SEGMENTS_OF_A_SIZE;
}

// Queries of one sequence that share a KV head. They are counted row by row, and within a row head by head.
struct Task {
    // That of the first query.
    Row row;
    u32 row_index;
    u32 first_head;
    u32 queries;
    // NONE if the task takes all the keys.
    u32 segment;
};

struct Keys {
    u32 start;
    u32 end;
};

// A CUDA graph has fixed arguments, so the tasks' address and number come with the batch.
struct alignas(16) TaskList {
    const Task *tasks;
    u64 len;
};

// The softmax of all the segments so far.
struct Merged {
    float highest = NO_SCORE, total = 0.0f;
    float old_factor, new_factor;

    INLINE void add_segment(float its_highest, float its_total) {
        const float raised = fmaxf(highest, its_highest);
        old_factor = exp2_approx(highest - raised), new_factor = exp2_approx(its_highest - raised);
        highest = raised, total = mix(total, its_total);
    }

    INLINE float mix(float old_sum, float new_sum) const { return fmaf(new_sum, new_factor, __fmul_rn(old_sum, old_factor)); }
};

struct Attention {
    const Row *rows;
    const TaskList *task_list;
    // If the layer is gated, the queries of a row are followed by a gate for each of their numbers.
    const float *queries;
    // For each partial result and head: the highest score, the sum of weights, and the weighted sum of values.
    float *partials;
    // T5's bias: a bucket for each distance, and a row of weights for each bucket. They may be null.
    const u32 *buckets;
    const float *bucket_weights;
    // For each head, the score of an extra key whose value is zero. It may be null.
    const float *sinks;
    Operand output;
    Heads heads;
    u32 query_stride;
    u32 layer;
    // The most keys that a query sees. With 0 it sees the encoder's input instead.
    u32 window;
    u32 distances;
    // A score, times log2(e), is `scale * product`, or with a soft cap `scale * tanh(capped_scale * product)`.
    float scale;
    // It is 0 without a soft cap.
    float capped_scale;
    // The host's `ScaleGrowth`. Its period is 0 if there is none.
    float growth_rate;
    u32 growth_period;
    u32 is_gated;
    u32 unused;

    INLINE Keys keys_of(u32 position, u32 input_tokens) const {
        if (window == 0) return {0, input_tokens};
        return {max(position + 1 - min(window, position + 1), input_tokens), position + 1};
    }

    INLINE float bias(u32 position, u32 key, u32 head) const {
        const u32 distance = max(key + distances / 2, position) - position;
        return bucket_weights[buckets[min(distance, distances - 1)] * heads.queries + head];
    }

    INLINE const float *query(u32 row, u32 head) const { return queries + u64(row) * query_stride + head * heads.dim; }

    INLINE float *partial(const Row &row, u32 segment, u32 head) const {
        return partials + (u64(row.first_partial + segment - row.first_segment) * heads.queries + head) * (2 + heads.dim);
    }

    // It multiplies the query. That leaves out a bias, but no model has both.
    INLINE float growth(u32 position) const {
        return growth_period ? fmaf(growth_rate, __logf(1 + position / growth_period), 1.0f) : 1.0f;
    }

    // What turns a head's merged sums into its results. The sink comes last, so it counts once however the keys were split.
    INLINE float normalizer(Merged merged, u32 head) const {
        if (!sinks) return __fdividef(1.0f, merged.total);
        merged.add_segment(__fmul_rn(sinks[head], LOG2_E), 1.0f);
        return __fdividef(merged.old_factor, merged.total);
    }

    INLINE float result(float sum, float normalizer, u32 row, u32 head, u32 column) const {
        const float x = __fmul_rn(sum, normalizer);
        return is_gated ? times_sigmoid(x, query(row, heads.queries + head)[column]) : x;
    }
};

// Heads have up to DIM dimensions. A warp has registers for 128 of the values' dimensions, so longer heads take
// several blocks. A task has up to QUERIES queries. The host's `attention.rs` has the same sizes of shared memory.
template <u32 DIM, u32 KEY_PLANES, u32 STAGES, u32 QUERIES> struct Flash {
    static constexpr u32 VALUE_DIM = DIM < 128 ? DIM : 128;
    // The padding puts the eight rows of an `ldmatrix` in different banks.
    static constexpr u32 KEY_ROW = 2 * DIM + 16, VALUE_ROW = 2 * VALUE_DIM + 16;
    static constexpr u32 QUERY_PLANE = QUERIES * KEY_ROW, KEY_PLANE = PAGE_TOKENS * KEY_ROW;
    static constexpr u32 VALUES_AT = KEY_PLANES * KEY_PLANE, STAGE_BYTES = VALUES_AT + PAGE_TOKENS * VALUE_ROW;

    const Attention &a;
    const Task task;
    const u32 kv_head;
    u8 *const shared;
    const u32 lane = threadIdx.x % WARP, first_query = threadIdx.x / WARP * WARP_QUERIES;
    const u32 first_value = DIM > VALUE_DIM ? blockIdx.y * VALUE_DIM : 0;

    // A lane has parts of two queries, which are eight apart.
    Keys visible[2];
    float highest[2], total[2], sums[VALUE_DIM / 8][4];
    Merged merged[2];
    float merged_sums[VALUE_DIM / 8][4] = {};

    INLINE Flash(const Attention &a, const Task &task, u32 kv_head, u8 *shared)
        : a(a), task(task), kv_head(kv_head), shared(shared) {}

    INLINE u32 own_query(u32 half) const { return first_query + 8 * half + lane / 4; }
    INLINE u32 row_offset(u32 query) const { return (task.first_head + query) / a.heads.group(); }
    INLINE u32 head(u32 query) const { return kv_head * a.heads.group() + (task.first_head + query) % a.heads.group(); }
    INLINE Keys keys_of(u32 query) const { return a.keys_of(task.row.position + row_offset(query), task.row.input_tokens); }
    INLINE u32 stage(u32 page) const { return shared_address(shared) + KEY_PLANES * QUERY_PLANE + page % STAGES * STAGE_BYTES; }

    INLINE void run() {
        const bool is_split = task.segment != NONE, has_queries = first_query < task.queries;
        u32 start = keys_of(0).start / PAGE_TOKENS, end = div_ceil(keys_of(task.queries - 1).end, PAGE_TOKENS);
        if (is_split) start = max(start, first_page_of(task.segment)), end = min(end, first_page_of(task.segment + 1));
        if (start >= end) return;

        _Pragma("unroll 1") for (u32 page = start; page < start + STAGES - 1; page++) copy_page(page, end);
        stage_queries();
        UNROLL for (u32 half = 0; half < 2; half++) visible[half] = keys_of(own_query(half));

        for (u32 page = start, segment = segment_of(start); page < end; segment++) {
            begin_segment();
            _Pragma("unroll 1") for (const u32 last = min(end, first_page_of(segment + 1)); page < last; page++) {
                // After this barrier the page is whole, and no warp reads the one before it any more.
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                copy_page(page + STAGES - 1, end);
                if (has_queries) attend_to(page);
            }
            merge_segment();
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (own_query(half) < task.queries) write(half, is_split);
        }
    }

    INLINE void copy_page(u32 page, u32 end) const {
        if (page < end) {
            const u16 *planes = a.heads.planes(task.row.pages[page], a.layer, kv_head);
            UNROLL for (u32 plane = 0; plane < KEY_PLANES; plane++) {
                copy_plane<DIM>(stage(page) + plane * KEY_PLANE, planes + plane * a.heads.plane_len(), 0);
            }
            copy_plane<VALUE_DIM>(stage(page) + VALUES_AT, planes + KEY_PLANES * a.heads.plane_len(), first_value);
        }
        commit_copies();
    }

    template <u32 WIDTH> INLINE void copy_plane(u32 target, const u16 *plane, u32 first_column) const {
        constexpr u32 ROW_THREADS = WIDTH / 8;
        const u32 column = threadIdx.x % ROW_THREADS * 8, padded_dim = a.heads.padded_dim();
        UNROLL for (u32 first = 0; first < PAGE_TOKENS; first += THREADS / ROW_THREADS) {
            const u32 token = first + threadIdx.x / ROW_THREADS;
            copy_async(target + token * (2 * WIDTH + 16) + 2 * column, plane + token * padded_dim + first_column + column,
                       first_column + column < padded_dim);
        }
    }

    // Rounds the queries to f16. Beside wide keys, a second plane keeps what the rounding took away.
    INLINE void stage_queries() const {
        constexpr u32 ROW_THREADS = 8, PAIRS = DIM / 2 / ROW_THREADS;
        const u32 padded_queries = div_ceil(task.queries, WARP_QUERIES) * WARP_QUERIES;
        _Pragma("unroll 1") for (u32 query = threadIdx.x / ROW_THREADS; query < padded_queries; query += THREADS / ROW_THREADS) {
            const float *source = a.query(task.row_index + row_offset(query), head(query));
            const float growth = a.growth(task.row.position + row_offset(query));
            Vector<float, 2> pairs[PAIRS] = {};
            UNROLL for (u32 i = 0; i < PAIRS; i++) {
                const u32 column = 2 * (i * ROW_THREADS + threadIdx.x % ROW_THREADS);
                if (query < task.queries && column < a.heads.dim) pairs[i] = load<float, 2>(source + column);
            }
            UNROLL for (u32 i = 0; i < PAIRS * KEY_PLANES; i++) {
                float(&pair)[2] = pairs[i % PAIRS].at;
                if (i < PAIRS) pair[0] = __fmul_rn(pair[0], growth), pair[1] = __fmul_rn(pair[1], growth);
                const Vector<u16, 2> rounded = {{to_f16(pair[0]), to_f16(pair[1])}};
                u8 *row = shared + i / PAIRS * QUERY_PLANE + query * KEY_ROW;
                reinterpret_cast<Vector<u16, 2> *>(row)[i % PAIRS * ROW_THREADS + threadIdx.x % ROW_THREADS] = rounded;
                pair[0] -= from_f16(rounded.at[0]), pair[1] -= from_f16(rounded.at[1]);
            }
        }
    }

    INLINE void begin_segment() {
        highest[0] = highest[1] = NO_SCORE, total[0] = total[1] = 0.0f;
        UNROLL for (u32 i = 0; i < VALUE_DIM / 2; i++) sums[i / 4][i % 4] = 0.0f;
    }

    INLINE void attend_to(u32 page) {
        float scores[PAGE_TOKENS / 8][4] = {};
        if (KEY_PLANES == 2) multiply_keys(scores, page, 0, 1), multiply_keys(scores, page, 1, 0);
        multiply_keys(scores, page, 0, 0);
        UNROLL for (u32 half = 0; half < 2; half++) softmax(scores, half, page * PAGE_TOKENS + lane % 4 * 2);

        // The sums of one product are laid out as the first matrix of the next one is.
        const u32 values = stage(page) + VALUES_AT + lane % 16 * VALUE_ROW + lane / 16 * 16;
        UNROLL for (u32 step = 0; step < PAGE_TOKENS / 16; step++) {
            const float(&first)[4] = scores[2 * step], (&second)[4] = scores[2 * step + 1];
            const u32 weights[4] = {to_f16x2(first[0], first[1]), to_f16x2(first[2], first[3]),
                                    to_f16x2(second[0], second[1]), to_f16x2(second[2], second[3])};
            UNROLL for (u32 i = 0; i < VALUE_DIM / 16; i++) {
                u32 b[4];
                load_matrices_transposed(b, values + step * 16 * VALUE_ROW + 32 * i);
                mma_f16(sums[2 * i], weights, b[0], b[1]), mma_f16(sums[2 * i + 1], weights, b[2], b[3]);
            }
        }
    }

    INLINE void multiply_keys(float (&scores)[PAGE_TOKENS / 8][4], u32 page, u32 query_plane, u32 key_plane) const {
        const u32 queries = shared_address(shared) + query_plane * QUERY_PLANE + (first_query + lane % 16) * KEY_ROW + lane / 16 * 16;
        const u32 keys = stage(page) + key_plane * KEY_PLANE + (lane / 16 * 8 + lane % 8) * KEY_ROW + lane / 8 % 2 * 16;
        UNROLL for (u32 step = 0; step < DIM / 16; step++) {
            u32 q[4], k[4];
            load_matrices(q, queries + 32 * step);
            UNROLL for (u32 i = 0; i < PAGE_TOKENS / 16; i++) {
                load_matrices(k, keys + i * 16 * KEY_ROW + 32 * step);
                mma_f16(scores[2 * i], q, k[0], k[1]), mma_f16(scores[2 * i + 1], q, k[2], k[3]);
            }
        }
    }

    // Turns one query's scores into weights. A page of which the query sees nothing changes nothing, to the bit.
    INLINE void softmax(float (&scores)[PAGE_TOKENS / 8][4], u32 half, u32 first_key) {
        constexpr u32 KEYS = PAGE_TOKENS / 4;
        const auto score = [&](u32 i) -> float & { return scores[i / 2][2 * half + i % 2]; };
        const auto key = [&](u32 i) { return first_key + i / 2 * 8 + i % 2; };
        if (a.buckets) {
            const u32 position = task.row.position + row_offset(own_query(half)), own_head = head(own_query(half));
            UNROLL for (u32 i = 0; i < KEYS; i++) score(i) += a.bias(position, key(i), own_head);
        }
        if (a.capped_scale != 0.0f) {
            UNROLL for (u32 i = 0; i < KEYS; i++) score(i) = tanh_by_sigmoid(__fmul_rn(score(i), a.capped_scale));
        }
        float raised = highest[half];
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            const bool is_visible = key(i) - visible[half].start < visible[half].end - visible[half].start;
            score(i) = is_visible ? __fmul_rn(score(i), a.scale) : 2 * NO_SCORE;
            raised = fmaxf(raised, score(i));
        }
        raised = reduce_warp<4>(raised, Max());
        const float factor = exp2_approx(highest[half] - raised);
        highest[half] = raised, total[half] = __fmul_rn(total[half], factor);
        UNROLL for (u32 i = 0; i < KEYS; i++) score(i) = exp2_approx(score(i) - raised), total[half] += score(i);
        UNROLL for (u32 i = 0; i < VALUE_DIM / 4; i++) sums[i / 2][2 * half + i % 2] *= factor;
    }

    INLINE void merge_segment() {
        UNROLL for (u32 half = 0; half < 2; half++) merged[half].add_segment(highest[half], reduce_warp<4>(total[half], Sum()));
        UNROLL for (u32 i = 0; i < VALUE_DIM / 2; i++) {
            merged_sums[i / 4][i % 4] = merged[i / 2 % 2].mix(merged_sums[i / 4][i % 4], sums[i / 4][i % 4]);
        }
    }

    // Merging a single segment into nothing is exact, so a split task can write the merged sums too.
    INLINE void write(u32 half, bool is_split) const {
        const u32 own_head = head(own_query(half)), first_column = first_value + lane % 4 * 2;
        if (is_split) {
            auto *pairs = reinterpret_cast<Vector<float, 2> *>(a.partial(task.row, task.segment, own_head));
            if (first_column == 0) pairs[0] = {{merged[half].highest, merged[half].total}};
            UNROLL for (u32 i = 0; i < VALUE_DIM / 8; i++) {
                const u32 column = first_column + 8 * i;
                if (column < a.heads.dim) pairs[1 + column / 2] = {{merged_sums[i][2 * half], merged_sums[i][2 * half + 1]}};
            }
            return;
        }
        const u32 row = task.row_index + row_offset(own_query(half));
        const float normalizer = a.normalizer(merged[half], own_head);
        UNROLL for (u32 i = 0; i < VALUE_DIM / 8; i++) {
            const u32 column = first_column + 8 * i;
            if (column >= a.heads.dim) continue;
            const auto result = [&](u32 j) { return a.result(merged_sums[i][2 * half + j], normalizer, row, own_head, column + j); };
            a.output.write_pair(row, own_head * a.heads.dim + column, result(0), result(1));
        }
    }
};

// With room for fewer QUERIES than a task may have, a task is taken in parts.
template <u32 DIM, u32 KEY_PLANES, u32 STAGES, u32 QUERIES = TASK_QUERIES> INLINE void run_tasks(const Attention &a) {
    extern __shared__ __align__(16) u8 shared[];
    constexpr u32 PARTS = TASK_QUERIES / QUERIES;
    for (u32 index = blockIdx.x; index < u32(a.task_list->len) * a.heads.kv; index += gridDim.x) {
        _Pragma("unroll 1") for (u32 first = 0; first < TASK_QUERIES; first += QUERIES) {
            Task task = a.task_list->tasks[index / a.heads.kv];
            if (PARTS > 1) {
                if (first >= task.queries) break;
                task.first_head += first, task.queries = min(QUERIES, task.queries - first);
            }
            Flash<DIM, KEY_PLANES, STAGES, QUERIES>(a, task, index % a.heads.kv, shared).run();
            // The next task overwrites what slower warps may still be reading.
            __syncthreads();
        }
    }
}

KERNEL(THREADS) attention_64(Attention a) { run_tasks<64, 1, 4>(a); }
KERNEL(THREADS) attention_128(Attention a) { run_tasks<128, 1, 3>(a); }
KERNEL(THREADS) attention_256(Attention a) { run_tasks<256, 1, 2>(a); }
KERNEL(THREADS) attention_512(Attention a) { run_tasks<512, 1, 2>(a); }
// For GPUs whose blocks have only 99 KiB of shared memory.
KERNEL(THREADS) attention_512_lean(Attention a) { run_tasks<512, 1, 2, WARP_QUERIES>(a); }
KERNEL(THREADS) attention_64_wide(Attention a) { run_tasks<64, 2, 4>(a); }
KERNEL(THREADS) attention_128_wide(Attention a) { run_tasks<128, 2, 2>(a); }

// A block finishes one head of one row, if that row was split.
KERNEL(THREADS) attention_merge(Attention a) {
    const Row row = a.rows[blockIdx.x];
    if (row.first_partial == NONE) return;
    const Keys keys = a.keys_of(row.position, row.input_tokens);
    const u32 head = blockIdx.y, first = segment_of(keys.start / PAGE_TOKENS), last = segment_of((keys.end - 1) / PAGE_TOKENS);
    _Pragma("unroll 1") for (u32 column = threadIdx.x; column < a.heads.dim; column += THREADS) {
        Merged merged;
        float sum = 0.0f;
        // Several segments are read before the first is waited for. Merging an empty one changes no bit.
        constexpr u32 IN_FLIGHT = 8;
        _Pragma("unroll 1") for (u32 segment = first; segment <= last; segment += IN_FLIGHT) {
            float highest[IN_FLIGHT], totals[IN_FLIGHT], sums[IN_FLIGHT];
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
                const float *partial = a.partial(row, min(segment + i, last), head);
                highest[i] = partial[0], totals[i] = partial[1], sums[i] = partial[2 + column];
            }
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
                const bool exists = segment + i <= last;
                merged.add_segment(exists ? highest[i] : NO_SCORE, exists ? totals[i] : 0.0f);
                sum = merged.mix(sum, exists ? sums[i] : 0.0f);
            }
        }
        a.output.write(blockIdx.x, head * a.heads.dim + column, a.result(sum, a.normalizer(merged, head), blockIdx.x, head, column));
    }
}

// The twin of all the above, for heads of any size. A warp takes 32 dimensions of one head of one row.
KERNEL(WARP) attention_plain(Attention a) {
    const Row row = a.rows[blockIdx.x];
    if (!row.pages) return;
    const Heads heads = a.heads;
    const u32 head = blockIdx.y, column = blockIdx.z * WARP + threadIdx.x;
    const float *query = a.query(blockIdx.x, head);
    const Keys keys = a.keys_of(row.position, row.input_tokens);
    Merged merged;
    float sum = 0.0f;
    _Pragma("unroll 1") for (u32 key = keys.start; key < keys.end; key++) {
        const u16 *token = heads.planes(row.pages[key / PAGE_TOKENS], a.layer, head / heads.group()) +
                           key % PAGE_TOKENS * heads.padded_dim();
        float score = 0.0f;
        _Pragma("unroll 1") for (u32 i = threadIdx.x; i < heads.dim; i += WARP) {
            const float rest = heads.key_planes == 2 ? from_f16(token[heads.plane_len() + i]) : 0.0f;
            score = fmaf(query[i], from_f16(token[i]) + rest, score);
        }
        score = reduce_warp(score, Sum()) * a.growth(row.position) + (a.buckets ? a.bias(row.position, key, head) : 0.0f);
        if (a.capped_scale != 0.0f) score = tanhf(score * a.capped_scale);
        merged.add_segment(score * a.scale, 1.0f);
        sum = merged.mix(sum, column < heads.dim ? from_f16(token[heads.key_planes * heads.plane_len() + column]) : 0.0f);
    }
    if (column >= heads.dim) return;
    a.output.write(blockIdx.x, head * heads.dim + column, a.result(sum, a.normalizer(merged, head), blockIdx.x, head, column));
}
