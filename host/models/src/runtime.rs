//! The threads that all models compute on.

use std::sync::Arc;

use bulkhead_kernels::{Kernels, Pool};

use crate::backend::candle::Device;
use crate::{Error, Isa};

const MAX_THREADS: usize = 1024;

/// Which implementation of the forward pass to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BackendKind {
    /// Bulkhead's own kernels.
    Cpu,
    /// Plain tensor operations.
    Candle,
}

/// A back end and its threads. Clones share them.
#[derive(Clone)]
pub struct Runtime(pub(crate) Compute);

#[derive(Clone)]
pub(crate) enum Compute {
    Cpu(Arc<Kernels>),
    Candle(Arc<Device>),
}

impl Runtime {
    /// Starts the threads. The `cpu` back end counts the caller of a forward pass as one of them.
    pub fn new(backend: BackendKind, threads: usize) -> Result<Runtime, Error> {
        let isa = Isa::chosen().map_err(|cause| Error::Input(cause.to_owned()))?;
        match backend {
            BackendKind::Cpu => Self::with_isa(isa, threads),
            BackendKind::Candle => Ok(Self(Compute::Candle(Arc::new(Device::cpu(checked(threads)?)?)))),
        }
    }

    /// The `cpu` back end on an instruction set of the caller's choice.
    pub fn with_isa(isa: Isa, threads: usize) -> Result<Runtime, Error> {
        let pool = Pool::new(checked(threads)?)
            .map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self(Compute::Cpu(Arc::new(Kernels { isa, pool }))))
    }

    /// Such as `cpu (avx2, 2 threads)`.
    pub fn describe(&self) -> String {
        let (backend, unit) = match &self.0 {
            Compute::Cpu(kernels) => ("cpu", kernels.isa.name()),
            Compute::Candle(_) => ("candle", "cpu"),
        };
        let threads = self.threads();
        format!("{backend} ({unit}, {threads} thread{})", if threads == 1 { "" } else { "s" })
    }

    pub(crate) fn threads(&self) -> usize {
        match &self.0 {
            Compute::Cpu(kernels) => kernels.pool.threads(),
            Compute::Candle(device) => device.threads(),
        }
    }
}

fn checked(threads: usize) -> Result<usize, Error> {
    match threads {
        1..=MAX_THREADS => Ok(threads),
        _ => Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, and is {threads}"))),
    }
}
