//! Shares one model's prompt tokens among teams, by start-time fair queueing.
//!
//! Each team has a virtual time, which advances by its prompt tokens divided by its weight. The team with the
//! earliest gets as much of a step's budget as it can use, and the next gets what is left. Cutting every step
//! by weight would be no fairer over a few steps, and would leave too little for an input that cannot be cut.

use std::collections::BTreeMap;

use crate::share::{Share, TeamId};

#[derive(Default)]
pub(crate) struct PrefillTurns {
    /// The earliest virtual time of the teams that wanted more than they got. Any other team goes on from here
    /// at the earliest, so an idle team saves nothing up.
    clock: u128,
    /// Only teams that had prompt tokens to compute in the latest step.
    virtual_times: BTreeMap<TeamId, u128>,
}

/// What a team's prompts got in one step.
pub(crate) struct Turn {
    pub share: Share,
    pub tokens: usize,
    pub wanted_more: bool,
}

impl PrefillTurns {
    /// Lower ranks go first. A newcomer loses a tie, or a stream of newcomers would stop the clock.
    pub fn rank(&self, team: TeamId) -> (u128, bool, TeamId) {
        let time = self.virtual_times.get(&team).copied();
        (time.unwrap_or(self.clock), time.is_none(), team)
    }

    /// Records a step, given a turn for each team that had prompt tokens to compute.
    pub fn record(&mut self, turns: &[Turn]) {
        let end = |turn: &Turn| self.rank(turn.share.team).0 + turn.share.per_weight(turn.tokens as u64);
        let Some(clock) = turns.iter().filter(|turn| turn.wanted_more).map(end).min() else {
            // No team is waiting, so none is owed anything.
            return self.virtual_times.clear();
        };
        let remembered = turns.iter().filter(|turn| turn.wanted_more || end(turn) > clock);
        self.virtual_times = remembered.map(|turn| (turn.share.team, end(turn))).collect();
        self.clock = clock;
    }
}
