//! The memory ledger. Every byte is charged to an account before it is allocated.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::device::{DeviceBytes, DeviceId};

/// One device's budget and what is charged to it, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    /// All that may be charged.
    pub budget: u64,
    /// Weights of the models that are loading or loaded.
    pub weights: u64,
    /// KV pages and state slots that sequences hold.
    pub kv: u64,
    /// KV pages and copies of recurrent state that nothing holds, kept until the memory is needed.
    pub prefix_cache: u64,
    /// Plugin images and instances.
    pub plugins: u64,
    /// Workspaces, tokenizers, jobs' own buffers and the reserved share.
    pub other: u64,
}

impl MemoryUsage {
    /// The sum of the accounts.
    pub fn used(&self) -> u64 {
        self.weights + self.kv + self.prefix_cache + self.plugins + self.other
    }

    fn balance(&mut self, account: Account) -> &mut u64 {
        match account {
            Account::Weights => &mut self.weights,
            Account::Kv => &mut self.kv,
            Account::PrefixCache => &mut self.prefix_cache,
            Account::Plugins => &mut self.plugins,
            Account::Other => &mut self.other,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Account {
    Weights,
    Kv,
    PrefixCache,
    Plugins,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Ledger(BTreeMap<DeviceId, MemoryUsage>);

impl Ledger {
    pub fn new(config: &Config) -> Self {
        let devices = config.devices.iter().map(|(&id, device)| {
            let budget = device.budget_bytes;
            let other = if id == DeviceId::HOST { config.intake_bytes.min(budget) } else { 0 };
            (id, MemoryUsage { budget, other, ..MemoryUsage::default() })
        });
        Self(devices.collect())
    }

    pub fn memory(&self, device: DeviceId) -> MemoryUsage {
        self.0[&device]
    }

    pub fn free(&self) -> DeviceBytes {
        self.each(|memory| memory.budget - memory.used())
    }

    /// One figure from each device's accounts.
    pub fn each(&self, figure: impl Fn(&MemoryUsage) -> u64) -> DeviceBytes {
        self.0.iter().map(|(&device, memory)| (device, figure(memory))).collect()
    }

    /// The caller must have freed enough memory first.
    pub fn charge(&mut self, account: Account, bytes: DeviceBytes) {
        assert!(bytes.fits(self.free()), "{bytes:?} charged over the budget in {self:?}");
        self.0.iter_mut().for_each(|(&device, memory)| *memory.balance(account) += bytes[device]);
    }

    pub fn credit(&mut self, account: Account, bytes: DeviceBytes) {
        self.0.iter_mut().for_each(|(&device, memory)| *memory.balance(account) -= bytes[device]);
    }

    pub fn transfer(&mut self, from: Account, to: Account, bytes: DeviceBytes) {
        self.credit(from, bytes);
        self.charge(to, bytes);
    }

    /// The caller must have freed enough memory first.
    pub fn resize(&mut self, device: DeviceId, budget_bytes: u64) {
        assert!(self.memory(device).used() <= budget_bytes, "{self:?} uses more than {budget_bytes}");
        self.0.entry(device).and_modify(|memory| memory.budget = budget_bytes);
    }
}
