//! Bulkhead's memory ledger, model residency and batch planning.
