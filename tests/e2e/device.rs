//! A device with a budget of its own.
