//! Loads and unloads residents, and counts the leases on them.

use std::collections::BTreeSet;

use super::Scheduler;
use crate::action::{Action, UnloadReason};
use crate::config::Time;
use crate::job::JobId;
use crate::ledger::Account;
use crate::resident::{EvictionPolicy, Residency, Resident, ResidentId, ResidentSpec};
use crate::token_budget::TokenBudget;

impl Scheduler {
    /// An [`Action::Load`] has succeeded.
    pub fn handle_loaded(&mut self, id: ResidentId, now: Time) {
        let Some(resident) = self.residents.get_mut(&id) else { return };
        resident.loaded_at = Some(now);
        resident.last_used = now;
        self.counters.adapter_loads += u64::from(resident.spec.is_adapter());
        self.evict_orphaned_adapters();
        for job in self.admitted.clone() {
            self.grant_if_loaded(job);
        }
        self.reschedule();
    }

    /// An [`Action::Load`] has failed. Returns the jobs that fail with it, which must still be finished.
    pub fn handle_load_failed(&mut self, id: ResidentId, now: Time) -> Vec<JobId> {
        let failed: Vec<_> = self.jobs.iter().filter(|(_, job)| job.needs(id)).map(|(&job, _)| job).collect();
        failed.iter().for_each(|&job| self.suspend(job, now));
        self.remove_resident(id);
        failed
    }

    /// Unloads a resident, pinned or not, once the jobs that came before now have ended.
    pub fn unload(&mut self, id: ResidentId, now: Time) {
        if let Some(resident) = self.residents.get_mut(&id) {
            resident.unload_requested_at.get_or_insert(now);
            self.reschedule();
        }
    }

    /// A new pin takes effect when a job next leases the model, because only admission can tell that
    /// the running sequences will still have enough memory.
    pub fn set_policy(&mut self, id: ResidentId, policy: EvictionPolicy) {
        if let Some(resident) = self.residents.get_mut(&id) {
            resident.is_pinned &= policy.pinned;
        }
        if policy == EvictionPolicy::default() {
            self.policies.remove(&id);
        } else {
            self.policies.insert(id, policy);
        }
        self.reschedule();
    }

    /// Whether a resident is in memory.
    pub fn residency(&self, id: ResidentId) -> Residency {
        self.residents.get(&id).map_or(Residency::Unloaded, Resident::residency)
    }

    pub(super) fn is_loaded(&self, id: ResidentId) -> bool {
        self.residents.get(&id).is_some_and(|resident| resident.loaded_at.is_some())
    }

    pub(super) fn policy(&self, id: ResidentId) -> EvictionPolicy {
        self.policies.get(&id).copied().unwrap_or_default()
    }

    /// Leaves out the pinned models that have been asked to unload.
    pub(super) fn pinned_models(&self) -> impl Iterator<Item = ResidentSpec> {
        self.models().filter(|model| model.is_permanent()).map(|model| model.spec)
    }

    /// The residents that waiting jobs need.
    pub(super) fn wanted_residents(&self) -> BTreeSet<ResidentId> {
        self.waiting.iter().flat_map(|(_, job)| &self.jobs[job].residents).map(|spec| spec.id).collect()
    }

    pub(super) fn begin_load(&mut self, spec: ResidentSpec, job: JobId, now: Time) {
        spec.charges().into_iter().for_each(|(account, bytes)| self.ledger.charge(account, bytes));
        let (least, most) = self.config.devices[&spec.device()].prefill_tokens.clone().into_inner();
        let token_budget = TokenBudget::new(least..=most.max(spec.kv().whole_input_tokens));
        let base = self.jobs[&job].model().filter(|_| spec.is_adapter());
        self.residents.insert(spec.id, Resident::new(spec, base, token_budget, now));
        self.actions.push(Action::Load { resident: spec.id, job });
    }

    pub(super) fn lease(&mut self, id: ResidentId, now: Time) {
        let is_pinned = self.policy(id).pinned;
        let resident = self.resident_mut(id);
        resident.leases += 1;
        resident.last_used = now;
        resident.is_pinned = is_pinned && !resident.spec.is_adapter();
    }

    /// Unloads the idle residents that were asked to unload, and those that have been idle too long.
    pub(super) fn unload_expired(&mut self, now: Time) {
        let wanted = self.wanted_residents();
        let idle: Vec<_> =
            self.residents.values().filter(|resident| resident.is_idle()).map(|idle| idle.spec.id).collect();
        for id in idle {
            // An adapter may have gone with its model.
            let Some(resident) = self.residents.get(&id) else { continue };
            let timeout = self.policy(id).idle_timeout.filter(|_| !wanted.contains(&id));
            match timeout.map(|timeout| resident.last_used.saturating_add(timeout)) {
                _ if resident.unload_requested_at.is_some() => self.evict(id, UnloadReason::Requested),
                Some(at) if at <= now => self.evict(id, UnloadReason::TimedOut),
                Some(at) => self.reschedule_by(at),
                None => {}
            }
        }
    }

    pub(super) fn evict(&mut self, id: ResidentId, reason: UnloadReason) {
        if reason == UnloadReason::Requested {
            self.evict_adapters(reason, |base| base == id);
        } else {
            self.counters.adapter_evictions += u64::from(self.residents[&id].spec.is_adapter());
        }
        self.remove_resident(id);
        self.actions.push(Action::Unload(id, reason));
    }

    pub(super) fn remove_resident(&mut self, id: ResidentId) {
        let Some(resident) = self.residents.remove(&id) else { return };
        resident.spec.charges().into_iter().for_each(|(account, bytes)| self.ledger.credit(account, bytes));
        self.ledger.credit(Account::PrefixCache, resident.cached_bytes());
        if resident.spec.is_model() {
            self.evict_orphaned_adapters();
        }
        self.reschedule();
    }

    /// An adapter is of no use without its model. No job leases such an adapter, since the job would lease the
    /// model too. One that is still loading goes when it has loaded.
    fn evict_orphaned_adapters(&mut self) {
        let models: Vec<_> = self.models().map(|model| model.spec.id).collect();
        self.evict_adapters(UnloadReason::ModelUnloaded, |base| !models.contains(&base));
    }

    fn evict_adapters(&mut self, reason: UnloadReason, is_base: impl Fn(ResidentId) -> bool) {
        let idle = self.adapters().filter(|adapter| adapter.is_idle() && adapter.base.is_some_and(&is_base));
        for id in idle.map(|adapter| adapter.spec.id).collect::<Vec<_>>() {
            self.evict(id, reason);
        }
    }
}
