//! The driver, NVRTC and cuBLAS, through the cudarc that candle brings.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use candle_core::backend::BackendDevice;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{CUfunction, CUmemPool_attribute, CUmemoryPool, CUresult};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, DriverError, PinnedHostSlice, result};
use candle_core::cuda::cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};
use candle_core::{CudaDevice, Device, Error, Result, Storage, bail};

use super::driver::{Address, Driver, Stream, Usage};
use super::{DeviceMemory, Gemm, Gpu, Kernel, Launch, Launcher, STAGING_BYTES};
use crate::DType;

/// candle has no bf16 below it. The driver translates code for it to any later GPU.
const ARCHITECTURE: ((i32, i32), &str) = ((8, 0), "compute_80");

struct Nvidia {
    name: String,
    /// candle's.
    stream: Arc<CudaStream>,
    blas: Arc<CudaBlas>,
    pool: Handle<CUmemoryPool>,
    functions: Arc<Functions>,
}

/// By name, or why its kernel could not be had. Their modules are unloaded with the context.
struct Functions(HashMap<&'static str, std::result::Result<Handle<CUfunction>, String>>);

struct Lane {
    stream: Arc<CudaStream>,
    staging: PinnedHostSlice<u8>,
    functions: Arc<Functions>,
}

#[derive(Clone, Copy)]
struct Handle<T>(T);

// SAFETY: it wraps only the driver's handles, which any thread may use.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub(super) fn count() -> usize {
    CudaContext::device_count().map_or(0, |count| count as usize)
}

pub(super) fn open(ordinal: usize) -> std::result::Result<Gpu, String> {
    const OTHERWISE: &str = "or use the device cpu";
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Err(format!(
            "the NVIDIA driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, give a container \
             `--gpus all`, {OTHERWISE}"
        )),
        Err(DriverError(code)) => Err(format!(
            "this build has CUDA support, but there is no working NVIDIA driver ({code:?}); install one so \
             that `nvidia-smi` lists a GPU, {OTHERWISE}"
        )),
        Ok(count) if ordinal >= count as usize => {
            Err(format!("there is no cuda:{ordinal}; choose from cuda:0 to cuda:{}", count - 1))
        }
        Ok(_) => start(ordinal).map_err(|cause| {
            // With RUST_BACKTRACE set, candle's errors go on with a backtrace.
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            format!("cannot use cuda:{ordinal}: {cause}; choose another GPU, {OTHERWISE}")
        }),
    }
}

