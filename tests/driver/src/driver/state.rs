//! The driver's state: a context for each device, and the objects that handles name.

use std::any::{Any, type_name};
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use super::queue::{Capture, Stream};
use crate::address_space::AddressSpace;
use crate::control::{Control, DeviceState, Usage};
use crate::error::{Result, Status, require, violation};

/// What the API gives out for a context, a stream, a module and so on. No handle is used twice.
pub type Handle = usize;

const FIRST_CONTEXT: Handle = 0x1000;
const FIRST_OBJECT: Handle = 0x10000;

thread_local! {
    static CURRENT_DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
}

pub struct Driver {
    control: &'static Control,
    is_initialized: AtomicBool,
    pub(super) contexts: Vec<Context>,
    pub(super) addresses: AddressSpace,
    objects: Mutex<HashMap<Handle, Object>>,
    next_handle: AtomicUsize,
    pub(super) captures: Mutex<Vec<Capture>>,
}

/// A device's primary context.
pub(super) struct Context {
    pub device: usize,
    pub state: &'static DeviceState,
    usage: OnceLock<&'static Usage>,
    retain_count: AtomicU32,
    pub fault: Mutex<Option<Status>>,
    pub default_stream: Arc<Stream>,
    /// Makes checking the free memory and reserving it a single step.
    pub reservation_lock: Mutex<()>,
}

struct Object {
    device: usize,
    value: Arc<dyn Any + Send + Sync>,
}

impl Context {
    pub(super) fn check_health(&self) -> Result {
        if self.state.lost.load(SeqCst) {
            return Err(Status::EccUncorrectable.into());
        }
        self.fault.lock().unwrap().map_or(Ok(()), |status| Err(status.into()))
    }

    pub(super) fn usage(&self) -> &Usage {
        self.usage.get_or_init(|| self.state.claim_usage().expect("too many processes use one stand-in"))
    }
}

impl Driver {
    pub fn new(control: &'static Control) -> Self {
        let context = |(device, state)| Context {
            device,
            state,
            usage: OnceLock::new(),
            retain_count: AtomicU32::new(0),
            fault: Mutex::new(None),
            default_stream: Arc::new(Stream::new(device)),
            reservation_lock: Mutex::new(()),
        };
        Self {
            control,
            is_initialized: AtomicBool::new(false),
            contexts: control.devices().iter().enumerate().map(context).collect(),
            addresses: AddressSpace::default(),
            objects: Mutex::default(),
            next_handle: AtomicUsize::new(FIRST_OBJECT),
            captures: Mutex::default(),
        }
    }

    /// The status of a call. A violation is recorded against the thread's current device.
    pub fn report(&self, function: &str, result: Result) -> Status {
        let Err(error) = result else { return Status::Success };
        if let Some(message) = error.violation {
            self.control.record_violation(CURRENT_DEVICE.get(), &format!("{function}: {message}"));
        }
        error.status
    }

    pub fn initialize(&self, flags: u32) -> Result {
        require!(flags == 0, InvalidValue, "the flags must be zero");
        self.is_initialized.store(true, SeqCst);
        self.device_count().map(drop)
    }

    pub fn device_count(&self) -> Result<usize> {
        require!(self.is_initialized.load(SeqCst), NotInitialized, "cuInit has not been called");
        if self.contexts.is_empty() { Err(Status::NoDevice.into()) } else { Ok(self.contexts.len()) }
    }

    pub(super) fn context(&self, device: i32) -> Result<&Context> {
        self.device_count()?;
        Ok(self.contexts.get(device as usize).ok_or(Status::InvalidDevice)?)
    }

    /// The calling thread's context, if it can still be used.
    pub(super) fn current(&self) -> Result<&Context> {
        self.device_count()?;
        let device =
            CURRENT_DEVICE.get().ok_or_else(|| violation!(InvalidContext, "the thread has no context"))?;
        let context = &self.contexts[device];
        require!(
            context.retain_count.load(SeqCst) > 0,
            ContextIsDestroyed,
            "the thread's context was released"
        );
        context.check_health()?;
        Ok(context)
    }

    pub fn retain_context(&self, device: i32) -> Result<Handle> {
        let context = self.context(device)?;
        context.check_health()?;
        let _objects = self.objects.lock().unwrap();
        context.retain_count.fetch_add(1, SeqCst);
        Ok(FIRST_CONTEXT + context.device)
    }

    /// The last release destroys the context's objects and memory, and clears its fault.
    pub fn release_context(&self, device: i32) -> Result {
        let context = self.context(device)?;
        let mut objects = self.objects.lock().unwrap();
        require!(context.retain_count.load(SeqCst) > 0, InvalidContext, "the context is not retained");
        if context.retain_count.fetch_sub(1, SeqCst) == 1 {
            objects.retain(|_, object| object.device != context.device);
            self.addresses.free_all_of(context.device);
            self.captures.lock().unwrap().retain(|capture| capture.stream.device != context.device);
            context.default_stream.discard_work();
            context.usage().held_bytes.store(0, SeqCst);
            context.usage().reserved_bytes.store(0, SeqCst);
            *context.fault.lock().unwrap() = None;
        }
        Ok(())
    }

    pub fn set_current(&self, handle: Handle) -> Result {
        let device = handle.checked_sub(FIRST_CONTEXT).filter(|&device| device < self.contexts.len());
        self.device_count()?;
        require!(handle == 0 || device.is_some(), InvalidContext, "{handle:#x} is not a context");
        CURRENT_DEVICE.set(device);
        Ok(())
    }

    pub(super) fn register(&self, device: usize, value: Arc<impl Any + Send + Sync>) -> Handle {
        let handle = self.next_handle.fetch_add(8, SeqCst);
        self.objects.lock().unwrap().insert(handle, Object { device, value });
        handle
    }

    pub(super) fn unregister(&self, handle: Handle) {
        self.objects.lock().unwrap().remove(&handle);
    }

    /// The object behind a handle and the context that owns it, whichever context is current.
    pub(super) fn object_in_any_context<T: Any + Send + Sync>(
        &self,
        handle: Handle,
    ) -> Result<(&Context, Arc<T>)> {
        let objects = self.objects.lock().unwrap();
        let found = objects
            .get(&handle)
            .and_then(|object| Some((object.device, object.value.clone().downcast().ok()?)));
        let kind = || type_name::<T>().rsplit(':').next().unwrap_or_default();
        let (device, value) =
            found.ok_or_else(|| violation!(InvalidHandle, "{handle:#x} is not a live {}", kind()))?;
        self.contexts[device].check_health()?;
        Ok((&self.contexts[device], value))
    }

    /// The object behind a handle, which must belong to the current context.
    pub(super) fn object<T: Any + Send + Sync>(&self, handle: Handle) -> Result<(&Context, Arc<T>)> {
        let current = self.current()?.device;
        let (context, value) = self.object_in_any_context(handle)?;
        require!(
            context.device == current,
            InvalidHandle,
            "{handle:#x} belongs to the context of device {}",
            context.device
        );
        Ok((context, value))
    }

    pub(super) fn objects_of<T: Any + Send + Sync>(&self, device: usize) -> Vec<Arc<T>> {
        let objects = self.objects.lock().unwrap();
        let matching = objects.values().filter(|object| object.device == device && object.value.is::<T>());
        matching.filter_map(|object| object.value.clone().downcast().ok()).collect()
    }
}
