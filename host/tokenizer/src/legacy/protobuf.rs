//! The fields of a protobuf message, read in place. Nothing is allocated, whatever lengths the message claims.

const CUT_SHORT: &str = "a field runs past the end of its message";

#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    /// An integer, a boolean or an enum.
    Varint(u64),
    /// A string, bytes or a message.
    Bytes(&'a [u8]),
    Float(f32),
    /// SentencePiece has no field of 64 fixed bits, but an extension might.
    Fixed64,
}

/// Removes the first field from `message`, and returns it with its number. `None` at the end of the message.
pub(super) fn next_field<'a>(message: &mut &'a [u8]) -> Result<Option<(u64, Field<'a>)>, &'static str> {
    if message.is_empty() {
        return Ok(None);
    }
    let key = varint(message)?;
    let field = match key & 7 {
        0 => Field::Varint(varint(message)?),
        1 => take(message, 8).map(|_| Field::Fixed64)?,
        2 => {
            let len = varint(message)?;
            Field::Bytes(take(message, len)?)
        }
        5 => Field::Float(f32::from_le_bytes(*take(message, 4)?.first_chunk().ok_or(CUT_SHORT)?)),
        _ => return Err("a field has an unknown wire type"),
    };
    Ok(Some((key >> 3, field)))
}

fn take<'a>(message: &mut &'a [u8], len: u64) -> Result<&'a [u8], &'static str> {
    usize::try_from(len).ok().and_then(|len| message.split_off(..len)).ok_or(CUT_SHORT)
}

fn varint(message: &mut &[u8]) -> Result<u64, &'static str> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let &byte = message.split_off_first().ok_or(CUT_SHORT)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err("a number has more than 64 bits")
}
