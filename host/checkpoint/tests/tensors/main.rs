//! Tensors, from the bytes of a file to the numbers that a back end gets.

mod formats;
mod layouts;
mod limits;

use std::fs;
use std::path::Path;
use std::slice;

use bulkhead_checkpoint::files::{self, CONFIG, WEIGHTS};
use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{
    Catalog, Error, FusedTensor, Precision, Quantization, Reader, Settings, TensorPart, Tensors,
};
use bulkhead_kernels::{DType, Encoding};
use bytemuck::cast_slice_mut;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A name, a type, a shape and the bytes.
type Stored<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

fn folder(quantization: Value, tensors: &[Stored<'_>]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(CONFIG), json!({ "quantization_config": quantization }).to_string())
        .unwrap();
    write_safetensors(&folder.path().join(WEIGHTS), tensors);
    folder
}

fn write_safetensors(path: &Path, tensors: &[Stored<'_>]) {
    let views = tensors
        .iter()
        .map(|&(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape.into(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn fused(parts: impl IntoIterator<Item = TensorPart>, columns: usize) -> FusedTensor {
    FusedTensor { parts: Vec::from_iter(parts), columns, stays_float: false }
}

fn part(name: &str, rows: usize) -> TensorPart {
    TensorPart::new(name.to_owned(), rows)
}

fn find(path: &Path, matrices: &[FusedTensor], vectors: &[FusedTensor]) -> Result<Tensors, Error> {
    if path.is_file() {
        let catalog = Catalog::of_gguf(Header::read(path)?);
        return Tensors::find(catalog, matrices, vectors.iter(), None);
    }
    let quantization = Quantization::read(Settings { json: &files::read_json(&path.join(CONFIG))? });
    let quantization = quantization.map_err(Error::Input)?;
    Tensors::find(Catalog::read(path)?, matrices, vectors.iter(), quantization.as_ref())
}

/// Reads a matrix as a back end would, and gives its numbers and the encoding of its last submatrix.
fn read_matrix(path: &Path, matrix: &FusedTensor, dtype: DType) -> Result<(Vec<f32>, Encoding), Error> {
    read_matrix_as(path, matrix, precision(dtype))
}

fn precision(dtype: DType) -> Precision {
    Precision { dtype, q8: false, keeps_super_blocks: true }
}

fn read_matrix_as(
    path: &Path,
    matrix: &FusedTensor,
    precision: Precision,
) -> Result<(Vec<f32>, Encoding), Error> {
    let tensors = find(path, slice::from_ref(matrix), &[])?;
    let submatrices = [tensors.submatrices(matrix, precision)];
    let (reader, mut all) = (Reader::open(&tensors, &submatrices, 1)?, Vec::new());
    for submatrix in &submatrices[0] {
        let mut numbers = vec![0.0f32; submatrix.fused.element_count()];
        reader.read_into(
            vec![(submatrix, cast_slice_mut(&mut numbers))],
            |_| matrix.columns * size_of::<f32>(),
            |_, rows, out| submatrix.encoding.dequantize(rows, cast_slice_mut(out)),
        )?;
        if let Some(order) = reader.column_order(submatrix)? {
            for row in numbers.chunks_mut(matrix.columns) {
                order.iter().zip(row.to_vec()).for_each(|(&column, number)| row[column as usize] = number);
            }
        }
        all.extend(numbers);
    }
    Ok((all, submatrices[0].last().unwrap().encoding))
}

fn read_vector(path: &Path, vector: &FusedTensor) -> Result<Vec<f32>, Error> {
    Reader::open(&find(path, &[], slice::from_ref(vector))?, &[], 1)?.read_f32(vector)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("nothing was refused for {cause:?}")).to_string();
    assert!(error.contains(cause), "{error}");
}
