//! Logits, which are sampled in the memory that they were computed in.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use bulkhead_cuda::{self as cuda, Address, Buffer, Gpu, StagedStream};
use bulkhead_kernels::Pool;

use crate::{Choice, Error, SampleRequest, Sampled, Score};

/// Names a row of logits: those of what follows one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogitsRow {
    /// The index of the token's chunk.
    pub chunk: usize,
    /// The token's position in its sequence.
    pub position: usize,
}

/// Rows of logits in a model's workspace, for as long as a step's callback runs.
pub struct LogitsBatch<'a> {
    rows: &'a [LogitsRow],
    width: usize,
    memory: BatchMemory<'a>,
}

enum BatchMemory<'a> {
    Host { numbers: Cow<'a, [f32]>, pool: Option<&'a Pool> },
    Gpu { gpu: &'a Arc<Gpu>, stream: &'a mut StagedStream, numbers: Address, scratch: &'a Buffer },
}

/// One sequence's copy of a row, for when it cannot be sampled during the step. It can be filled again
/// and again, and may outlive the model.
#[derive(Default)]
pub struct Logits {
    len: usize,
    memory: Option<RowMemory>,
}

enum RowMemory {
    Host(Vec<f32>),
    Gpu(Arc<Gpu>, Buffer),
}

impl<'a> LogitsBatch<'a> {
    pub(crate) fn on_host(rows: &'a [LogitsRow], numbers: Cow<'a, [f32]>, pool: Option<&'a Pool>) -> Self {
        Self { rows, width: numbers.len() / rows.len(), memory: BatchMemory::Host { numbers, pool } }
    }

    /// The stream may still be computing them. The scratch memory is for the sampling kernel.
    pub(crate) fn on_gpu(
        rows: &'a [LogitsRow],
        (numbers, width): (Address, usize),
        (gpu, stream): (&'a Arc<Gpu>, &'a mut StagedStream),
        scratch: &'a Buffer,
    ) -> Self {
        Self { rows, width, memory: BatchMemory::Gpu { gpu, stream, numbers, scratch } }
    }

