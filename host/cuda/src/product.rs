//! Launching the kernels of `matrix.cu`: packing a matrix, looking up its rows, and multiplying by it.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_kernels::{Activation, DType, Encoding, Quant};
use bytemuck::{Pod, Zeroable};

use crate::batch::DeviceBatch;
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::matrix::{Matrix, MatrixParameter};
use crate::operand::{Operand, dtype_code};
use crate::rows::activation_code;
use crate::staged::StagedStream;
use crate::tile::Tile;

/// Each encoding has a module of its own, compiled from the same source.
pub(crate) const MODULES: [(Encoding, &str); 9] = [
    (Encoding::Float(DType::Bf16), include_str!("../ptx/matrix_bf16.ptx")),
    (Encoding::Float(DType::F16), include_str!("../ptx/matrix_f16.ptx")),
    (Encoding::Float(DType::F32), include_str!("../ptx/matrix_f32.ptx")),
    (Encoding::Quantized(Quant::Q8), include_str!("../ptx/matrix_q8.ptx")),
    (Encoding::Quantized(Quant::Q6), include_str!("../ptx/matrix_q6.ptx")),
    (Encoding::Quantized(Quant::Q5), include_str!("../ptx/matrix_q5.ptx")),
    (Encoding::Quantized(Quant::Q4), include_str!("../ptx/matrix_q4.ptx")),
    (Encoding::Quantized(Quant::Q5Offset), include_str!("../ptx/matrix_q5_offset.ptx")),
    (Encoding::Quantized(Quant::Q4Offset), include_str!("../ptx/matrix_q4_offset.ptx")),
];

const THREADS: usize = 256;
const WARP: usize = 32;

/// The kernels that touch a matrix.
pub struct MatrixKernels {
    pub(crate) by_encoding: HashMap<Encoding, MatrixFunctions>,
    multiprocessors: usize,
}

pub(crate) struct MatrixFunctions {
    pack: Function<PackParameter>,
    embed: Function<EmbedParameter>,
    pub plain: Function<ProductParameter>,
    /// The kernels on tensor cores that fit this GPU. There are none if they have failed their start-up check.
    pub tiled: Vec<(Tile, Function<ProductParameter>)>,
}

/// The product of each token's row with a matrix.
#[derive(Clone, Copy)]
pub struct ProductArgs<'a> {
    /// The weights, with a row for each output.
    pub matrix: &'a Matrix,
    /// The tokens' rows, in the matrix's [input type](crate::matrix::input_dtype).
    pub input: Operand,
    /// How many rows the input has.
    pub tokens: usize,
    /// An `f32` for each row of the matrix, or null.
    pub bias: Address,
    /// Multiplies an activated result, or else the sum before its bias.
    pub scale: f32,
    /// What becomes of the results.
    pub output: Epilogue,
}

