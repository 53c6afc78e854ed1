//! What `bulkhead doctor` finds out about the machine. None of it is stable.

use std::num::NonZeroUsize;

use bulkhead_cpu::Isa;
use bulkhead_cuda::CudaRuntime;

use crate::process::machine_memory_bytes;
use crate::units::size;

/// One line of the report.
pub struct Finding {
    /// Such as `memory` or `cuda:0`.
    pub subject: String,
    /// What was found.
    pub detail: String,
    /// Whether something that is there does not work.
    pub is_fault: bool,
}

/// Looks at the processor, the memory and every GPU, and runs their start-up checks.
pub fn examine() -> Vec<Finding> {
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut findings = vec![
        finding("cpu", Ok(format!("{}, {cores} threads", std::env::consts::ARCH))),
        finding("memory", Ok(size(machine_memory_bytes()))),
    ];

    let chosen = Isa::chosen();
    findings.extend(chosen.err().map(|cause| finding("kernels", Err(cause.to_owned()))));
    findings.extend(Isa::available().map(|isa| {
        let result = match isa.passes_self_check() {
            true if chosen == Ok(isa) => Ok("passed, and is used".to_owned()),
            true => Ok("passed".to_owned()),
            false => Err("disagrees with the portable kernels".to_owned()),
        };
        finding(format!("kernels {}", isa.name()), result)
    }));

    match CudaRuntime::device_count() {
        // Having no GPU is no fault, but the reason may be news.
        Err(cause) => findings.push(finding("gpu", Ok(format!("none: {cause}")))),
        Ok(0) => findings.push(finding("gpu", Ok("none: the NVIDIA driver sees no GPU".to_owned()))),
        Ok(count) => findings.extend((0..count).flat_map(gpu)),
    }
    findings
}

fn gpu(ordinal: usize) -> Vec<Finding> {
    let device = format!("cuda:{ordinal}");
    let runtime = match CudaRuntime::open(ordinal, 1) {
        Ok(runtime) => runtime,
        Err(cause) => return vec![finding(device, Err(cause.to_string()))],
    };
    let memory = runtime.memory();
    let mut findings = vec![
        finding(&device, Ok(runtime.device_name().to_owned())),
        finding(
            format!("{device} memory"),
            Ok(format!("{} free of {}", size(memory.free_bytes), size(memory.total_bytes))),
        ),
    ];
    findings.extend(runtime.kernel_checks().iter().map(|check| {
        let result = check.fault.clone().map_or(Ok("passed, and is used".to_owned()), Err);
        finding(format!("{device} {}", check.kernel), result)
    }));
    findings
}

fn finding(subject: impl Into<String>, result: Result<String, String>) -> Finding {
    let is_fault = result.is_err();
    let (Ok(detail) | Err(detail)) = result;
    Finding { subject: subject.into(), detail, is_fault }
}
