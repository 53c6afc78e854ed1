//! Bounds how many requests wait, so that one team cannot fill the queue and shut the others out.

use std::collections::{BTreeMap, BTreeSet};

use crate::share::{Share, TeamId};

/// Counts the waiting requests of each team. A team alone may have every place.
///
/// When the queue is full, the team that holds most of it for its weight loses a request. A team's first
/// request does not count, so it is never displaced, and is refused only if no team has two.
#[derive(Debug)]
pub struct FairQueue {
    capacity: usize,
    len: usize,
    next_number: u64,
    /// Only the teams that have requests in the queue.
    teams: BTreeMap<TeamId, TeamEntries>,
}

#[derive(Debug)]
struct TeamEntries {
    /// That of the team's latest request.
    share: Share,
    tickets: BTreeSet<Ticket>,
}

/// Names one request in a [`FairQueue`]. Tickets are never reused, and later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    number: u64,
    team: TeamId,
}

/// A request has entered a [`FairQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entered {
    /// What it leaves with.
    pub ticket: Ticket,
    /// Another team's request, which has lost its place to this one and must be refused.
    pub displaced: Option<Ticket>,
}

/// The queue is full, and no team holds more of it than the newcomer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueFull;

impl FairQueue {
    /// An empty queue with so many places.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, len: 0, next_number: 0, teams: BTreeMap::new() }
    }

    /// Finds a place for a request. If the queue is full, this takes time in proportion to the number of teams.
    pub fn enter(&mut self, share: Share) -> Result<Entered, QueueFull> {
        self.teams.entry(share.team).and_modify(|team| team.share = share);
        let displaced = if self.len < self.capacity { None } else { Some(self.displace_for(share)?) };
        let ticket = Ticket { number: self.next_number, team: share.team };
        self.next_number += 1;
        self.len += 1;
        let team = self.teams.entry(share.team).or_insert(TeamEntries { share, tickets: BTreeSet::new() });
        team.tickets.insert(ticket);
        Ok(Entered { ticket, displaced })
    }

    /// Gives up a place. A ticket that has left or was displaced is ignored.
    pub fn leave(&mut self, ticket: Ticket) {
        let Some(team) = self.teams.get_mut(&ticket.team) else { return };
        self.len -= usize::from(team.tickets.remove(&ticket));
        if team.tickets.is_empty() {
            self.teams.remove(&ticket.team);
        }
    }

    /// How many requests wait.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no request waits.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Removes the newest request of the team that would still hold more than the newcomer's does now.
    fn displace_for(&mut self, newcomer: Share) -> Result<Ticket, QueueFull> {
        let held = self.teams.get(&newcomer.team).map_or(0, |team| team.tickets.len());
        let newest = self.teams.values().filter_map(|team| {
            Some((team.share.per_weight(team.tickets.len() as u64 - 1), *team.tickets.last()?))
        });
        let (_, ticket) =
            newest.max().filter(|&(left, _)| left > newcomer.per_weight(held as u64)).ok_or(QueueFull)?;
        self.leave(ticket);
        Ok(ticket)
    }
}
