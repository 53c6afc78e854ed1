//! Launching the kernels of `rows.cu`, which do the work between a layer's products.

use std::sync::Arc;

use bulkhead_kernels::{Activation, KvLayer, Normalization};
use bytemuck::{Pod, Zeroable};

use crate::activation::ActivationParameter;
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
    rescale: Function<RescaleParameter>,
    reorder: Function<ReorderParameter>,
    exchange: Function<ExchangeParameter>,
}

/// A norm over rows of `f32`.
#[derive(Clone, Copy)]
pub struct NormArgs {
    /// The kind of norm.
    pub normalization: Normalization,
    /// The rows, whose width is even.
    pub input: Address,
    /// The numbers in a row.
    pub width: usize,
    /// A `u32` for each row of the output, which names its row of the input. If it is null, they are the same.
    pub selected: Address,
    /// An `f32` for each column. If it is null, the rows are not normalized.
    pub weight: Address,
    /// An `f32` to add to each column, or null.
    pub bias: Address,
    /// Multiplies rows that are not normalized.
    pub scale: f32,
    /// What becomes of the results.
    pub output: NormOutput,
}

/// What becomes of a norm's results.
#[derive(Clone, Copy)]
pub enum NormOutput {
    /// They become the next product's input.
    Round(Operand),
    /// They replace rows of `f32`, which may be the input.
    Write(Address),
    /// They are added to rows of `f32`.
    Add(Address),
}

/// Finishing a layer's queries in place, and putting its keys and values into the pages.
#[derive(Clone, Copy)]
pub struct StoreArgs {
    /// How the pages are laid out.
    pub layout: PageLayout,
    /// Where the keys and values are written.
    pub layer: KvLayer,
    /// Rows of `f32`, which start with the queries and end with the keys and then the values.
    pub qkv: Address,
    /// The numbers in a row.
    pub width: usize,
    /// What is done to the queries, or `None` if the rows have none.
    pub queries: Option<DeviceHeadSteps>,
    /// What is done to the keys, or `None` if the rows have neither keys nor values.
    pub keys: Option<DeviceHeadSteps>,
    /// What is done to the values.
    pub values: DeviceHeadSteps,
    /// The kind of the heads' norms.
    pub normalization: Normalization,
}

/// A norm over each head, and then its rotation. The default does nothing.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceHeadSteps {
    /// An `f32` for each dimension, or null.
    pub norm: Address,
    /// Radians a position, as an `f32` for each pair.
    pub frequencies: Address,
    /// LongRoPE's frequencies for a long sequence, or null.
    pub long_frequencies: Address,
    /// How many pairs of a head's dimensions turn.
    pub rotated_pairs: u32,
    /// Multiplies the rotated dimensions.
    pub amplitude: f32,
}

