//! Arithmetic and logic on integers and predicates.

use super::plain::Scalar;
use crate::ptx::opcode::{Opcode, Type, U32};

/// Defines an instruction on `i128`, in which no operand overflows. The result is cut to its type.
fn define(
    output: Type,
    inputs: &[Type],
    function: impl Fn([i128; 4]) -> i128 + Send + Sync + 'static,
) -> Scalar {
    let types: [Type; 4] = std::array::from_fn(|i| inputs.get(i).copied().unwrap_or(U32));
    Scalar::new(output, inputs, move |bits| {
        function(std::array::from_fn(|i| types[i].integer(bits[i]))) as u64
    })
}

pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Scalar> {
    let bits = ty.bits();
    let saturates = matches!(opcode.name, "add" | "sub") && opcode.take("sat");
    let unsigned = move |value: i128| Type::Unsigned(bits).integer(value as u64) as u64;
    Some(match opcode.name {
        "add" if saturates => define(ty, &[ty; 2], move |[a, b, ..]| ty.saturate(a + b)),
        "sub" if saturates => define(ty, &[ty; 2], move |[a, b, ..]| ty.saturate(a - b)),
        "add" => define(ty, &[ty; 2], |[a, b, ..]| a + b),
        "sub" => define(ty, &[ty; 2], |[a, b, ..]| a - b),
        "mul" | "mad" | "mul24" | "mad24" => multiply(opcode, ty)?,
        // Dividing by zero gives an unspecified value and no fault.
        "div" => define(ty, &[ty; 2], |[a, b, ..]| a.checked_div(b).unwrap_or(-1)),
        "rem" => define(ty, &[ty; 2], |[a, b, ..]| a.checked_rem(b).unwrap_or(-1)),
        "abs" => define(ty, &[ty], |[a, ..]| a.abs()),
        "neg" => define(ty, &[ty], |[a, ..]| -a),
        "min" => define(ty, &[ty; 2], |[a, b, ..]| a.min(b)),
        "max" => define(ty, &[ty; 2], |[a, b, ..]| a.max(b)),
        "sad" => define(ty, &[ty; 3], |[a, b, c, _]| (a - b).abs() + c),
        "and" => define(ty, &[ty; 2], |[a, b, ..]| a & b),
        "or" => define(ty, &[ty; 2], |[a, b, ..]| a | b),
        "xor" => define(ty, &[ty; 2], |[a, b, ..]| a ^ b),
        "not" => define(ty, &[ty], |[a, ..]| !a),
        "cnot" => define(ty, &[ty], |[a, ..]| (a == 0).into()),
        "lop3" => define(ty, &[ty; 4], |[a, b, c, table]| {
            let entry = |bit: u32| (a >> bit & 1) << 2 | (b >> bit & 1) << 1 | c >> bit & 1;
            (0..32).map(|bit| (table >> entry(bit) & 1) << bit).sum()
        }),
        "shl" => define(ty, &[ty, U32], |[a, by, ..]| a << by.min(64)),
        "shr" => define(ty, &[ty, U32], |[a, by, ..]| a >> by.min(64)),
        "shf" => {
            let (left, clamps) =
                (opcode.take_any(&["l", "r"])? == "l", opcode.take_any(&["clamp", "wrap"])? == "clamp");
            define(ty, &[ty; 3], move |[low, high, by, _]| {
                let by = if clamps { by.min(32) } else { by & 31 };
                (high << 32 | low) >> if left { 32 - by } else { by }
            })
        }
        "popc" => define(U32, &[ty], |[a, ..]| a.count_ones().into()),
        "clz" => define(U32, &[ty], move |[a, ..]| (a.leading_zeros() + bits - 128).into()),
        "brev" => define(ty, &[ty], move |[a, ..]| (unsigned(a).reverse_bits() >> (64 - bits)).into()),
        "bfind" => {
            let as_shift = opcode.take("shiftamt");
            define(U32, &[ty], move |[a, ..]| match (if a < 0 { !a } else { a }).checked_ilog2() {
                Some(bit) => (if as_shift { bits - 1 - bit } else { bit }).into(),
                None => -1,
            })
        }
        "bfe" => define(ty, &[ty, U32, U32], move |[a, start, len, _]| match (len & 255).min(64) as u32 {
            0 => 0,
            len => {
                let field = if ty.is_signed() { Type::Signed(len) } else { Type::Unsigned(len) };
                field.integer((a >> (start & 255).min(64)) as u64)
            }
        }),
        "bfi" => define(ty, &[ty, ty, U32, U32], |[field, base, start, len]| {
            let start = (start & 255).min(64);
            let mask = ((1 << (len & 255).min(64)) - 1) << start;
            base & !mask | field << start & mask
        }),
        "prmt" => define(ty, &[ty; 3], |[low, high, selectors, _]| {
            let byte = |selector: i128| match (high << 32 | low) >> (8 * (selector & 7)) & 255 {
                byte if selector & 8 == 0 => byte,
                byte => (byte >> 7) * 255,
            };
            (0..4).map(|i| byte(selectors >> (4 * i)) << (8 * i)).sum()
        }),
        "dp4a" => {
            let byte = |ty: Type| if ty.is_signed() { Type::Signed(8) } else { Type::Unsigned(8) };
            let (of_a, of_b) = (byte(ty), byte(opcode.take_type()?));
            define(ty, &[ty; 3], move |[a, b, c, _]| {
                let product = |at| of_a.integer(a as u64 >> at) * of_b.integer(b as u64 >> at);
                c + [0, 8, 16, 24].into_iter().map(product).sum::<i128>()
            })
        }
        _ => return None,
    })
}

fn multiply(opcode: &mut Opcode, ty: Type) -> Option<Scalar> {
    let sized = |bits| if ty.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) };
    let (factor, high_part) = if opcode.name.ends_with("24") { (sized(24), 16) } else { (ty, ty.bits()) };
    let (output, shift) = match opcode.take_any(&["lo", "hi", "wide"])? {
        "lo" => (ty, 0),
        "hi" => (ty, high_part),
        _ if ty.bits() < 64 => (sized(2 * ty.bits()), 0),
        _ => return None,
    };
    let inputs = &[factor, factor, output][..if opcode.name.starts_with("mad") { 3 } else { 2 }];
    Some(define(output, inputs, move |[a, b, c, _]| (a.wrapping_mul(b) >> shift).wrapping_add(c)))
}
