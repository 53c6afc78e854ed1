//! Launching the kernels of `recurrent.cu`: the causal convolution and the gated delta rule.

use std::sync::Arc;

use bulkhead_kernels::{ConvShape, DeltaHeads, L2_EPSILON, Normalization};
use bytemuck::{Pod, Zeroable};

use crate::activation::ActivationParameter;
use crate::batch::DeviceBatch;
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::operand::Operand;
use crate::rows::NormalizationParameter;
use crate::staged::StagedStream;

const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// This many lanes share the state of one dimension of a value.
const STATE_LANES: usize = 8;

/// The longest key whose part of the state fits in those lanes' registers.
pub(crate) const MAX_KEY_DIM: usize = 128;

/// The kernels that advance a sequence's recurrent state.
pub struct RecurrentKernels {
    convolve: Function<ConvParameter>,
    delta_rule: Function<DeltaParameter>,
    delta_output: Function<DeltaParameter>,
}

/// A causal convolution over the rows of each sequence.
#[derive(Clone, Copy)]
pub struct ConvArgs {
    /// The sizes, and the function that follows.
    pub shape: ConvShape,
    /// A row of `f32` for each tap, oldest first.
    pub weights: Address,
    /// An `f32` for each channel, or null.
    pub bias: Address,
    /// Where the layer's state starts in a state page, counted in `f32`.
    pub state_offset: usize,
    /// Rows of `f32`.
    pub input: Address,
    /// How many numbers apart those rows are.
    pub input_stride: usize,
    /// What is convolved, and where the results go.
    pub output: ConvOutput,
}

/// What a convolution gives.
#[derive(Clone, Copy)]
pub enum ConvOutput {
    /// The first columns of the input are convolved into rows of `f32`.
    Plain(Address),
    /// A row of the input holds `b`, `c` and `x`, and `c * conv(b * x)` becomes the next product's input.
    Gated(Operand),
}

/// The gated delta rule, with the norm and the gate that follow it.
#[derive(Clone, Copy)]
pub struct DeltaArgs {
    /// The heads.
    pub heads: DeltaHeads,
    /// The rows of `f32` that `heads` describes.
    pub projected: Address,
    /// Their queries, keys and values after the convolution.
    pub convolved: Address,
    /// [`bulkhead_kernels::Decay::rates`].
    pub decay_rates: Address,
    /// [`bulkhead_kernels::Decay::biases`].
    pub decay_biases: Address,
    /// Where the layer's state starts in a state page, counted in `f32`.
    pub state_offset: usize,
    /// Room for the heads' results before the norm, in `f32`.
    pub recalled: Address,
    /// The kind of the norm.
    pub normalization: Normalization,
    /// An `f32` for each dimension of a value.
    pub norm_weights: Address,
    /// Where the results go.
    pub output: Operand,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConvParameter {
    rows: Address,
    sequences: Address,
    input: Address,
    weights: Address,
    bias: Address,
    output: Address,
    gated: Operand,
    state_offset: u64,
    input_stride: u32,
    channels: u32,
    taps: u32,
    activates: u32,
    activation: ActivationParameter,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeltaParameter {
    rows: Address,
    sequences: Address,
    projected: Address,
    convolved: Address,
    decay_rates: Address,
    decay_biases: Address,
    norm_weights: Address,
    recalled: Address,
    output: Operand,
    state_offset: u64,
    how: NormalizationParameter,
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    is_tiled: u32,
    length_epsilon: f32,
}

impl RecurrentKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/recurrent.ptx"))?;
        Ok(Self {
            convolve: module.function("convolve", THREADS, 0)?,
            delta_rule: module.function("delta_rule", THREADS, 0)?,
            delta_output: module.function("delta_output", THREADS, 0)?,
        })
    }

    /// Convolves each sequence's rows, and keeps its last inputs in its state.
    pub fn convolve(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        conv: ConvArgs,
    ) -> Result<(), Error> {
        let ConvShape { channels, taps, activation } = conv.shape;
        let (output, gated) = match conv.output {
            ConvOutput::Plain(rows) => (rows, Operand::zeroed()),
            ConvOutput::Gated(operand) => (Address::default(), operand),
        };
        let parameter = ConvParameter {
            rows: batch.rows(),
            sequences: batch.sequences,
            input: conv.input,
            weights: conv.weights,
            bias: conv.bias,
            output,
            gated,
            state_offset: conv.state_offset as u64,
            input_stride: conv.input_stride as u32,
            channels: channels as u32,
            taps: taps as u32,
            activates: activation.is_some().into(),
            activation: activation.map_or(Zeroable::zeroed(), Into::into),
            unused: 0,
        };
        stream.launch(&self.convolve, [batch.len(), channels.div_ceil(THREADS), 1], parameter)
    }

    /// Takes each sequence's state through its rows.
    pub fn delta_rule(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        net: DeltaArgs,
    ) -> Result<(), Error> {
        let DeltaHeads { keys, values, key_dim, value_dim, is_tiled } = net.heads;
        let parameter = DeltaParameter {
            rows: batch.rows(),
            sequences: batch.sequences,
            projected: net.projected,
            convolved: net.convolved,
            decay_rates: net.decay_rates,
            decay_biases: net.decay_biases,
            norm_weights: net.norm_weights,
            recalled: net.recalled,
            output: net.output,
            state_offset: net.state_offset as u64,
            how: net.normalization.into(),
            key_heads: keys as u32,
            value_heads: values as u32,
            key_dim: key_dim as u32,
            value_dim: value_dim as u32,
            is_tiled: is_tiled.into(),
            length_epsilon: L2_EPSILON,
        };
        let head_blocks = (value_dim * STATE_LANES).div_ceil(THREADS);
        stream.launch(&self.delta_rule, [batch.sequence_count, values, head_blocks], parameter)?;
        stream.launch(&self.delta_output, [batch.len(), values.div_ceil(WARPS), 1], parameter)
    }
}
