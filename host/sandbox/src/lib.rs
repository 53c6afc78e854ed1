//! Bulkhead's WebAssembly plugin sandbox.
