//! The variables that a module declares outside its kernels, and the device memory of those in use.

use std::collections::HashMap;
use std::sync::Mutex;

use super::syntax::{Tokens, Variable};
use crate::address_space::{AddressSpace, Kind};
use crate::error::Result;

pub struct ModuleVariables {
    device: usize,
    pub declared: HashMap<String, Variable>,
    /// The addresses of the global and constant variables that a kernel has needed so far.
    allocated: Mutex<HashMap<String, u64>>,
}

impl ModuleVariables {
    pub fn new(device: usize) -> Self {
        Self { device, declared: HashMap::new(), allocated: Mutex::default() }
    }

    /// The address of a global or constant variable, which is allocated on first use.
    #[allow(unsafe_code, reason = "device memory is reached through raw pointers")]
    pub fn address_of(&self, variable: &Variable, text: &str, addresses: &AddressSpace) -> Result<u64> {
        let mut allocated = self.allocated.lock().unwrap();
        if let Some(&address) = allocated.get(&variable.name) {
            return Ok(address);
        }
        let mut bytes = match variable.initializer {
            Some(position) => Tokens::new(text, position).initial_bytes(variable.element)?,
            None => Vec::new(),
        };
        bytes.resize(bytes.len().max(variable.bytes as usize), 0);
        let allocation = addresses.allocate(self.device, Kind::Variable, bytes.len() as u64)?;
        // SAFETY: The allocation is as long as `bytes`, and nothing else knows of it yet.
        unsafe { allocation.host(allocation.address).copy_from(bytes.as_ptr(), bytes.len()) };
        allocated.insert(variable.name.clone(), allocation.address);
        Ok(allocation.address)
    }

    pub fn free(&self, addresses: &AddressSpace) {
        self.allocated.lock().unwrap().drain().for_each(|(_, address)| addresses.free(address));
    }
}
