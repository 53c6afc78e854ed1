//! Lets a job of a team that is under its share take the place of other teams' sequences on its device.
//!
//! Those sequences are suspended, and wait at their old places in the queue. That frees their batch slots, KV
//! and adapters, but not their plugin instances or their output. There are two grounds for it.
//!
//! - The other team still holds at least as much afterwards, for its weight. So it cannot take the place back.
//! - The job's team has no sequence on the device, and the other team holds twice what the job needs or its
//!   sequence is twice as long. So a short request gets in whatever the weights are.
//!
//! A team's oldest sequence gives way only for being twice as long, and only after it has got further than when
//! it last gave way. So it ends, however many short requests come.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::admission::Head;
use crate::config::Time;
use crate::holdings::Holdings;
use crate::job::{Job, JobId};
use crate::resident::ResidentId;

/// What came of trying to make room for a job.
pub(super) enum Displacement {
    /// The job has been admitted.
    Done,
    /// It only waits for the running step or the running short jobs to end.
    Imminent,
    /// It must wait like any other job.
    Impossible,
}

/// A sequence that a job may displace. The greatest is displaced first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    has_older_sequence: bool,
    /// The dominant share of its team's older jobs, for the team's weight.
    held_without: u128,
    queued_at: Time,
    id: JobId,
}

impl Scheduler {
    /// Admits a job that does not fit, if it may displace enough sequences.
    pub(super) fn displace_for(
        &mut self,
        id: JobId,
        head: Option<&Head>,
        wanted: &BTreeSet<ResidentId>,
        now: Time,
    ) -> Displacement {
        let job = &self.jobs[&id];
        // A pinned model would never give back the memory that the displaced sequences need to resume.
        if self.would_pin_its_model(job) {
            return Displacement::Impossible;
        }
        let Some(displaced) = self.sequences_to_displace(job, head, wanted, now) else {
            return Displacement::Impossible;
        };
        let has_advanced = |id| self.sequence(id).computed_tokens > self.jobs[&id].displaced_at_tokens;
        if !displaced.iter().all(|candidate| candidate.has_older_sequence || has_advanced(candidate.id)) {
            self.reschedules_after_step = true;
            return Displacement::Impossible;
        }
        if displaced.iter().any(|candidate| self.jobs[&candidate.id].is_in_step)
            || self.should_wait_for_short_jobs(job, self.bytes_to_admit(job))
        {
            self.reschedules_after_step = true;
            return Displacement::Imminent;
        }
        for Candidate { id, .. } in displaced {
            let computed_tokens = self.sequence(id).computed_tokens;
            let job = self.job_mut(id);
            job.displaced_at_tokens = job.displaced_at_tokens.max(computed_tokens);
            self.preempt(id);
            self.requeue(id, now);
        }
        self.admit(id, now);
        self.reschedule();
        Displacement::Done
    }

    /// The sequences whose suspension would let a job in, beside the `head` if there is one.
    fn sequences_to_displace(
        &self,
        job: &Job,
        head: Option<&Head>,
        wanted: &BTreeSet<ResidentId>,
        now: Time,
    ) -> Option<Vec<Candidate>> {
        let mut candidates = self.candidates_for(job);
        if candidates.is_empty() {
            return None;
        }
        let ids: BTreeSet<_> = candidates.iter().map(|candidate| candidate.id).collect();
        let mut usage = self.usage_if_suspended(&ids, &[], wanted);
        // A load cannot be called off, even if the job that it is for gives way.
        let loading = self.residents.values().filter(|resident| resident.loaded_at.is_none());
        loading.for_each(|resident| usage.add_resident(&resident.spec));
        let mut head = head.map(|head| {
            let usage_after = self.usage_if_suspended(&ids, &head.victims, wanted);
            Head { usage_after: usage_after.with_admitted(&self.jobs[&head.id]), ..head.clone() }
        });
        if !self.may_enter(job, &usage, head.as_ref(), now) {
            return None;
        }
        // Each candidate stays after all if the job fits beside it.
        candidates.sort_unstable();
        candidates.retain(|candidate| {
            let other = &self.jobs[&candidate.id];
            let (usage_beside, mut head_beside) = (usage.with_resumed(other), head.clone());
            if let Some(head) = head_beside.as_mut().filter(|head| !head.evicts_model_of(other)) {
                head.usage_after = head.usage_after.with_resumed(other);
            }
            let stays = self.may_enter(job, &usage_beside, head_beside.as_ref(), now);
            if stays {
                (usage, head) = (usage_beside, head_beside);
            }
            !stays
        });
        Some(candidates)
    }

    fn candidates_for(&self, job: &Job) -> Vec<Candidate> {
        let device = job.device_or_host();
        let on_device = self.admitted.iter().map(|&id| (id, &self.jobs[&id]));
        let on_device = on_device.filter(|(_, other)| other.device_or_host() == device);
        let (own, mut others): (Vec<_>, Vec<_>) = on_device.partition(|(_, other)| other.team == job.team);
        others.sort_unstable_by_key(|&(id, other)| (other.queued_at, id));

        let mut holdings = Holdings::default();
        own.iter().for_each(|(_, own)| holdings.add(own));
        let is_first = !holdings.has_sequences();
        holdings.add(job);
        let wanted = self.dominant_share(&holdings, device);
        let wanted_per_weight = self.teams[&job.team].share.per_weight(wanted);
        let reserved_tokens = job.sequence.as_ref().map_or(0, |sequence| sequence.wanted_tokens());

        let mut holdings_by_team = BTreeMap::<_, Holdings>::new();
        let mut candidates = Vec::new();
        for (id, other) in others {
            let (share, holdings) = (self.share(id), holdings_by_team.entry(other.team).or_default());
            let has_older_sequence = holdings.has_sequences();
            let held_without = share.per_weight(self.dominant_share(holdings, device));
            holdings.add(other);
            let held = self.dominant_share(holdings, device);
            let Some(sequence) = &other.sequence else { continue };

            let is_over_share =
                held_without >= wanted_per_weight && share.per_weight(held) > wanted_per_weight;
            let is_larger =
                sequence.reserved_tokens / 2 >= reserved_tokens || (has_older_sequence && held / 2 >= wanted);
            if (has_older_sequence && is_over_share) || (is_first && is_larger) {
                candidates.push(Candidate {
                    has_older_sequence,
                    held_without,
                    queued_at: other.queued_at,
                    id,
                });
            }
        }
        candidates
    }
}
