//! The tests that download a model.

mod footprint;
mod reference;
