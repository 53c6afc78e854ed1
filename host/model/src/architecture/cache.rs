//! What a sequence keeps from one pass to the next.

use bulkhead_kernels::{Heads, KvKind, KvLayer};

/// What a sequence's pages and its recurrent state hold.
#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    /// The layers with full attention.
    pub full: KvLayout,
    /// The layers with sliding-window attention.
    pub sliding: KvLayout,
    /// The most keys that a query of a sliding layer sees.
    pub window_tokens: usize,
    /// The `f32` numbers in the state of all the recurrent layers together.
    pub state_len: usize,
}

/// What one kind of KV page holds.
#[derive(Clone, Copy, Debug)]
pub struct KvLayout {
    /// The heads of each layer that reads such pages.
    pub heads: Heads,
    /// How many layers write to them. With none, the pages hold nothing and are never allocated.
    pub layers: usize,
}

impl CacheLayout {
    /// The layout of a model whose layers all have full attention.
    pub(crate) fn full_attention(heads: Heads, layers: usize) -> Self {
        let full = KvLayout { heads, layers };
        Self { full, sliding: KvLayout { layers: 0, ..full }, window_tokens: usize::MAX, state_len: 0 }
    }

    /// One kind of page.
    pub fn kv(&self, kind: KvKind) -> KvLayout {
        match kind {
            KvKind::Full => self.full,
            KvKind::Sliding => self.sliding,
        }
    }

    /// The most keys that a query sees in a layer of this kind.
    pub fn visible_tokens(&self, kind: KvKind) -> usize {
        match kind {
            KvKind::Full => usize::MAX,
            KvKind::Sliding => self.window_tokens,
        }
    }

    /// Makes room in the pages for one more layer.
    pub(crate) fn add_kv_layer(&mut self, kind: KvKind) -> KvLayer {
        let layout = if kind == KvKind::Full { &mut self.full } else { &mut self.sliding };
        layout.layers += 1;
        KvLayer { kind, index: layout.layers - 1 }
    }

    /// Makes room in the recurrent state for `len` more numbers, and gives their offset.
    pub(crate) fn add_state(&mut self, len: usize) -> usize {
        self.state_len += len;
        self.state_len - len
    }
}
