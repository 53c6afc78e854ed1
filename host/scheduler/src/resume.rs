//! Chooses the page boundaries of a sequence from which it, or a later prompt, is likely to go on.
//!
//! With full attention alone, every boundary of the cached pages will do. Sliding layers also need the
//! window before the boundary, and recurrent layers a copy of their state there. Those are too large
//! to keep for every boundary, so they are kept for a few *resume points*.

/// A long prompt gets a copy of its state this often, so that preemption does not lose all the work.
const PROMPT_INTERVAL_PAGES: usize = 128;
/// A reply gets a copy at least this often. A short sequence gets one more often, so that what follows
/// its latest copy is a small part of it.
const REPLY_INTERVAL_PAGES: usize = 4;
/// A fork that would save fewer pages than this is not worth a copy.
const MIN_FORK_PAGES: usize = 2;

/// Each point is the number of pages before it, and 0 stands for none.
pub(crate) struct ResumePoints {
    /// Shortly before the prompt's end, for the next turn of a chat.
    prompt: usize,
    /// Where the prompt leaves another one, as after a system prompt.
    fork: usize,
    /// Where the prefix cache let the sequence start.
    hit: usize,
    /// The latest of the copies that follow the sequence as it grows. Each replaces the one before.
    rolling: usize,
}

impl ResumePoints {
    /// Chat templates render the last few tokens of a prompt, such as `<think>\n`, differently once the
    /// reply has become history. So the prompt's point lies at least a quarter of a page before its end.
    pub fn new(prompt_tokens: usize, page_tokens: usize) -> Self {
        let prompt = prompt_tokens.saturating_sub(page_tokens.div_ceil(4)) / page_tokens;
        Self { prompt, fork: 0, hit: 0, rolling: 0 }
    }

    pub fn prompt(&self) -> usize {
        self.prompt
    }

    /// Whether the page at `index` is among the `pages` before some point.
    pub fn is_within(&self, pages: usize, index: usize) -> bool {
        let points = [self.prompt, self.fork, self.hit, self.rolling];
        points.into_iter().any(|point| (point.saturating_sub(pages)..point).contains(&index))
    }

    /// Where to copy the state next, in a sequence that has `full_pages` and has computed some of them.
    pub fn next_copy(&self, computed_pages: usize, full_pages: usize) -> Option<usize> {
        let in_prompt = (computed_pages + 1).next_multiple_of(PROMPT_INTERVAL_PAGES);
        let interval = (full_pages / 8).clamp(1, REPLY_INTERVAL_PAGES);
        let in_reply = (full_pages / interval * interval).max(self.prompt);
        let points = [self.fork, self.prompt, in_prompt, in_reply];
        points.into_iter().filter(|point| (computed_pages + 1..=full_pages).contains(point)).min()
    }

    pub fn is_rolling(&self, point: usize) -> bool {
        point != self.prompt && point != self.fork
    }

    /// Notes a copy at `point`, and returns the point of the copy that it replaces.
    pub fn note_copy(&mut self, point: usize) -> Option<usize> {
        let rolling = if self.is_rolling(point) { point } else { 0 };
        Some(std::mem::replace(&mut self.rolling, rolling)).filter(|replaced| (1..point).contains(replaced))
    }

    pub fn note_hit(&mut self, point: usize) {
        self.hit = point;
        if self.fork <= point {
            self.fork = 0;
        }
    }

    /// Notes that another prompt has the same pages up to `point`. A fork stays once it has been computed.
    pub fn note_fork(&mut self, point: usize, computed_pages: usize) {
        let can_move = self.fork == 0 || self.fork > computed_pages;
        if can_move && (computed_pages + MIN_FORK_PAGES..self.prompt).contains(&point) {
            self.fork = point;
        }
    }

    /// The same for a prompt that waits for this one. The earliest fork wins, since it serves them all.
    pub fn note_follower(&mut self, point: usize, computed_pages: usize) {
        if self.fork == 0 || point < self.fork {
            self.note_fork(point, computed_pages);
        }
    }
}
