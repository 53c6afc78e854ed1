// Turns the queries and keys by rope, and writes the keys and values to their pages. A block takes a row.

struct Store {
    Paging paging;
    // A row ends with the keys and values. The queries before them are turned in place.
    float *x;
    // For each row, the cosines and then the sines.
    const float *rotations;
    u32 x_width;
    // How many dimensions of a head turn. It is 0 without rope.
    u32 rotary;
};

__device__ inline void put(u16 *place, float number) { *place = to_f16(number); }
__device__ inline void put(float *place, float number) { *place = number; }

template <typename T> __device__ void store_row(const Store &a) {
    constexpr float LARGEST_F16 = 65504.0f;
    const Paging &p = a.paging;
    const Place place = p.places[blockIdx.x];
    const u32 half = a.rotary / 2;
    float *x = a.x + u64(blockIdx.x) * a.x_width;
    const float *cosines = a.rotations + u64(blockIdx.x) * a.rotary, *sines = cosines + half;

    for (u32 pair = threadIdx.x; pair < (p.queries + p.kv) * half; pair += blockDim.x) {
        const u32 i = pair % half;
        float *head = x + pair / half * p.dim;
        const float first = head[i], second = head[i + half];
        head[i] = first * cosines[i] - second * sines[i];
        head[i + half] = second * cosines[i] + first * sines[i];
    }
    __syncthreads();

    const float *source = x + a.x_width - p.token_width();
    T *target = p.page<T>(place, place.position / PAGE_TOKENS) + place.position % PAGE_TOKENS * p.token_width();
    for (u32 i = threadIdx.x; i < p.token_width(); i += blockDim.x) {
        put(target + i, fminf(fmaxf(source[i], -LARGEST_F16), LARGEST_F16));
    }
}

extern "C" __global__ void store(Store a) { a.paging.is_wide ? store_row<float>(a) : store_row<u16>(a); }
