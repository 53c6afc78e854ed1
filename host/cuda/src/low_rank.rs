//! Launching the kernels of `adapters.cu`, which give each row the low-rank product of its own adapter.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::operand::Operand;
use crate::staged::StagedStream;

const THREADS: usize = 512;

/// The most rows in a segment.
const SEGMENT_ROWS: usize = 16;

/// About this many blocks of `shrink` fit on a large GPU at once.
const SHRINK_BLOCKS: usize = 512;

/// The kernels of adapters.
pub struct LowRankKernels {
    /// The kernels on tensor cores. They are `None` if they have failed their start-up check.
    pub(crate) fast: Option<LowRankFunctions>,
    pub(crate) plain: LowRankFunctions,
}

pub(crate) struct LowRankFunctions {
    shrink_tokens: Function<LowRankParameter>,
    shrink: Function<LowRankParameter>,
    expand: Function<LowRankParameter>,
}

/// The table that an adapter's buffer starts with. The default stands for no adapter.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct AdapterTable {
    address: Address,
    len: u64,
}

/// Consecutive rows with the same adapter.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    adapter: AdapterTable,
    first_row: u32,
    rows: u32,
}

/// A list of segments on a device, which together cover the rows of a product.
#[derive(Clone, Copy, Default)]
pub struct Segments {
    /// Where the list starts.
    pub address: Address,
    /// It is 0 if no row has an adapter.
    pub len: usize,
}

/// What the rows' adapters add to one product of the base.
#[derive(Clone, Copy)]
pub struct LowRankArgs {
    /// The rows, and their adapters.
    pub segments: Segments,
    /// The index of the product's entry in an adapter's table.
    pub target: usize,
    /// What the product multiplies.
    pub input: LowRankInput,
    /// The width of that input.
    pub columns: usize,
    /// Scratch rows of `f32`, and their width. That is at least the sum of the padded ranks of the target's updates.
    pub shrunk: (Address, usize),
    /// Rows of `f32` for the results, and their width, which is that of the product's results.
    pub output: (Address, usize),
}

/// What an adapter's A multiplies.
#[derive(Clone, Copy)]
pub enum LowRankInput {
    /// Rows of numbers.
    Numbers(Operand),
    /// The [rows of a batch](crate::batch::DeviceBatch::rows), whose tokens each pick a column of A.
    Tokens(Address),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LowRankParameter {
    segments: Address,
    input: Operand,
    rows: Address,
    shrunk: Address,
    output: Address,
    target: u32,
    columns: u32,
    outputs: u32,
    shrunk_stride: u32,
}

impl AdapterTable {
    /// The table of `len` entries at `address`.
    pub fn new(address: Address, len: usize) -> Self {
        Self { address, len: len as u64 }
    }
}

impl Segment {
    /// Cuts rows into segments, given each row's adapter. If no row has one, there are no segments.
    pub fn list(adapters: &[AdapterTable]) -> Vec<Self> {
        if adapters.iter().all(|&adapter| adapter == AdapterTable::default()) {
            return Vec::new();
        }
        let runs = adapters.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(SEGMENT_ROWS));
        let segments = runs.scan(0, |end, run| {
            let (first_row, rows) = (*end, run.len() as u32);
            *end += rows;
            Some(Self { adapter: run[0], first_row, rows })
        });
        segments.collect()
    }

    /// Like [`Segment::list`]. With `padded_len`, rows without an adapter fill the batch up to that length, and empty
    /// segments make the list as long as it could be.
    pub fn padded_list(adapters: &[AdapterTable], padded_len: Option<usize>) -> Vec<Self> {
        let Some(len) = padded_len else { return Self::list(adapters) };
        let mut adapters = adapters.to_vec();
        adapters.resize(len, AdapterTable::default());
        let mut segments = Self::list(&adapters);
        if !segments.is_empty() {
            segments.resize(len, Self::zeroed());
        }
        segments
    }
}

impl LowRankKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/adapters.ptx"))?;
        let functions = |suffix| {
            Ok::<_, Error>(LowRankFunctions {
                shrink_tokens: module.function("shrink_tokens", THREADS, 0)?,
                shrink: module.function(&format!("shrink{suffix}"), THREADS, 0)?,
                expand: module.function(&format!("expand{suffix}"), THREADS, 0)?,
            })
        };
        Ok(Self { fast: Some(functions("")?), plain: functions("_plain")? })
    }

    /// Takes two launches, however many adapters the rows have.
    pub fn multiply(&self, stream: &mut StagedStream, args: LowRankArgs) -> Result<(), Error> {
        self.fast.as_ref().unwrap_or(&self.plain).launch(stream, args)
    }
}

impl LowRankFunctions {
    pub fn launch(&self, stream: &mut StagedStream, args: LowRankArgs) -> Result<(), Error> {
        let LowRankArgs { segments, shrunk: (shrunk, shrunk_stride), output: (output, outputs), .. } = args;
        let (shrink, input, rows) = match args.input {
            LowRankInput::Numbers(input) => (&self.shrink, input, Address::default()),
            LowRankInput::Tokens(rows) => (&self.shrink_tokens, Operand::zeroed(), rows),
        };
        let parameter = LowRankParameter {
            segments: segments.address,
            input,
            rows,
            shrunk,
            output,
            target: args.target as u32,
            columns: args.columns as u32,
            outputs: outputs as u32,
            shrunk_stride: shrunk_stride as u32,
        };
        // A graph serves adapters of any rank, so the grid cannot depend on that. Spare blocks return at once.
        let rank_blocks = (SHRINK_BLOCKS / segments.len).clamp(2, 16);
        stream.launch(shrink, [segments.len, rank_blocks, 1], parameter)?;
        stream.launch(&self.expand, [segments.len, outputs.div_ceil(THREADS), 1], parameter)
    }
}
