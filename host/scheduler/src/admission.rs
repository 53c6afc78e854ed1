//! Who leaves the queue next, and which models make way for them.
//!
//! Jobs are admitted oldest first. The first that does not fit is the *head*, and room is kept for
//! it: a later job passes it only if both would fit. The exception is a head that needs a busy
//! model to go. That *victim* goes on serving for `swap_wait`, so that a swap buys a run of
//! requests and not just one. And one errand at a time passes everything, or a chat could not even be
//! rendered until someone else's long reply had ended.

use std::collections::BTreeSet;

use crate::job::{Job, Stage};
use crate::residency::Resident;
use crate::tally::Tally;
use crate::{Action, JobId, Key, Reason, Scheduler, Time};

struct Head {
    id: JobId,
    victims: Vec<Key>,
    /// What will be held once the victims have gone and the head is in.
    ahead: Tally,
}

impl Scheduler {
    pub(crate) fn review(&mut self, now: Time) {
        // Each further round follows an eviction or a parking, so they are few.
        while self.review_at.is_some_and(|at| at <= now) {
            self.review_at = None;
            if !self.shrink_budgets(now) {
                return;
            }
            let head = self.admit_waiters(now);
            self.drain_for(head, now);
            self.expire(now);
        }
    }

    fn admit_waiters(&mut self, now: Time) -> Option<Head> {
        let wanted = self.wanted();
        let mut held = self.held(&wanted, &[]);
        let mut head: Option<Head> = None;
        // Set when no eviction is enough for the oldest waiter, because of what parked jobs hold.
        let mut parked_first = false;
        for (_, id) in self.waiting.clone() {
            let job = &self.jobs[&id];
            if let Some(refusal) = self.refusal(job) {
                self.suspend(id, now);
                self.actions.push(Action::Refuse(id, refusal));
                continue;
            }
            let is_in_line = !self.waits_for_its_model(job) && (!parked_first || job.stage == Stage::Parked);
            let has_turn = is_in_line
                && held.admits(job, &self.config)
                && !self.would_shut_out_parked(job)
                && head.as_ref().is_none_or(|head| self.may_pass(job, head, now));
            if has_turn || held.lends_to(job, &self.config) {
                held = held.with(job);
                if let Some(head) = head.as_mut().filter(|head| !head.evicts(job)) {
                    head.ahead = head.ahead.with(job);
                }
                self.admit(id, now);
            } else if is_in_line && head.is_none() {
                match self.victims_for(job, &wanted) {
                    Some(victims) => {
                        head = Some(Head { id, ahead: self.held(&wanted, &victims).with(job), victims })
                    }
                    None => parked_first = true,
                }
            }
        }
        head
    }

    /// Its model is loading, or is leaving and must come back. Such a job holds up no other.
    fn waits_for_its_model(&self, job: &Job) -> bool {
        job.model().and_then(|key| self.residents.get(&key)).is_some_and(|model| {
            let closed = |loaded_at: Time| model.closed_at.is_some_and(|at| job.since > at.max(loaded_at));
            model.loaded_at.is_none_or(closed)
        })
    }

    /// A pin is for good, so it waits until no parked job counts on the room.
    fn would_shut_out_parked(&self, job: &Job) -> bool {
        let pins = |key| self.policy(key).pinned && !self.residents.get(&key).is_some_and(|r| r.pinned);
        job.stage == Stage::Waiting && job.model().is_some_and(pins) && self.parked().next().is_some()
    }

    fn may_pass(&self, job: &Job, head: &Head, now: Time) -> bool {
        let since = self.jobs[&head.id].since;
        let serving = |victim: &Resident| self.drain_start(victim, since).is_none_or(|at| now < at);
        let mut victims = head.victims.iter().filter_map(|key| self.residents.get(key));
        match job.model().map(|key| self.residents.get(&key)) {
            // Those that waited for the load are what it was for, so they get in even during the drain.
            Some(Some(victim)) if head.evicts(job) => serving(victim) || Some(job.since) <= victim.loaded_at,
            // This may be a victim's next request, being rendered or tokenized.
            None if victims.any(serving) => true,
            _ => head.ahead.admits(job, &self.config),
        }
    }

    /// When a victim stops admitting, for a head that has waited `since`. Unknown while it loads.
    fn drain_start(&self, victim: &Resident, since: Time) -> Option<Time> {
        let start = victim.loaded_at?.max(since).saturating_add(self.config.swap_wait);
        Some(victim.draining_since.unwrap_or(start))
    }

