//! The data in an instance's `Store`: its memory limiter, and the host functions that it imports.

use std::sync::Arc;

use wasmtime::{ResourceLimiter, Result, bail, ensure};
use wasmtime_wasi::{WasiCtxView, WasiView};

use super::meter::Meter;
use super::wasi::Wasi;
use super::wit;
use crate::usage::FailureCause;
use crate::vocabulary::{Token, Tokenize};

/// Epochs do not interrupt a host call, so its input is bounded instead.
const MAX_ENCODE_BYTES: usize = 64 << 10;

/// The limits on the size of one instance and of the values that it passes to the host.
#[derive(Clone, Copy)]
pub(crate) struct InstanceLimits {
    /// The size of the memories and tables as `init` leaves them.
    pub(crate) base_bytes: u64,
    /// How much the instance may grow beyond `base_bytes`.
    pub(crate) growth_bytes: u64,
    pub(crate) value_bytes: u64,
}

pub(super) struct HostState {
    pub(super) limits: InstanceLimits,
    pub(super) meter: Arc<Meter>,
    pub(super) encoder: Option<Arc<dyn Tokenize>>,
    /// Created on first use, since most plugins never call WASI.
    pub(super) wasi: Option<Box<Wasi>>,
}

impl HostState {
    /// One limit covers all memories and tables together. Exceeding it traps rather than failing the
    /// allocation, so that the error can name the limit.
    fn grow(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
        unit_bytes: usize,
    ) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let InstanceLimits { base_bytes, growth_bytes, .. } = self.limits;
        let added_bytes = desired.saturating_sub(current).saturating_mul(unit_bytes) as u64;
        let total_bytes = self.meter.memory_bytes().saturating_add(added_bytes);
        let asked_bytes = total_bytes.saturating_sub(base_bytes);
        if asked_bytes > growth_bytes {
            self.meter.set_failure_cause(FailureCause::Memory);
            bail!("it wanted {asked_bytes} bytes, over its memory limit of {growth_bytes}");
        }
        self.meter.set_memory_bytes(total_bytes);
        Ok(true)
    }
}

impl ResourceLimiter for HostState {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }

    // A component that links an interpreter and its libraries has dozens of core instances.
    fn instances(&self) -> usize {
        128
    }

    fn tables(&self) -> usize {
        16
    }

    // Each memory reserves over 4 GiB of address space.
    fn memories(&self) -> usize {
        2
    }
}

impl WasiView for HostState {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.get_or_insert_with(|| Box::new(Wasi::new())).view()
    }
}

impl wit::types::Host for HostState {}

impl wit::log::Host for HostState {
    fn write(&mut self, line: String) -> Result<()> {
        self.meter.write_log(line);
        Ok(())
    }
}

impl wit::tokenizer::Host for HostState {
    fn encode(&mut self, bytes: Vec<u8>) -> Result<Vec<Token>> {
        let Some(encoder) = &self.encoder else { bail!("it called `encode` where there is no tokenizer") };
        let length = bytes.len();
        ensure!(
            length <= MAX_ENCODE_BYTES,
            "it gave `encode` {length} bytes, over the limit of {MAX_ENCODE_BYTES}"
        );
        Ok(encoder.encode(&bytes))
    }
}
