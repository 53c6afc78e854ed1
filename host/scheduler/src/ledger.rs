//! The books: every byte is charged to an account before it is allocated.

/// The budget and what is charged to it, in bytes.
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

pub(crate) struct Ledger(Memory);

impl Ledger {
    pub fn new(budget_bytes: u64, reserved_bytes: u64) -> Self {
        Self(Memory { budget: budget_bytes, other: reserved_bytes.min(budget_bytes), ..Memory::default() })
    }

    pub fn memory(&self) -> Memory {
        self.0
    }

    pub fn free_bytes(&self) -> u64 {
        self.0.budget - self.0.used()
    }

    /// Room must have been made first.
    pub fn charge(&mut self, account: Account, bytes: u64) {
        assert!(bytes <= self.free_bytes(), "{bytes} bytes charged without room in {:?}", self.0);
        *self.balance(account) += bytes;
    }

    pub fn credit(&mut self, account: Account, bytes: u64) {
        *self.balance(account) -= bytes;
    }

    pub fn transfer(&mut self, from: Account, to: Account, bytes: u64) {
        self.credit(from, bytes);
        self.charge(to, bytes);
    }

    fn balance(&mut self, account: Account) -> &mut u64 {
        match account {
            Account::Weights => &mut self.0.weights,
            Account::Kv => &mut self.0.kv,
            Account::PrefixCache => &mut self.0.prefix_cache,
            Account::Plugins => &mut self.0.plugins,
            Account::Other => &mut self.0.other,
        }
    }
}
