//! A job's life: submitted, admitted, granted, perhaps parked, and finished.

use crate::ledger::Account;
use crate::pages::Sequence;
use crate::{Action, Bytes, DeviceId, Key, Need, Reason, Scheduler, Time, Token};

/// Names a job. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(u64);

/// What a job asks for.
#[derive(Clone, Debug, Default)]
pub struct JobSpec {
    /// Its place in the queue. The jobs of one request share the request's arrival.
    pub arrival: Time,
    /// What must be loaded while it runs: at most one model, and no key twice.
    pub needs: Vec<Need>,
    /// The memory limits of its plugin instances, together.
    pub plugin_bytes: u64,
    /// Its other buffers.
    pub other_bytes: Bytes,
    /// What it runs on its model, if anything.
    pub sequence: Option<SequenceSpec>,
}

/// The tokens of a job that generates.
#[derive(Clone, Debug, Default)]
pub struct SequenceSpec {
    /// At least one token.
    pub prompt: Vec<Token>,
    /// The most it will ever hold, with the prompt.
    pub max_tokens: usize,
    /// How many of the first tokens an encoder reads. Every chunk carries them.
    pub input_tokens: usize,
    /// Its pages depend on more than the tokens up to their ends, so it neither takes others' nor offers its own.
    pub is_private: bool,
}

pub(crate) struct Job {
    pub stage: Stage,
    /// When it joined the queue.
    pub since: Time,
    pub needs: Vec<Need>,
    pub plugin_bytes: u64,
    pub other_bytes: Bytes,
    pub sequence: Option<Sequence>,
    pub granted: bool,
    /// Times that a drain has run out on it.
    pub parkings: u32,
    /// Part of the step that is running, so its pages are being read and written.
    pub in_step: bool,
    /// Finished during that step, and to be released after it.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Holds nothing.
    Waiting,
    /// Holds all that it asked for.
    Admitted,
    /// Gave up its model and pages. Its plugins' state cannot be recomputed, so it holds the rest.
    Parked,
}

impl Job {
    pub fn model(&self) -> Option<Key> {
        self.needs.iter().find(|need| need.is_model()).map(|need| need.key)
    }

    /// Where its model is.
    pub fn device(&self) -> Option<DeviceId> {
        self.needs.iter().find(|need| need.is_model()).map(Need::device)
    }

    /// What it holds from its admission to its end.
    pub fn charges(&self) -> [(Account, Bytes); 2] {
        [(Account::Plugins, DeviceId::HOST.bytes(self.plugin_bytes)), (Account::Other, self.other_bytes)]
    }

    /// Runs a plugin and no model, such as to render a prompt. It ends soon, whatever else runs.
    pub fn is_errand(&self) -> bool {
        self.model().is_none() && self.plugin_bytes > 0
    }

    pub fn has_pages(&self) -> bool {
        self.sequence.as_ref().is_some_and(|sequence| !sequence.block_table.is_empty())
    }

    pub fn needs(&self, key: Key) -> bool {
        self.needs.iter().any(|need| need.key == key)
    }

    /// The residents that it leases at a stage.
    pub fn leases(&self, stage: Stage) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(move |need| match stage {
            Stage::Waiting => false,
            Stage::Admitted => true,
            Stage::Parked => !need.is_model(),
        })
    }
}

impl Scheduler {
    /// Queues a job. An [`Action::Grant`] or [`Action::Refuse`] follows, unless a load fails first.
    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        let id = JobId(self.next_job);
        self.next_job += 1;
        let page_bytes = spec.needs.iter().map(Need::page_bytes).sum();
        let page_tokens = self.config.page_tokens;
        let job = Job {
            stage: Stage::Waiting,
            since: spec.arrival,
            needs: spec.needs,
            plugin_bytes: spec.plugin_bytes,
            other_bytes: spec.other_bytes,
            sequence: spec.sequence.map(|spec| Sequence::new(spec, page_tokens, page_bytes)),
            granted: false,
            parkings: 0,
            in_step: false,
            finished: false,
        };
        self.waiting.insert((job.since, id));
        self.jobs.insert(id, job);
        self.review_soon();
        id
    }

    /// Ends a job at any stage and frees all that it holds. Every job ends here.
    pub fn finish(&mut self, id: JobId, now: Time) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.in_step {
            job.finished = true;
            return;
        }
        self.waiting.remove(&(job.since, id));
        self.retreat(id, Stage::Waiting, now);
        self.jobs.remove(&id);
    }

    /// Gives a job all that it asked for. The caller has checked that it fits.
    pub(crate) fn admit(&mut self, id: JobId, now: Time) {
        let job = self.job_mut(id);
        let from = std::mem::replace(&mut job.stage, Stage::Admitted);
        let (since, mut needs) = (job.since, job.needs.clone());
        let charges = if from == Stage::Waiting { job.charges().to_vec() } else { Vec::new() };
        needs.retain(|need| from == Stage::Waiting || need.is_model());
        self.waiting.remove(&(since, id));
        self.admitted.push(id);

        // Leasing what is there comes first, so that it is not evicted to make room for the rest.
        let (present, absent): (Vec<&Need>, Vec<&Need>) =
            needs.iter().partition(|need| self.residents.contains_key(&need.key));
        present.iter().for_each(|need| self.lease(need.key, now));
        let to_load = absent.iter().find(|need| need.is_model()).map(|need| need.key);
        to_load.into_iter().for_each(|model| self.make_model_slot(model));
        let bytes = absent.iter().map(|need| need.total_bytes()).chain(charges.iter().map(|charge| charge.1));
        assert!(self.make_room(bytes.sum(), Reason::Memory(to_load)), "a job was admitted without room");
        charges.into_iter().for_each(|(account, bytes)| self.ledger.charge(account, bytes));
        for need in absent {
            self.begin_load(*need, id, now);
            self.lease(need.key, now);
        }
        self.grant_if_loaded(id);
    }

    pub(crate) fn grant_if_loaded(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if !job.granted && job.needs.iter().all(|need| self.is_loaded(need.key)) {
            self.job_mut(id).granted = true;
            self.actions.push(Action::Grant(id));
        }
    }

    /// Takes from a job all that it can do without, and takes it out of the queue.
    pub(crate) fn suspend(&mut self, id: JobId, now: Time) {
        let job = &self.jobs[&id];
        self.waiting.remove(&(job.since, id));
        self.retreat(id, if job.granted { Stage::Parked } else { Stage::Waiting }, now);
    }

    /// Moves a job to a stage that holds less, and frees the difference.
    fn retreat(&mut self, id: JobId, to: Stage, now: Time) {
        self.release_pages(id);
        self.admitted.retain(|&other| other != id);
        let job = self.job_mut(id);
        let from = std::mem::replace(&mut job.stage, to);
        let job = &self.jobs[&id];
        for need in job.leases(from).filter(|need| !job.leases(to).any(|kept| kept.key == need.key)) {
            let resident = self.residents.get_mut(&need.key).expect("a leased resident stays");
            resident.leases -= 1;
            resident.last_used = now;
        }
        if from != Stage::Waiting && to == Stage::Waiting {
            job.charges().into_iter().for_each(|(account, bytes)| self.ledger.credit(account, bytes));
        }
        self.review_soon();
    }

    pub(crate) fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays until it is finished")
    }
}
