//! Arithmetic on floats.

use super::plain::Scalar;
use crate::ptx::float::{Format, Rounding, Unrounded};
use crate::ptx::opcode::{Opcode, Type};

type Arithmetic = fn([f64; 3], Rounding) -> Unrounded;

/// The modifiers that say how a result becomes bits.
#[derive(Clone, Copy)]
pub struct Finish {
    pub rounding: Rounding,
    pub flushes: bool,
    saturates: bool,
    rectifies: bool,
}

impl Finish {
    pub fn take(opcode: &mut Opcode) -> Self {
        Self {
            rounding: opcode.take_rounding("").unwrap_or(Rounding::Nearest),
            flushes: opcode.take("ftz"),
            saturates: opcode.take("sat"),
            rectifies: opcode.take("relu"),
        }
    }

    pub fn decode(self, format: Format, bits: u64) -> f64 {
        format.decode(if self.flushes { format.flush(bits) } else { bits })
    }

    pub fn encode(self, format: Format, mut result: Unrounded) -> u64 {
        if self.saturates && result.nearest.is_nan()
            || (self.saturates || self.rectifies) && result.nearest <= 0.0
        {
            result = 0.0.into();
        }
        let mut bits = format.encode(result, self.rounding);
        if self.saturates {
            bits = bits.min(format.encode(1.0, self.rounding));
        }
        if self.flushes { format.flush(bits) } else { bits }
    }
}

pub fn decode(opcode: &mut Opcode, format: Format) -> Option<Scalar> {
    let (ty, finish) = (Type::Float(format), Finish::take(opcode));
    let is_approximate = opcode.take_any(&["approx", "full"]) == Some("approx");
    let keeps_nan = opcode.take("NaN");
    let (inputs, function): (usize, Arithmetic) = match opcode.name {
        "add" => (2, |[a, b, _], rounding| Unrounded::sum(a, b, rounding)),
        "sub" => (2, |[a, b, _], rounding| Unrounded::sum(a, -b, rounding)),
        "mul" => (2, |[a, b, _], _| Unrounded::product(a, b)),
        // The product of two narrower floats is exact in `f64`.
        "fma" | "mad" if format != Format::F64 => {
            (3, |[a, b, c], rounding| Unrounded::sum(a * b, c, rounding))
        }
        "fma" | "mad" if finish.rounding == Rounding::Nearest => (3, |[a, b, c], _| a.mul_add(b, c).into()),
        // The approximation multiplies by a reciprocal, which is zero for a divisor above 2^126.
        "div" if is_approximate => {
            (2, |[a, b, _], _| (if b.abs() > 2f64.powi(126) { a * 0f64.copysign(b) } else { a / b }).into())
        }
        "div" => (2, |[a, b, _], _| Unrounded::quotient(a, b)),
        "rcp" => (1, |[a, ..], _| Unrounded::quotient(1.0, a)),
        "sqrt" => (1, |[a, ..], _| Unrounded::square_root(a)),
        "rsqrt" => (1, |[a, ..], _| a.sqrt().recip().into()),
        "ex2" => (1, |[a, ..], _| a.exp2().into()),
        "lg2" => (1, |[a, ..], _| a.log2().into()),
        "sin" => (1, |[a, ..], _| a.sin().into()),
        "cos" => (1, |[a, ..], _| a.cos().into()),
        "tanh" => (1, |[a, ..], _| a.tanh().into()),
        "abs" => (1, |[a, ..], _| a.abs().into()),
        "neg" => (1, |[a, ..], _| (-a).into()),
        "copysign" => (2, |[sign, magnitude, _], _| magnitude.copysign(sign).into()),
        "min" if keeps_nan => (2, |[a, b, _], _| unless_nan(a, b, minimum(a, b))),
        "max" if keeps_nan => (2, |[a, b, _], _| unless_nan(a, b, -minimum(-a, -b))),
        "min" => (2, |[a, b, _], _| minimum(a, b).into()),
        "max" => (2, |[a, b, _], _| (-minimum(-a, -b)).into()),
        "testp" => return classify(opcode, format),
        _ => return None,
    };
    Some(Scalar::new(ty, &vec![ty; inputs], move |[a, b, c, _]| {
        finish.encode(format, function([a, b, c].map(|bits| finish.decode(format, bits)), finish.rounding))
    }))
}

/// Unlike `f64::min`, it is sure to put a negative zero below a positive one.
fn minimum(a: f64, b: f64) -> f64 {
    if b.is_nan() || a < b || a == b && a.is_sign_negative() { a } else { b }
}

fn unless_nan(a: f64, b: f64, result: f64) -> Unrounded {
    (if a.is_nan() || b.is_nan() { f64::NAN } else { result }).into()
}

fn classify(opcode: &mut Opcode, format: Format) -> Option<Scalar> {
    let class = opcode.take_any(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])?;
    Some(Scalar::new(Type::Predicate, &[Type::Float(format)], move |[bits, ..]| {
        let value = format.decode(bits);
        u64::from(match class {
            "finite" => value.is_finite(),
            "infinite" => value.is_infinite(),
            "number" => !value.is_nan(),
            "notanumber" => value.is_nan(),
            "normal" => value.is_finite() && !format.is_subnormal(bits),
            _ => format.is_subnormal(bits),
        })
    }))
}
