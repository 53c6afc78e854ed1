//! `bulkhead doctor`.

use crate::support::*;

#[test]
fn doctor_reports_the_machine() {
    let report =
        stdout_of(bulkhead(scratch().path()).arg("doctor").env("BULKHEAD_ISA", "portable").output().unwrap());
    let detail = |subject: &str| {
        report
            .lines()
            .find_map(|line| Some(line.strip_prefix(subject)?.strip_prefix("  ")?.trim()))
            .expect(&report)
    };
    assert!(
        detail("cpu").starts_with(std::env::consts::ARCH) && detail("memory").ends_with("iB"),
        "{report}"
    );
    assert_eq!(detail("kernels portable"), "passed, and is used");
    assert!(detail("gpu").starts_with("none: ") && detail("gpu").contains("driver"), "{report}");
}

#[test]
fn doctor_fails_with_the_cause_of_a_fault() {
    let output = bulkhead(scratch().path()).arg("doctor").env("BULKHEAD_ISA", "mmx").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(r#"FAILED: BULKHEAD_ISA is "mmx""#));
    assert_fails(output, "1 of the checks failed");
}
