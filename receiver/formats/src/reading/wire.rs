//! The fields of a protobuf message, one at a time. To decode a whole file at once would let two bytes
//! of it claim a hundred of memory before anything could be checked.

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::Decoded;

/// No real stack or resource comes near this.
const MAX_ENTRY_BYTES: usize = 1 << 20;

pub struct Field<'a> {
    pub number: u32,
    /// The number, if the field holds a varint.
    pub value: u64,
    /// The content, if it holds anything else.
    pub bytes: &'a [u8],
    /// The whole field, with its key and its length.
    pub whole: &'a [u8],
}

impl Field<'_> {
    pub fn message<M: Message + Default>(&self) -> Decoded<M> {
        message(self.bytes)
    }

    /// For a message of numbers, which grows little when decoded. One sample may hold hours of timestamps.
    pub fn large_message<M: Message + Default>(&self) -> Decoded<M> {
        within(64 * MAX_ENTRY_BYTES, self.bytes)
    }
}

pub fn message<M: Message + Default>(bytes: &[u8]) -> Decoded<M> {
    within(MAX_ENTRY_BYTES, bytes)
}

fn within<M: Message + Default>(limit: usize, bytes: &[u8]) -> Decoded<M> {
    if bytes.len() > limit {
        return Err(format!("one entry is larger than {} MiB", limit >> 20).into());
    }
    Ok(M::decode(bytes)?)
}

/// Ends after the first error.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Decoded<Field<'_>>> {
    std::iter::from_fn(move || {
        (!message.is_empty()).then(|| next(&mut message).inspect_err(|_| message = &[]))
    })
}

/// Calls `visit` for each field of one number.
pub fn each<'a>(message: &'a [u8], number: u32, mut visit: impl FnMut(Field<'a>) -> Decoded) -> Decoded {
    fields(message).try_for_each(|field| {
        field.and_then(|field| if field.number == number { visit(field) } else { Ok(()) })
    })
}

fn next<'a>(rest: &mut &'a [u8]) -> Decoded<Field<'a>> {
    let start = *rest;
    let (number, wire_type) = decode_key(rest)?;
    let (value, length) = match wire_type {
        WireType::Varint => (decode_varint(rest)?, 0),
        WireType::SixtyFourBit => (0, 8),
        WireType::ThirtyTwoBit => (0, 4),
        WireType::LengthDelimited => (0, decode_varint(rest)?),
        WireType::StartGroup | WireType::EndGroup => return Err("it is not protobuf".into()),
    };
    let bytes = rest.split_off(..usize::try_from(length)?).ok_or("it ends in the middle of a field")?;
    Ok(Field { number, value, bytes, whole: &start[..start.len() - rest.len()] })
}
