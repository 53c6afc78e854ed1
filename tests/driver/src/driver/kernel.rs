//! Modules, their functions, and the checks of a launch.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::device::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use super::queue::Work;
use super::state::{Driver, Handle};
use crate::error::{Result, Status, require, violation};
use crate::ptx::{Launch, Module};

// The values of `CUfunction_attribute`.
const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
const PREFERRED_CARVEOUT: u32 = 9;

struct LoadedModule {
    module: Arc<Module>,
    /// A function for each of the module's entries.
    functions: Vec<Handle>,
}

struct Function {
    module: Arc<Module>,
    entry: usize,
    max_dynamic_shared_bytes: Mutex<Option<u32>>,
}

pub struct LaunchShape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

impl Driver {
    pub fn load_module(&self, text: &str) -> Result<Handle> {
        let context = self.current()?;
        self.forbid_during_capture(|_| false)?;
        let module = Arc::new(Module::parse(text, context.device)?);
        let [major, minor] = context.state.compute_capability.each_ref().map(|part| part.load(SeqCst));
        require!(
            module.target <= (major, minor),
            InvalidPtx,
            "the target is newer than compute capability {major}.{minor}"
        );
        let function =
            |entry| Function { module: module.clone(), entry, max_dynamic_shared_bytes: Mutex::new(None) };
        let functions =
            (0..module.entries.len()).map(|entry| self.register(context.device, Arc::new(function(entry))));
        Ok(self.register(context.device, Arc::new(LoadedModule { functions: functions.collect(), module })))
    }

    pub fn unload_module(&self, handle: Handle) -> Result {
        let (_, loaded) = self.object::<LoadedModule>(handle)?;
        self.forbid_during_capture(|_| false)?;
        loaded.module.free_variables(&self.addresses);
        loaded.functions.iter().chain([&handle]).for_each(|&handle| self.unregister(handle));
        Ok(())
    }

    pub(super) fn loaded_modules(&self, device: usize) -> Vec<Arc<Module>> {
        self.objects_of::<LoadedModule>(device).iter().map(|loaded| loaded.module.clone()).collect()
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle> {
        let (_, loaded) = self.object::<LoadedModule>(module)?;
        let entry = loaded.module.entries.iter().position(|entry| entry.name == name);
        Ok(loaded.functions[entry.ok_or(Status::NotFound)?])
    }

    pub fn set_function_attribute(&self, function: Handle, attribute: u32, value: i32) -> Result {
        let (context, function) = self.object::<Function>(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_BYTES => {
                let limit = context.state.shared_bytes.load(SeqCst);
                require!(
                    value as u32 <= limit,
                    InvalidValue,
                    "{value} bytes of shared memory are more than the device's {limit}"
                );
                *function.max_dynamic_shared_bytes.lock().unwrap() = Some(value as u32);
            }
            PREFERRED_CARVEOUT => {
                require!((-1..=100).contains(&value), InvalidValue, "{value} is not a percentage")
            }
            _ => return Err(violation!(InvalidValue, "the attribute {attribute} cannot be set")),
        }
        Ok(())
    }

    /// `argument` reads an argument, given its index and its size.
    pub fn launch(
        &self,
        function: Handle,
        shape: LaunchShape,
        stream: Handle,
        argument: impl Fn(usize, usize) -> Result<Vec<u8>>,
    ) -> Result {
        let ((context, function), (_, stream)) = (self.object::<Function>(function)?, self.stream(stream)?);
        let module = function.module.clone();
        let kernel = module.kernel(&module.entries[function.entry], &self.addresses)?;
        let (LaunchShape { grid, block, dynamic_shared_bytes }, name) = (shape, &kernel.name);

        let fits = |shape: [u32; 3], limits: [u32; 3]| {
            shape.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
        };
        require!(fits(grid, MAX_GRID), InvalidValue, "{name} cannot have a grid of {grid:?}");
        let max_threads = kernel.max_threads.unwrap_or(u64::MAX).min(MAX_THREADS.into());
        let is_allowed = fits(block, MAX_BLOCK)
            && u64::from(block.iter().product::<u32>()) <= max_threads
            && kernel.required_block.is_none_or(|required| required == block);
        require!(is_allowed, InvalidValue, "{name} cannot have a block of {block:?}");

        let limit = match *function.max_dynamic_shared_bytes.lock().unwrap() {
            Some(opted_in) => kernel.static_shared_bytes + u64::from(opted_in),
            None => DEFAULT_SHARED_BYTES.into(),
        };
        // `cuFuncSetAttribute` would refuse this, but the kernel is not decoded until now.
        let device_limit = context.state.shared_bytes.load(SeqCst).max(DEFAULT_SHARED_BYTES);
        require!(
            limit <= device_limit.into(),
            InvalidValue,
            "{name} opted in to more shared memory than the device has"
        );
        let shared_bytes = kernel.static_shared_bytes + u64::from(dynamic_shared_bytes);
        require!(
            shared_bytes <= limit,
            InvalidValue,
            "{name} needs {shared_bytes} bytes of shared memory, and may use {limit}"
        );

        let arguments =
            kernel.parameter_bytes.iter().enumerate().map(|(index, &bytes)| argument(index, bytes));
        let arguments = arguments.collect::<Result<_>>()?;
        let launch = Launch { module, kernel, grid, block, dynamic_shared_bytes, arguments };
        self.submit(context, &stream, Work::Kernel(Arc::new(launch)))
    }
}
