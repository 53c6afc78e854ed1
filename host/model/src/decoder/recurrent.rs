//! The position that each recurrent state has reached.
//!
//! Keys and values can be written twice, but a token that runs twice changes a recurrent state twice. Nothing in the
//! state itself would show that, so the positions are checked here.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::chunk::Chunk;
use crate::error::Error;

/// By the id of the state slot.
#[derive(Default)]
pub(super) struct StatePositions(Mutex<HashMap<u32, usize>>);

impl StatePositions {
    /// Checks that each chunk goes on where its state has stopped. From now on, and until the pass has
    /// [ended](Self::advance), the slots that it writes have no position.
    pub(super) fn begin(&self, chunks: &[Chunk<'_>]) -> Result<(), Error> {
        let mut positions = self.0.lock();
        for chunk in chunks.iter().filter(|chunk| chunk.position > 0 && !chunk.tokens.is_empty()) {
            let Some(slot) = chunk.restore_state_from.or(chunk.state_slot) else { continue };
            if positions.get(&slot) != Some(&chunk.position) {
                let position = chunk.position;
                return Err(Error::Input(format!(
                    "state slot {slot} does not hold the state at position {position}"
                )));
            }
        }
        written_slots(chunks).for_each(|(slot, _)| _ = positions.remove(&slot));
        Ok(())
    }

    pub(super) fn advance(&self, chunks: &[Chunk<'_>]) {
        self.0.lock().extend(written_slots(chunks));
    }

    pub(super) fn remove(&self, slot: u32) {
        self.0.lock().remove(&slot);
    }
}

/// Each slot that the chunks write, with the position that it then has.
fn written_slots(chunks: &[Chunk<'_>]) -> impl Iterator<Item = (u32, usize)> {
    chunks.iter().filter(|chunk| !chunk.tokens.is_empty()).flat_map(|chunk| {
        [chunk.state_slot, chunk.save_state_to].into_iter().flatten().map(|slot| (slot, chunk.end()))
    })
}
