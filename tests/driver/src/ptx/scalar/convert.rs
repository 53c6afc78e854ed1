//! The forms of `cvt`.

use super::floating::Finish;
use super::plain::Scalar;
use crate::ptx::float::{Format, Unrounded};
use crate::ptx::opcode::{Opcode, Type};

pub fn decode(opcode: &mut Opcode, to: Type) -> Option<Scalar> {
    let from = opcode.take_type()?;
    let to_whole = opcode.take_rounding("i");
    Some(match (to, from) {
        (Type::Predicate, _) | (_, Type::Predicate | Type::Pair(_)) => return None,
        (Type::Pair(narrow), Type::Float(wide)) => {
            let finish = Finish::take(opcode);
            let half = move |bits| finish.encode(narrow, wide.decode(bits).into());
            Scalar::new(to, &[from; 2], move |[high, low, ..]| half(high) << 16 | half(low))
        }
        (Type::Pair(_), _) => return None,
        (Type::Float(target), Type::Float(source)) => {
            let finish = Finish::take(opcode);
            let (reading, writing) = (only_f32_flushes(finish, source), only_f32_flushes(finish, target));
            Scalar::new(to, &[from], move |[bits, ..]| {
                let value = reading.decode(source, bits);
                writing.encode(target, to_whole.map_or(value, |rounding| rounding.to_whole(value)).into())
            })
        }
        (Type::Float(target), _) => {
            let finish = Finish::take(opcode);
            Scalar::new(to, &[from], move |[bits, ..]| {
                finish.encode(target, Unrounded::integer(from.integer(bits)))
            })
        }
        (_, Type::Float(source)) => {
            let (finish, rounding) = (Finish::take(opcode), to_whole?);
            // NaN becomes zero, unless either type has 64 bits.
            let of_nan = if to.bits() == 64 || source == Format::F64 { 1 << (to.bits() - 1) } else { 0 };
            Scalar::new(to, &[from], move |[bits, ..]| match finish.decode(source, bits) {
                value if value.is_nan() => of_nan,
                value => to.saturate(rounding.to_whole(value) as i128) as u64,
            })
        }
        _ if opcode.take("sat") => {
            Scalar::new(to, &[from], move |[bits, ..]| to.saturate(from.integer(bits)) as u64)
        }
        _ => Scalar::new(to, &[from], move |[bits, ..]| from.integer(bits) as u64),
    })
}

fn only_f32_flushes(mut finish: Finish, format: Format) -> Finish {
    finish.flushes &= format == Format::F32;
    finish
}
