//! Launching the kernel of `sampling.cu`, which turns a batch of logits into tokens.

use std::sync::Arc;

use bulkhead_kernels::SamplingParams;
use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Buffer, Context, Function, Module};
use crate::error::Error;
use crate::staged::{ARRAY_ALIGNMENT, StagedStream};

const THREADS: usize = 1024;
const NONE: u32 = u32::MAX;
/// Set in a result's token if that token's logit is NaN or infinite.
const HAS_OVERFLOWED: u32 = 1 << 31;

/// The kernel that draws and scores tokens. Only those results come back to the host.
pub struct SamplingKernel(Function<Address>);

/// What is wanted of one row of logits.
pub struct SampleArgs<'a> {
    /// The row, in `f32`.
    pub logits: Address,
    /// How many of the logits are used.
    pub len: usize,
    /// Where the token comes from.
    pub source: TokenInput<'a>,
    /// If this is set, the output has the log-probabilities of the token and of this many of the likeliest tokens.
    pub alternatives: Option<usize>,
}

/// Where a request's token comes from.
pub enum TokenInput<'a> {
    /// The caller knows the token.
    Known(u32),
    /// The token is drawn exactly as [`bulkhead_kernels::Isa::draw`] would draw it.
    Sample(SamplingParams<'a>),
}

/// The answer to a [`SampleArgs`].
#[derive(Debug)]
pub struct SampleOutput {
    /// The token, or `None` if the mask allows nothing.
    pub token: Option<u32>,
    /// Whether the token's logit is NaN or infinite.
    pub has_overflowed: bool,
    /// The token's log-probability, if there is a token and it was to be scored.
    pub logprob: Option<f32>,
    /// The likeliest tokens with their log-probabilities, in that case.
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    logits: Address,
    mask: Address,
    edits: Address,
    keys: Address,
    weights: Address,
    result: Address,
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
    given: u32,
    alternatives: u32,
    unused: u32,
}

impl SamplingKernel {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        Module::load(context, include_str!("../ptx/sampling.ptx"))?.function("sample", THREADS, 0).map(Self)
    }

    /// The scratch memory that one request over this many logits needs.
    pub const fn scratch_bytes(len: usize) -> usize {
        2 * len * size_of::<f32>()
    }

    /// Waits for the stream's work and answers the requests, with one launch for as many as the stream and
    /// the scratch memory have room for.
    pub fn sample(
        &self,
        stream: &mut StagedStream,
        scratch: &Buffer,
        requests: &[SampleArgs<'_>],
    ) -> Result<Vec<SampleOutput>, Error> {
        let (mut outcomes, mut rest) = (Vec::with_capacity(requests.len()), requests);
        while !rest.is_empty() {
            let (mut staged_bytes, mut scratch_bytes) = (0, 0);
            let fitting = rest.iter().take_while(|request| {
                staged_bytes += request.staged_bytes();
                scratch_bytes += Self::scratch_bytes(request.len);
                staged_bytes <= stream.capacity_bytes() && scratch_bytes <= scratch.len_bytes()
            });
            let group;
            (group, rest) = match fitting.count() {
                0 => return Err(Error::TooLarge(stream.capacity_bytes().min(scratch.len_bytes()))),
                count => rest.split_at(count),
            };
            self.launch(stream, scratch.address(), group, &mut outcomes)?;
        }
        Ok(outcomes)
    }

    fn launch(
        &self,
        stream: &mut StagedStream,
        mut scratch: Address,
        requests: &[SampleArgs<'_>],
        outcomes: &mut Vec<SampleOutput>,
    ) -> Result<(), Error> {
        stream.make_room(requests.iter().map(SampleArgs::staged_bytes).sum())?;
        let results = stream.reserve::<u32>(requests.iter().map(SampleArgs::result_words).sum())?;
        let (jobs, mut result) = (stream.reserve(requests.len())?, results.address);
        for (index, request) in requests.iter().enumerate() {
            let job = request.job(stream, scratch, result)?;
            stream.contents(&jobs)[index] = job;
            scratch = scratch.at::<u8>(Self::scratch_bytes(request.len));
            result = result.at::<u32>(request.result_words());
        }
        stream.send()?;
        stream.launch(&self.0, [requests.len(), 1, 1], jobs.address)?;

        let mut words = stream.receive(&results)?;
        for request in requests {
            let own;
            (own, words) = words.split_at(request.result_words());
            outcomes.push(SampleOutput::read(own));
        }
        Ok(())
    }
}

impl SampleArgs<'_> {
    fn listed(&self) -> Option<usize> {
        self.alternatives.map(|count| count.min(self.len))
    }

    fn result_words(&self) -> usize {
        self.listed().map_or(1, |count| 2 + 2 * count)
    }

    /// An upper bound on what the request takes of a stream's staging buffer, where four arrays may need padding
    /// for it.
    fn staged_bytes(&self) -> usize {
        let arrays_bytes = match &self.source {
            TokenInput::Known(_) => 0,
            TokenInput::Sample(draw) => size_of_val(&draw.edits[..]) + draw.mask.map_or(0, size_of_val),
        };
        size_of::<Job>() + self.result_words() * size_of::<u32>() + arrays_bytes + 4 * ARRAY_ALIGNMENT
    }

    fn job(&self, stream: &mut StagedStream, scratch: Address, result: Address) -> Result<Job, Error> {
        let job = Job {
            logits: self.logits,
            keys: scratch,
            weights: scratch.at::<f32>(self.len),
            result,
            len: self.len as u32,
            alternatives: self.listed().map_or(NONE, |count| count as u32),
            ..Job::zeroed()
        };
        Ok(match &self.source {
            // Every token outside the row has the same log-probability, so clamping is harmless, and it keeps the
            // token apart from NONE and from the flag.
            &TokenInput::Known(token) => Job { given: token.min(HAS_OVERFLOWED - 1), ..job },
            TokenInput::Sample(draw) => Job {
                given: NONE,
                mask: draw.mask.map(|mask| stream.push(mask)).transpose()?.unwrap_or_default(),
                mask_words: draw.mask.map_or(0, <[u32]>::len) as u32,
                edits: stream.push(&draw.edits)?,
                edits_len: draw.edits.len() as u32,
                repetition_penalty: draw.repetition_penalty,
                scale: draw.scale(),
                top_k: draw.top_k.min(self.len) as u32,
                top_p: draw.top_p,
                min_weight: draw.min_weight(),
                typical_p: draw.typical_p,
                random: draw.random,
                ..job
            },
        })
    }
}

impl SampleOutput {
    fn read(words: &[u32]) -> Self {
        let token = Some(words[0]).filter(|&token| token != NONE);
        let score = if token.is_some() { &words[1..] } else { &[] };
        let pairs = score.get(1..).unwrap_or_default().chunks(2);
        Self {
            token: token.map(|token| token & !HAS_OVERFLOWED),
            has_overflowed: token.is_some_and(|token| token & HAS_OVERFLOWED != 0),
            logprob: score.first().copied().map(f32::from_bits),
            alternatives: pairs.map(|pair| (pair[0], f32::from_bits(pair[1]))).collect(),
        }
    }
}
