//! Drawing a token on the device, so that only the token comes back.

use bytemuck::{Pod, Zeroable, cast_slice};
use candle_core::{DType, Device, Result, Tensor, bail};

use super::driver::{Address, address};
use super::lanes::LANES;
use super::launch::narrow;
use super::{Gpu, Kernel, STAGING_BYTES};
use crate::Draw;

// As in sampling.cu.
const THREADS: usize = 1024;
const NONE: u32 = u32::MAX;

/// Of a lane. It is allocated at the start, so a draw never runs out of memory or waits for the pool.
const SCRATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SampleArguments {
    logits: Address,
    mask: Address,
    edits: Address,
    keys: Address,
    weights: Address,
    token: Address,
    random: u64,
    len: u32,
    mask_words: u32,
    edits_len: u32,
    repetition_penalty: f32,
    scale: f32,
    top_k: u32,
    top_p: f32,
    min_weight: u32,
    typical_p: f32,
    unused: u32,
}

/// That of every lane.
pub(super) fn scratch(device: &Device) -> Result<Tensor> {
    Tensor::zeros((LANES, SCRATCH_BYTES), DType::U8, device)
}

impl Gpu {
    /// Whether a draw among so many logits fits a lane. With 250,000 logits, 170,000 can be edited.
    pub fn can_draw(len: usize, draw: &Draw<'_>) -> bool {
        let sent_bytes = inputs(len, draw).iter().map(|part| part.len()).sum::<usize>();
        sent_bytes <= STAGING_BYTES && sent_bytes + (2 * len + 1) * size_of::<u32>() <= SCRATCH_BYTES
    }

    /// What [`crate::Isa::draw`] gives. It runs on a lane, beside any pass.
    pub fn draw(&self, logits: &Tensor, draw: &Draw<'_>) -> Result<Option<u32>> {
        let len = logits.dims1()?;
        assert!(Self::can_draw(len, draw) && logits.dtype() == DType::F32);
        assert!(draw.edits.iter().all(|edit| edit.token() < len));
        let (mut lane, index) = self.sampling.take();
        let [mask, edits] = inputs(len, draw);
        let (staging, sent_bytes) = (lane.staging()?, mask.len() + edits.len());
        staging[..mask.len()].copy_from_slice(mask);
        staging[mask.len()..sent_bytes].copy_from_slice(edits);

        let mut free = address(&self.scratch.get(index)?)?;
        let mut carve = |bytes: usize| {
            free += bytes as Address;
            free - bytes as Address
        };
        let arguments = SampleArguments {
            logits: address(logits)?,
            mask: carve(mask.len()),
            edits: carve(edits.len()),
            keys: carve(len * size_of::<f32>()),
            weights: carve(len * size_of::<u32>()),
            token: carve(size_of::<u32>()),
            random: draw.random,
            len: narrow(len),
            mask_words: draw.mask.map_or(NONE, |_| narrow(mask.len() / size_of::<u32>())),
            edits_len: narrow(draw.edits.len()),
            repetition_penalty: draw.repetition_penalty,
            scale: draw.scale(),
            top_k: narrow(draw.top_k.min(len)),
            top_p: draw.top_p,
            min_weight: draw.min_weight(),
            typical_p: draw.typical_p,
            unused: 0,
        };
        // SAFETY: `can_draw` shows that the pieces fit the scratch, which goes with the lane. The
        // logits are borrowed until after the wait below.
        let queued = unsafe {
            (if sent_bytes > 0 { lane.send(0..sent_bytes, arguments.mask) } else { Ok(()) })
                .and_then(|()| lane.launch(&Kernel::Sampling.call("sample", (1, THREADS), &arguments)))
                .and_then(|()| lane.fetch(arguments.token, size_of::<u32>()))
        };
        let token = bytemuck::pod_read_unaligned(&lane.staging()?[..size_of::<u32>()]);
        match queued.map(|()| token)? {
            NONE => Ok(None),
            token if token < arguments.len => Ok(Some(token)),
            token => bail!("the sampling kernel chose token {token} of {len}"),
        }
    }
}

/// The mask and the edits.
fn inputs<'a>(len: usize, draw: &'a Draw<'_>) -> [&'a [u8]; 2] {
    let mask = draw.mask.unwrap_or_default();
    [cast_slice(&mask[..mask.len().min(len.div_ceil(32))]), cast_slice(&draw.edits)]
}