fn start(ordinal: usize) -> Result<Gpu> {
    // `CudaDevice::new` would give each thread a stream of its own, and models load on other threads than they run on.
    let device = CudaDevice::new_with_stream(ordinal)?;
    // SAFETY: no tensor exists yet, and the module's documentation says how streams are kept apart.
    // Tracking would create two events for each tensor.
    unsafe { device.disable_event_tracking() };
    let stream = device.cuda_stream();
    let context = stream.context();
    let (name, capability) = (context.name().w()?, context.compute_capability().w()?);
    if capability < ARCHITECTURE.0 {
        bail!("{name} has compute capability {}.{}, and 8.0 is the least", capability.0, capability.1);
    }
    if !context.has_async_alloc() {
        bail!("the driver has no memory pools for {name}");
    }
    let driver = Nvidia {
        name,
        blas: device.cublas_handle(),
        // SAFETY: the device is the context's. candle's tensors come from this pool.
        pool: Handle(unsafe { result::device::get_mem_pool(context.cu_device()) }.w()?),
        functions: Arc::new(Functions::compile()),
        stream,
    };
    // By default the pool gives back what it can at every wait, and the next step would map it again.
    driver.set(CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
    device.synchronize()?;
    Gpu::new(Device::Cuda(device), Arc::new(driver))
}

pub(super) fn base_address(storage: &Storage) -> Result<Address> {
    use candle_core::cuda::CudaStorageSlice::{BF16, F16, F32, U8, U32};
    use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
    fn of<T>(slice: &CudaSlice<T>) -> Result<Address> {
        Ok(slice.device_ptr(slice.stream()).0)
    }
    let Storage::Cuda(storage) = storage else { bail!("the tensor is not on a GPU") };
    match &storage.slice {
        U8(slice) => of(slice),
        U32(slice) => of(slice),
        BF16(slice) => of(slice),
        F16(slice) => of(slice),
        F32(slice) => of(slice),
        _ => bail!("no kernel takes a tensor of this type"),
    }
}

impl Functions {
    /// For the context of the calling thread.
    fn compile() -> Self {
        let mut functions = HashMap::new();
        for kernel in Kernel::ALL {
            let Some(source) = kernel.source() else { continue };
            let options = CompileOptions { arch: Some(ARCHITECTURE.1), ..CompileOptions::default() };
            let ptx = compile_ptx_with_opts(source, options).map_err(|cause| match cause {
                CompileError::CompileError { log, .. } => {
                    format!("NVRTC refuses it: {}", log.to_string_lossy())
                }
                other => format!("NVRTC failed: {other}"),
            });
            let module = ptx.and_then(|ptx| {
                let text = CString::new(ptx.to_src()).map_err(|cause| cause.to_string())?;
                // SAFETY: it is PTX that ends with a zero.
                unsafe { result::module::load_data(text.as_ptr().cast()) }
                    .map_err(|cause| format!("the driver refuses it: {cause}"))
            });
            for &name in kernel.functions() {
                let function = module.clone().and_then(|module| {
                    let name = CString::new(name).map_err(|cause| cause.to_string())?;
                    // SAFETY: the module was just loaded.
                    unsafe { result::module::get_function(module, name) }.map_err(|cause| cause.to_string())
                });
                functions.insert(name, function.map(Handle));
            }
        }
        Self(functions)
    }

    /// # Safety
    /// See [`Launcher::launch`].
    unsafe fn launch(&self, launch: &Launch<'_>, stream: &CudaStream) -> Result<()> {
        let Handle(function) = self.0[launch.function].clone().map_err(Error::msg)?;
        let (grid, block) = ((launch.blocks, 1, 1), (launch.threads, 1, 1));
        let parameters = &mut [launch.arguments.as_ptr().cast_mut().cast()];
        stream.context().bind_to_thread().w()?;
        // SAFETY: the function has one parameter, which the driver copies before it returns.
        unsafe { result::launch_kernel(function, grid, block, 0, stream.cu_stream(), parameters) }.w()
    }
}

impl Nvidia {
    /// The attribute is one that counts bytes.
    fn get(&self, attribute: CUmemPool_attribute) -> Result<u64> {
        let mut bytes = 0u64;
        self.bind()?;
        // SAFETY: such attributes have 64 bits, and the pool lives as long as the context.
        unsafe { result::mem_pool::get_attribute(self.pool.0, attribute, (&raw mut bytes).cast()) }.w()?;
        Ok(bytes)
    }

    fn set(&self, attribute: CUmemPool_attribute, mut bytes: u64) -> Result<()> {
        self.bind()?;
        // SAFETY: as in `get`.
        unsafe { result::mem_pool::set_attribute(self.pool.0, attribute, (&raw mut bytes).cast()) }.w()
    }
}

impl Driver for Nvidia {
    fn name(&self) -> &str {
        &self.name
    }

    fn bind(&self) -> Result<()> {
        self.stream.context().bind_to_thread().w()
    }

    fn launcher(&self) -> Option<&dyn Launcher> {
        Some(self)
    }

    fn stream(&self, is_urgent: bool) -> Result<Box<dyn Stream>> {
        let context = self.stream.context();
        self.bind()?;
        let (ordinary, urgent) = result::stream::get_priority_range().w()?;
        // These streams do not wait for any other.
        let stream = context.new_stream_with_priority(if is_urgent { urgent } else { ordinary }).w()?;
        // SAFETY: any bytes are valid. cudarc's default flags would make reading them very slow.
        let staging = unsafe { context.alloc_pinned_with_flags(STAGING_BYTES, 0) }.w()?;
        Ok(Box::new(Lane { stream, staging, functions: self.functions.clone() }))
    }

    fn usage(&self) -> Result<Usage> {
        let (free_bytes, total_bytes) = self.stream.context().mem_get_info().w()?;
        let held_bytes = self.get(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(Usage {
            memory: DeviceMemory {
                free_bytes: free_bytes as u64,
                held_bytes,
                total_bytes: total_bytes as u64,
            },
            peak_bytes: self.get(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
        })
    }

    fn reset_peak(&self) -> Result<()> {
        self.set(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
    }

    fn trim(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the pool lives as long as the context, and keeps whatever is in use.
        unsafe { result::mem_pool::trim_to(self.pool.0, 0) }.w()
    }
}

impl Launcher for Nvidia {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.functions.launch(launch, &self.stream) }
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        use cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
        let dtype = match gemm.dtype {
            DType::Bf16 => CUDA_R_16BF,
            DType::F16 => CUDA_R_16F,
            DType::F32 => CUDA_R_32F,
        };
        let ([m, n, k], [a, b, c]) = (gemm.m_n_k, gemm.matrices.map(|address| address as *mut c_void));
        let [alpha, beta] = [&1.0, &gemm.beta].map(|factor| ptr::from_ref::<f32>(factor).cast());
        self.bind()?;
        // SAFETY: the caller vouches for the matrices. The factors are read before it returns.
        #[rustfmt::skip]
        let queued = unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(), CUBLAS_OP_T, CUBLAS_OP_N, m, n, k,
                alpha, a, dtype, k, b, dtype, k,
                beta, c, CUDA_R_32F, gemm.c_stride,
                CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DFALT,
            )
        };
        queued.w()
    }
}

impl Stream for Lane {
    fn staging(&mut self) -> Result<&mut [u8]> {
        self.stream.synchronize().w()?;
        self.staging.as_mut_slice().w()
    }

    unsafe fn send(&mut self, source: Range<usize>, target: Address) -> Result<()> {
        let source = &self.staging.as_slice().w()?[source];
        // SAFETY: the caller vouches for the target. The buffer is lent out again only after a wait.
        unsafe { result::memcpy_htod_async(target, source, self.stream.cu_stream()) }.w()
    }

    unsafe fn fetch(&mut self, source: Address, len_bytes: usize) -> Result<()> {
        let target = &mut self.staging.as_mut_slice().w()?[..len_bytes];
        // SAFETY: the caller vouches for the source. The buffer is lent out again only after a wait.
        unsafe { result::memcpy_dtoh_async(target, source, self.stream.cu_stream()) }.w()
    }

    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.functions.launch(launch, &self.stream) }
    }
}
