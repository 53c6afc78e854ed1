//! Everything that a pass on the CPU writes, apart from pages.

use bulkhead_kernels::Mapping;
use bulkhead_model::architecture::Shape;

/// The most rows of logits that the workspace holds.
pub(super) const MAX_LOGITS_ROWS: usize = 32;

pub(super) struct Workspace<Rows> {
    pub hidden: Rows,
    pub normed: Rows,
    pub projected: Rows,
    pub attended: Rows,
    pub up: Rows,
    pub activated: Rows,
    pub rotations: Rows,
    pub selected: Rows,
    pub logits: Rows,
}

impl<Rows> Workspace<Rows> {
    pub(super) fn new<E>(
        model: Shape,
        tokens: usize,
        mut rows: impl FnMut(usize, usize) -> Result<Rows, E>,
    ) -> Result<Self, E> {
        Ok(Self {
            hidden: rows(tokens, model.hidden_width)?,
            normed: rows(tokens, model.hidden_width)?,
            projected: rows(tokens, model.heads.qkv_width())?,
            attended: rows(tokens, model.heads.queries * model.heads.dim)?,
            up: rows(tokens, 2 * model.mlp_width)?,
            activated: rows(tokens, model.mlp_width)?,
            rotations: rows(tokens, model.heads.dim)?,
            selected: rows(tokens.min(MAX_LOGITS_ROWS), model.hidden_width)?,
            logits: rows(tokens.min(MAX_LOGITS_ROWS), model.logits_len)?,
        })
    }
}

/// The size of a workspace of `f32` rows. It is added up by the same code that allocates a workspace, so the two
/// agree.
pub(crate) fn workspace_bytes(model: Shape, step_tokens: usize) -> usize {
    let mut total_bytes = 0;
    let Ok(_) = Workspace::new(model, step_tokens, |rows, width| {
        total_bytes += Mapping::resident_bytes(rows * width * size_of::<f32>());
        Ok::<(), std::convert::Infallible>(())
    });
    total_bytes
}
