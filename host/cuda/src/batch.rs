//! What the kernels are told about the rows of a pass. `batch.cuh` and `attention.cu` read it.

use std::cmp::Reverse;
use std::ops::Range;

use bulkhead_kernels::{Heads, KvKind, PAGE_TOKENS, Span};
use bulkhead_model::architecture::CacheLayout;
use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Buffer};
use crate::error::Error;
use crate::low_rank::{AdapterTable, Segment, Segments};
use crate::staged::{StagedArray, StagedStream};

const NONE: u32 = u32::MAX;

/// The queries that one block of attention takes.
pub(crate) const TASK_QUERIES: usize = 64;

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
    len_bytes: usize,
}

/// The rows of a pass, as they were sent to a device. It lasts until more is staged in its stream.
#[derive(Clone, Copy, Default)]
pub struct DeviceBatch {
    full: KvWork,
    sliding: KvWork,
    pub(crate) sequences: Address,
    /// How many sequences there are, with those that pad the batch.
    pub(crate) sequence_count: usize,
    pub(crate) partials: Address,
    /// Which rows have which adapter.
    pub(crate) adapters: Segments,
    len: usize,
}

/// The rows and the tasks of attention, for the layers that have one kind of page.
#[derive(Clone, Copy, Default)]
pub(crate) struct KvWork {
    pub(crate) rows: Address,
    pub(crate) task_list: Address,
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
    first_segment: u32,
    sequence: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sequence {
    state: Address,
    first_row: u32,
    rows: u32,
    position: u32,
    uses_long_rope: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TaskList {
    tasks: Address,
    len: u64,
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
        let Heads { queries, kv, dim, f32_keys, .. } = heads;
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
    pub fn len_bytes(cache: &CacheLayout, sequences: usize, context_tokens: usize) -> usize {
        let len_bytes = |kind| {
            // No segment is shorter than the first ones, and a window may reach into one more than it would fill.
            let most_segments = segments(
                context_tokens.min(cache.visible_tokens(kind).saturating_add(SEGMENT_PAGES * PAGE_TOKENS)),
            );
            MAX_PARTIALS.min(sequences * most_segments)
                * PageLayout::new(cache.kv(kind).heads).partial_bytes()
        };
        [KvKind::Full, KvKind::Sliding]
            .into_iter()
            .filter(|&kind| cache.kv(kind).layers > 0)
            .map(len_bytes)
            .max()
            .unwrap_or(0)
    }

    /// Uses a buffer of any length. A sequence that finds no room in it is not split, which gives the same result.
    pub fn new(buffer: &Buffer) -> Self {
        Self { address: buffer.address(), len_bytes: buffer.len_bytes() }
    }
}

impl DeviceBatch {
    /// Sends a row for each of `tokens`, in one copy. The spans' tables index `pages`. `adapters` has each
    /// row's adapter, and may be empty if no row has one.
    ///
    /// With `padded_len`, rows that belong to no sequence fill the batch up to that length. All batches
    /// of one such length have the same addresses and launches, so one graph serves all those with adapters, and
    /// another all those without.
    pub fn send(
        stream: &mut StagedStream,
        cache: &CacheLayout,
        partials: Partials,
        (spans, tokens): (&[Span], &[u32]),
        pages: &[Address],
        adapters: &[AdapterTable],
        padded_len: Option<usize>,
    ) -> Result<Self, Error> {
        let (len, sequence_count) = (padded_len.unwrap_or(tokens.len()), padded_len.unwrap_or(spans.len()));

        // Waiting empties the staging buffer. The arrays that a launch names come first in it, so their addresses
        // depend only on the model and on `len`.
        stream.wait()?;
        let sequences = stream.push(&sequences(cache, spans, pages, sequence_count))?;
        let mut reserve = || Ok::<_, Error>((stream.reserve(len)?, stream.reserve(1)?));
        let (full, sliding) = (reserve()?, (cache.sliding.layers > 0).then(reserve).transpose()?);
        let segments = Segment::padded_list(adapters, padded_len);
        let adapters = Segments { address: stream.push(&segments)?, len: segments.len() };

        let mut fill = |kind, (staged_rows, staged_list): (StagedArray<Row>, StagedArray<TaskList>)| {
            let tables = spans.iter().map(|span| push_table(stream, span, kind, cache, pages));
            let tables: Vec<_> = tables.collect::<Result<_, _>>()?;
            let (mut rows, tasks) = plan(cache, kind, partials, (spans, tokens), &tables);
            let is_split = rows.iter().any(|row| row.first_partial != NONE);
            rows.resize(len, Row { first_partial: NONE, ..Row::zeroed() });
            stream.contents(&staged_rows).copy_from_slice(&rows);
            let list = TaskList { tasks: stream.push(&tasks)?, len: tasks.len() as u64 };
            stream.contents(&staged_list)[0] = list;
            Ok::<_, Error>(KvWork {
                rows: staged_rows.address,
                task_list: staged_list.address,
                known_tasks: padded_len.is_none().then_some(tasks.len()),
                may_be_split: is_split || padded_len.is_some(),
            })
        };
        let full = fill(KvKind::Full, full)?;
        let sliding = sliding.map(|staged| fill(KvKind::Sliding, staged)).transpose()?.unwrap_or_default();
        stream.send()?;
        Ok(Self { full, sliding, sequences, sequence_count, partials: partials.address, adapters, len })
    }

    /// Sends rows that have nothing but a token, to look them up in a table. The pass's own batch stays valid.
    pub(crate) fn of_tokens(stream: &mut StagedStream, tokens: &[u32]) -> Result<Self, Error> {
        let rows =
            stream.push(&Vec::from_iter(tokens.iter().map(|&token| Row { token, ..Row::zeroed() })))?;
        stream.send()?;
        Ok(Self { full: KvWork { rows, ..KvWork::default() }, len: tokens.len(), ..Self::default() })
    }

    /// The number of rows, with those that pad it.
    #[allow(clippy::len_without_is_empty, reason = "a pass always has rows")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The rows, for a kernel that reads no sliding page. They are there even if no layer has full attention.
    pub(crate) fn rows(&self) -> Address {
        self.full.rows
    }

    pub(crate) fn kv(&self, kind: KvKind) -> KvWork {
        match kind {
            KvKind::Full => self.full,
            KvKind::Sliding => self.sliding,
        }
    }
}

fn sequences(cache: &CacheLayout, spans: &[Span], pages: &[Address], padded_len: usize) -> Vec<Sequence> {
    let (mut sequences, mut first_row) = (vec![Sequence::zeroed(); padded_len], 0);
    for (sequence, span) in sequences.iter_mut().zip(spans) {
        *sequence = Sequence {
            state: if cache.state_len > 0 { pages[span.state_page] } else { Address::default() },
            first_row,
            rows: span.rows as u32,
            position: span.position as u32,
            uses_long_rope: span.uses_long_rope.into(),
        };
        first_row += sequence.rows;
    }
    sequences
}

/// The first key that a span's rows may see in layers of this kind.
fn first_key(span: &Span, kind: KvKind, cache: &CacheLayout) -> usize {
    (span.position + 1).saturating_sub(cache.visible_tokens(kind))
}

/// Stages the addresses of a sequence's pages, without those that have left the window.
fn push_table(
    stream: &mut StagedStream,
    span: &Span,
    kind: KvKind,
    cache: &CacheLayout,
    pages: &[Address],
) -> Result<Address, Error> {
    let first_page = first_key(span, kind, cache) / PAGE_TOKENS;
    let visible = &span.table(kind)[first_page..];
    let table = stream.reserve(visible.len())?;
    for (address, &page) in stream.contents(&table).iter_mut().zip(visible) {
        *address = pages[page];
    }
    Ok(table.address.before::<Address>(first_page))
}

/// The rows and the tasks of attention. `tables` has the address of each span's pages.
fn plan(
    cache: &CacheLayout,
    kind: KvKind,
    partials: Partials,
    (spans, tokens): (&[Span], &[u32]),
    tables: &[Address],
) -> (Vec<Row>, Vec<Task>) {
    let kv = cache.kv(kind);
    let group = if kv.layers > 0 { kv.heads.queries / kv.heads.kv } else { 0 };
    // An encoder's row also sees keys after its own position, so it is never split.
    let decodes = |span: &Span| span.rows == 1 && span.position >= span.encoder_tokens;
    let visible_segments =
        |span: &Span| segments(first_key(span, kind, cache) + 1) - 1..segments(span.position + 1);
    let splits: Vec<_> =
        spans.iter().map(|span| if decodes(span) { visible_segments(span) } else { 0..0 }).collect();
    let first_partials =
        assign_partials(&splits, partials.len_bytes / PageLayout::new(kv.heads).partial_bytes());

    let (mut rows, mut tasks) = (Vec::with_capacity(tokens.len()), Vec::new());
    for (index, span) in spans.iter().enumerate() {
        let (first_row, queries, first_partial) = (rows.len(), span.rows * group, first_partials[index]);
        rows.extend(tokens[first_row..][..span.rows].iter().zip(span.position..).map(
            |(&token, position)| Row {
                pages: tables[index],
                token,
                position: position as u32,
                encoder_tokens: span.encoder_tokens as u32,
                first_partial,
                first_segment: splits[index].start as u32,
                sequence: index as u32,
            },
        ));
        // The last queries of a prompt have the most keys, so they start first.
        for first_query in (0..queries).step_by(TASK_QUERIES).rev() {
            let row_index = first_row + first_query / group;
            let task = Task {
                row: rows[row_index],
                row_index: row_index as u32,
                first_head: (first_query % group) as u32,
                queries: TASK_QUERIES.min(queries - first_query) as u32,
                segment: NONE,
            };
            if first_partial != NONE {
                tasks.extend(splits[index].clone().map(|segment| Task { segment: segment as u32, ..task }));
            } else {
                tasks.push(task);
            }
        }
    }
    (rows, tasks)
}

/// The first partial result of each span, given the segments that it could be split into, or `NONE` if it is not split.
/// A step lasts as long as its longest task, so the longest sequences are served first.
fn assign_partials(splits: &[Range<usize>], room: usize) -> Vec<u32> {
    let mut order = Vec::from_iter(0..splits.len());
    order.sort_by_key(|&index| Reverse(splits[index].len()));
    let (mut first_partials, mut used) = (vec![NONE; splits.len()], 0);
    for index in order {
        let segments = splits[index].len();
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
        // These have 3, 1, 17 and 2 segments, and the last is a prompt.
        let spans = [0..segments(301), 0..segments(128), 0..segments(2049), 0..segments(129), 0..0];
        assert_eq!(assign_partials(&spans, 22), [17, NONE, 0, 20, NONE]);
        assert_eq!(assign_partials(&spans, 19), [NONE, NONE, 0, 17, NONE]);
    }
}
