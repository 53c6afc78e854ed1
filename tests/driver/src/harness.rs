//! What a test uses to set up the stand-in, to watch it and to make it fail.

use std::ffi::{CString, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use tempfile::TempDir;

use crate::control::{Control, DeviceState, FOLDER_VARIABLE};
use crate::device::Device;

/// How long [`Gpu::wait_until_paused`] waits before it fails the test.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(300);

/// A set of devices, and a folder from which programs load the driver for them.
pub struct StandIn {
    folder: TempDir,
    control: Arc<Control>,
    handed_out: AtomicUsize,
}

impl StandIn {
    /// Sets up at most 256 devices for child processes, which must be started with [`Self::env`].
    pub fn new(devices: &[Device]) -> Self {
        let name = format!("{}stand_in_driver{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX);
        let library = env::current_exe().expect("the test's own path").with_file_name(name);
        assert!(library.exists(), "cargo should have built {} beside the test", library.display());
        let folder = TempDir::with_prefix("stand-in-driver-").expect("a temporary folder");
        for link in ["libcuda.so", "libcuda.so.1"] {
            std::os::unix::fs::symlink(&library, folder.path().join(link)).expect("a link to the library");
        }
        let control = Control::open(folder.path()).expect("the control file").with_devices(devices);
        Self { folder, control: Arc::new(control), handed_out: AtomicUsize::new(0) }
    }

    /// Loads the stand-in into this process, where `dlopen("libcuda.so")` then finds it.
    ///
    /// A process has one driver, so the first call decides the devices and later calls return the
    /// same stand-in. Ask for many, and let each test take its own with [`Self::unused_gpu`].
    pub fn in_process(devices: &[Device]) -> &'static Self {
        static LOADED: OnceLock<StandIn> = OnceLock::new();
        extern "C" fn remove_folder() {
            if let Some(stand_in) = LOADED.get() {
                let _ = std::fs::remove_dir_all(stand_in.folder.path());
            }
        }
        LOADED.get_or_init(|| {
            let stand_in = Self::new(devices);
            load(stand_in.folder.path(), remove_folder);
            stand_in
        })
    }

    /// The environment variables that make a child process use these devices.
    pub fn env(&self) -> Vec<(&'static str, OsString)> {
        let folder = self.folder.path().as_os_str();
        let mut search_path = folder.to_owned();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            search_path.push(":");
            search_path.push(inherited);
        }
        vec![("LD_LIBRARY_PATH", search_path), (FOLDER_VARIABLE, folder.to_owned())]
    }

    /// The device with this ordinal.
    pub fn gpu(&self, ordinal: usize) -> Gpu {
        let count = self.control.devices().len();
        assert!(ordinal < count, "the stand-in has only {count} devices");
        Gpu { control: self.control.clone(), ordinal }
    }

    /// A device that this method has not returned before.
    pub fn unused_gpu(&self) -> Gpu {
        self.gpu(self.handed_out.fetch_add(1, SeqCst))
    }

    /// Every rule that was broken so far, on any device or on none.
    pub fn violations(&self) -> Vec<String> {
        self.control.violations().into_iter().map(|(_, message)| message).collect()
    }
}

/// Loads the library in `folder` for good. A static is never dropped, so `at_exit` cleans up.
#[allow(unsafe_code, reason = "the library is loaded and called through the C ABI")]
fn load(folder: &Path, at_exit: extern "C" fn()) {
    let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes()).expect("a path has no NUL");
    // SAFETY: The strings end in NUL, and `standInAttach` is this crate's own function of this type.
    unsafe {
        let library = libc::dlopen(c_path(&folder.join("libcuda.so")).as_ptr(), libc::RTLD_NOW);
        assert!(
            !library.is_null(),
            "cannot load the stand-in: {:?}",
            std::ffi::CStr::from_ptr(libc::dlerror())
        );
        let attach: Option<unsafe extern "C" fn(*const c_char) -> bool> =
            std::mem::transmute(libc::dlsym(library, c"standInAttach".as_ptr()));
        let attach = attach.expect("the library exports standInAttach");
        assert!(attach(c_path(folder).as_ptr()), "the stand-in was already in use");
        libc::atexit(at_exit);
    }
}

/// One device of a [`StandIn`]. Its methods work at any time, whichever process uses the device.
#[derive(Clone)]
pub struct Gpu {
    control: Arc<Control>,
    ordinal: usize,
}

impl Gpu {
    fn state(&self) -> &DeviceState {
        &self.control.devices()[self.ordinal]
    }

    /// The number that `cuDeviceGet` takes.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The bytes in live allocations. Freed memory that a pool keeps is not among them.
    pub fn held_bytes(&self) -> u64 {
        self.state().total(|usage| &usage.held_bytes)
    }

    /// The free memory that `cuMemGetInfo` reports.
    pub fn free_bytes(&self) -> u64 {
        self.state().free_bytes()
    }

    /// From now on another program holds this much memory in all. Zero gives it back.
    pub fn take_memory(&self, bytes: u64) {
        self.state().taken_bytes.store(bytes, SeqCst);
    }

    /// Makes every later call on the device's context fail, as after an uncorrectable ECC error.
    pub fn lose(&self) {
        self.state().lost.store(true, SeqCst);
    }

    /// Makes `mma` leave out a quarter of the products in each sum.
    pub fn break_tensor_cores(&self) {
        self.state().broken_tensor_cores.store(true, SeqCst);
    }

    /// Holds each stream before any kernel whose name starts with `prefix`, until [`Self::resume`].
    pub fn pause_at(&self, prefix: &str) {
        self.state().breakpoint.set(prefix);
    }

    /// Whether a stream has been held since the last [`Self::pause_at`].
    pub fn is_paused(&self) -> bool {
        self.state().breakpoint.is_hit()
    }

    /// Blocks until a stream is held, and panics if none is within five minutes.
    pub fn wait_until_paused(&self) {
        let start = Instant::now();
        while !self.is_paused() {
            assert!(start.elapsed() < PAUSE_TIMEOUT, "no stream reached the kernel to pause at");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Lets the held streams go on.
    pub fn resume(&self) {
        self.state().breakpoint.clear();
    }

    /// Every rule that was broken so far on this device.
    pub fn violations(&self) -> Vec<String> {
        let all = self.control.violations().into_iter();
        all.filter(|(device, _)| *device == Some(self.ordinal)).map(|(_, message)| message).collect()
    }
}

macro_rules! counts {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// What was asked of a device. Subtract an earlier reading to see what happened since.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counts {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl std::ops::Sub for Counts {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($field: self.$field - earlier.$field,)* }
            }
        }

        impl Gpu {
            /// What was asked of the device so far. Work counts when it is queued on a stream.
            pub fn counts(&self) -> Counts {
                Counts { $($field: self.state().counters.$field.load(SeqCst),)* }
            }
        }
    };
}

counts! {
    /// Allocations of device memory and of pinned host memory.
    allocations,
    /// Frees of either kind of memory.
    frees,
    /// Kernels that were launched outside graphs.
    kernel_launches,
    /// Launches of whole graphs.
    graph_launches,
    /// Copies to the host, including those that a launched graph makes.
    copies_to_host,
    /// The bytes in those copies.
    bytes_to_host,
    /// Copies from the host, including those that a launched graph makes.
    copies_to_device,
    /// The bytes in those copies.
    bytes_to_device,
}
