//! Bulkhead's SIMD kernels and compute thread pool.
