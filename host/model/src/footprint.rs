//! How much memory a model takes, known before it is loaded.

use bulkhead_kernels::PAGE_TOKENS;

/// Upper bounds on a model's resident memory, while it loads and afterwards. On a GPU all but
/// `host_bytes` are in the GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The weights.
    pub weights_bytes: u64,
    /// All that a load or a pass needs besides.
    pub workspace_bytes: u64,
    /// Each KV page that has been written.
    pub page_bytes: u64,
    /// The size of a state slot, if the model's sequences have one.
    pub state_slot: Option<StateSlotSize>,
    /// The host memory that a model on a GPU needs besides. It is 0 for a model on the CPU.
    pub host_bytes: u64,
}

/// What a sequence holds beside its KV pages, from its first step to its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSlotSize {
    /// Every sequence's slot has this size.
    Fixed {
        /// The size.
        bytes: u64,
    },
    /// The slot holds an encoder's work, so its size follows the length of the encoder's input.
    Encoder {
        /// The size for each [`PAGE_TOKENS`] tokens of that input.
        page_bytes: u64,
    },
}

impl Footprint {
    /// The size of one sequence's state slot, or `None` if the model's sequences have no slot.
    ///
    /// The pages of a sequence with a slot depend on that slot, so such a sequence shares none of them.
    pub fn state_slot_bytes(&self, encoder_tokens: usize) -> Option<u64> {
        Some(match self.state_slot? {
            StateSlotSize::Fixed { bytes } => bytes,
            StateSlotSize::Encoder { page_bytes } => {
                page_bytes.saturating_mul(encoder_tokens.div_ceil(PAGE_TOKENS) as u64)
            }
        })
    }
}
