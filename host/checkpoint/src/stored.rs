//! A two-dimensional array in a file, and how to read chosen rows of it in few system calls.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::tensor_info::Location;

/// The most that is read at once when bytes cannot go straight to their place.
const WINDOW_BYTES: usize = 128 << 10;

/// Transposing this many columns together writes whole cache lines.
const STRIP_COLUMNS: usize = 32;

/// An array of numbers, of words of packed codes or of quantized blocks, which is known to lie within its file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoredArray {
    pub location: Location,
    pub rows: usize,
    pub columns: usize,
    /// In an array that is column-major, this is 1, 2 or 4.
    pub element_bytes: usize,
    pub is_column_major: bool,
}

impl StoredArray {
    pub(crate) fn row_bytes(&self) -> usize {
        self.columns * self.element_bytes
    }

    /// The array with this index, among several of this size that follow each other.
    pub(crate) fn nth(mut self, index: usize) -> Self {
        self.location.offset_bytes += (index * self.rows * self.row_bytes()) as u64;
        self
    }

    /// The same array, but read without strides if they only transpose it, since that takes far fewer calls.
    pub(crate) fn untransposed(mut self) -> Self {
        let shape = if self.is_column_major { [self.columns, self.rows] } else { [self.rows, self.columns] };
        if self.location.strides.take_if(|strides| strides.is_transpose(shape)).is_some() {
            self.is_column_major = !self.is_column_major;
        }
        self
    }

    /// Copies these rows to the start of `out`, one after the other, and returns the bytes that it filled.
    ///
    /// Rows that lie near each other are read together with the rows between them, since copying a few kilobytes
    /// for nothing is cheaper than another system call.
    pub(crate) fn read<'a>(
        &self,
        files: &[File],
        mut rows: &[usize],
        out: &'a mut [u8],
    ) -> Result<&'a [u8], String> {
        let row_bytes = self.row_bytes();
        let out = &mut out[..rows.len() * row_bytes];
        if !self.is_column_major && rows.is_sorted_by(|row, next| row + 1 == *next) {
            self.read_at(files, rows.first().map_or(0, |first| first * self.columns), out)?;
            return Ok(out);
        }
        let window_row_bytes =
            if self.is_column_major { STRIP_COLUMNS * self.element_bytes } else { row_bytes };
        let (mut window, mut rest) = (Vec::new(), &mut *out);
        while !rows.is_empty() {
            let (count, span) = leading_span(rows, WINDOW_BYTES / window_row_bytes);
            let (near, target);
            (near, rows) = rows.split_at(count);
            (target, rest) = rest.split_at_mut(count * row_bytes);
            if !self.is_column_major && count == 1 {
                self.read_at(files, span.start * self.columns, target)?;
                continue;
            }
            window.resize(span.len() * window_row_bytes, 0);
            match (self.is_column_major, self.element_bytes) {
                (true, 1) => self.transpose::<1>(files, near, span, &mut window, target)?,
                (true, 2) => self.transpose::<2>(files, near, span, &mut window, target)?,
                (true, _) => self.transpose::<4>(files, near, span, &mut window, target)?,
                (false, _) => {
                    self.read_at(files, span.start * self.columns, &mut window)?;
                    for (row, target) in near.iter().zip(target.chunks_mut(row_bytes)) {
                        target.copy_from_slice(&window[(row - span.start) * row_bytes..][..row_bytes]);
                    }
                }
            }
        }
        Ok(out)
    }

    /// Reads `span` of each column, a strip of columns at a time, and picks `rows` from it.
    fn transpose<const ELEMENT_BYTES: usize>(
        &self,
        files: &[File],
        rows: &[usize],
        span: Range<usize>,
        window: &mut [u8],
        out: &mut [u8],
    ) -> Result<(), String> {
        let (window, out) = (window.as_chunks_mut::<ELEMENT_BYTES>().0, out.as_chunks_mut().0);
        // Whole columns follow each other in the file, so one call reads a strip of them.
        let elements_per_call = if span.len() == self.rows { window.len() } else { span.len() };
        for first in (0..self.columns).step_by(STRIP_COLUMNS) {
            let strip = &mut window[..STRIP_COLUMNS.min(self.columns - first) * span.len()];
            for (column, elements) in (first..).zip(strip.chunks_mut(elements_per_call)) {
                self.read_at(files, column * self.rows + span.start, elements.as_flattened_mut())?;
            }
            for (row, out) in rows.iter().zip(out.chunks_mut(self.columns)) {
                for (element, column) in out[first..].iter_mut().zip(strip.chunks(span.len())) {
                    *element = column[row - span.start];
                }
            }
        }
        Ok(())
    }

    fn read_at(&self, files: &[File], first_element: usize, out: &mut [u8]) -> Result<(), String> {
        let offset_bytes = self.location.offset_bytes + (first_element * self.element_bytes) as u64;
        let file = &files[self.location.file];
        let read = match self.location.strides {
            Some(strides) => strides.read(file, offset_bytes, out),
            None => file.read_exact_at(out, offset_bytes),
        };
        read.map_err(|cause| cause.to_string())
    }
}

/// How many of the first rows fit in a range of at most `max_len` rows, and that range. One row always fits.
fn leading_span(rows: &[usize], max_len: usize) -> (usize, Range<usize>) {
    let mut span = rows[0]..rows[0] + 1;
    for (count, &row) in rows.iter().enumerate().skip(1) {
        let wider = span.start.min(row)..span.end.max(row + 1);
        if wider.len() > max_len {
            return (count, span);
        }
        span = wider;
    }
    (rows.len(), span)
}
