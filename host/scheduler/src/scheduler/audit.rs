//! Recounts the ledger from what jobs and residents hold. The simulator calls this after every event.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use crate::device::DeviceBytes;
use crate::job::{Job, JobStatus};
use crate::kv_spec::PageKind;
use crate::ledger::{Account, Ledger};

impl Scheduler {
    /// Panics unless the ledger, the leases and the block tables agree, and every limit holds.
    pub fn audit(&self) {
        self.audit_accounts();
        self.audit_limits();
        self.audit_leftovers();
    }

    fn audit_leftovers(&self) {
        let mut jobs_by_team = BTreeMap::new();
        self.jobs.values().for_each(|job| *jobs_by_team.entry(job.team).or_insert(0) += 1);
        assert!(
            self.teams.iter().map(|(&id, team)| (id, team.jobs)).eq(jobs_by_team),
            "teams are miscounted"
        );
        for adapter in self.adapters().filter(|adapter| adapter.loaded_at.is_some()) {
            let has_base = adapter.base.is_some_and(|base| self.residents.contains_key(&base));
            assert!(has_base, "an adapter has outlived its model");
        }
    }

    fn audit_accounts(&self) {
        let mut recount = Ledger::new(&self.config);
        let mut leases = BTreeMap::new();
        let mut ref_counts = BTreeMap::new();
        let mut written_slots = BTreeSet::new();

        for (id, job) in &self.jobs {
            assert_eq!(
                job.status == JobStatus::Admitted,
                self.admitted.contains(id),
                "{id:?} is in the wrong list"
            );
            assert!(job.status == JobStatus::Admitted || !job.holds_kv(), "{id:?} holds KV without a lease");
            job.leases(job.status).for_each(|spec| *leases.entry(spec.id).or_insert(0) += 1);
            if job.status != JobStatus::Waiting {
                job.charges().into_iter().for_each(|(account, bytes)| recount.charge(account, bytes));
            }
            let Some(sequence) = &job.sequence else { continue };
            for (kind, page) in sequence.held_pages() {
                let ref_count = ref_counts.entry((sequence.model, kind, page as usize)).or_insert(0);
                *ref_count += 1;
                recount.charge(Account::Kv, sequence.page_bytes(kind) * usize::from(*ref_count == 1));
            }
            let held: DeviceBytes = sequence.held_pages().map(|(kind, _)| sequence.page_bytes(kind)).sum();
            assert!(held.fits(sequence.current_kv_bytes()), "{id:?} holds more than admission counts");
            for slot in
                [sequence.state_slot, sequence.save_state_to, sequence.state_before_draft].iter().flatten()
            {
                assert!(written_slots.insert((sequence.model, *slot)), "two sequences write one state slot");
            }
        }
        for (&id, resident) in &self.residents {
            assert_eq!(resident.leases, leases.remove(&id).unwrap_or(0), "leases are miscounted");
            resident.spec.charges().into_iter().for_each(|(account, bytes)| recount.charge(account, bytes));
            recount.charge(Account::PrefixCache, resident.cached_bytes());
            for kind in PageKind::ALL {
                for (page, ref_count) in resident.pools[kind].ref_counts().enumerate() {
                    let holders = ref_counts.remove(&(id, kind, page)).unwrap_or(0);
                    assert_eq!(ref_count, holders, "references are miscounted");
                }
            }
        }
        assert!(leases.is_empty() && ref_counts.is_empty(), "a job holds something that is gone");
        assert_eq!(recount, self.ledger, "the ledger does not balance");
    }

    fn audit_limits(&self) {
        let config = &self.config;
        let admitted = || self.admitted.iter().map(|id| &self.jobs[id]);
        let mut usage = self.minimum_usage();
        admitted()
            .filter(|job| job.model().is_some())
            .for_each(|job| usage.add_job(job, JobStatus::Admitted));
        self.jobs.values().for_each(|job| usage.add_job(job, JobStatus::Waiting));
        assert!(usage.bytes_to_progress().fits(config.budget()), "the largest reservation does not fit");

        assert!(self.models().count() <= config.max_loaded_models, "too many models are loaded");
        for model in self.models() {
            let batch = admitted()
                .filter(|job| job.sequence.is_some() && !job.is_finished && job.needs(model.spec.id));
            assert!(batch.count() <= config.max_batch_size, "a batch is too large");
        }

        let has_instances = |job: &&Job| job.status != JobStatus::Waiting && job.plugin_bytes > 0;
        let mut with_instances: Vec<_> = self.jobs.values().filter(has_instances).collect();
        // One short job may be beyond the plugin budget.
        if let Some(short) = with_instances.iter().position(|job| job.is_short()) {
            with_instances.remove(short);
        }
        let plugin_bytes: u64 = with_instances.iter().map(|job| job.plugin_bytes).sum();
        assert!(
            with_instances.len() == 1 || plugin_bytes <= config.plugin_budget_bytes,
            "plugin instances are over their budget"
        );
    }
}
