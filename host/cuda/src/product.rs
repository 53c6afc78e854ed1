//! Launching the kernels of `matrix.cu`: packing a matrix, looking up its rows, and multiplying by it.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_kernels::{Activation, DType, Encoding, Quant};
use bytemuck::{Pod, Zeroable};

use crate::activation::ActivationParameter;
use crate::batch::DeviceBatch;
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::experts::Groups;
use crate::matrix::{Matrix, MatrixParameter};
use crate::operand::{Operand, dtype_code};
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
    pub grouped_plain: Function<GroupedParameter>,
    /// Like `tiled`, with one kernel for each size of group.
    pub grouped: Vec<(Tile, Function<GroupedParameter>)>,
}

/// What is done with the row that a table has for each row of a batch.
#[derive(Clone, Copy)]
pub struct Lookup {
    /// Rows of `f32` that are as wide as the table.
    pub output: Address,
    /// Such rows, which are added to the table's before those are scaled, or null.
    pub updates: Address,
    /// Whether the table has a row for each position, and not for each token.
    pub by_position: bool,
    /// Whether the table's row is added to the output. Otherwise it replaces the output.
    pub adds: bool,
    /// Multiplies the table's row.
    pub scale: f32,
}

/// Makes a product one for each expert, with a row of output for each choice. The product has the matrix and the bias
/// of the first expert, and those of the other experts follow them in memory.
#[derive(Clone, Copy)]
pub struct Grouping {
    /// The choices.
    pub groups: Groups,
    /// How many consecutive choices share a row of the input.
    pub choices_per_input: usize,
    /// How many numbers apart the experts' biases are.
    pub bias_stride: usize,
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
    /// Rows of `f32` that the sums start from instead of zero, and how many numbers apart they are. Each has a number
    /// for every row of the matrix. A grouped product takes none.
    pub initial_sums: Option<(Address, usize)>,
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
    updates: Address,
    output: Address,
    by_position: u32,
    adds: u32,
    scale: f32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ProductParameter {
    matrix: MatrixParameter,
    input: Operand,
    bias: Address,
    initial_sums: Address,
    output: Address,
    activated: Operand,
    output_stride: u32,
    tokens: u32,
    epilogue: u32,
    activation: ActivationParameter,
    scale: f32,
    initial_sums_stride: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GroupedParameter {
    first: ProductParameter,
    groups: Address,
    sorted_choices: Address,
    matrix_stride_bytes: u64,
    bias_stride: u32,
    choices_per_input: u32,
}

impl MatrixFunctions {
    pub fn load(context: &Arc<Context>, encoding: Encoding, ptx: &'static str) -> Result<Self, Error> {
        let module = Module::load(context, ptx)?;
        Ok(Self {
            pack: module.function("pack", THREADS, 0)?,
            embed: module.function("embed", THREADS, 0)?,
            plain: module.function("product_plain", WARP, 0)?,
            tiled: tiles_that_fit(context, &module, encoding, "product_")?,
            grouped_plain: module.function("grouped_plain", WARP, 0)?,
            grouped: tiles_that_fit(context, &module, encoding, "grouped_")?,
        })
    }

    /// Leaves only the plain kernels.
    pub fn remove_tiles(&mut self) {
        self.tiled.clear();
        self.grouped.clear();
    }
}

fn tiles_that_fit<P>(
    context: &Context,
    module: &Arc<Module>,
    encoding: Encoding,
    prefix: &str,
) -> Result<Vec<(Tile, Function<P>)>, Error> {
    let tiles = module.kernel_names().filter_map(|name| Some((name, Tile::named(name, prefix)?)));
    tiles
        .filter(|(_, tile)| tile.shared_bytes(encoding) <= context.shared_bytes)
        .map(|(name, tile)| Ok((tile, module.function(name, tile.threads(), tile.shared_bytes(encoding))?)))
        .collect()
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

    /// Looks up a row of the table for each row of the batch.
    pub fn look_up(
        &self,
        stream: &mut StagedStream,
        table: &Matrix,
        batch: &DeviceBatch,
        lookup: Lookup,
    ) -> Result<(), Error> {
        let parameter = EmbedParameter {
            table: table.parameter(),
            rows: batch.rows(),
            updates: lookup.updates,
            output: lookup.output,
            by_position: lookup.by_position.into(),
            adds: lookup.adds.into(),
            scale: lookup.scale,
            unused: 0,
        };
        stream.launch(
            &self.of(table).embed,
            [batch.len(), table.shape.columns.div_ceil(THREADS), 1],
            parameter,
        )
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

    /// Launches the products of all the experts at once. They give the same bits as [`MatrixKernels::multiply`].
    pub fn multiply_grouped(
        &self,
        stream: &mut StagedStream,
        product: ProductArgs<'_>,
        grouping: Grouping,
    ) -> Result<(), Error> {
        let (functions, shape, groups) = (self.of(product.matrix), product.matrix.shape, grouping.groups);
        let parameter = GroupedParameter {
            first: product.parameter(),
            groups: groups.address,
            sorted_choices: groups.sorted_choices,
            matrix_stride_bytes: shape.len_bytes() as u64,
            bias_stride: grouping.bias_stride as u32,
            choices_per_input: grouping.choices_per_input as u32,
        };
        match functions.grouped.iter().find(|(tile, _)| tile.tokens() == groups.max_len) {
            Some((tile, function)) => {
                stream.launch(function, [groups.count, shape.rows.div_ceil(tile.rows()), 1], parameter)
            }
            None => stream.launch(&functions.grouped_plain, [shape.outputs(), groups.count, 1], parameter),
        }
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
        let Self { matrix, input, tokens, initial_sums, bias, scale, output } = self;
        let (initial_sums, initial_sums_stride) = initial_sums.unwrap_or_default();
        let common = ProductParameter {
            matrix: matrix.parameter(),
            input,
            bias,
            initial_sums,
            initial_sums_stride: initial_sums_stride as u32,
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
                ProductParameter { epilogue: 2, activated, activation: function.into(), ..common }
            }
        }
    }
}
