//! What plugins have used: one instance's share, and each name's totals since the server started.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// More names than can exist at once. Only names that another replica has deleted can reach this bound.
const MAX_NAMES: usize = 1024;

/// What one instance has used.
#[derive(Clone, Debug)]
pub struct Usage {
    /// The plugin's name.
    pub name: String,
    /// The digest of the version that ran.
    pub digest: String,
    /// The instance's CPU time, including its calls to the host.
    pub cpu: Duration,
    /// The size of the instance's memories and tables, including the snapshot.
    pub peak_bytes: u64,
    /// The instance's log, cut off at the limit.
    pub log: Vec<String>,
}

/// What all the versions of one name have used, including in failed and cancelled requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// How many instances were created.
    pub instances: u64,
    /// The CPU time of all those instances.
    pub cpu: Duration,
    /// The most memory that any one instance had.
    pub peak_bytes: u64,
    failures: [u64; FailureCause::ALL.len()],
}

/// Why a plugin failed. Refusing a caller's params does not count as a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureCause {
    /// The plugin could not be compiled, or its `init` failed.
    Init,
    /// The plugin exceeded a CPU time limit.
    Time,
    /// The plugin exceeded its memory limit.
    Memory,
    /// The plugin panicked, overflowed its stack or made a forbidden call to the host.
    Trap,
    /// The plugin returned an error of its own.
    Error,
    /// The plugin returned an invalid value, or allowed no token.
    Output,
}

impl FailureCause {
    /// Every cause, in order of declaration.
    pub const ALL: [FailureCause; 6] = [
        FailureCause::Init,
        FailureCause::Time,
        FailureCause::Memory,
        FailureCause::Trap,
        FailureCause::Error,
        FailureCause::Output,
    ];

    /// The cause's label in the API and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            FailureCause::Init => "init",
            FailureCause::Time => "time",
            FailureCause::Memory => "memory",
            FailureCause::Trap => "trap",
            FailureCause::Error => "error",
            FailureCause::Output => "output",
        }
    }
}

impl Totals {
    /// How often the plugin failed with this cause.
    pub fn failures(&self, cause: FailureCause) -> u64 {
        self.failures[cause as usize]
    }

    pub(crate) fn count_failure(&mut self, cause: FailureCause) {
        self.failures[cause as usize] += 1;
    }
}

/// One name's totals, which its instances add to as they run.
pub(crate) type SharedTotals = Arc<Mutex<Totals>>;

/// The totals of every name. When it is full, the name that was used least recently is dropped.
#[derive(Default)]
pub(crate) struct TotalsByName(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// Each name's totals, with the value that `uses` had when the name was last used.
    by_name: BTreeMap<String, (u64, SharedTotals)>,
    uses: u64,
}

impl TotalsByName {
    pub(crate) fn get_or_insert(&self, name: &str) -> SharedTotals {
        let Entries { by_name, uses } = &mut *self.0.lock();
        *uses += 1;
        let (last_use, totals) = by_name.entry(name.to_owned()).or_default();
        *last_use = *uses;
        let totals = totals.clone();
        if by_name.len() > MAX_NAMES {
            let oldest_use = by_name.values().map(|&(last_use, _)| last_use).min();
            by_name.retain(|_, &mut (last_use, _)| Some(last_use) != oldest_use);
        }
        totals
    }

    pub(crate) fn retain(&self, mut exists: impl FnMut(&str) -> bool) {
        self.0.lock().by_name.retain(|name, _| exists(name));
    }

    pub(crate) fn read(&self) -> BTreeMap<String, Totals> {
        self.0.lock().by_name.iter().map(|(name, (_, totals))| (name.clone(), *totals.lock())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_use_outlasts_any_number_of_others() {
        let by_name = TotalsByName::default();
        for other in 0..2 * MAX_NAMES {
            by_name.get_or_insert("kept").lock().instances += 1;
            by_name.get_or_insert(&format!("other-{other}"));
        }
        let totals = by_name.read();
        assert_eq!((totals.len(), totals["kept"].instances), (MAX_NAMES, 2 * MAX_NAMES as u64));
    }
}
