//! What can go wrong with a GPU.

/// A failure to find, open or use a GPU.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The driver's library cannot be opened.
    #[error("the NVIDIA driver is missing (libcuda.so.1 was not found); install it, or use the device cpu")]
    NoDriver,
    /// The driver or the GPU is not one that the kernels run on, or a setting makes no sense.
    #[error("{0}")]
    Unsupported(String),
    /// An allocation failed. The GPU works as before.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// What a step tells the GPU does not fit in the buffer that carries it there.
    #[error("a step sends more than the {0} bytes that a GPU takes at once")]
    TooLarge(usize),
    /// The driver refused a call.
    #[error("{call} failed: {cause}")]
    Driver {
        /// The function of the driver API.
        call: &'static str,
        /// The driver's own description.
        cause: String,
    },
}

impl From<Error> for bulkhead_model::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NoDriver | Error::Unsupported(_) => Self::Input(error.to_string()),
            Error::OutOfMemory => Self::OutOfDeviceMemory,
            Error::TooLarge(_) | Error::Driver { .. } => Self::Internal(error.to_string()),
        }
    }
}
