//! Calling the driver, and turning its result codes into errors.

use std::ffi::{CStr, c_char};
use std::ptr;

use cudarc::driver::sys::{self, CUresult};

use crate::error::Error;

/// Calls a function of the driver. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::call::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<(), Error> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Error::Unsupported(
            "libcuda is the CUDA toolkit's stub and not a driver; take its folder off LD_LIBRARY_PATH"
                .to_owned(),
        )),
        _ => Err(Error::Driver { call, cause: describe(result) }),
    }
}

/// cudarc has no names for the codes of a newer driver, so the driver is asked.
fn describe(result: CUresult) -> String {
    let ask = |function: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: The driver sets the pointer to a static C string, or to null for an unknown code.
        unsafe {
            function(result, &raw mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    };
    format!("{} ({}, {})", ask(sys::cuGetErrorString), ask(sys::cuGetErrorName), result as u32)
}
