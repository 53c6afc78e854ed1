//! Matrices on a candle device: getting them there, and multiplying by them.

use std::sync::Mutex;

use bulkhead_kernels::cuda::{Gpu, Packed, STAGING_BYTES, Target};
use bulkhead_kernels::{Block, Encoding};
use candle_core::Tensor;

use super::{Device, failed};
use crate::checkpoint::{Band, Reader};
use crate::decoder::lock;
use crate::{DType, Error};

/// How many weights the tensor operations widen at once, and how many such tiles that takes.
pub(super) const TILE_WEIGHTS: usize = 1 << 20;
pub(super) const TILE_COPIES: usize = 8;

/// Its bands, from the first output on.
pub(super) struct Matrix(pub Vec<Held>);

pub(super) struct Held {
    pub weights: Packed,
    /// The input that each column multiplies, if they are shuffled.
    pub column_order: Option<Tensor>,
}

impl Matrix {
    /// On a GPU they stay as small as they are. candle's CPU device has no fast product in 16 bits,
    /// so in host memory they are widened.
    pub(super) fn load_all(device: &Device, reader: &Reader<'_>) -> Result<Vec<Self>, Error> {
        let widened = |bands: &Vec<Band>| {
            let weights = Packed::from_f32(device.matrix(bands, reader)?).map_err(failed)?;
            Ok(Self(vec![Held { weights, column_order: None }]))
        };
        let Some(gpu) = device.gpu() else { return reader.bands.iter().map(widened).collect() };

        let allocate = |band: &Band| {
            let order = reader.column_order(band)?;
            device.allocating(|| {
                device.run(|device| {
                    let weights =
                        Packed::zeros(band.encoding, band.stack.rows(), band.stack.columns, device)?;
                    Ok(Held {
                        weights,
                        column_order: order.map(|order| Tensor::new(order, device)).transpose()?,
                    })
                })
            })
        };
        let matrices =
            reader.bands.iter().map(|bands| bands.iter().map(allocate).collect::<Result<_, _>>().map(Self));
        let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
        gpu.synchronize().map_err(failed)?;
        let targets = matrices.iter().flat_map(|matrix| &matrix.0).map(|held| &held.weights);
        upload(gpu, reader, reader.bands.iter().flatten().zip(targets).collect())?;
        Ok(matrices)
    }

    /// Rows of a table, which is a single band.
    pub(super) fn select(&self, rows: &Tensor) -> candle_core::Result<Tensor> {
        self.0[0].weights.select(rows)?.widen()
    }

    /// `x wᵀ`, by tensor operations.
    pub(super) fn product(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let mut parts = Vec::new();
        for held @ Held { weights, .. } in &self.0 {
            let is_wide = weights.encoding() == Encoding::Float(DType::F32);
            let tile_rows = if is_wide { weights.rows() } else { (TILE_WEIGHTS / x.dim(1)?).max(1) };
            let x = held.inputs(x)?;
            for tile in weights.tiles(tile_rows) {
                parts.push(x.matmul(&tile?.widen()?.t()?)?);
            }
        }
        Tensor::cat(&parts, 1)
    }

    /// The GPU, if its kernels can multiply by this. They round the inputs to f16 only if that is allowed.
    pub(super) fn kernels<'a>(&self, device: &'a Device, allows_f16: bool) -> Option<&'a Gpu> {
        let is_ready = |Held { weights, .. }: &Held| {
            (allows_f16 || weights.encoding() != Encoding::Float(DType::F16))
                && weights.kernels().iter().all(|&kernel| device.with_kernel(kernel).is_some())
        };
        device.gpu().filter(|_| self.0.iter().all(is_ready))
    }

    /// `x wᵀ`, or `sum` with that added in place.
    pub(super) fn product_by_kernels(
        &self,
        gpu: &Gpu,
        x: &Tensor,
        sum: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let out = match sum {
            Some(sum) => sum.contiguous()?,
            None => {
                gpu.unwritten((x.dim(0)?, self.0.iter().map(|held| held.weights.rows()).sum()), x.dtype())?
            }
        };
        let mut target = Target { matrix: &out, first_output: 0, adds: sum.is_some() };
        for held in &self.0 {
            gpu.product(&held.inputs(x)?, &held.weights, target)?;
            target.first_output += held.weights.rows();
        }
        Ok(out)
    }
}

impl Held {
    /// The numbers of each row of `x` in the order of the columns.
    fn inputs(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let x = x.contiguous()?;
        self.column_order.as_ref().map_or(Ok(x.clone()), |order| x.index_select(order, 1))
    }
}

/// Each thread reads from the page cache into pinned memory while the others' rows cross the bus.
fn upload(gpu: &Gpu, reader: &Reader<'_>, targets: Vec<(&Band, &Packed)>) -> Result<(), Error> {
    let row_bytes = |band: &Band| band.encoding.row_bytes(band.stack.columns);
    if let Some((band, _)) = targets.iter().find(|(band, _)| row_bytes(band) > STAGING_BYTES) {
        let name = &band.stack.parts[0].name;
        return Err(Error::Input(format!(
            "a row of {name} is too long for a GPU, at over {STAGING_BYTES} bytes"
        )));
    }
    let jobs = Mutex::new(targets.into_iter().flat_map(|(band, weights)| {
        let rows = STAGING_BYTES / row_bytes(band);
        weights.tiles(rows).enumerate().map(move |(index, tile)| (band, index * rows, tile))
    }));
    let next_job = || lock(&jobs).next();
    reader.in_parallel(|| {
        let (mut scratch, mut groups) =
            (reader.scratch()?, Block::new(STAGING_BYTES).map_err(Error::no_memory)?);
        while let Some((band, first_row, tile)) = next_job() {
            let tile = tile.map_err(failed)?;
            let write = |staging: &mut [u8]| match band.encoding {
                Encoding::Float(_) => reader.rows(band, first_row, &mut scratch, staging),
                Encoding::Quantized(quant) => {
                    let groups = &mut groups.get_mut()[..tile.rows() * row_bytes(band)];
                    reader.rows(band, first_row, &mut scratch, groups)?;
                    Packed::pack(quant, bytemuck::cast_slice(groups), staging);
                    Ok(())
                }
            };
            gpu.upload(tile.planes(), write).map_err(failed)??;
        }
        Ok(())
    })
}
