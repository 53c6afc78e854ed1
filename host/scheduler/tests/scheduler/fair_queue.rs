//! The bound on waiting requests.

use std::collections::BTreeMap;

use bulkhead_scheduler::*;
use rand::prelude::*;

use crate::machine::team;

#[test]
fn a_team_alone_has_every_place_and_loses_its_newest_to_another() {
    let mut queue = FairQueue::new(3);
    let tickets = [(); 3].map(|()| queue.enter(team(0, 1)).unwrap().ticket);
    assert_eq!(queue.enter(team(0, 1)), Err(QueueFull));
    assert_eq!(queue.enter(team(1, 1)).unwrap().displaced, Some(tickets[2]));
    // Taking another would only swap which team holds more.
    assert_eq!(queue.enter(team(1, 1)), Err(QueueFull));
    assert_eq!(queue.enter(team(1, 2)).unwrap().displaced, Some(tickets[1]));

    tickets.into_iter().for_each(|ticket| queue.leave(ticket));
    assert_eq!(queue.len(), 2);
}

#[test]
fn a_team_within_its_share_is_never_refused_or_displaced() {
    for seed in 0..100 {
        let mut rng = StdRng::seed_from_u64(seed);
        let weights = [(); 4].map(|()| *[1, 1, 2, 5, 1000].choose(&mut rng).unwrap());
        let capacity = rng.random_range(weights.len()..60);
        // Every team is sure of one place, and of its part of the rest.
        let sure_places = |name: usize| {
            1 + (capacity - weights.len()) * weights[name] as usize / weights.iter().sum::<u32>() as usize
        };
        let (mut queue, mut owners) = (FairQueue::new(capacity), BTreeMap::new());
        let (mut refused, mut displaced) = (0, 0);
        for _ in 0..1000 {
            let held = |name| owners.values().filter(|&&owner| owner == name).count();
            let name = *[0, 0, 0, 0, 1, 1, 2, 3].choose(&mut rng).unwrap();
            match queue.enter(team(name as u8, weights[name])) {
                Err(QueueFull) => {
                    assert!(owners.len() == capacity && held(name) >= sure_places(name), "seed {seed}");
                    refused += 1;
                }
                Ok(entered) => {
                    if let Some(ticket) = entered.displaced {
                        let loser = owners[&ticket];
                        assert!(loser != name && held(loser) > sure_places(loser), "seed {seed}");
                        assert!(owners.range(ticket..).skip(1).all(|(_, &owner)| owner != loser));
                        owners.remove(&ticket);
                        displaced += 1;
                    }
                    owners.insert(entered.ticket, name);
                }
            }
            if let Some(&ticket) = owners.keys().choose(&mut rng).filter(|_| rng.random_bool(0.5)) {
                owners.remove(&ticket);
                queue.leave(ticket);
            }
            assert!(queue.len() == owners.len() && queue.len() <= capacity);
        }
        assert!(refused > 0 && displaced > 0, "seed {seed} never filled the queue");
    }
}
