//! Launching the kernels of `experts.cu`, which route rows to experts and sum the experts' results.
//!
//! The host never learns what a row has chosen. Each launch is sized for the worst case, so a graph can replay it.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::batch::DeviceBatch;
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::staged::StagedStream;

const THREADS: usize = 256;
const WARP: usize = 32;

/// The most experts in a layer.
pub(crate) const MAX_EXPERTS: usize = 1024;

/// The most choices in a group, for each tile of a grouped product.
const GROUP_LENS: [usize; 3] = [8, 32, 64];

/// The kernels around a mixture's products.
pub struct ExpertKernels {
    choose: Function<MixtureParameter>,
    group: Function<MixtureParameter>,
    combine: Function<CombineParameter>,
}

/// One layer's mixture of experts, for all the rows of a batch.
#[derive(Clone, Copy)]
pub struct Mixture {
    /// How many experts there are.
    pub experts: usize,
    /// How many of them each row chooses.
    pub active: usize,
    /// Whether the weights are a softmax over the chosen experts' logits alone.
    pub renormalizes: bool,
    /// An `f32` for each expert, which multiplies its weight. It may be null.
    pub scales: Address,
    /// Rows of `f32`, with a logit for each expert and then one for the shared expert's gate.
    pub logits: Address,
    /// Working memory of [`Mixture::scratch_bytes`].
    pub scratch: Address,
}

/// The choices of a batch, grouped by expert. `groups.cuh` says how they are numbered.
#[derive(Clone, Copy)]
pub struct Groups {
    /// An array of [`ExpertGroup`].
    pub address: Address,
    /// How many there are, with the empty ones at the end.
    pub count: usize,
    /// The most choices in one of them.
    pub max_len: usize,
    /// A `u32` for each choice.
    pub sorted_choices: Address,
}

/// Choices of one expert that one tile takes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExpertGroup {
    pub expert: u32,
    pub first: u32,
    pub len: u32,
    pub unused: u32,
}

/// The weighted sum of each row's results. All the rows hold `width` numbers in `f32`.
#[derive(Clone, Copy)]
pub struct CombineArgs {
    /// A row for each choice.
    pub results: Address,
    /// The shared expert's rows. They may be null, or the same as the output.
    pub shared: Address,
    /// Where the sums go.
    pub output: Address,
    /// Whether the sums are added to the output. Otherwise they replace it.
    pub adds: bool,
    /// The numbers in a row.
    pub width: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    weight: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MixtureParameter {
    rows: Address,
    logits: Address,
    scales: Address,
    choices: Address,
    sorted_choices: Address,
    groups: Address,
    experts: u32,
    active: u32,
    renormalizes: u32,
    choice_count: u32,
    group_len: u32,
    group_count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CombineParameter {
    mixture: MixtureParameter,
    results: Address,
    shared: Address,
    output: Address,
    width: u32,
    adds: u32,
}

impl ExpertKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/experts.ptx"))?;
        Ok(Self {
            choose: module.function("choose_experts", WARP, 0)?,
            group: module.function("group_choices", THREADS, 0)?,
            combine: module.function("combine_experts", THREADS, 0)?,
        })
    }

    /// Chooses each row's experts from its logits, and groups the choices. A row that pads the batch chooses none.
    pub fn route(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        mixture: Mixture,
    ) -> Result<Groups, Error> {
        let parameter = mixture.parameter(batch);
        stream.launch(&self.choose, [batch.len(), 1, 1], parameter)?;
        stream.launch(&self.group, [1, 1, 1], parameter)?;
        Ok(Groups {
            address: parameter.groups,
            count: parameter.group_count as usize,
            max_len: parameter.group_len as usize,
            sorted_choices: parameter.sorted_choices,
        })
    }

    /// Sums the results of the choices that [`ExpertKernels::route`] has made for the same mixture.
    pub fn combine(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        mixture: Mixture,
        combine: CombineArgs,
    ) -> Result<(), Error> {
        let CombineArgs { results, shared, output, adds, width } = combine;
        let mixture = mixture.parameter(batch);
        let parameter =
            CombineParameter { mixture, results, shared, output, width: width as u32, adds: adds.into() };
        stream.launch(&self.combine, [batch.len(), width.div_ceil(THREADS), 1], parameter)
    }
}

impl Mixture {
    /// The working memory for up to this many choices among up to this many experts.
    pub fn scratch_bytes(experts: usize, choices: usize) -> usize {
        max_groups(experts, choices, GROUP_LENS[0]) * size_of::<ExpertGroup>()
            + choices * (size_of::<Choice>() + size_of::<u32>())
    }

    fn parameter(self, batch: &DeviceBatch) -> MixtureParameter {
        // A group has room for twice an expert's average share, so that few experts need a second one.
        let choice_count = batch.len() * self.active;
        let suits = |&len: &usize| len * self.experts >= 2 * choice_count;
        let group_len = GROUP_LENS.into_iter().find(suits).unwrap_or(GROUP_LENS[GROUP_LENS.len() - 1]);
        let group_count = max_groups(self.experts, choice_count, group_len);
        let choices = self.scratch.at::<ExpertGroup>(group_count);
        MixtureParameter {
            rows: batch.rows(),
            logits: self.logits,
            scales: self.scales,
            choices,
            sorted_choices: choices.at::<Choice>(choice_count),
            groups: self.scratch,
            experts: self.experts as u32,
            active: self.active as u32,
            renormalizes: self.renormalizes.into(),
            choice_count: choice_count as u32,
            group_len: group_len as u32,
            group_count: group_count as u32,
        }
    }
}

/// An expert's first choice opens a group, and after that it takes `group_len` more to open another.
fn max_groups(experts: usize, choices: usize, group_len: usize) -> usize {
    let chosen = experts.min(choices);
    chosen + (choices - chosen) / group_len
}
