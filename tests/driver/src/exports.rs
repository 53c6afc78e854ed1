//! The C functions of the shared library. Each has the signature that `cuda.h` gives it.
//!
//! Their callers must pass pointers that are valid as the driver API requires. Null is checked for.

#![allow(unsafe_code, reason = "this is the C ABI")]
#![allow(non_snake_case, reason = "the names are NVIDIA's")]

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use crate::control::{Control, FOLDER_VARIABLE};
use crate::device::Device;
use crate::driver::{Driver, Handle, LaunchShape, PoolProperties};
use crate::error::{Result, Status, describe, require};

/// CUDA 12.0, the oldest that Bulkhead supports.
const VERSION: i32 = 12_000;

static DRIVER: OnceLock<Driver> = OnceLock::new();

fn start(folder: Option<&Path>) -> Driver {
    let control = match folder {
        Some(folder) => Control::open(folder),
        None => Control::private().map(|control| control.with_devices(&[Device::default()])),
    };
    Driver::new(Box::leak(Box::new(control.expect("the stand-in driver's control file"))))
}

/// Tells a library that was loaded into a test's own process which folder controls it.
#[unsafe(no_mangle)]
extern "C" fn standInAttach(folder: In<c_char>) -> bool {
    let folder = folder.c_str().map(|folder| Path::new(OsStr::from_bytes(folder.to_bytes())));
    folder.is_ok_and(|folder| DRIVER.set(start(Some(folder))).is_ok())
}

/// A pointer that the caller gives to be read.
#[repr(transparent)]
struct In<T>(*const T);

/// A pointer that the caller gives to be written.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T: Copy> In<T> {
    fn slice(&self, len: usize) -> Result<&[T]> {
        require!(!self.0.is_null(), InvalidValue, "a pointer is null");
        // SAFETY: The API requires the pointer to be valid for as many elements as the call implies.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }

    fn read(&self) -> Result<T> {
        Ok(self.slice(1)?[0])
    }
}

impl In<c_char> {
    fn c_str(&self) -> Result<&CStr> {
        self.read()?;
        // SAFETY: The API requires a string to end in NUL.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }

    fn text(&self) -> Result<Cow<'_, str>> {
        self.c_str().map(CStr::to_string_lossy)
    }
}

impl<T: Copy> Out<T> {
    fn write_all(&self, values: &[T]) -> Result {
        require!(!self.0.is_null(), InvalidValue, "a pointer is null");
        // SAFETY: The API requires the pointer to be valid for as many elements as the call implies.
        unsafe { self.0.copy_from(values.as_ptr(), values.len()) };
        Ok(())
    }

    fn write(&self, value: T) -> Result {
        self.write_all(&[value])
    }

    fn write_if_wanted(&self, value: T) -> Result {
        if self.0.is_null() { Ok(()) } else { self.write(value) }
    }
}

macro_rules! exports {
    ($driver:ident; $(fn $name:ident($($parameter:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $ty),*) -> u32 {
            let $driver = DRIVER.get_or_init(|| start(std::env::var_os(FOLDER_VARIABLE).as_deref().map(Path::new)));
            let call = || -> Result { $body };
            $driver.report(stringify!($name), call()) as u32
        }
    )*};
}

