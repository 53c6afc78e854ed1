//! The books: every byte is charged to an account before it is allocated.

use crate::{Bytes, Place};

/// One place's budget and what is charged to it, in bytes.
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
pub(crate) struct Ledger([Memory; 2]);

impl Ledger {
    pub fn new(budget: Bytes, reserved_bytes: u64) -> Self {
        let host =
            Memory { budget: budget.host, other: reserved_bytes.min(budget.host), ..Memory::default() };
        Self([host, Memory { budget: budget.gpu, ..Memory::default() }])
    }

    pub fn memory(&self, place: Place) -> Memory {
        self.0[place as usize]
    }

    pub fn free(&self) -> Bytes {
        Bytes::each(|place| self.memory(place).budget - self.memory(place).used())
    }

    /// Room must have been made first.
    pub fn charge(&mut self, account: Account, bytes: Bytes) {
        assert!(bytes.fits(self.free()), "{bytes:?} charged without room in {self:?}");
        Place::BOTH.into_iter().for_each(|place| *self.balance(place, account) += bytes[place]);
    }

    pub fn credit(&mut self, account: Account, bytes: Bytes) {
        Place::BOTH.into_iter().for_each(|place| *self.balance(place, account) -= bytes[place]);
    }

    pub fn transfer(&mut self, from: Account, to: Account, bytes: Bytes) {
        self.credit(from, bytes);
        self.charge(to, bytes);
    }

    /// Room must have been made first.
    pub fn resize(&mut self, place: Place, budget_bytes: u64) {
        assert!(self.memory(place).used() <= budget_bytes, "{self:?} cut to {budget_bytes} without room");
        self.0[place as usize].budget = budget_bytes;
    }

    fn balance(&mut self, place: Place, account: Account) -> &mut u64 {
        let memory = &mut self.0[place as usize];
        match account {
            Account::Weights => &mut memory.weights,
            Account::Kv => &mut memory.kv,
            Account::PrefixCache => &mut memory.prefix_cache,
            Account::Plugins => &mut memory.plugins,
            Account::Other => &mut memory.other,
        }
    }
}
