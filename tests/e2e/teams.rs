//! Teams' keys, limits, privacy and usage.
