//! Each rule that a kernel or a launch can break.

use std::ffi::CString;

use crate::support::*;

#[test]
fn a_bad_kernel_faults_and_the_fault_is_sticky() {
    let cases = [
        ("st.global.u32 [%own+4], 0;", ILLEGAL_ADDRESS, "thread 63: 4 bytes at offset 256 are out of bounds"),
        ("ld.global.u32 %r0, [%own+-4];", ILLEGAL_ADDRESS, "before its allocation"),
        ("ld.global.v2.u32 {%r0, %r1}, [%own];", MISALIGNED_ADDRESS, "thread 1"),
        ("ld.u32 %r0, [0];", ILLEGAL_ADDRESS, "is not allocated"),
        ("ld.param.u64 %d0, [data+8];", ILLEGAL_ADDRESS, "Parameter variable of 8 bytes"),
        ("st.shared.u32 [dynamic+64], 0;", ILLEGAL_ADDRESS, "Shared variable of 64 bytes"),
        (
            ".shared .u32 a[2]; .shared .u32 b[2]; st.shared.u32 [a+8], 0;",
            ILLEGAL_ADDRESS,
            "variable of 8 bytes",
        ),
        (".local .u32 a[2]; st.local.u32 [a+8], 0;", ILLEGAL_ADDRESS, "Local variable"),
        ("cp.async.cg.shared.global [dynamic], [%data+256], 16;", ILLEGAL_ADDRESS, "out of bounds"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [dynamic+8];", MISALIGNED_ADDRESS, "16 bytes"),
        (
            "setp.eq.u32 %p0, %t, 3; @%p0 ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [dynamic];",
            ILLEGAL_INSTRUCTION,
            "whole warp",
        ),
        ("shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xffff;", ILLEGAL_INSTRUCTION, "lane 16 is not in its own"),
        ("setp.lt.u32 %p0, %t, 5; @%p0 bar.sync 0; @!%p0 bar.sync 0;", LAUNCH_FAILED, "never come"),
        ("shr.u32 %r0, %t, 5; bar.sync %r0;", LAUNCH_FAILED, "never opens"),
        ("trap;", LAUNCH_FAILED, "`trap;`"),
    ];
    for (body, status, words) in cases {
        let fixture = Fixture::new();
        let data = fixture.upload(&[0; 64]);
        assert_eq!(fixture.launch(fixture.load(body), [1, 64, 64], data), 0, "{body}");
        fixture.assert_violation(fixture.synchronize(), status, words);
        assert_eq!(status!(cuMemFree_v2(data)), status);
        assert_eq!(fixture.gpu.violations().len(), 1);
    }
}

#[test]
fn an_unknown_instruction_is_named_at_the_first_launch() {
    let fixture = Fixture::new();
    for opcode in ["frobnicate.b32", "add.cc.u32"] {
        let function = fixture.load(&format!("{opcode} %r0, 1, 2;"));
        let words = format!("unknown instruction `{opcode}`");
        fixture.assert_violation(fixture.launch(function, [1, 1, 0], 0), INVALID_PTX, &words);
    }
}

#[test]
fn a_module_for_a_newer_device_does_not_load() {
    let fixture = Fixture::new();
    let text = CString::new(kernel("").to_str().unwrap().replace("sm_80", "sm_90")).unwrap();
    fixture.assert_violation(status!(cuModuleLoadData(&mut 0u64, text.as_ptr())), INVALID_PTX, "newer");
}

#[test]
fn a_launch_keeps_to_the_limits() {
    let fixture = Fixture::new();
    let function = fixture.load(".shared .b8 fixed[1024];");
    fixture.assert_violation(fixture.launch(function, [0, 32, 0], 0), INVALID_VALUE, "grid");
    fixture.assert_violation(fixture.launch(function, [1, 129, 0], 0), INVALID_VALUE, "block");
    assert_eq!(fixture.launch(function, [1, 32, 47 << 10], 0), 0);
    fixture.assert_violation(fixture.launch(function, [1, 32, 48 << 10], 0), INVALID_VALUE, "shared memory");
    call!(cuFuncSetAttribute(function, 8, 48 << 10));
    assert_eq!(fixture.launch(function, [1, 32, 48 << 10], 0), 0);
    fixture.assert_violation(status!(cuFuncSetAttribute(function, 8, 200 << 10)), INVALID_VALUE, "device's");
}

#[test]
fn a_call_needs_the_right_context() {
    let (first, second) = (Fixture::new(), Fixture::new());
    second.assert_violation(first.synchronize(), INVALID_HANDLE, "belongs to the context of device");
    let elsewhere = second.upload(&[0]);
    call!(cuCtxSetCurrent(first.context));
    assert_eq!(first.launch(first.load("ld.u32 %r0, [%data];"), [1, 1, 0], elsewhere), 0);
    first.assert_violation(first.synchronize(), ILLEGAL_ADDRESS, "another device");

    call!(cuCtxSetCurrent(0u64));
    assert_eq!(second.synchronize(), INVALID_CONTEXT);
    assert!(stand_in().violations().contains(&"cuStreamSynchronize: the thread has no context".to_owned()));
}

#[test]
fn a_lost_device_fails_without_a_violation() {
    let fixture = Fixture::new();
    fixture.upload(&[0]);
    fixture.gpu.lose();
    assert_eq!(fixture.synchronize(), ECC_UNCORRECTABLE);
    call!(cuDevicePrimaryCtxRelease_v2(fixture.gpu.ordinal() as i32));
    assert_eq!((fixture.gpu.free_bytes(), fixture.gpu.violations().len()), (MEMORY_BYTES, 0));
}
