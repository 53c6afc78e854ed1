//! `bulkhead bench`.
