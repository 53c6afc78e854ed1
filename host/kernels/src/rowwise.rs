//! The kernels that take one row at a time.

use crate::isa::with_simd;
use crate::pool::Shared;
use crate::simd::{LANES, Simd};
use crate::{Heads, Kernels, Matrix};

/// Fewer rows than this are not worth handing to another thread.
const TASK_ROWS: usize = 4;

impl Kernels {
    /// Looks up a row of `table` for each token.
    pub fn embed(&self, table: Matrix<'_>, tokens: &[u32], out: &mut [f32]) {
        self.each_row(out, table.columns, |row, out| table.read_row(tokens[row] as usize, out));
    }

    /// Divides each row by its root mean square and multiplies it by `weight`.
    pub fn rms_norm(&self, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        let width = weight.len();
        self.each_row(out, width, |row, out| {
            with_simd!(self.isa, s => {
                let x = &x[row * width..][..width];
                let mut squares = s.splat(0.0);
                for x in x.chunks(LANES) {
                    let x = s.load_or(x, 0.0);
                    squares = s.mul_add(x, x, squares);
                }
                let scale = (s.sum_lanes(squares) / width as f32 + epsilon).sqrt().recip();
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = x * scale * weight;
                }
            });
        });
    }

    /// `silu(gate) * up`, where a row of `gate_up` is `width` gates and then as many values.
    pub fn swiglu(&self, gate_up: &[f32], width: usize, out: &mut [f32]) {
        self.each_row(out, width, |row, out| {
            with_simd!(self.isa, s => {
                let (gates, ups) = gate_up[2 * row * width..][..2 * width].split_at(width);
                for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
                    let gate = s.load_or(gate, 0.0);
                    let silu = s.div(gate, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), gate))));
                    s.store(s.mul(silu, s.load_or(up, 0.0)), out);
                }
            });
        });
    }

    /// Turns the two halves of each query and key head against each other. A row of `rotations`
    /// is half a head of cosines and then the sines.
    pub fn rope(&self, heads: Heads, rotations: &[f32], qkv: &mut [f32]) {
        self.each_row(qkv, heads.qkv_width(), |row, qkv| {
            let (cosines, sines) = rotations[row * heads.dim..][..heads.dim].split_at(heads.dim / 2);
            for head in qkv.chunks_exact_mut(heads.dim).take(heads.queries + heads.kv) {
                let (firsts, seconds) = head.split_at_mut(heads.dim / 2);
                for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
                    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                }
            }
        });
    }

    fn each_row(&self, out: &mut [f32], width: usize, f: impl Fn(usize, &mut [f32]) + Sync) {
        assert!(out.len().is_multiple_of(width));
        let rows = out.len() / width;
        let out = Shared::new(out);
        self.pool.run(rows.div_ceil(TASK_ROWS), &|task| {
            for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                // SAFETY: each row belongs to one task.
                f(row, unsafe { out.slice(row * width, width) });
            }
        });
    }
}
