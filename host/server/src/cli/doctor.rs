//! `bulkhead doctor`.

use std::io::{Write, stdout};

use anyhow::ensure;
use bulkhead_engine::unstable::{Finding, examine};

pub fn run() -> anyhow::Result<()> {
    let findings = examine();
    let width = findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
    for Finding { subject, detail, is_fault } in &findings {
        writeln!(stdout(), "{subject:width$}  {}{detail}", if *is_fault { "FAILED: " } else { "" })?;
    }
    let faults = findings.iter().filter(|finding| finding.is_fault).count();
    ensure!(faults == 0, "{faults} of the checks failed");
    Ok(())
}