/// What becomes of a product's results.
#[derive(Clone, Copy)]
pub enum Epilogue {
    /// The results replace the start of rows of `f32`, which are this many numbers apart.
    Write(Address, usize),
    /// The results are added to such rows.
    Add(Address, usize),
    /// The results go through the function, are gated if the matrix is, and become the next product's input.
    Activate(Activation, Operand),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackParameter {
    matrix: MatrixParameter,
    source: Address,
    first_row: u32,
    source_dtype: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EmbedParameter {
    table: MatrixParameter,
    rows: Address,
    hidden: Address,
    adds_positions: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ProductParameter {
    matrix: MatrixParameter,
    input: Operand,
    bias: Address,
    output: Address,
    activated: Operand,
    output_stride: u32,
    tokens: u32,
    epilogue: u32,
    activation: u32,
    scale: f32,
    unused: u32,
}

impl MatrixFunctions {
    pub fn load(context: &Arc<Context>, encoding: Encoding, ptx: &'static str) -> Result<Self, Error> {
        let (module, mut tiled) = (Module::load(context, ptx)?, Vec::new());
        for (name, tile) in module.kernel_names().filter_map(|name| Some((name, Tile::named(name)?))) {
            if tile.shared_bytes(encoding) <= context.shared_bytes {
                tiled.push((tile, module.function(name, tile.threads(), tile.shared_bytes(encoding))?));
            }
        }
        Ok(Self {
            pack: module.function("pack", THREADS, 0)?,
            embed: module.function("embed", THREADS, 0)?,
            plain: module.function("product_plain", WARP, 0)?,
            tiled,
        })
    }
}

impl MatrixKernels {
    pub(crate) fn new(context: &Context, by_encoding: HashMap<Encoding, MatrixFunctions>) -> Self {
        Self { by_encoding, multiprocessors: context.multiprocessors }
    }

    /// Moves some rows into a matrix. `read` fills a pinned buffer with them, in the encoding `source`.
    /// That is the matrix's own encoding, unless both are floats.
    pub fn pack<E: From<Error>>(
        &self,
        stream: &mut StagedStream,
        matrix: &Matrix,
        rows: std::ops::Range<usize>,
        source: Encoding,
        read: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let len_bytes = rows.len() * source.row_bytes(matrix.shape.columns);
        stream.make_room(len_bytes)?;
        let staged = stream.reserve(len_bytes)?;
        read(stream.contents(&staged))?;
        stream.send()?;
        let parameter = PackParameter {
            matrix: matrix.parameter(),
            source: staged.address,
            first_row: rows.start as u32,
            source_dtype: if let Encoding::Float(dtype) = source { dtype_code(dtype) } else { 0 },
        };
        Ok(stream.launch(&self.of(matrix).pack, [rows.len(), 1, 1], parameter)?)
    }

    /// Sets each row of `hidden` to the table's row for its token.
    pub fn embed(
        &self,
        stream: &mut StagedStream,
        table: &Matrix,
        batch: &DeviceBatch,
        hidden: Address,
    ) -> Result<(), Error> {
        self.look_up(stream, table, batch, hidden, false)
    }

    /// Adds to each row of `hidden` the table's row for its position.
    pub fn add_positions(
        &self,
        stream: &mut StagedStream,
        table: &Matrix,
        batch: &DeviceBatch,
        hidden: Address,
    ) -> Result<(), Error> {
        self.look_up(stream, table, batch, hidden, true)
    }

    /// Launches a product. Every size of tile gives the same bits, so this takes the size that should be fastest.
    pub fn multiply(&self, stream: &mut StagedStream, product: ProductArgs<'_>) -> Result<(), Error> {
        let (functions, shape) = (self.of(product.matrix), product.matrix.shape);
        let cost = |tile: &Tile| tile.cost(shape, product.tokens, self.multiprocessors);
        match functions.tiled.iter().min_by(|a, b| cost(&a.0).total_cmp(&cost(&b.0))) {
            Some((tile, function)) => product.launch_tiled(stream, *tile, function),
            None => product.launch_plain(stream, &functions.plain),
        }
    }

    fn look_up(
        &self,
        stream: &mut StagedStream,
        table: &Matrix,
        batch: &DeviceBatch,
        hidden: Address,
        adds_positions: bool,
    ) -> Result<(), Error> {
        let parameter = EmbedParameter {
            table: table.parameter(),
            rows: batch.rows,
            hidden,
            adds_positions: adds_positions.into(),
            unused: 0,
        };
        stream.launch(
            &self.of(table).embed,
            [batch.len(), table.shape.columns.div_ceil(THREADS), 1],
            parameter,
        )
    }

    fn of(&self, matrix: &Matrix) -> &MatrixFunctions {
        &self.by_encoding[&matrix.shape.encoding]
    }
}

impl ProductArgs<'_> {
    pub(crate) fn launch_tiled(
        self,
        stream: &mut StagedStream,
        tile: Tile,
        function: &Function<ProductParameter>,
    ) -> Result<(), Error> {
        stream.launch(function, [tile.blocks(self.matrix.shape, self.tokens), 1, 1], self.parameter())
    }

    pub(crate) fn launch_plain(
        self,
        stream: &mut StagedStream,
        function: &Function<ProductParameter>,
    ) -> Result<(), Error> {
        stream.launch(function, [self.matrix.shape.outputs(), self.tokens, 1], self.parameter())
    }

    fn parameter(self) -> ProductParameter {
        let Self { matrix, input, tokens, bias, scale, output } = self;
        let common = ProductParameter {
            matrix: matrix.parameter(),
            input,
            bias,
            tokens: tokens as u32,
            scale,
            ..Zeroable::zeroed()
        };
        match output {
            Epilogue::Write(output, stride) => {
                ProductParameter { epilogue: 0, output, output_stride: stride as u32, ..common }
            }
            Epilogue::Add(output, stride) => {
                ProductParameter { epilogue: 1, output, output_stride: stride as u32, ..common }
            }
            Epilogue::Activate(function, activated) => {
                ProductParameter { epilogue: 2, activated, activation: activation_code(function), ..common }
            }
        }
    }
}
