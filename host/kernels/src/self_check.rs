//! Chooses the fastest instruction set whose kernels give the right results on this machine.

use std::sync::LazyLock;

use crate::{
    Activation, Attention, AttentionWindow, DType, Encoding, GROUP_COLUMNS, Group, Heads, Isa, Kernels,
    KvLayer, Mapping, Matrix, Quant, Scoring, Span, ThreadPool,
};

impl Isa {
    /// The instruction set that `BULKHEAD_ISA` names, or else the fastest that passes a self-check.
    pub fn chosen() -> Result<Isa, &'static str> {
        static CHOSEN: LazyLock<Result<Isa, String>> =
            LazyLock::new(|| match std::env::var("BULKHEAD_ISA").as_deref() {
                Ok("" | "auto") | Err(_) => {
                    Ok(Isa::available().find(|isa| isa.passes_self_check()).unwrap_or(Isa::PORTABLE))
                }
                Ok(name) => Isa::available().find(|isa| isa.name() == name).ok_or_else(|| {
                    let names: Vec<_> = Isa::available().map(Isa::name).collect();
                    format!("BULKHEAD_ISA is {name:?}, but this CPU has only {}", names.join(", "))
                }),
            });
        CHOSEN.as_ref().copied().map_err(String::as_str)
    }

    /// Whether these kernels agree with the portable kernels on a tiny problem that uses every instruction.
    pub fn passes_self_check(self) -> bool {
        let (Ok(ours), Ok(portable)) = (self.self_check_outputs(), Isa::PORTABLE.self_check_outputs()) else {
            return false;
        };
        let agrees = ours.iter().zip(&portable).all(|(a, b)| (a - b).abs() <= 2e-3 * (1.0 + b.abs()));
        if !agrees {
            tracing::warn!(
                "the {} kernels disagree with the portable ones here, so they are not used",
                self.name()
            );
        }
        agrees
    }

    fn self_check_outputs(self) -> std::io::Result<Vec<f32>> {
        const ROWS: usize = 7;
        const WIDTH: usize = 96;
        let kernels = Kernels { isa: self, pool: ThreadPool::new(1)? };
        // Multiples of 1/64 are exact in every dtype, so rounding the inputs changes nothing.
        let numbers: Vec<f32> = (0..WIDTH * WIDTH).map(|i| (i * 37 % 61) as f32 / 64.0 - 0.5).collect();
        let x = &numbers[..ROWS * WIDTH];
        let mut results = vec![0.0; 7 * ROWS * WIDTH];
        let (products, rest) = results.split_at_mut(5 * ROWS * WIDTH);

        let floats = [DType::Bf16, DType::F16, DType::F32].map(|dtype| {
            let mut source = vec![0; numbers.len() * dtype.size_bytes()];
            DType::F32.convert(bytemuck::cast_slice(&numbers), dtype, &mut source);
            (Encoding::Float(dtype), source)
        });
        let group = |i| Group::new(std::array::from_fn(|j| (i * 7 + j * 59) as u8), [0.01, 0.02]);
        let groups: Vec<_> = (0..numbers.len() / GROUP_COLUMNS).map(group).collect();
        let integers =
            [Quant::Q8, Quant::Q6].map(|quant| (Encoding::Quantized(quant), bytemuck::cast_slice(&groups)));
        // One large number sets each group's scale, however an instruction set chooses that.
        let spiked = Vec::from_iter(x.iter().enumerate().map(|(i, x)| match i % GROUP_COLUMNS {
            0 => 127.0 / 32.0,
            1 => 0.0,
            _ => *x,
        }));
        let sources = floats.iter().map(|(encoding, source)| (*encoding, &source[..])).chain(integers);
        for ((encoding, source), out) in sources.zip(products.chunks_mut(x.len())) {
            let mut packed = Mapping::new(Matrix::size_bytes(encoding, WIDTH, WIDTH))?;
            Matrix::pack(encoding, WIDTH, source, packed.get_mut());
            let matrix = Matrix::new(encoding, WIDTH, WIDTH, packed.get());
            kernels.linear(&spiked, matrix, &mut [0; ROWS * WIDTH], out);
        }

        let (gated, attended) = rest.split_at_mut(x.len());
        kernels.activate(Activation::Silu, x, WIDTH / 2, &mut gated[..x.len() / 2]);
        let heads = Heads { queries: 2, kv: 1, dim: WIDTH / 4, f32_keys: false, f32_values: false };
        let mut pages = [Mapping::new(heads.page_bytes(1))?];
        let spans = [Span { rows: ROWS, block_table: vec![0], ..Span::default() }];
        let (layer, window) = (KvLayer::full(0), AttentionWindow::Causal(ROWS));
        let params = Attention { layer, window, scoring: Scoring::scaled(0.2), bias: None, sinks: None };
        kernels.store(heads, layer, &spans, x, &mut pages);
        kernels.attend(heads, params, &spans, &pages, x, &mut attended[..x.len() / 2]);
        Ok(results)
    }
}