/// What [`Epilogue::Activate`](crate::product::Epilogue::Activate) does, for gates and partners that do not meet in one
/// product.
#[derive(Clone, Copy)]
pub struct ActivateArgs {
    /// The function.
    pub function: Activation,
    /// Rows of `f32`, and how many numbers apart they are.
    pub input: (Address, usize),
    /// The same for what the activated numbers multiply. The address may be null.
    pub partners: (Address, usize),
    /// Multiplies the results.
    pub scale: f32,
    /// Where the results go.
    pub output: Operand,
    /// The numbers in a row of the output.
    pub width: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct NormalizationParameter {
    centres: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NormParameter {
    input: Address,
    selected: Address,
    weight: Address,
    bias: Address,
    output: Address,
    operand: Operand,
    how: NormalizationParameter,
    width: u32,
    adds: u32,
    scale: f32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoreParameter {
    rows: Address,
    sequences: Address,
    qkv: Address,
    queries: DeviceHeadSteps,
    keys: DeviceHeadSteps,
    values: DeviceHeadSteps,
    heads: PageLayout,
    how: NormalizationParameter,
    width: u32,
    layer: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ActivateParameter {
    input: Address,
    partners: Address,
    output: Operand,
    input_stride: u32,
    partner_stride: u32,
    width: u32,
    function: ActivationParameter,
    scale: f32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RescaleParameter {
    rows: Address,
    factor: Address,
    width: u32,
    cap: f32,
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

impl From<Normalization> for NormalizationParameter {
    fn from(normalization: Normalization) -> Self {
        Self { centres: normalization.subtracts_mean.into(), epsilon: normalization.epsilon }
    }
}

impl RowKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/rows.ptx"))?;
        Ok(Self {
            norm: module.function("norm", THREADS, 0)?,
            store: module.function("rope_and_store", THREADS, 0)?,
            activate: module.function("activate_rows", THREADS, 0)?,
            rescale: module.function("rescale_rows", THREADS, 0)?,
            reorder: module.function("reorder_columns", THREADS, 0)?,
            exchange: module.function("exchange_hidden", THREADS, 0)?,
        })
    }

    /// Writes `tokens` rows of the output.
    pub fn norm(&self, stream: &mut StagedStream, tokens: usize, norm: NormArgs) -> Result<(), Error> {
        let NormArgs { normalization, input, width, selected, weight, bias, scale, output } = norm;
        let (how, width) = (normalization.into(), width as u32);
        let common = NormParameter { input, selected, weight, bias, how, width, scale, ..Zeroable::zeroed() };
        let parameter = match output {
            NormOutput::Round(operand) => NormParameter { operand, ..common },
            NormOutput::Write(output) => NormParameter { output, ..common },
            NormOutput::Add(output) => NormParameter { output, adds: 1, ..common },
        };
        stream.launch(&self.norm, [tokens, 1, 1], parameter)
    }

    /// Normalizes and rotates the heads of each row, and stores its keys and values.
    pub fn rope_and_store(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        store: StoreArgs,
    ) -> Result<(), Error> {
        let heads = PageLayout {
            queries: store.queries.map_or(0, |_| store.layout.queries),
            kv: store.keys.map_or(0, |_| store.layout.kv),
            ..store.layout
        };
        let parameter = StoreParameter {
            rows: batch.kv(store.layer.kind).rows,
            sequences: batch.sequences,
            qkv: store.qkv,
            queries: store.queries.unwrap_or_default(),
            keys: store.keys.unwrap_or_default(),
            values: store.values,
            heads,
            how: store.normalization.into(),
            width: store.width as u32,
            layer: store.layer.index as u32,
        };
        let all_heads = (heads.queries + 2 * heads.kv) as usize;
        stream.launch(&self.store, [batch.len(), all_heads.div_ceil(WARPS), 1], parameter)
    }

    /// Writes `tokens` rows of the output.
    pub fn activate(
        &self,
        stream: &mut StagedStream,
        tokens: usize,
        activate: ActivateArgs,
    ) -> Result<(), Error> {
        let ActivateArgs { function, input, partners, scale, output, width } = activate;
        let parameter = ActivateParameter {
            input: input.0,
            partners: partners.0,
            output,
            input_stride: input.1 as u32,
            partner_stride: partners.1 as u32,
            width: width as u32,
            function: function.into(),
            scale,
            unused: 0,
        };
        stream.launch(&self.activate, by_column(tokens, width), parameter)
    }

    /// Multiplies rows of `f32` by the one number at `factor`.
    pub fn scale(
        &self,
        stream: &mut StagedStream,
        [tokens, width]: [usize; 2],
        rows: Address,
        factor: Address,
    ) -> Result<(), Error> {
        let parameter = RescaleParameter { rows, factor, width: width as u32, cap: 0.0 };
        stream.launch(&self.rescale, by_column(tokens, width), parameter)
    }

    /// Replaces each number in rows of `f32` by `cap * tanh(x / cap)`.
    pub fn soft_cap(
        &self,
        stream: &mut StagedStream,
        [tokens, width]: [usize; 2],
        rows: Address,
        cap: f32,
    ) -> Result<(), Error> {
        let parameter = RescaleParameter { rows, factor: Address::default(), width: width as u32, cap };
        stream.launch(&self.rescale, by_column(tokens, width), parameter)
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
            rows: batch.rows(),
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
