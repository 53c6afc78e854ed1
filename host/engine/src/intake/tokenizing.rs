//! Shares the threads that tokenize prompts among the teams.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bulkhead_scheduler::{Share, TeamId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::error::Error;

/// How many prompts may be tokenized at once on blocking threads.
pub const TOKENIZING_THREADS: usize = 2;
/// Shorter texts take less time to tokenize than to hand to another thread.
const SHORT_TEXT_BYTES: usize = 1 << 10;
/// Longer texts take turns on one tokenizing thread, so that the other stays free for ordinary prompts.
const HUGE_TEXT_BYTES: usize = 128 << 10;

/// A text passes its team's gate and then the common one. So however many texts a team sends, no more than
/// [`TOKENIZING_THREADS`] of them are ahead of another team's.
#[derive(Default)]
pub(crate) struct TokenizingThreads {
    common: Gate,
    by_team: Mutex<HashMap<TeamId, Weak<Gate>>>,
}

/// Lets texts through in the order of their arrival.
struct Gate {
    threads: Arc<Semaphore>,
    /// Has a single permit. See [`HUGE_TEXT_BYTES`].
    huge_texts: Arc<Semaphore>,
}

impl TokenizingThreads {
    /// Runs `encode`, which works on `text_bytes` of text. All but short texts go to a blocking thread.
    pub async fn run<T: Send + 'static>(
        &self,
        share: Share,
        text_bytes: usize,
        encode: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        if text_bytes <= SHORT_TEXT_BYTES {
            return Ok(encode());
        }
        let gate = self.gate_of(share.team);
        let permits = (gate.enter(text_bytes).await, self.common.enter(text_bytes).await);
        // The closure owns the permits, because the thread keeps running even if the caller is cancelled.
        let work = move || {
            let _held = (gate, permits);
            encode()
        };
        Ok(tokio::task::spawn_blocking(work).await?)
    }

    fn gate_of(&self, team: TeamId) -> Arc<Gate> {
        let mut gates = self.by_team.lock();
        gates.get(&team).and_then(Weak::upgrade).unwrap_or_else(|| {
            let gate = Arc::default();
            gates.retain(|_, gate| gate.strong_count() > 0);
            gates.insert(team, Arc::downgrade(&gate));
            gate
        })
    }
}

impl Gate {
    /// Returns the permits.
    async fn enter(&self, text_bytes: usize) -> impl Send + use<> {
        let is_huge = text_bytes > HUGE_TEXT_BYTES;
        let huge_text = self.huge_texts.clone().acquire_many_owned(is_huge.into()).await;
        (huge_text, self.threads.clone().acquire_owned().await)
    }
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            threads: Arc::new(Semaphore::new(TOKENIZING_THREADS)),
            huge_texts: Arc::new(Semaphore::new(1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::{join_all, poll_immediate};

    use super::*;

    #[tokio::test]
    async fn a_text_does_not_wait_behind_another_teams_flood() {
        for (text_bytes, at_once) in [(SHORT_TEXT_BYTES + 1, TOKENIZING_THREADS), (HUGE_TEXT_BYTES + 1, 1)] {
            let threads = TokenizingThreads::default();
            let all_threads = threads.common.threads.acquire_many(TOKENIZING_THREADS as u32).await;
            let mut texts: Vec<_> = [1; 20]
                .into_iter()
                .chain([2])
                .map(|team| Box::pin(threads.run(Share { team: TeamId(team), weight: 1 }, text_bytes, || ())))
                .collect();
            assert!(poll_immediate(join_all(&mut texts)).await.is_none());
            drop(all_threads);

            // The rest of the flood is never polled again, so it would keep any thread that it was given.
            let _rest: Vec<_> = texts.drain(at_once..20).collect();
            let served = tokio::time::timeout(std::time::Duration::from_secs(30), join_all(texts)).await;
            assert!(served.expect("the second team's text waits for the flood").iter().all(Result::is_ok));
        }
    }
}
