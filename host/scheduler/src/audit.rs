//! Recounts the books from what jobs and residents hold.

use std::collections::BTreeMap;

use crate::Scheduler;
use crate::job::Stage;
use crate::ledger::{Account, Ledger};

impl Scheduler {
    /// Panics unless the ledger, the leases and the page tables agree and every limit holds.
    pub fn audit(&self) {
        let config = &self.config;
        let mut books = Ledger::new(config);
        let mut leases = BTreeMap::new();
        let mut holders = BTreeMap::new();
        let mut instances = Vec::new();
        let mut lasting = self.settled();

        for (id, job) in &self.jobs {
            assert_eq!(
                job.stage == Stage::Admitted,
                self.admitted.contains(id),
                "{id:?} is in the wrong list"
            );
            job.leases(job.stage).for_each(|need| *leases.entry(need.key).or_insert(0) += 1);
            if job.stage != Stage::Waiting {
                job.charges().into_iter().for_each(|(account, bytes)| books.charge(account, bytes));
                instances.extend(Some(job).filter(|job| job.plugin_bytes > 0));
            }
            if job.stage == Stage::Admitted && job.model().is_some() {
                lasting.add_job(job, Stage::Waiting, Stage::Admitted);
            }
            for &page in job.sequence.iter().flat_map(|sequence| &sequence.block_table) {
                assert_eq!(job.stage, Stage::Admitted, "{id:?} holds pages without a lease");
                *holders.entry((job.model(), page as usize)).or_insert(0) += 1;
            }
        }
        for (&key, resident) in &self.residents {
            assert_eq!(resident.leases, leases.remove(&key).unwrap_or(0), "leases are miscounted");
            resident.need.charges().into_iter().for_each(|(account, bytes)| books.charge(account, bytes));
            let page_bytes = resident.need.page_bytes();
            books.charge(Account::PrefixCache, page_bytes * resident.pool.cached_pages());
            for (id, page) in resident.pool.pages.iter().enumerate() {
                assert_eq!(
                    page.holders,
                    holders.remove(&(Some(key), id)).unwrap_or(0),
                    "holders are miscounted"
                );
                books.charge(Account::Kv, page_bytes * page.holders.min(1));
            }
            assert!(self.sequences(Some(key)).0 <= config.max_batch_size, "a batch is too large");
        }

        assert!(leases.is_empty() && holders.is_empty(), "a job holds something that is gone");
        assert_eq!(books, self.ledger, "the books do not balance");
        assert!(lasting.bytes_to_finish().fits(config.budget()), "the longest sequence could not finish");
        assert!(self.models().count() <= config.max_loaded_models, "too many models are loaded");
        // One errand may be beyond the plugins' budget.
        if let Some(errand) = instances.iter().position(|job| job.is_errand()) {
            instances.remove(errand);
        }
        let plugin_bytes: u64 = instances.iter().map(|job| job.plugin_bytes).sum();
        assert!(
            instances.len() == 1 || plugin_bytes <= config.plugin_budget_bytes,
            "plugin instances are over their budget"
        );
    }
}
