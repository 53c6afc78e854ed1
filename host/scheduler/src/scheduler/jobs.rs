//! A job's life: submitted, admitted, granted, perhaps suspended, and finished.

use super::Scheduler;
use super::eviction::EvictionOrder;
use crate::action::{Action, UnloadReason};
use crate::config::Time;
use crate::device::DeviceBytes;
use crate::job::{Job, JobId, JobSpec, JobStatus};
use crate::resident::{ResidentKind, ResidentSpec};

impl Scheduler {
    /// Queues a job. An [`Action::Grant`] or [`Action::Refuse`] follows, unless a load fails first.
    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        let id = JobId(self.next_job_id);
        self.next_job_id += 1;
        self.join_team(spec.share);
        self.jobs.insert(id, Job::new(spec, &self.config));
        self.enqueue(id);
        id
    }

    /// Exchanges what a job holds for what the next stage of its request needs, as when a prompt has
    /// been rendered and the model is to run. The job's sequence, if it has one, must not have begun.
    ///
    /// A tokenizer that both stages need stays leased while the job waits. It is taken away only if
    /// the job at the head of the queue could never be admitted beside it. If the new stage needs
    /// nothing else, it is granted at once.
    pub fn resubmit(&mut self, id: JobId, spec: JobSpec, now: Time) {
        // An older request must not bring back a weight that has since been changed.
        self.join_team(self.teams.get(&spec.share.team).map_or(spec.share, |team| team.share));
        self.leave_team(self.jobs[&id].team);
        let mut next = Job::new(spec, &self.config);
        let previous = &self.jobs[&id];
        let is_kept = |spec: &&ResidentSpec| spec.kind == ResidentKind::Tokenizer && next.needs(spec.id);
        next.kept_tokenizer = previous.leases(previous.status).find(is_kept).map(|tokenizer| tokenizer.id);
        let needs_more =
            next.unleased(JobStatus::Waiting).next().is_some() || next.own_bytes() != DeviceBytes::default();

        self.release(id, JobStatus::Waiting, now);
        next.kept_tokenizer.into_iter().for_each(|tokenizer| self.lease(tokenizer, now));
        self.jobs.insert(id, next);
        if needs_more { self.enqueue(id) } else { self.admit(id, now) }
    }

    /// Ends a job whatever its status and frees all that it holds. Every job ends here.
    pub fn finish(&mut self, id: JobId, now: Time) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.is_in_step {
            job.is_finished = true;
            return;
        }
        self.release(id, JobStatus::Waiting, now);
        self.leave_team(self.jobs[&id].team);
        self.jobs.remove(&id);
    }

    /// When a job's current stage left the queue. From then until it is granted, it waits for loads.
    pub fn admitted_at(&self, id: JobId) -> Option<Time> {
        self.jobs.get(&id).filter(|job| job.status != JobStatus::Waiting)?.admitted_at
    }

    /// Puts a job in the queue, unless it is stalled and so has no use for memory yet.
    pub(super) fn enqueue(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if !job.is_stalled {
            self.waiting.insert((job.queued_at, id));
            self.unchecked.insert((job.queued_at, id));
        }
        self.reschedule();
    }

    /// What admitting a job would charge at once. Its KV is charged later, as it runs.
    pub(super) fn bytes_to_admit(&self, job: &Job) -> DeviceBytes {
        let absent = job.residents.iter().filter(|spec| !self.residents.contains_key(&spec.id));
        let own_bytes =
            if job.status == JobStatus::Waiting { job.own_bytes() } else { DeviceBytes::default() };
        absent.map(ResidentSpec::total_bytes).sum::<DeviceBytes>() + own_bytes + job.growth_bytes()
    }

    /// Gives a job all that it asked for. The caller has checked that it fits.
    pub(super) fn admit(&mut self, id: JobId, now: Time) {
        let job = &self.jobs[&id];
        let (from, charges, bytes) = (job.status, job.charges(), self.bytes_to_admit(job));
        let (present, absent): (Vec<ResidentSpec>, Vec<ResidentSpec>) =
            job.unleased(from).partition(|spec| self.residents.contains_key(&spec.id));
        let entry = (job.queued_at, id);
        if self.waiting.remove(&entry) {
            self.end_turn(entry);
        }
        self.admitted.push(id);
        self.job_mut(id).status = JobStatus::Admitted;

        // The residents that are there are leased first, so that they are not evicted for the others.
        present.iter().for_each(|spec| self.lease(spec.id, now));
        let model_to_load = absent.iter().find(|spec| spec.is_model()).map(|model| model.id);
        model_to_load.into_iter().for_each(|model| self.evict_for_model_limit(model));
        let adds_adapter = model_to_load.is_none() && absent.iter().any(ResidentSpec::is_adapter);
        let order = if adds_adapter { EvictionOrder::ByAge } else { EvictionOrder::AdaptersFirst };
        assert!(
            self.free_up_in(order, bytes, UnloadReason::Memory(model_to_load)),
            "a job was admitted over the budget"
        );
        if from == JobStatus::Waiting {
            self.job_mut(id).admitted_at = Some(now);
            charges.into_iter().for_each(|(account, bytes)| self.ledger.charge(account, bytes));
        }
        self.charge_growth(id);
        for spec in absent {
            self.begin_load(spec, id, now);
            self.lease(spec.id, now);
        }
        self.grant_if_loaded(id);
    }

    pub(super) fn grant_if_loaded(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if !job.is_granted && job.residents.iter().all(|spec| self.is_loaded(spec.id)) {
            self.job_mut(id).is_granted = true;
            self.actions.push(Action::Grant(id));
        }
    }

    /// Takes from a job all that it can do without. The job is left out of the queue.
    pub(super) fn suspend(&mut self, id: JobId, now: Time) {
        self.release(id, self.jobs[&id].status_when_suspended(), now);
    }

    /// Suspends a job, and sends it back to its old place in the queue.
    pub(super) fn requeue(&mut self, id: JobId, now: Time) {
        self.suspend(id, now);
        self.enqueue(id);
    }

    /// Takes a job out of the queue or the batch, and frees what it does not hold with the status `to`.
    fn release(&mut self, id: JobId, to: JobStatus, now: Time) {
        self.release_kv(id);
        self.admitted.retain(|&other| other != id);
        let job = self.jobs.get_mut(&id).expect("a job stays until it is finished");
        self.waiting.remove(&(job.queued_at, id));
        if job.status != JobStatus::Waiting && to == JobStatus::Waiting {
            job.charges().into_iter().for_each(|(account, bytes)| self.ledger.credit(account, bytes));
        }
        let mut released: Vec<_> = job.leases(job.status).map(|spec| spec.id).collect();
        (job.status, job.kept_tokenizer) = (to, None);
        released.retain(|&resident| job.leases(to).all(|kept| kept.id != resident));
        for resident in released {
            let resident = self.resident_mut(resident);
            resident.leases -= 1;
            resident.last_used = now;
        }
        self.reschedule();
    }
}