    /// Which they are. The other methods take indices into this.
    pub fn rows(&self) -> &'a [LogitsRow] {
        self.rows
    }

    /// Returns when the device has computed them. The other methods wait by themselves.
    pub fn wait(&mut self) -> Result<(), Error> {
        match &mut self.memory {
            BatchMemory::Host { .. } => Ok(()),
            BatchMemory::Gpu { stream, .. } => Ok(stream.wait()?),
        }
    }

    /// Answers requests about rows, all at once: on every thread of the CPU, or with one launch on a GPU.
    pub fn sample(&mut self, requests: &[(usize, SampleRequest<'_>)]) -> Result<Vec<Sampled>, Error> {
        requests.iter().try_for_each(|(row, request)| self.check(*row, request.vocabulary_len))?;
        let width = self.width;
        match &mut self.memory {
            BatchMemory::Host { numbers, pool: Some(pool) } => {
                let answers: Vec<_> = requests.iter().map(|_| OnceLock::new()).collect();
                pool.run(requests.len(), &|index| {
                    let (row, request) = &requests[index];
                    answers[index].get_or_init(|| request.answer(&numbers[row * width..]));
                });
                return Ok(answers.into_iter().filter_map(OnceLock::into_inner).collect());
            }
            BatchMemory::Gpu { gpu, stream, numbers, scratch } if let Some(sampler) = gpu.sampler() => {
                let requests =
                    requests.iter().map(|(row, request)| for_gpu(request, numbers.at::<f32>(row * width)));
                let outcomes = sampler.sample(stream, scratch, &Vec::from_iter(requests))?;
                return Ok(outcomes.into_iter().map(from_gpu).collect());
            }
            _ => {}
        }
        requests.iter().map(|(row, request)| Ok(request.answer(&self.numbers(*row)?))).collect()
    }

    /// Copies a row to `logits`, which any thread may then sample. On a GPU the copy stays there.
    pub fn keep(&mut self, row: usize, logits: &mut Logits) -> Result<(), Error> {
        self.check(row, logits.len)?;
        let (start, len_bytes) = (row * self.width, logits.len * size_of::<f32>());
        logits.memory = Some(match (&mut self.memory, logits.memory.take()) {
            (BatchMemory::Host { numbers, .. }, old) => {
                let mut kept = if let Some(RowMemory::Host(kept)) = old { kept } else { Vec::new() };
                numbers[start..][..logits.len].clone_into(&mut kept);
                RowMemory::Host(kept)
            }
            (BatchMemory::Gpu { gpu, stream, numbers, .. }, old) => {
                let kept = match old {
                    Some(RowMemory::Gpu(owner, kept)) if Arc::ptr_eq(&owner, gpu) => kept,
                    _ => gpu.zeros(len_bytes)?,
                };
                stream.copy(numbers.at::<f32>(start), kept.address(), len_bytes)?;
                stream.wait()?;
                RowMemory::Gpu(gpu.clone(), kept)
            }
        });
        Ok(())
    }

    pub(crate) fn numbers(&mut self, row: usize) -> Result<Cow<'_, [f32]>, Error> {
        let (start, width) = (row * self.width, self.width);
        Ok(match &mut self.memory {
            BatchMemory::Host { numbers, .. } => Cow::Borrowed(&numbers[start..][..width]),
            BatchMemory::Gpu { stream, numbers, .. } => {
                Cow::Owned(stream.download(numbers.at::<f32>(start), width)?)
            }
        })
    }

    fn check(&self, row: usize, len: usize) -> Result<(), Error> {
        if row >= self.rows.len() {
            Err(Error::Internal(format!("row {row} of {} is wanted", self.rows.len())))
        } else if !(1..=self.width).contains(&len) {
            Err(Error::Input(format!("{len} logits are wanted, and the model gives {}", self.width)))
        } else {
            Ok(())
        }
    }
}

impl Logits {
    /// Takes only the first `vocabulary_len` of a row, since an output layer may be wider than the
    /// vocabulary. It allocates 4 bytes for each when it is first filled.
    pub fn new(vocabulary_len: usize) -> Self {
        Self { len: vocabulary_len, memory: None }
    }

    /// How many it takes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it takes none, as the default does.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Gives what [`LogitsBatch::sample`] would have given. On a GPU it does not wait for a pass.
    pub fn sample(&self, choice: Choice<'_>, top_logprobs: Option<usize>) -> Result<Sampled, Error> {
        let request = SampleRequest { vocabulary_len: self.len, choice, top_logprobs };
        match &self.memory {
            None => Err(Error::Internal("logits were read before a step had given any".to_owned())),
            Some(RowMemory::Host(numbers)) => Ok(request.answer(numbers)),
            Some(RowMemory::Gpu(gpu, numbers)) => Ok(match gpu.sampler() {
                Some(sampler) => {
                    from_gpu(gpu.sample_urgently(sampler, for_gpu(&request, numbers.address()))?)
                }
                None => {
                    let numbers = gpu.urgent_stream().download(numbers.address(), self.len)?;
                    request.answer(&numbers)
                }
            }),
        }
    }
}

fn for_gpu<'a>(request: &SampleRequest<'a>, logits: Address) -> cuda::Request<'a> {
    let len = request.vocabulary_len;
    let choice = match request.choice {
        Choice::Given(token) => cuda::Choice::Given(token),
        Choice::Draw { sampling, mask, bias, tokens, prompt_len } => {
            cuda::Choice::Draw(sampling.prepare(len, mask, bias, tokens, prompt_len))
        }
    };
    cuda::Request { logits, len, choice, alternatives: request.top_logprobs }
}

fn from_gpu(outcome: cuda::Outcome) -> Sampled {
    let score = outcome.logprob.map(|logprob| Score { logprob, top: outcome.alternatives });
    Sampled { token: outcome.token, score }
}
