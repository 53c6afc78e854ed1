//! Attention on tensor cores against the plain kernel, and rope and the store against the host.

use bulkhead_kernels::{AttentionWindow, DType, Heads, KvLayer, Normalization, PAGE_TOKENS, Scoring, Span};
use bulkhead_model::architecture::{CacheLayout, KvLayout};
use half::f16;

use super::context::{CheckContext, CheckFailure, compare};
use crate::attention::{AttentionArgs, AttentionKernels};
use crate::batch::{DeviceBatch, PageLayout, Partials};
use crate::driver::Address;
use crate::operand::Operand;
use crate::rows::{DeviceHeadSteps, RowKernels, StoreArgs};

fn one_layer(heads: Heads) -> CacheLayout {
    let full = KvLayout { heads, layers: 1 };
    CacheLayout { full, sliding: KvLayout { layers: 0, ..full }, window_tokens: usize::MAX, state_len: 0 }
}

/// Each variant gets heads of its own size. A prompt's queries fill more than a warp and cross from one
/// segment into the next, and a decoding sequence is split. Every second variant has a soft cap, sinks and gates.
pub(super) fn check(
    context: &mut CheckContext<'_>,
    attention: &AttentionKernels,
) -> Result<(), CheckFailure> {
    const PAGES: usize = 5;
    const TOKENS: usize = 7;
    let spans = [
        Span { position: 125, rows: TOKENS - 1, block_table: (0..PAGES).collect(), ..Span::default() },
        Span { position: 140, rows: 1, block_table: (0..PAGES).rev().collect(), ..Span::default() },
    ];
    for (index, (variant, _)) in attention.flash.iter().enumerate() {
        let heads = Heads {
            queries: 3,
            kv: 1,
            dim: variant.dim,
            f32_keys: variant.key_planes == 2,
            f32_values: false,
        };
        let (layout, width) = (PageLayout::new(heads), heads.queries * heads.dim);
        let mut pages = Vec::new();
        for _ in 0..PAGES {
            let numbers = context.numbers(layout.page_bytes(1) / size_of::<f16>());
            let bits: Vec<_> = numbers.into_iter().map(|number| f16::from_f32(number).to_bits()).collect();
            pages.push(context.array(&bits)?.address());
        }
        let (has_extras, cache) = (index % 2 == 1, one_layer(heads));
        let scoring = Scoring {
            soft_cap: has_extras.then_some(0.5),
            ..Scoring::scaled((heads.dim as f32).sqrt().recip())
        };
        let queries = context.numbers(TOKENS * 2 * width);
        let queries = context.array(&queries)?.address();
        let sinks = if has_extras { context.array(&[5f32, 0.0, 3.0])?.address() } else { Address::default() };
        let partials = Partials::new(&*context.zeros(Partials::len_bytes(&cache, 1, PAGES * PAGE_TOKENS))?);

        let mut run = |kernel: fn(&AttentionKernels, &mut _, &DeviceBatch, AttentionArgs) -> _| {
            let results = context.zeros(Operand::len_bytes(DType::F32, TOKENS, width))?;
            let batch = DeviceBatch::send(
                context.stream,
                &cache,
                partials,
                (&spans, &[0; TOKENS]),
                &pages,
                &[],
                None,
            )?;
            let output = Operand::new(results.address(), DType::F32, width);
            let window = AttentionWindow::Causal(100);
            let attend = AttentionArgs {
                layout,
                layer: KvLayer::full(0),
                window,
                scoring,
                bias: None,
                sinks,
                is_gated: has_extras,
                queries,
                query_stride: 2 * width,
                output,
            };
            kernel(attention, context.stream, &batch, attend)?;
            context.read(&results)
        };
        compare(variant.name, &run(AttentionKernels::attend)?, &run(AttentionKernels::attend_plain)?, 3e-3)?;
    }
    Ok(())
}

/// One token, far enough into its sequence for the angles to need reducing.
pub(super) fn check_store(context: &mut CheckContext<'_>, rows: &RowKernels) -> Result<(), CheckFailure> {
    const DIM: usize = 128;
    const POSITION: usize = 30_005;
    let heads = Heads { queries: 1, kv: 1, dim: DIM, f32_keys: false, f32_values: false };
    let layout = PageLayout::new(heads);
    let frequencies: Vec<_> = (0..DIM / 2).map(|pair| 5e5f32.powf(-2.0 * pair as f32 / DIM as f32)).collect();
    let mut expected = context.numbers(3 * DIM);
    let (qkv, page) = (context.array(&expected)?, context.zeros(layout.page_bytes(1))?);
    let rope = DeviceHeadSteps {
        frequencies: context.array(&frequencies)?.address(),
        rotated_pairs: DIM as u32 / 2,
        amplitude: 1.0,
        ..DeviceHeadSteps::default()
    };

    let span = Span {
        position: POSITION,
        rows: 1,
        block_table: vec![0; POSITION / PAGE_TOKENS + 1],
        ..Span::default()
    };
    let batch = DeviceBatch::send(
        context.stream,
        &one_layer(heads),
        Partials::default(),
        (&[span], &[0]),
        &[page.address()],
        &[],
        None,
    )?;
    let store = StoreArgs {
        layout,
        layer: KvLayer::full(0),
        qkv: qkv.address(),
        width: heads.qkv_width(),
        queries: Some(rope),
        keys: Some(rope),
        values: DeviceHeadSteps::default(),
        normalization: Normalization { subtracts_mean: false, epsilon: 0.0 },
    };
    rows.rope_and_store(context.stream, &batch, store)?;

    for head in expected.chunks_mut(DIM).take(2) {
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sine, cosine) = (POSITION as f32 * frequency).sin_cos();
            let (a, b) = (head[pair], head[pair + DIM / 2]);
            (head[pair], head[pair + DIM / 2]) = (a * cosine - b * sine, a * sine + b * cosine);
        }
    }
    let mut ours: Vec<f32> = context.read(&qkv)?[..DIM].to_vec();
    for plane in context.read::<u16>(&page)?.chunks(PAGE_TOKENS * DIM) {
        ours.extend(
            plane[POSITION % PAGE_TOKENS * DIM..][..DIM].iter().map(|&bits| f16::from_bits(bits).to_f32()),
        );
    }
    compare("rope_and_store", &ours, &expected, 1e-3)
}
