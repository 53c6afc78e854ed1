//! What the kernels are told about the rows of a pass. `batch.cuh` and `attention.cu` read it.

use std::cmp::Reverse;

use bulkhead_kernels::{Heads, PAGE_TOKENS, Span};
use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Buffer};
use crate::error::Error;
use crate::staged::StagedStream;

const NONE: u32 = u32::MAX;

/// The queries that one block of attention takes.
const TASK_QUERIES: usize = 64;

/// The keys of a decoding sequence are split into segments, so that many blocks can read them. These
/// start at `SEGMENT_PAGES` pages, and double after every `SEGMENTS_OF_A_SIZE`.
const SEGMENT_PAGES: usize = 4;
const SEGMENTS_OF_A_SIZE: usize = 16;

/// The most segments in a step. This many keep a GPU busy, and the sequences that are left unsplit are the
/// shortest.
const MAX_PARTIALS: usize = 2048;

/// How a model's keys and values lie in a page.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PageLayout {
    pub(crate) queries: u32,
    pub(crate) kv: u32,
    pub(crate) dim: u32,
    pub(crate) key_planes: u32,
}

/// Room for the results of attention over single segments, until they are merged.
#[derive(Clone, Copy, Default)]
pub struct Partials {
    address: Address,
    len: usize,
}

/// The rows of a pass, as they were sent to a device. It lasts until more is staged in its stream.
#[derive(Clone, Copy, Default)]
pub struct DeviceBatch {
    pub(crate) rows: Address,
    pub(crate) tasks: Address,
    pub(crate) task_count: Address,
    pub(crate) partials: Address,
    len: usize,
    /// The number of tasks. It is `None` in a padded batch, whose launches must suit any batch of the same length.
    pub(crate) known_tasks: Option<usize>,
    pub(crate) may_be_split: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    pages: Address,
    token: u32,
    position: u32,
    encoder_tokens: u32,
    first_partial: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Task {
    row: Row,
    row_index: u32,
    first_head: u32,
    queries: u32,
    segment: u32,
}

impl PageLayout {
    /// The layout for heads of this shape.
    pub fn new(heads: Heads) -> Self {
        let Heads { queries, kv, dim, f32_keys } = heads;
        Self { queries: queries as u32, kv: kv as u32, dim: dim as u32, key_planes: 1 + u32::from(f32_keys) }
    }

    /// The size of the keys and values in a page.
    pub fn page_bytes(self, layers: usize) -> usize {
        let token_len = self.kv * (self.key_planes + 1) * self.dim.next_multiple_of(8);
        layers * PAGE_TOKENS * token_len as usize * size_of::<u16>()
    }

    fn partial_bytes(self) -> usize {
        (self.queries * (2 + self.dim)) as usize * size_of::<f32>()
    }
}

impl Partials {
    /// The largest buffer that this many sequences of this length can make use of.
    pub fn len_bytes(layout: PageLayout, sequences: usize, context_tokens: usize) -> usize {
        MAX_PARTIALS.min(sequences * segments(context_tokens)) * layout.partial_bytes()
    }

    /// Uses a buffer of any length. A sequence that finds no room in it is not split, which gives the same result.
    pub fn new(layout: PageLayout, buffer: &Buffer) -> Self {
        Self { address: buffer.address(), len: buffer.len_bytes() / layout.partial_bytes() }
    }
}

impl DeviceBatch {
    /// Sends a row for each of `tokens`, in one copy. The spans' tables index `pages`.
    ///
    /// With `padded_len`, rows that belong to no sequence fill the batch up to that length. All batches
    /// of one such length have the same addresses and launches, so one graph serves them all.
    pub fn send(
        stream: &mut StagedStream,
        layout: PageLayout,
        partials: Partials,
        (spans, tokens): (&[Span], &[u32]),
        pages: &[Address],
        padded_len: Option<usize>,
    ) -> Result<Self, Error> {
        let len = padded_len.unwrap_or(tokens.len());
        let (mut rows, mut tasks) = plan(layout, partials.len, spans, tokens);
        let is_split = rows.iter().any(|row| row.first_partial != NONE);

        // Waiting empties the staging buffer, which puts the count, the rows and the tasks at addresses that depend
        // only on `len`.
        stream.wait()?;
        let task_count = stream.push(&[tasks.len() as u32])?;
        let (staged_rows, staged_tasks) = (stream.reserve(len)?, stream.reserve(tasks.len())?);

        let mut unaddressed = rows.iter_mut();
        for span in spans {
            let table = stream.reserve(span.block_table.len())?;
            for (address, &page) in stream.contents(&table).iter_mut().zip(&span.block_table) {
                *address = pages[page];
            }
            unaddressed.by_ref().take(span.rows).for_each(|row| row.pages = table.address);
        }
        tasks.iter_mut().for_each(|task| task.row = rows[task.row_index as usize]);
        rows.resize(len, Row { first_partial: NONE, ..Row::zeroed() });
        stream.contents(&staged_rows).copy_from_slice(&rows);
        stream.contents(&staged_tasks).copy_from_slice(&tasks);
        stream.send()?;

        Ok(Self {
            rows: staged_rows.address,
            tasks: staged_tasks.address,
            task_count,
            partials: partials.address,
            len,
            known_tasks: padded_len.is_none().then_some(tasks.len()),
            may_be_split: is_split || padded_len.is_some(),
        })
    }

