//! Launching the kernels of `rows.cu`, which do the work between a layer's products.

use std::sync::Arc;

use bulkhead_kernels::{Activation, Normalization};
use bytemuck::{Pod, Zeroable};

use crate::batch::{DeviceBatch, PageLayout};
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::operand::Operand;
use crate::staged::StagedStream;

const THREADS: usize = 512;
const WARPS: usize = THREADS / 32;

/// The kernels that take one row at a time.
pub struct RowKernels {
    norm: Function<NormParameter>,
    store: Function<StoreParameter>,
    activate: Function<ActivateParameter>,
    reorder: Function<ReorderParameter>,
    exchange: Function<ExchangeParameter>,
}

/// A norm that makes rows of `f32` the input of a product.
#[derive(Clone, Copy)]
pub struct NormArgs {
    /// The kind of norm.
    pub normalization: Normalization,
    /// The rows, whose width is even.
    pub hidden: Address,
    /// The numbers in a row.
    pub width: usize,
    /// A `u32` for each row of the output, which names its row of `hidden`. If it is null, they are the same.
    pub selected: Address,
    /// An `f32` for each column.
    pub weight: Address,
    /// An `f32` to add to each column, or null.
    pub bias: Address,
    /// Where the results go.
    pub output: Operand,
}

/// Finishing a layer's queries in place, and putting its keys and values into the pages.
#[derive(Clone, Copy)]
pub struct StoreArgs {
    /// How the pages are laid out.
    pub layout: PageLayout,
    /// The layer whose keys and values are written in each page.
    pub layer: usize,
    /// Rows of `f32`, with the queries, the keys and the values.
    pub qkv: Address,
    /// Whether the rows start with the queries. Otherwise they start with the keys.
    pub has_queries: bool,
    /// The weights of a norm over each query head, and then of one over each key head. It may be null.
    pub head_norms: Address,
    /// The kind of those norms.
    pub normalization: Normalization,
    /// The rotation of queries and keys. The default rotates nothing.
    pub rope: DeviceRope,
}

/// Rotary positions.
#[derive(Clone, Copy, Default)]
pub struct DeviceRope {
    /// Radians a position, as an `f32` for each pair.
    pub frequencies: Address,
    /// How many pairs of a head's dimensions turn.
    pub pairs: usize,
    /// Multiplies the rotated dimensions.
    pub amplitude: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NormParameter {
    hidden: Address,
    selected: Address,
    weight: Address,
    bias: Address,
    output: Operand,
    centres: u32,
    epsilon: f32,
    width: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoreParameter {
    rows: Address,
    qkv: Address,
    head_norms: Address,
    frequencies: Address,
    heads: PageLayout,
    centres: u32,
    epsilon: f32,
    rotated_pairs: u32,
    amplitude: f32,
    layer: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ActivateParameter {
    input: Address,
    output: Operand,
    width: u32,
    is_gated: u32,
    function: u32,
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReorderParameter {
    input: Operand,
    output: Operand,
    order: Address,
    width: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExchangeParameter {
    rows: Address,
    hidden: Address,
    offset_bytes: u64,
    width: u32,
    saves: u32,
}

impl RowKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/rows.ptx"))?;
        Ok(Self {
            norm: module.function("norm", THREADS, 0)?,
            store: module.function("rope_and_store", THREADS, 0)?,
            activate: module.function("activate_rows", THREADS, 0)?,
            reorder: module.function("reorder_columns", THREADS, 0)?,
            exchange: module.function("exchange_hidden", THREADS, 0)?,
        })
    }

    /// Writes `tokens` rows of the output.
    pub fn norm(&self, stream: &mut StagedStream, tokens: usize, norm: NormArgs) -> Result<(), Error> {
        let NormArgs { normalization, hidden, width, selected, weight, bias, output } = norm;
        let (centres, epsilon, width) =
            (normalization.subtracts_mean.into(), normalization.epsilon, width as u32);
        let parameter =
            NormParameter { hidden, selected, weight, bias, output, centres, epsilon, width, unused: 0 };
        stream.launch(&self.norm, [tokens, 1, 1], parameter)
    }

    /// Normalizes and rotates the heads of each row, and stores its keys and values.
    pub fn rope_and_store(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        store: StoreArgs,
    ) -> Result<(), Error> {
        let heads =
            PageLayout { queries: if store.has_queries { store.layout.queries } else { 0 }, ..store.layout };
        let parameter = StoreParameter {
            rows: batch.rows,
            qkv: store.qkv,
            head_norms: store.head_norms,
            frequencies: store.rope.frequencies,
            heads,
            centres: store.normalization.subtracts_mean.into(),
            epsilon: store.normalization.epsilon,
            rotated_pairs: store.rope.pairs as u32,
            amplitude: store.rope.amplitude,
            layer: store.layer as u32,
            unused: 0,
        };
        let all_heads = (heads.queries + 2 * heads.kv) as usize;
        stream.launch(&self.store, [batch.len(), all_heads.div_ceil(WARPS), 1], parameter)
    }

    /// Does what [`Epilogue::Activate`](crate::product::Epilogue::Activate) does, to rows of `f32` that several products
    /// have written. They are `input_width` long, which is twice `width` if they are gated.
    pub fn activate(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        (function, scale): (Activation, f32),
        (input, input_width): (Address, usize),
        (output, width): (Operand, usize),
    ) -> Result<(), Error> {
        let (is_gated, function) = ((input_width > width).into(), activation_code(function));
        let parameter = ActivateParameter { input, output, width: width as u32, is_gated, function, scale };
        stream.launch(&self.activate, by_column(batch.len(), width), parameter)
    }

    /// Column `i` of the output is column `order[i]` of the input.
    pub fn reorder(
        &self,
        stream: &mut StagedStream,
        [tokens, width]: [usize; 2],
        order: Address,
        input: Operand,
        output: Operand,
    ) -> Result<(), Error> {
        let parameter = ReorderParameter { input, output, order, width: width as u32, unused: 0 };
        stream.launch(&self.reorder, by_column(tokens, width), parameter)
    }

    /// Copies each row of `f32` to its page, in which such rows start at `offset_bytes`. If `saves` is
    /// false, it copies them back.
    pub fn exchange(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        (hidden, width): (Address, usize),
        offset_bytes: usize,
        saves: bool,
    ) -> Result<(), Error> {
        let parameter = ExchangeParameter {
            rows: batch.rows,
            hidden,
            offset_bytes: offset_bytes as u64,
            width: width as u32,
            saves: saves.into(),
        };
        stream.launch(&self.exchange, by_column(batch.len(), width), parameter)
    }
}

/// A grid with a thread for each number.
fn by_column(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(THREADS), 1]
}

/// The kernels' number for a function.
pub(crate) fn activation_code(function: Activation) -> u32 {
    match function {
        Activation::Silu => 0,
        Activation::Gelu => 1,
        Activation::GeluTanh => 2,
        Activation::Relu => 3,
        _ => unimplemented!(),
    }
}
