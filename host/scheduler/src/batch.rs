//! Plans one forward pass at a time for each device: pages for those who need them, then one model's ragged batch.

use std::time::Duration;

use crate::job::Job;
use crate::pages::Sequence;
use crate::{DeviceId, JobId, Key, Scheduler, Time, Token};

/// One forward pass of one model.
#[derive(Debug)]
pub struct Step {
    /// The model to run.
    pub model: Key,
    /// At most one for each sequence, and `max_batch_size` tokens more than the device's
    /// `prefill_tokens` allow in all.
    pub chunks: Vec<Chunk>,
}

/// One sequence's part of a [`Step`].
#[derive(Debug)]
pub struct Chunk {
    /// Whose it is.
    pub job: JobId,
    /// The tokens to compute.
    pub tokens: Vec<Token>,
    /// Of the first of them.
    pub position: usize,
    /// All that the model's encoder reads, if it has one.
    pub input: Vec<Token>,
    /// The sequence's pages, in order.
    pub block_table: Vec<u32>,
    /// Logits are owed for this many of the last tokens.
    pub logits: usize,
    /// The token after the chunk. `None` if the chunk ends the sequence, which then waits to be fed.
    pub next: Option<Token>,
    /// Prompt tokens that the sequence took from the prefix cache.
    pub cached_tokens: usize,
}

impl Scheduler {
    /// Appends tokens to a granted job's sequence and asks for the logits of every position from
    /// `logits_from` to its end. Those positions must not have been asked for before.
    pub fn feed(&mut self, id: JobId, tokens: &[Token], logits_from: usize) {
        let sequence = self.sequence_mut(id);
        sequence.extend(tokens);
        assert!(sequence.tokens.len() <= sequence.max_tokens, "a sequence outgrew what was admitted");
        assert!((sequence.computed..sequence.tokens.len()).contains(&logits_from), "no such logits to give");
        sequence.logits_from = Some(logits_from);
    }

    /// A device's next pass, for the model that has had the least compute. Carry out what
    /// [`poll`](Self::poll) returns before running it, and [`complete`](Self::complete) it before
    /// planning another for the same device.
    pub fn plan(&mut self, device: DeviceId) -> Option<Step> {
        let ready = self.provide_pages(device);
        let models = ready.iter().map(|&(_, model)| model);
        let model = models.min_by_key(|model| self.residents[model].compute)?;
        let compute_floor = self.devices[&device].compute_floor.max(self.residents[&model].compute);
        self.device_mut(device).compute_floor = compute_floor;

        let ids = ready.iter().filter(|&&(_, key)| key == model).map(|&(id, _)| id);
        let sequences: Vec<_> = ids.filter_map(|id| Some((id, self.jobs[&id].sequence.as_ref()?))).collect();
        let shares = share_tokens(&sequences, self.residents[&model].token_budget.tokens());
        let chunks: Vec<_> = std::iter::zip(sequences, shares)
            .filter(|&(_, count)| count > 0)
            .map(|((job, sequence), count)| chunk(job, sequence, count))
            .collect();
        chunks.iter().for_each(|chunk| self.job_mut(chunk.job).in_step = true);
        Some(Step { model, chunks })
    }

    /// Records a pass that took `elapsed`. `None` means that it failed: its pages are not to be
    /// trusted, and its jobs do not run again.
    pub fn complete(&mut self, step: &Step, elapsed: Option<Duration>, now: Time) {
        let page_tokens = self.config.page_tokens;
        let model = self.residents.get_mut(&step.model).expect("a model stays while it runs");
        model.compute = self.devices[&model.need.device()].compute_floor + elapsed.unwrap_or_default();
        if let Some(elapsed) = elapsed {
            let tokens = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
            model.token_budget.observe(tokens, elapsed, self.config.target_step_time);
        }
        for chunk in &step.chunks {
            let job = self.jobs.get_mut(&chunk.job).expect("a job stays while it runs");
            let Some(sequence) = &mut job.sequence else { continue };
            if elapsed.is_none() {
                sequence.logits_from = None;
                continue;
            }
            let end = chunk.position + chunk.tokens.len();
            for index in chunk.position / page_tokens..(end / page_tokens).min(sequence.prefixes.len()) {
                model.pool.publish(sequence.block_table[index], sequence.prefixes[index]);
            }
            sequence.computed = end;
            sequence.logits_from = chunk.next.and(sequence.logits_from.max(Some(end)));
            self.counters.prefilled_tokens +=
                end.min(sequence.prompt_tokens).saturating_sub(chunk.position) as u64;
        }
        // A drain that has run out of time can only park sequences between steps.
        if model.draining_since.is_some_and(|since| since.saturating_add(self.config.drain_limit) <= now) {
            self.review_soon();
        }
        self.leave_step(step, now);
    }

