//! The order in which admission looks at the waiting jobs.
//!
//! Each team's jobs come oldest first. Between teams, the next job is the one whose team holds least of the job's
//! device, for its weight. Only the team's *older* jobs count against a job. Those end sooner or later, so every
//! job comes first in the end, however many later jobs of its team have overtaken it.

use std::collections::{BTreeMap, VecDeque};

use super::Scheduler;
use crate::device::DeviceId;
use crate::holdings::Holdings;
use crate::job::{JobId, JobStatus};

/// One walk through the queue. A job that is admitted on the way counts against its team's later jobs.
pub(super) struct QueueOrder {
    /// By the dominant share for its weight that counts against each line's first job, and then by turn.
    lines: BTreeMap<(u128, u64), Line>,
    /// The line whose first job was returned last.
    current: Option<Line>,
}

/// One team's jobs, admitted or waiting, that the walk has yet to pass.
#[derive(Default)]
struct Line {
    jobs: VecDeque<JobId>,
    passed: BTreeMap<DeviceId, Holdings>,
}

impl QueueOrder {
    pub fn new(scheduler: &Scheduler) -> Self {
        let mut order = Self { lines: BTreeMap::new(), current: None };
        // This runs under the lock after most events, so a team that has no rival is not ranked.
        if scheduler.teams.len() == 1 || scheduler.waiting.is_empty() {
            let jobs = scheduler.waiting.iter().map(|&(_, id)| id).collect();
            order.lines.insert((0, 0), Line { jobs, ..Line::default() });
            return order;
        }
        let admitted = scheduler.admitted.iter().map(|&id| (scheduler.jobs[&id].queued_at, id));
        let mut entries: Vec<_> = admitted.chain(scheduler.waiting.iter().copied()).collect();
        entries.sort();
        let mut lines = BTreeMap::<_, Line>::new();
        for (_, id) in entries {
            lines.entry(scheduler.jobs[&id].team).or_default().jobs.push_back(id);
        }
        lines.into_values().for_each(|line| order.insert(line, scheduler));
        order
    }

    /// The job may no longer be in the queue.
    pub fn next(&mut self, scheduler: &Scheduler) -> Option<JobId> {
        if let Some(last_line) = self.current.as_mut().filter(|_| self.lines.is_empty()) {
            last_line.jobs.pop_front();
            return last_line.jobs.front().copied();
        }
        if let Some(mut line) = self.current.take() {
            line.pass_first(scheduler);
            self.insert(line, scheduler);
        }
        self.current = self.lines.pop_first().map(|(_, line)| line);
        self.current.as_ref()?.jobs.front().copied()
    }

    /// Moves a line on to its next waiting job, and ranks it by that job.
    fn insert(&mut self, mut line: Line, scheduler: &Scheduler) {
        while let Some(id) = line.jobs.front() {
            let job = &scheduler.jobs[id];
            if job.status == JobStatus::Admitted {
                line.pass_first(scheduler);
                continue;
            }
            let (team, device) = (&scheduler.teams[&job.team], job.device_or_host());
            let held = line.passed.get(&device).map_or(0, |held| scheduler.dominant_share(held, device));
            self.lines.insert((team.share.per_weight(held), team.turn), line);
            return;
        }
    }
}

impl Line {
    fn pass_first(&mut self, scheduler: &Scheduler) {
        let job = self.jobs.pop_front().map(|id| &scheduler.jobs[&id]);
        if let Some(job) = job.filter(|job| job.status == JobStatus::Admitted) {
            self.passed.entry(job.device_or_host()).or_default().add(job);
        }
    }
}