    /// The number of rows, with those that pad it.
    #[allow(clippy::len_without_is_empty, reason = "a pass always has rows")]
    pub fn len(&self) -> usize {
        self.len
    }
}

/// The rows and the tasks of attention, which do not know the addresses of their pages yet.
fn plan(layout: PageLayout, partials: usize, spans: &[Span], tokens: &[u32]) -> (Vec<Row>, Vec<Task>) {
    let group = (layout.queries / layout.kv) as usize;
    let (mut rows, mut tasks) = (Vec::with_capacity(tokens.len()), Vec::new());
    for (span, first_partial) in spans.iter().zip(assign_partials(spans, partials)) {
        let (first_row, queries) = (rows.len(), span.rows * group);
        rows.extend(tokens[first_row..][..span.rows].iter().zip(span.position..).map(
            |(&token, position)| Row {
                pages: Address::default(),
                token,
                position: position as u32,
                encoder_tokens: span.encoder_tokens as u32,
                first_partial,
            },
        ));
        // The last queries of a prompt have the most keys, so they start first.
        for first_query in (0..queries).step_by(TASK_QUERIES).rev() {
            let task = Task {
                row: Row::zeroed(),
                row_index: (first_row + first_query / group) as u32,
                first_head: (first_query % group) as u32,
                queries: TASK_QUERIES.min(queries - first_query) as u32,
                segment: NONE,
            };
            if first_partial != NONE {
                tasks.extend((0..segments(span.position + 1) as u32).map(|segment| Task { segment, ..task }));
            } else {
                tasks.push(task);
            }
        }
    }
    (rows, tasks)
}

/// The first partial result of each span, or `NONE` if it is not split. A step lasts as long as its longest
/// task, so the longest sequences are served first.
fn assign_partials(spans: &[Span], room: usize) -> Vec<u32> {
    // An encoder's row also sees keys after its own position, so it is never split.
    let decodes =
        |&index: &usize| spans[index].rows == 1 && spans[index].position >= spans[index].encoder_tokens;
    let mut decoding: Vec<_> = (0..spans.len()).filter(decodes).collect();
    decoding.sort_by_key(|&index| Reverse(spans[index].position));
    let (mut first_partials, mut used) = (vec![NONE; spans.len()], 0);
    for index in decoding {
        let segments = segments(spans[index].position + 1);
        if segments > 1 && used + segments <= room {
            first_partials[index] = used as u32;
            used += segments;
        }
    }
    first_partials
}

/// How many segments hold this many keys.
fn segments(keys: usize) -> usize {
    let shifted = keys.saturating_sub(1) / PAGE_TOKENS / SEGMENT_PAGES + SEGMENTS_OF_A_SIZE;
    let doublings = (shifted / SEGMENTS_OF_A_SIZE).ilog2() as usize;
    doublings * SEGMENTS_OF_A_SIZE + (shifted >> doublings) - SEGMENTS_OF_A_SIZE + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_sequences_are_split_when_there_is_no_room_for_all() {
        let span = |(position, rows)| Span { position, rows, block_table: Vec::new(), ..Span::default() };
        // These have 3, 1, 17 and 2 segments, and the last is a prompt.
        let spans = [(300, 1), (127, 1), (2048, 1), (128, 1), (9000, 2)].map(span);
        assert_eq!(assign_partials(&spans, 22), [17, NONE, 0, 20, NONE]);
        assert_eq!(assign_partials(&spans, 19), [NONE, NONE, 0, 17, NONE]);
    }
}