exports! {
    driver;

    fn cuInit(flags: u32) { driver.initialize(flags) }
    fn cuDriverGetVersion(version: Out<i32>) { version.write(VERSION) }
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) { write_text(name, describe(code).map(|texts| texts.0)) }
    fn cuGetErrorString(code: u32, text: Out<*const c_char>) { write_text(text, describe(code).map(|texts| texts.1)) }

    fn cuDeviceGetCount(count: Out<i32>) { count.write(driver.device_count()? as i32) }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) { device.write(driver.device(ordinal)?) }
    fn cuDeviceGetName(name: Out<u8>, len: i32, device: i32) {
        require!(len > 0, InvalidValue, "there is no room for the name");
        name.write_all(&driver.device_name(device)?.bytes().take(len as usize - 1).chain([0]).collect::<Vec<_>>())
    }
    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) {
        value.write(driver.device_attribute(device, attribute)?)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) { context.write(driver.retain_context(device)?) }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) { driver.release_context(device) }
    fn cuCtxSetCurrent(context: Handle) { driver.set_current(context) }
    fn cuCtxSynchronize() { driver.synchronize_context() }
    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        let range = driver.priority_range()?;
        least.write_if_wanted(range[0]).and(greatest.write_if_wanted(range[1]))
    }

    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let bytes = driver.memory_info()?;
        free.write_if_wanted(bytes[0]).and(total.write_if_wanted(bytes[1]))
    }
    fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) { address.write(driver.allocate(bytes)?) }
    fn cuMemFree_v2(address: u64) { driver.free(address) }
    fn cuMemHostAlloc(address: Out<u64>, bytes: u64, flags: u32) {
        address.write(driver.allocate_pinned(bytes, flags)?)
    }
    fn cuMemFreeHost(address: u64) { driver.free_pinned(address) }

    fn cuMemPoolCreate(pool: Out<Handle>, properties: In<PoolProperties>) {
        pool.write(driver.create_pool(properties.read()?)?)
    }
    fn cuMemPoolDestroy(pool: Handle) { driver.destroy_pool(pool) }
    fn cuMemPoolTrimTo(pool: Handle, keep_bytes: u64) { driver.trim_pool(pool, keep_bytes) }
    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: In<u64>) {
        driver.set_pool_attribute(pool, attribute, || value.read())
    }
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: Out<u64>) {
        value.write(driver.pool_attribute(pool, attribute)?)
    }
    fn cuMemAllocFromPoolAsync(address: Out<u64>, bytes: u64, pool: Handle, stream: Handle) {
        address.write(driver.allocate_from_pool(bytes, pool, stream)?)
    }
    fn cuMemFreeAsync(address: u64, stream: Handle) { driver.free_in_order(address, stream) }

    fn cuMemsetD8Async(target: u64, byte: u8, bytes: u64, stream: Handle) { driver.fill(target, byte, bytes, stream) }
    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: u64, stream: Handle) {
        driver.copy_on_device(target, source, bytes, stream)
    }
    fn cuMemcpyHtoDAsync_v2(target: u64, source: In<u8>, bytes: u64, stream: Handle) {
        // SAFETY: The API requires the source to have this many bytes.
        unsafe { driver.copy_to_device(target, source.0, bytes, stream) }
    }
    fn cuMemcpyDtoHAsync_v2(target: Out<u8>, source: u64, bytes: u64, stream: Handle) {
        // SAFETY: The API requires the target to have this many bytes.
        unsafe { driver.copy_to_host(target.0, source, bytes, stream) }
    }

    fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) {
        stream.write(driver.create_stream(flags)?)
    }
    fn cuStreamSynchronize(stream: Handle) { driver.synchronize_stream(stream) }
    fn cuStreamDestroy_v2(stream: Handle) { driver.destroy_stream(stream) }
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) { driver.begin_capture(stream, mode) }
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        graph.write(0)?;
        graph.write(driver.end_capture(stream)?)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) {
        executable.write(driver.instantiate_graph(graph, flags)?)
    }
    fn cuGraphLaunch(executable: Handle, stream: Handle) { driver.launch_graph(executable, stream) }
    fn cuGraphDestroy(graph: Handle) { driver.destroy_graph(graph) }
    fn cuGraphExecDestroy(executable: Handle) { driver.destroy_graph_exec(executable) }

    fn cuModuleLoadData(module: Out<Handle>, image: In<c_char>) { module.write(driver.load_module(&image.text()?)?) }
    fn cuModuleUnload(module: Handle) { driver.unload_module(module) }
    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: In<c_char>) {
        function.write(driver.function(module, &name.text()?)?)
    }
    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) {
        driver.set_function_attribute(function, attribute, value)
    }
    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared_bytes: u32,
        stream: Handle,
        arguments: In<*const u8>,
        extra: In<*const u8>
    ) {
        require!(extra.0.is_null(), NotSupported, "the stand-in takes arguments only in `kernelParams`");
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        driver.launch(function, LaunchShape { grid, block, dynamic_shared_bytes }, stream, |index, bytes| {
            Ok(In(arguments.slice(index + 1)?[index]).slice(bytes)?.to_vec())
        })
    }
}

fn write_text(target: Out<*const c_char>, text: Option<&'static CStr>) -> Result {
    target.write(text.map_or(std::ptr::null(), CStr::as_ptr))?;
    text.map(drop).ok_or(Status::InvalidValue.into())
}
