//! The Bulkhead inference engine, for embedding in a Rust program.
