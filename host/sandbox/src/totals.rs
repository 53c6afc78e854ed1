//! What each plugin has cost since the start, in requests that finished, failed or were abandoned.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;

/// More than can exist at once. Only names that another server has deleted can fill it.
const MAX_NAMES: usize = 1024;

/// The cost of one name, over all its versions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Instances that were made for it.
    pub instances: u64,
    /// Their CPU time.
    pub cpu: Duration,
    /// The most memory that one of them had.
    pub peak_bytes: u64,
    failures: [u64; Cause::ALL.len()],
}

/// Why a plugin failed. Refusing a caller's params is no failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It could not be compiled, or its `init` failed.
    Init,
    /// It passed a CPU time limit.
    Time,
    /// It passed its memory limit.
    Memory,
    /// It panicked, overflowed its stack or asked the host for what it may not have.
    Trap,
    /// It returned an error of its own.
    Error,
    /// It returned nonsense, or allowed no token.
    Output,
}

impl Cause {
    /// Every one.
    pub const ALL: [Cause; 6] =
        [Cause::Init, Cause::Time, Cause::Memory, Cause::Trap, Cause::Error, Cause::Output];

    /// In lowercase.
    pub fn name(self) -> &'static str {
        match self {
            Cause::Init => "init",
            Cause::Time => "time",
            Cause::Memory => "memory",
            Cause::Trap => "trap",
            Cause::Error => "error",
            Cause::Output => "output",
        }
    }
}

impl Totals {
    /// How often it failed in this way.
    pub fn failures(&self, cause: Cause) -> u64 {
        self.failures[cause as usize]
    }

    pub(crate) fn count_failure(&mut self, cause: Cause) {
        self.failures[cause as usize] += 1;
    }
}

/// One name's totals, which its instances add to as they run.
pub(crate) type Account = Arc<Mutex<Totals>>;

/// Each name's account, and when it was last wanted.
#[derive(Default)]
pub(crate) struct Accounts(Mutex<BTreeMap<String, (Instant, Account)>>);

impl Accounts {
    pub(crate) fn open(&self, name: &str) -> Account {
        let mut accounts = lock(&self.0);
        let account = accounts.get(name).map(|(_, account)| account.clone()).unwrap_or_default();
        accounts.insert(name.to_owned(), (Instant::now(), account.clone()));
        if accounts.len() > MAX_NAMES
            && let Some(stalest) =
                accounts.iter().min_by_key(|(_, (used, _))| *used).map(|(name, _)| name.clone())
        {
            accounts.remove(&stalest);
        }
        account
    }

    pub(crate) fn retain(&self, mut exists: impl FnMut(&str) -> bool) {
        lock(&self.0).retain(|name, _| exists(name));
    }

    pub(crate) fn totals(&self) -> BTreeMap<String, Totals> {
        lock(&self.0).iter().map(|(name, (_, account))| (name.clone(), *lock(account))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_use_outlasts_any_number_of_others() {
        let accounts = Accounts::default();
        for other in 0..2 * MAX_NAMES {
            lock(&accounts.open("kept")).instances += 1;
            accounts.open(&format!("other-{other}"));
        }
        let totals = accounts.totals();
        assert_eq!((totals.len(), totals["kept"].instances), (MAX_NAMES, 2 * MAX_NAMES as u64));
    }
}
