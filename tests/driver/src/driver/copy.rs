//! Copies and fills.

#![allow(unsafe_code, reason = "device memory is reached through raw pointers")]

use super::queue::Work;
use super::state::{Driver, Handle};
use super::transfer::{Direction, Source, Transfer};
use crate::address_space::Kind;
use crate::error::{Error, Result, Status, require};

impl Driver {
    /// A range that is already invalid when the copy is queued is a bad argument, not a sticky fault.
    fn check_range(&self, address: u64, bytes: u64) -> Result {
        let found = self.addresses.find(self.current()?.device, address, bytes);
        found.map(drop).map_err(|error| Box::new(Error { status: Status::InvalidValue, ..*error }))
    }

    fn is_pinned(&self, host: *const u8) -> Result<bool> {
        require!(!host.is_null(), InvalidValue, "the host pointer is null");
        let kind = self.addresses.containing(host as u64).map(|allocation| allocation.kind);
        require!(
            matches!(kind, None | Some(Kind::Pinned)),
            InvalidValue,
            "the host pointer is a device address"
        );
        Ok(kind.is_some())
    }

    fn transfer(&self, transfer: Transfer, stream: Handle) -> Result {
        let (context, stream) = self.stream(stream)?;
        if transfer.bytes == 0 {
            return Ok(());
        }
        self.check_range(transfer.target, transfer.bytes)?;
        match transfer.source {
            Source::Address(source) => {
                self.check_range(source, transfer.bytes)?;
                require!(
                    source.abs_diff(transfer.target) >= transfer.bytes,
                    InvalidValue,
                    "the two ranges overlap"
                );
            }
            Source::Staged(_) => {
                self.forbid_if_captured(&stream).map_err(|error| error.within("pageable memory"))?
            }
            Source::Fill(_) => {}
        }
        self.submit(context, &stream, Work::Transfer(transfer))
    }

    pub fn fill(&self, target: u64, byte: u8, bytes: u64, stream: Handle) -> Result {
        self.transfer(
            Transfer { source: Source::Fill(byte), target, bytes, direction: Direction::OnDevice },
            stream,
        )
    }

    pub fn copy_on_device(&self, target: u64, source: u64, bytes: u64, stream: Handle) -> Result {
        self.transfer(
            Transfer { source: Source::Address(source), target, bytes, direction: Direction::OnDevice },
            stream,
        )
    }

    /// # Safety
    ///
    /// A pageable `source` must be valid for reading `bytes` bytes.
    pub unsafe fn copy_to_device(
        &self,
        target: u64,
        source: *const u8,
        bytes: u64,
        stream: Handle,
    ) -> Result {
        let source = if bytes == 0 || self.is_pinned(source)? {
            Source::Address(source as u64)
        } else {
            self.check_range(target, bytes)?;
            // SAFETY: The caller guarantees that `source` is valid for `bytes` bytes.
            Source::Staged(unsafe { std::slice::from_raw_parts(source, bytes as usize) }.into())
        };
        self.transfer(Transfer { source, target, bytes, direction: Direction::ToDevice }, stream)
    }

    /// A copy to pageable memory waits for the stream, and is done when the call returns.
    ///
    /// # Safety
    ///
    /// A pageable `target` must be valid for writing `bytes` bytes.
    pub unsafe fn copy_to_host(&self, target: *mut u8, source: u64, bytes: u64, stream: Handle) -> Result {
        let direction = Direction::ToHost;
        if bytes == 0 || self.is_pinned(target)? {
            return self.transfer(
                Transfer { source: Source::Address(source), target: target as u64, bytes, direction },
                stream,
            );
        }
        let (context, stream) = self.stream(stream)?;
        self.check_range(source, bytes)?;
        self.forbid_if_captured(&stream).map_err(|error| error.within("pageable memory"))?;
        direction.count(&context.state.counters, bytes);
        self.drain(context, &stream)?;
        let allocation = self.addresses.access(context.device, source, bytes)?;
        // SAFETY: The source was just checked, and the caller vouches for the target.
        unsafe { target.copy_from(allocation.host(source), bytes as usize) };
        Ok(())
    }
}
