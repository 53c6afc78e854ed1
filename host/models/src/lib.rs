//! Bulkhead's checkpoints, tokenizers, forward passes and sampling.
