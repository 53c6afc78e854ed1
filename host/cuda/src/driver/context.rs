//! Finding the GPUs, and holding the context of one.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::call::{call, check};
use crate::error::Error;

/// CUDA 12.0, which the PTX is built with.
const OLDEST_DRIVER: i32 = 12_000;

/// Ampere brought bf16 tensor cores and `cp.async`.
const OLDEST_GENERATION: i32 = 8;

/// The primary context of a GPU that can run the kernels.
pub(crate) struct Context {
    raw: sys::CUcontext,
    pub(super) device: sys::CUdevice,
    pub ordinal: i32,
    pub name: String,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
}

// SAFETY: The driver API is thread-safe, and a context can be current on several threads.
unsafe impl Send for Context {}
// SAFETY: As above.
unsafe impl Sync for Context {}

/// Opens the driver, and counts the GPUs that it shows to this process.
pub(crate) fn device_count() -> Result<usize, Error> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: The driver writes one integer each time. cudarc panics on a missing library or function,
    // so the library is probed first, and then its version.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::NoDriver);
        }
        call!(cuDriverGetVersion(&raw mut version))?;
        if version < OLDEST_DRIVER {
            return Err(Error::Unsupported(format!(
                "the NVIDIA driver supports CUDA {}.{}, and 12.0 is needed; install driver 525 or later",
                version / 1000,
                version % 1000 / 10
            )));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            result => check("cuInit", result)?,
        }
        call!(cuDeviceGetCount(&raw mut count))?;
    }
    Ok(count as usize)
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Unsupported(match count {
                0 => "the NVIDIA driver finds no GPU".to_owned(),
                1 => format!("there is no cuda:{ordinal}; the only GPU is cuda:0"),
                _ => format!("there is no cuda:{ordinal}; the GPUs are cuda:0 to cuda:{}", count - 1),
            }));
        }
        let (ordinal, mut device, mut name) = (ordinal as i32, 0, [0u8; 256]);
        // SAFETY: The driver writes one integer, and no more of the name than it is told.
        unsafe {
            call!(cuDeviceGet(&raw mut device, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: The driver writes one integer.
            unsafe { call!(cuDeviceGetAttribute(&raw mut value, attribute, device)) }.map(|()| value)
        };

        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < OLDEST_GENERATION {
            let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            return Err(Error::Unsupported(format!(
                "{name} has compute capability {major}.{minor}, and 8.0 (Ampere) or later is needed"
            )));
        }
        if get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::Unsupported(format!("the driver has no memory pools for {name}")));
        }
        let multiprocessors = get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared_bytes = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;

        let mut raw = ptr::null_mut();
        // SAFETY: The driver writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut raw, device))? };
        Ok(Self { raw, device, ordinal, name, multiprocessors, shared_bytes })
    }

    /// Makes it the context of this thread's next calls.
    pub(super) fn bind(&self) -> Result<(), Error> {
        // SAFETY: The context is retained for as long as `self` lives.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// The bytes that no process holds, and all that there are.
    pub fn memory(&self) -> Result<(u64, u64), Error> {
        let (mut free_bytes, mut total_bytes) = (0, 0);
        self.bind()?;
        // SAFETY: The driver writes two sizes.
        unsafe { call!(cuMemGetInfo_v2(&raw mut free_bytes, &raw mut total_bytes))? };
        Ok((free_bytes as u64, total_bytes as u64))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: It was retained once, and everything that was made in it holds an `Arc` of `self`.
        _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
