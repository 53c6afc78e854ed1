//! The books: every byte is charged to an account before it is allocated.

use std::collections::BTreeMap;

use crate::{Bytes, Config, DeviceId};

/// One device's budget and what is charged to it, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// All that may be charged.
    pub budget: u64,
    /// Weights of the models that are loading or loaded.
    pub weights: u64,
    /// KV pages that sequences hold.
    pub kv: u64,
    /// KV pages that nothing holds, kept until their room is wanted.
    pub prefix_cache: u64,
    /// Plugin images and instances.
    pub plugins: u64,
    /// Workspaces, tokenizers, jobs' own buffers and the reserved share.
    pub other: u64,
}

impl Memory {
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
pub(crate) struct Ledger(BTreeMap<DeviceId, Memory>);

impl Ledger {
    pub fn new(config: &Config) -> Self {
        let books = config.devices.iter().map(|(&id, device)| {
            let budget = device.budget_bytes;
            let other = if id == DeviceId::HOST { config.reserved_bytes.min(budget) } else { 0 };
            (id, Memory { budget, other, ..Memory::default() })
        });
        Self(books.collect())
    }

    pub fn memory(&self, device: DeviceId) -> Memory {
        self.0[&device]
    }

    pub fn free(&self) -> Bytes {
        self.each(|memory| memory.budget - memory.used())
    }

    /// One figure from each device's books.
    pub fn each(&self, figure: impl Fn(&Memory) -> u64) -> Bytes {
        self.0.iter().map(|(&device, memory)| (device, figure(memory))).collect()
    }

    /// Room must have been made first.
    pub fn charge(&mut self, account: Account, bytes: Bytes) {
        assert!(bytes.fits(self.free()), "{bytes:?} charged without room in {self:?}");
        self.0.iter_mut().for_each(|(&device, memory)| *memory.balance(account) += bytes[device]);
    }

    pub fn credit(&mut self, account: Account, bytes: Bytes) {
        self.0.iter_mut().for_each(|(&device, memory)| *memory.balance(account) -= bytes[device]);
    }

    pub fn transfer(&mut self, from: Account, to: Account, bytes: Bytes) {
        self.credit(from, bytes);
        self.charge(to, bytes);
    }

    /// Room must have been made first.
    pub fn resize(&mut self, device: DeviceId, budget_bytes: u64) {
        assert!(self.memory(device).used() <= budget_bytes, "{self:?} cut to {budget_bytes} without room");
        self.0.entry(device).and_modify(|memory| memory.budget = budget_bytes);
    }
}
