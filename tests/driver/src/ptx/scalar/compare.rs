//! `setp`, `set` and `slct`.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::floating::Finish;
use super::plain::Scalar;
use crate::ptx::float::Rounding;
use crate::ptx::opcode::{Opcode, Type};

pub fn decode(opcode: &mut Opcode, first: Type) -> Option<Scalar> {
    let (output, input) =
        if opcode.name == "setp" { (Type::Predicate, first) } else { (first, opcode.take_type()?) };
    if matches!(input, Type::Pair(_)) {
        return None;
    }
    let finish = Finish::take(opcode);
    let order = move |a, b| match input {
        Type::Float(format) => finish.decode(format, a).partial_cmp(&finish.decode(format, b)),
        _ => Some(input.integer(a).cmp(&input.integer(b))),
    };
    if opcode.name == "slct" {
        let select =
            move |[a, b, c, _]: [u64; 4]| if order(c, 0).is_some_and(Ordering::is_ge) { a } else { b };
        return Some(Scalar::new(output, &[output, output, input], select));
    }

    let (orders, if_unordered) = opcode.take_with(comparison)?;
    let logic = opcode.take_any(&["and", "or", "xor"]);
    let truth = match output {
        Type::Float(format) => format.encode(1.0, Rounding::Nearest),
        _ => u64::MAX,
    };
    let inputs = &[input, input, Type::Predicate][..2 + usize::from(logic.is_some())];
    Some(Scalar::new(output, inputs, move |[a, b, c, _]| {
        let (holds, other) = (order(a, b).map_or(if_unordered, |order| orders.contains(&order)), c & 1 == 1);
        let result = match logic {
            None => holds,
            Some("and") => holds & other,
            Some("or") => holds | other,
            Some(_) => holds ^ other,
        };
        if result { truth } else { 0 }
    }))
}

/// The orders for which a comparison holds, and whether it holds when an operand is NaN.
fn comparison(name: &str) -> Option<(&'static [Ordering], bool)> {
    let orders: &[Ordering] = match name.strip_suffix('u').unwrap_or(name) {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" | "lo" => &[Less],
        "le" | "ls" => &[Less, Equal],
        "gt" | "hi" => &[Greater],
        "ge" | "hs" => &[Greater, Equal],
        "num" => &[Less, Equal, Greater],
        "nan" => &[],
        _ => return None,
    };
    Some((orders, name.ends_with('u') || name == "nan"))
}
