//! A device for each test, and short ways to run a kernel on it.

use std::ffi::{CString, c_void};
use std::ptr::null;

use stand_in_driver::{Device, Gpu, StandIn};

pub const MEMORY_BYTES: u64 = 1 << 20;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const INVALID_CONTEXT: u32 = 201;
pub const ECC_UNCORRECTABLE: u32 = 214;
pub const INVALID_PTX: u32 = 218;
pub const INVALID_HANDLE: u32 = 400;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const ILLEGAL_INSTRUCTION: u32 = 715;
pub const MISALIGNED_ADDRESS: u32 = 716;
pub const LAUNCH_FAILED: u32 = 719;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;

/// Calls a function of the driver, whose signature is taken from the arguments, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        $crate::support::Arguments::pass_to(($($argument,)*), stringify!($name))
    };
}

/// Calls a function that must succeed. With a leading `_`, it gives what the function writes there.
macro_rules! call {
    ($name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = 0u64;
        call!($name(&raw mut result $(, $argument)*));
        result
    }};
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(status!($name($($argument),*)), 0, stringify!($name))
    };
}

pub trait Arguments {
    fn pass_to(self, function: &str) -> u32;
}

macro_rules! arguments {
    ($(($($ty:ident),*))*) => {$(
        impl<$($ty),*> Arguments for ($($ty,)*) {
            #[allow(non_snake_case, reason = "each value is named after its type")]
            fn pass_to(self, function: &str) -> u32 {
                let ($($ty,)*) = self;
                // SAFETY: The tests pass arguments of the types that `cuda.h` declares.
                unsafe { std::mem::transmute::<*mut c_void, extern "C" fn($($ty),*) -> u32>(symbol(function))($($ty),*) }
            }
        }
    )*};
}

arguments! { () (A) (A, B) (A, B, C) (A, B, C, D) (A, B, C, D, E, F, G, H, I, J, K) }

pub fn stand_in() -> &'static StandIn {
    StandIn::in_process(&[Device::with_memory(MEMORY_BYTES); 256])
}

fn symbol(name: &str) -> *mut c_void {
    stand_in();
    let c_name = CString::new(name).unwrap();
    // SAFETY: Both strings end in NUL.
    let symbol =
        unsafe { libc::dlsym(libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW), c_name.as_ptr()) };
    assert!(!symbol.is_null(), "{name} is not exported");
    symbol
}

/// A kernel named `test`. Its body finds the address of the data in `%data`, its thread's number in
/// `%t`, and the address of that thread's word of the data in `%own`.
pub fn kernel(body: &str) -> CString {
    CString::new(format!(
        ".version 8.0
        .target sm_80
        .address_size 64
        .extern .shared .align 16 .b8 dynamic[];
        .global .align 4 .u32 table[3] = {{7, -8, 9}};
        .visible .entry test(.param .u64 data) .maxntid 128, 1, 1 {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %t, %r<16>; .reg .b64 %data, %own, %d<4>;
            ld.param.u64 %data, [data]; // A brace in a comment ends nothing. }}
            mov.u32 %t, %tid.x;
            mad.wide.u32 %own, %t, 4, %data;
            {body}
        }}"
    ))
    .unwrap()
}

/// An unused device whose context is current, and a stream on it.
pub struct Fixture {
    pub gpu: Gpu,
    pub context: u64,
    pub stream: u64,
}

impl Fixture {
    pub fn new() -> Self {
        let gpu = stand_in().unused_gpu();
        call!(cuInit(0));
        let context = call!(cuDevicePrimaryCtxRetain(_, gpu.ordinal() as i32));
        call!(cuCtxSetCurrent(context));
        Self { gpu, context, stream: call!(cuStreamCreateWithPriority(_, 1, 0)) }
    }

    /// The same device with another stream, for the calling thread.
    pub fn fork(&self) -> Self {
        call!(cuCtxSetCurrent(self.context));
        Self {
            gpu: self.gpu.clone(),
            context: self.context,
            stream: call!(cuStreamCreateWithPriority(_, 1, 0)),
        }
    }

    pub fn upload(&self, words: &[u32]) -> u64 {
        let address = call!(cuMemAlloc_v2(_, size_of_val(words)));
        call!(cuMemcpyHtoDAsync_v2(address, words.as_ptr(), size_of_val(words), self.stream));
        address
    }

    pub fn download(&self, address: u64, len: usize) -> Vec<u32> {
        let mut words = vec![0; len];
        call!(cuMemcpyDtoHAsync_v2(words.as_mut_ptr(), address, 4 * len, self.stream));
        words
    }

    pub fn load(&self, body: &str) -> u64 {
        let module = call!(cuModuleLoadData(_, kernel(body).as_ptr()));
        call!(cuModuleGetFunction(_, module, c"test".as_ptr()))
    }

    pub fn launch(&self, function: u64, [blocks, threads, shared_bytes]: [u32; 3], data: u64) -> u32 {
        let arguments = [&raw const data];
        status!(cuLaunchKernel(
            function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            shared_bytes,
            self.stream,
            arguments.as_ptr(),
            null::<u8>()
        ))
    }

    pub fn synchronize(&self) -> u32 {
        status!(cuStreamSynchronize(self.stream))
    }

    /// Runs one block, and gives the data afterwards.
    pub fn run(&self, body: &str, threads: u32, data: &[u32]) -> Vec<u32> {
        let address = self.upload(data);
        assert_eq!(
            (self.launch(self.load(body), [1, threads, 1024], address), self.synchronize()),
            (0, 0),
            "{body}"
        );
        self.download(address, data.len())
    }

    /// Checks that a call failed, and that the latest violation says why.
    #[track_caller]
    pub fn assert_violation(&self, status: u32, expected: u32, words: &str) {
        let latest = self.gpu.violations().pop().unwrap_or_default();
        assert!(
            status == expected && latest.contains(words),
            "wanted {expected} `{words}`, got {status} `{latest}`"
        );
    }
}
