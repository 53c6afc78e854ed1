//! Tests of the shared library, through the C functions that a program calls.

#![allow(unsafe_code, reason = "the library is called through the C ABI")]

#[macro_use]
mod support;

mod arithmetic;
mod faults;
mod memory;
mod streams;
mod tensor_cores;
mod threads;
