//! Attention on tensor cores against the plain kernel, and rope and the store against the host.

use bulkhead_kernels::{AttentionWindow, DType, Heads, Normalization, PAGE_TOKENS, Span};
use half::f16;

use super::context::{CheckContext, CheckFailure, compare};
use crate::attention::{AttentionArgs, AttentionKernels};
use crate::batch::{DeviceBatch, PageLayout, Partials};
use crate::driver::Address;
use crate::operand::Operand;
use crate::rows::{DeviceRope, RowKernels, StoreArgs};

/// Each variant gets heads of its own size. A prompt's queries fill more than a warp and cross from one
/// segment into the next, and a decoding sequence is split.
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
    for (variant, _) in &attention.flash {
        let heads = Heads { queries: 3, kv: 1, dim: variant.dim, f32_keys: variant.key_planes == 2 };
        let (layout, width) = (PageLayout::new(heads), heads.queries * heads.dim);
        let mut pages = Vec::new();
        for _ in 0..PAGES {
            let numbers = context.numbers(layout.page_bytes(1) / size_of::<f16>());
            let bits: Vec<_> = numbers.into_iter().map(|number| f16::from_f32(number).to_bits()).collect();
            pages.push(context.array(&bits)?.address());
        }
        let (queries, scale) = (context.numbers(TOKENS * width), (heads.dim as f32).sqrt().recip());
        let queries = context.array(&queries)?.address();
        let partials =
            Partials::new(layout, &*context.zeros(Partials::len_bytes(layout, 1, PAGES * PAGE_TOKENS))?);

        let mut run = |kernel: fn(&AttentionKernels, &mut _, &DeviceBatch, AttentionArgs) -> _| {
            let results = context.zeros(Operand::len_bytes(DType::F32, TOKENS, width))?;
            let batch =
                DeviceBatch::send(context.stream, layout, partials, (&spans, &[0; TOKENS]), &pages, None)?;
            let output = Operand::new(results.address(), DType::F32, width);
            let window = AttentionWindow::Causal(100);
            let attend = AttentionArgs {
                layout,
                layer: 0,
                window,
                scale,
                bias: None,
                queries,
                query_stride: width,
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
    let layout = PageLayout::new(Heads { queries: 1, kv: 1, dim: DIM, f32_keys: false });
    let frequencies: Vec<_> = (0..DIM / 2).map(|pair| 5e5f32.powf(-2.0 * pair as f32 / DIM as f32)).collect();
    let mut expected = context.numbers(3 * DIM);
    let (qkv, page) = (context.array(&expected)?, context.zeros(layout.page_bytes(1))?);
    let rope =
        DeviceRope { frequencies: context.array(&frequencies)?.address(), pairs: DIM / 2, amplitude: 1.0 };

    let span = Span {
        position: POSITION,
        rows: 1,
        block_table: vec![0; POSITION / PAGE_TOKENS + 1],
        ..Span::default()
    };
    let batch = DeviceBatch::send(
        context.stream,
        layout,
        Partials::default(),
        (&[span], &[0]),
        &[page.address()],
        None,
    )?;
    let (head_norms, normalization) =
        (Address::default(), Normalization { subtracts_mean: false, epsilon: 0.0 });
    let store = StoreArgs {
        layout,
        layer: 0,
        qkv: qkv.address(),
        has_queries: true,
        head_norms,
        normalization,
        rope,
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
