//! Bounds the requests that have not started. The scheduler's [`FairQueue`] decides whose are refused.

use std::collections::HashMap;

use bulkhead_scheduler::{Entered, FairQueue, QueueFull, Share, Ticket};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::error::{Error, ErrorKind};

pub(crate) struct Queue {
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    places: FairQueue,
    /// A request learns that it has been displaced when its sender is dropped.
    requests: HashMap<Ticket, oneshot::Sender<()>>,
}

/// Leaves the queue when it is dropped.
struct Place<'a> {
    queue: &'a Queue,
    ticket: Ticket,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        let state = State { places: FairQueue::new(capacity), requests: HashMap::new() };
        Self { capacity, state: Mutex::new(state) }
    }

    /// Holds a place for as long as `start` takes. This fails at once if there is no place to be had, and
    /// cancels `start` if a team that holds less of a full queue takes the place.
    pub async fn hold<T>(
        &self,
        share: Share,
        start: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (sender, displaced) = oneshot::channel();
        let _place = self.enter(share, sender)?;
        tokio::select! {
            biased;
            result = start => result,
            _ = displaced => Err(self.full()),
        }
    }

    pub fn len(&self) -> usize {
        self.state.lock().places.len()
    }

    fn enter(&self, share: Share, sender: oneshot::Sender<()>) -> Result<Place<'_>, Error> {
        let mut state = self.state.lock();
        let Entered { ticket, displaced } = state.places.enter(share).map_err(|QueueFull| self.full())?;
        if let Some(displaced) = displaced {
            state.requests.remove(&displaced);
        }
        state.requests.insert(ticket, sender);
        Ok(Place { queue: self, ticket })
    }

    fn full(&self) -> Error {
        let message = format!("the queue is full, with {} requests; try again shortly", self.capacity);
        Error::new(ErrorKind::Overloaded, message)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.places.leave(self.ticket);
        state.requests.remove(&self.ticket);
    }
}