    /// The busy models that must go before `job` fits, even when all that runs has finished.
    fn victims_for(&self, job: &Job, wanted: &BTreeSet<Key>) -> Option<Vec<Key>> {
        if self.would_shut_out_parked(job) {
            return None;
        }
        let mut busy: Vec<_> =
            self.kept(wanted).filter(|r| r.need.is_model() && !job.needs(r.need.key)).collect();
        busy.retain(|model| !model.pinned || model.closed_at.is_some());
        busy.sort_by_key(|r| (r.closed_at.is_none(), r.draining_since.is_none(), r.leases > 0, r.last_used));
        let fits_beside = |staying: &[&Resident]| {
            let mut settled = self.settled();
            staying.iter().for_each(|model| settled.add_resident(&model.need));
            settled.admits(job, &self.config)
        };
        let count = (0..=busy.len()).find(|&count| fits_beside(&busy[count..]))?;
        // One whose going would not help, such as one on another device, stays after all.
        let mut staying = busy.split_off(count);
        let mut victims = Vec::new();
        for model in busy.into_iter().rev() {
            staying.push(model);
            if !fits_beside(&staying) {
                victims.extend(staying.pop().map(|model| model.need.key));
            }
        }
        Some(victims)
    }

    fn drain_for(&mut self, head: Option<Head>, now: Time) {
        let (head, victims) = head.map(|head| (head.id, head.victims)).unzip();
        let victims = victims.unwrap_or_default();
        for resident in self.residents.values_mut().filter(|r| !victims.contains(&r.need.key)) {
            resident.draining_since = None;
        }
        let Some(head) = head else { return };
        for key in victims {
            // A job that passed the head may have evicted it already.
            let Some(victim) = self.residents.get(&key) else { continue };
            let Some(start) = self.drain_start(victim, self.jobs[&head].since) else { continue };
            if victim.is_evictable() {
                let reason = match self.jobs[&head].model() {
                    Some(model) if self.lacks_slot_for(model) => Reason::ModelLimit(model),
                    model => Reason::Memory(model.filter(|model| !self.residents.contains_key(model))),
                };
                self.evict(key, reason);
            } else if now < start {
                self.review_by(start);
            } else {
                // Recomputing may outlast the limit, so it doubles for a job each time, or none would end.
                let parkings = self.sequences_on(key).map(|id| self.jobs[&id].parkings).max().unwrap_or(0);
                let limit = self.config.drain_limit.saturating_mul(2u32.saturating_pow(parkings));
                match self.resident_mut(key).draining_since.get_or_insert(now).saturating_add(limit) {
                    end if now < end => self.review_by(end),
                    _ => self.park_sequences(key, head, now),
                }
            }
        }
    }

    /// Sends a victim's sequences to the back of the queue, if that lets the head in.
    fn park_sequences(&mut self, victim: Key, head: JobId, now: Time) {
        let ids: Vec<_> = self.sequences_on(victim).collect();
        let mut settled = self.settled();
        ids.iter().for_each(|id| settled.add_job(&self.jobs[id], Stage::Waiting, Stage::Parked));
        if ids.iter().any(|id| self.jobs[id].in_step) || !settled.admits(&self.jobs[&head], &self.config) {
            return;
        }
        for id in ids {
            self.suspend(id, now);
            let job = self.job_mut(id);
            job.since = now;
            job.parkings += 1;
            self.waiting.insert((now, id));
            self.counters.preemptions += 1;
        }
    }

    /// What is held now, less the `victims` and the jobs that run on them.
    fn held(&self, wanted: &BTreeSet<Key>, victims: &[Key]) -> Tally {
        let mut tally = Tally::new(&self.config);
        let stays = |key: Key| !victims.contains(&key);
        for resident in
            self.kept(wanted).filter(|r| stays(r.need.key) && (r.need.is_model() || r.leases == 0))
        {
            tally.add_resident(&resident.need);
        }
        for job in
            self.jobs.values().filter(|job| job.stage == Stage::Parked || job.model().is_none_or(stays))
        {
            tally.add_job(job, Stage::Waiting, job.stage);
        }
        tally
    }

    /// What would be held with no job running and every model gone that can go.
    pub(crate) fn settled(&self) -> Tally {
        let mut tally = Tally::new(&self.config);
        self.pinned().for_each(|need| tally.add_resident(&need));
        self.parked().for_each(|job| tally.add_job(job, Stage::Waiting, Stage::Parked));
        tally
    }

    /// The residents that admission does not evict on the spot.
    fn kept(&self, wanted: &BTreeSet<Key>) -> impl Iterator<Item = &Resident> {
        self.residents
            .values()
            .filter(|r| !r.is_evictable() || (r.need.is_model() && wanted.contains(&r.need.key)))
    }

    fn sequences_on(&self, model: Key) -> impl Iterator<Item = JobId> {
        self.admitted
            .iter()
            .copied()
            .filter(move |id| self.jobs[id].sequence.is_some() && self.jobs[id].needs(model))
    }

    pub(crate) fn parked(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.stage == Stage::Parked)
    }
}

impl Head {
    fn evicts(&self, job: &Job) -> bool {
        self.victims.iter().any(|&victim| job.needs(victim))
    }
}
