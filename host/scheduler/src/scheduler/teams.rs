//! Keeps track of the teams that have jobs, and orders their claims to KV pages and to a device's time.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use crate::config::Time;
use crate::device::DeviceId;
use crate::holdings::Holdings;
use crate::job::JobId;
use crate::resident::ResidentId;
use crate::share::{Share, TeamId};

/// A step counts for at most this many times its length. Otherwise a model that a light team has just used
/// could be out of its turn for minutes, even if a heavy team then asked for it.
const MAX_STEP_TIME_FACTOR: f64 = 8.0;

/// A team that has at least one job.
pub(super) struct Team {
    /// That of its latest request.
    pub share: Share,
    pub jobs: usize,
    /// Among teams that hold equally much, the one with the lowest number goes first. A team draws a new number
    /// whenever its oldest waiting job is admitted.
    pub turn: u64,
}

impl Scheduler {
    /// Counts one more job for a team.
    pub(super) fn join_team(&mut self, share: Share) {
        let turn = self.draw_turn();
        let team = self.teams.entry(share.team).or_insert(Team { share, jobs: 0, turn });
        team.share = share;
        team.jobs += 1;
    }

    pub(super) fn leave_team(&mut self, id: TeamId) {
        self.team_mut(id).jobs -= 1;
        if self.teams[&id].jobs == 0 {
            self.teams.remove(&id);
        }
    }

    /// Notes that an entry has left the queue to be admitted.
    pub(super) fn end_turn(&mut self, entry @ (_, id): (Time, JobId)) {
        let team = self.jobs[&id].team;
        if self.waiting.range(..entry).all(|(_, older)| self.jobs[older].team != team) {
            self.team_mut(team).turn = self.draw_turn();
        }
    }

    pub(super) fn share(&self, id: JobId) -> Share {
        self.teams[&self.jobs[&id].team].share
    }

    pub(super) fn dominant_share(&self, holdings: &Holdings, device: DeviceId) -> u64 {
        holdings.dominant_share(self.memory(device), &self.config)
    }

    /// The sequences that are admitted on a device, in the order of their right to KV pages.
    ///
    /// A sequence ranks by the KV that its team's earlier sequences need, for the team's weight. So each team's
    /// stay in the order of admission, and the earliest of all comes first.
    pub(super) fn kv_order(&self, device: DeviceId) -> Vec<JobId> {
        let mut team_bytes = BTreeMap::<_, u64>::new();
        let mut ranked = Vec::new();
        for (index, &id) in self.admitted.iter().enumerate() {
            let job = &self.jobs[&id];
            let Some(sequence) = job.sequence.as_ref().filter(|_| job.device() == Some(device)) else {
                continue;
            };
            let bytes = team_bytes.entry(job.team).or_default();
            let earlier_bytes = *bytes;
            *bytes += sequence.current_kv_bytes()[device];
            // A sequence without pages counts its own too. Otherwise two growing teams would keep passing each
            // other, and their last sequences would preempt each other each time.
            let counted_bytes =
                if sequence.holds_kv() || earlier_bytes == 0 { earlier_bytes } else { *bytes };
            ranked.push((self.share(id).per_weight(counted_bytes), index, id));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., id)| id).collect()
    }

    /// How many times its length a step of `model` counts for, when the models of the `ready` sequences take
    /// turns. Each team spreads its weight over its models, so it gains nothing by using many.
    pub(super) fn step_time_factor(&self, model: ResidentId, ready: &[(JobId, ResidentId)]) -> f64 {
        let mut models_by_team = BTreeMap::<_, BTreeSet<_>>::new();
        for (id, model) in ready {
            models_by_team.entry(self.jobs[id].team).or_default().insert(model);
        }
        if models_by_team.len() == 1 {
            return 1.0;
        }
        let mut weights = BTreeMap::<_, f64>::new();
        for (team, models) in &models_by_team {
            let weight = f64::from(self.teams[team].share.weight.max(1)) / models.len() as f64;
            models.iter().for_each(|&&model| *weights.entry(model).or_default() += weight);
        }
        let mean_weight = weights.values().sum::<f64>() / weights.len() as f64;
        (mean_weight / weights[&model]).min(MAX_STEP_TIME_FACTOR)
    }

    fn draw_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    fn team_mut(&mut self, id: TeamId) -> &mut Team {
        self.teams.get_mut(&id).expect("a team stays while it has jobs")
    }
}