    /// Carries out what had to wait for a step to end.
    pub(crate) fn leave_step(&mut self, step: &Step, now: Time) {
        for chunk in &step.chunks {
            self.job_mut(chunk.job).in_step = false;
            if self.jobs[&chunk.job].finished {
                self.finish(chunk.job, now);
            }
        }
        if self.devices.values().any(|device| device.next_budget_bytes.is_some()) {
            self.review_soon();
        }
    }

    /// Finds pages for a device's sequences that are owed logits, oldest first, and returns those that
    /// have them.
    fn provide_pages(&mut self, device: DeviceId) -> Vec<(JobId, Key)> {
        let mut ready = Vec::new();
        let mut is_short = false;
        for rank in 0..self.admitted.len() {
            let id = self.admitted[rank];
            let job = &self.jobs[&id];
            let (Some(model), Some(sequence)) = (job.model(), &job.sequence) else { continue };
            if job.device() != Some(device) || sequence.logits_from.is_none() || !self.is_loaded(model) {
                continue;
            }
            // Room that comes free is kept for the older sequence that is short of it.
            let starts = sequence.block_table.is_empty();
            if starts && is_short {
                continue;
            }
            self.adopt_pages(id, model);
            if self.take_pages_or_preempt(rank, model) {
                ready.push((id, model));
            } else {
                is_short = true;
                if starts {
                    self.release_pages(id);
                }
            }
        }
        ready
    }

    fn take_pages_or_preempt(&mut self, rank: usize, model: Key) -> bool {
        let id = self.admitted[rank];
        while !self.take_pages(id, model) {
            let is_rival = |job: &Job| job.has_pages() && job.device() == self.jobs[&id].device();
            let newest = self.admitted[rank + 1..].iter().rfind(|id| is_rival(&self.jobs[id]));
            let Some(&newest) = newest else { return false };
            self.preempt(newest);
        }
        true
    }
}

/// How many tokens each sequence computes in this step.
///
/// Each that is decoding gets its one. The rest share the prefill budget, shortest first so that a
/// short prompt is not stuck behind a long one, after a quarter for the oldest so that it ends too.
fn share_tokens(sequences: &[(JobId, &Sequence)], prefill_tokens: usize) -> Vec<usize> {
    let left = |index: usize| sequences[index].1.tokens.len() - sequences[index].1.computed;
    let mut shares: Vec<_> = (0..sequences.len()).map(|index| usize::from(left(index) == 1)).collect();
    let mut budget = if shares.contains(&1) { prefill_tokens.div_ceil(2) } else { prefill_tokens };

    // Better to wait for a page that an older sequence is about to compute, and adopt it.
    let follows = |index: usize| {
        sequences[index].1.next_shareable().is_some_and(|(page, prefix)| {
            sequences[..index]
                .iter()
                .any(|(_, older)| older.prefixes.get(page) == Some(&prefix) && older.owes(page))
        })
    };
    let mut prefills: Vec<_> =
        (0..sequences.len()).filter(|&index| left(index) > 1 && !follows(index)).collect();
    if let Some(&oldest) = prefills.first() {
        shares[oldest] = left(oldest).min(budget / 4);
        budget -= shares[oldest];
    }
    prefills.sort_by_key(|&index| left(index));
    for index in prefills {
        let more = (left(index) - shares[index]).min(budget);
        shares[index] += more;
        budget -= more;
    }
    shares
}

fn chunk(job: JobId, sequence: &Sequence, count: usize) -> Chunk {
    let (position, end) = (sequence.computed, sequence.computed + count);
    Chunk {
        job,
        tokens: sequence.tokens[position..end].to_vec(),
        position,
        input: sequence.tokens[..sequence.input_tokens].to_vec(),
        block_table: sequence.block_table.clone(),
        logits: sequence.logits_from.map_or(0, |from| end.saturating_sub(from)),
        next: sequence.tokens.get(end).copied(),
        cached_tokens: sequence.cached_tokens,
    }
}
