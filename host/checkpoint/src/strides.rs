//! Tensors whose elements do not follow each other in the file.
//!
//! `torch.save` writes a view, such as a transposed matrix, as its whole storage and a stride for each
//! dimension. Reading through [`Strides`] gives the bytes that a contiguous copy would have.

use std::fs::File;
use std::io;
use std::num::NonZeroU8;
use std::os::unix::fs::FileExt;

/// The most dimensions that a view may have, once those that lie one after the other are merged.
const MAX_AXES: usize = 4;

/// Elements that lie within this many bytes are fetched by one system call.
const SPAN_BYTES: usize = 8 << 10;

/// Where each element of a view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strides {
    /// The offset of the first element in the file.
    start_bytes: u64,
    element_bytes: NonZeroU8,
    /// The fastest axis comes first. Those that the view does not need have a length of one.
    axes: [Axis; MAX_AXES],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    len: u32,
    /// The distance between two neighbours, in elements.
    stride: u32,
}

const UNUSED_AXIS: Axis = Axis { len: 1, stride: 0 };

impl Strides {
    /// Returns `None` for a contiguous tensor. `shape` and `strides` have the slowest dimension first.
    pub fn new(
        start_bytes: u64,
        element_bytes: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Option<Self>, &'static str> {
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for (&len, &stride) in shape.iter().zip(strides).rev().filter(|&(&len, _)| len != 1) {
            match merged.last_mut() {
                Some((inner_len, inner_stride)) if inner_len.checked_mul(*inner_stride) == Some(stride) => {
                    *inner_len = inner_len.saturating_mul(len);
                }
                _ => merged.push((len, stride)),
            }
        }
        if shape.contains(&0) || matches!(merged[..], [] | [(_, 1)]) {
            return Ok(None);
        }
        let build = || {
            let mut axes = [UNUSED_AXIS; MAX_AXES];
            for (index, &(len, stride)) in merged.iter().enumerate() {
                *axes.get_mut(index)? = Axis { len: len.try_into().ok()?, stride: stride.try_into().ok()? };
            }
            Some(Self { start_bytes, element_bytes: NonZeroU8::new(element_bytes.try_into().ok()?)?, axes })
        };
        build().map(Some).ok_or("is a view that is too large or has too many dimensions")
    }

    /// Whether the view is a matrix of this shape whose columns follow each other in the file.
    pub fn is_transpose(&self, [rows, columns]: [usize; 2]) -> bool {
        let axes = self.axes.map(|axis| (axis.len as usize, axis.stride as usize));
        axes == [(columns, rows), (rows, 1), (1, 0), (1, 0)]
    }

    /// Fills `out` with the bytes that would be at `offset_bytes` in the file if the tensor were contiguous.
    pub fn read(&self, file: &File, offset_bytes: u64, mut out: &mut [u8]) -> io::Result<()> {
        let element_bytes = usize::from(self.element_bytes.get());
        let skipped_bytes = (offset_bytes - self.start_bytes) as usize;
        if !skipped_bytes.is_multiple_of(element_bytes) || !out.len().is_multiple_of(element_bytes) {
            return Err(io::Error::other("a view can be read only in whole elements"));
        }
        let [columns, rows] = [0, 1].map(|axis| self.axes[axis].len as usize);
        let mut index = skipped_bytes / element_bytes;
        while !out.is_empty() {
            // The next block is the rest of a row, or else as many whole rows as one matrix still has.
            let (column, row, wanted) = (index % columns, index / columns % rows, out.len() / element_bytes);
            let width = wanted.min(columns - column);
            let height = if width == columns { (wanted / columns).min(rows - row) } else { 1 };
            let block;
            (block, out) = out.split_at_mut(width * height * element_bytes);
            self.read_block(file, self.position(index), [width, height], block)?;
            index += width * height;
        }
        Ok(())
    }

    /// How many elements of the storage lie between the first element and the one at this row-major index.
    fn position(&self, mut index: usize) -> usize {
        let mut position = 0;
        for Axis { len, stride } in self.axes {
            position += index % len as usize * stride as usize;
            index /= len as usize;
        }
        position
    }

    /// Reads a block along the axis whose elements are closest in the file, which takes the fewest calls.
    fn read_block(&self, file: &File, first: usize, lens: [usize; 2], out: &mut [u8]) -> io::Result<()> {
        let element_bytes = usize::from(self.element_bytes.get());
        let (strides, out_strides) = ([0, 1].map(|axis| self.axes[axis].stride as usize), [1, lens[0]]);
        let (near, far) = if lens[1] > 1 && strides[1] < strides[0] { (1, 0) } else { (0, 1) };
        let per_span = (SPAN_BYTES / element_bytes / strides[near].max(1)).max(1);
        let mut span = [0; SPAN_BYTES];
        for line in 0..lens[far] {
            for start in (0..lens[near]).step_by(per_span) {
                let count = per_span.min(lens[near] - start);
                let span = &mut span[..((count - 1) * strides[near] + 1) * element_bytes];
                let position = first + line * strides[far] + start * strides[near];
                file.read_exact_at(span, self.start_bytes + (position * element_bytes) as u64)?;
                for i in 0..count {
                    let from = i * strides[near] * element_bytes;
                    let to = (line * out_strides[far] + (start + i) * out_strides[near]) * element_bytes;
                    out[to..][..element_bytes].copy_from_slice(&span[from..][..element_bytes]);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// The storage holds the numbers 0, 1, 2 and so on, so each element of a view is its own position.
    #[test]
    fn any_range_of_a_view_is_read_as_its_definition_says() {
        const START_BYTES: u64 = 7;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[0xff; START_BYTES as usize]).unwrap();
        file.write_all(&Vec::from_iter((0..30_000u32).flat_map(u32::to_le_bytes))).unwrap();

        let views: [(&[usize], &[usize]); 8] = [
            (&[5000, 6], &[1, 5000]),
            (&[6, 5000], &[1, 6]),
            (&[5, 3000], &[6000, 1]),
            (&[9], &[3000]),
            (&[4, 1, 7], &[0, 99, 1]),
            (&[3, 5, 7], &[35, 1, 5]),
            (&[2, 3, 4, 5], &[1, 2, 6, 24]),
            (&[2, 3, 2, 2, 2], &[24, 1, 12, 6, 3]),
        ];
        for (shape, strides) in views {
            let positions = shape.iter().zip(strides).fold(vec![0], |outer, (&len, &stride)| {
                outer.iter().flat_map(|start| (0..len).map(move |i| start + (i * stride) as u32)).collect()
            });
            let view = Strides::new(START_BYTES, 4, shape, strides).unwrap().unwrap();
            let len = positions.len();
            for range in [0..len, 1..len - 1, len / 3..len / 2, len - 1..len] {
                let mut out = vec![0; range.len() * 4];
                view.read(&file, START_BYTES + range.start as u64 * 4, &mut out).unwrap();
                let read = out.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
                assert!(read.eq(positions[range.clone()].iter().copied()), "{shape:?} {range:?}");
            }
        }
        assert_eq!(Strides::new(0, 4, &[3, 1, 5], &[5, 77, 1]), Ok(None));
    }
}
