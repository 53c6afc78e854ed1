//! Compiled kernels.

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::call::call;
use super::context::Context;
use crate::error::Error;

/// PTX that the driver has compiled for a GPU. The driver caches the result on disk.
pub(crate) struct Module {
    raw: sys::CUmodule,
    ptx: &'static str,
    context: Arc<Context>,
}

/// A kernel that takes a `P`, with the size of its blocks.
pub(crate) struct Function<P> {
    pub(super) raw: sys::CUfunction,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    _module: Arc<Module>,
    _parameter: PhantomData<fn(P)>,
}

// SAFETY: The driver API is thread-safe.
unsafe impl Send for Module {}
// SAFETY: As above.
unsafe impl Sync for Module {}
// SAFETY: As above.
unsafe impl<P> Send for Function<P> {}
// SAFETY: As above.
unsafe impl<P> Sync for Function<P> {}

impl Module {
    pub fn load(context: &Arc<Context>, ptx: &'static str) -> Result<Arc<Self>, Error> {
        let (text, mut raw) = (CString::new(ptx).expect("PTX is text"), ptr::null_mut());
        context.bind()?;
        // SAFETY: The driver reads a C string and writes one handle.
        unsafe { call!(cuModuleLoadData(&raw mut raw, text.as_ptr().cast()))? };
        Ok(Arc::new(Self { raw, ptx, context: context.clone() }))
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &'static str> {
        self.ptx.split(".entry ").skip(1).filter_map(|entry| Some(entry.split_once('(')?.0))
    }

    /// `shared_bytes` is the dynamic shared memory of a block.
    pub fn function<P>(
        self: &Arc<Self>,
        name: &str,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<Function<P>, Error> {
        // The driver copies as many bytes as the kernel declares, whatever it is given.
        let declaration = format!(" {name}_param_0[{}]\n)", size_of::<P>());
        assert!(self.ptx.contains(&declaration), "{name} does not take a {}", std::any::type_name::<P>());

        let (name, mut raw) = (CString::new(name).expect("it is in the PTX"), ptr::null_mut());
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.context.bind()?;
        // SAFETY: The driver reads a C string and writes one handle.
        unsafe {
            call!(cuModuleGetFunction(&raw mut raw, self.raw, name.as_ptr()))?;
            call!(cuFuncSetAttribute(raw, attribute, shared_bytes as i32))?;
        }
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        Ok(Function { raw, threads, shared_bytes, _module: self.clone(), _parameter: PhantomData })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: Every function holds an `Arc` of the module, so none is left.
        _ = self.context.bind().and_then(|()| unsafe { call!(cuModuleUnload(self.raw)) });
    }
}
