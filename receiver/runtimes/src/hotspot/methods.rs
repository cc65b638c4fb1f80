//! The names, files and lines of Java methods.

use stacktap_model::clean_text;

use super::layout::Layout;
use crate::common::memory::{MAX_TEXT_BYTES, Memory};
use crate::{Lines, ScriptCode};

const HAS_LINES: u32 = 1;
const LONG_STEP: u8 = 0xff;
/// Enough for most methods, and what the kernel side sends.
const FIRST_LINE_BYTES: u64 = 2048;
const MAX_LINE_BYTES: u64 = 256 << 10;

/// HotSpot's compressed numbers: bytes of 192 and above go on, and each is worth 64 times the one before.
pub struct Numbers<'a> {
    pub bytes: &'a [u8],
    pub excluded: u8,
}

impl Numbers<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for shift in [0, 6, 12, 18, 24] {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excluded)?) << shift);
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|folded| (folded >> 1) as i32 ^ -((folded & 1) as i32))
    }
}

/// `None` if the table does not end within the bytes.
fn decode_lines(mut numbers: Numbers<'_>, code_bytes: u32) -> Option<Lines> {
    let (mut starts, mut position, mut line) = (Vec::new(), 0u32, 0i32);
    loop {
        let (distance, difference) = match numbers.byte()? {
            0 => break,
            LONG_STEP => (numbers.signed()?, numbers.signed()?),
            step => (i32::from(step >> 3), i32::from(step & 7)),
        };
        (position, line) = (position.wrapping_add_signed(distance), line.wrapping_add(difference));
        starts.push((position, line));
    }
    starts.sort_by_key(|&(start, _)| start);
    starts.dedup_by_key(|&mut (start, _)| start);
    // The writer leaves out a step of nothing, so the first line may only be implied.
    let ends = starts.iter().skip(1).map(|&(start, _)| start).chain([code_bytes]);
    Some(Lines::new(starts.iter().zip(ends).map(|(&(start, line), end)| (start..end, line.into())), 0))
}

/// As Java prints it, but without the address that makes a hidden class unique.
fn class_name(internal: &str) -> String {
    let suffix = internal.rfind("+0x").or(internal.rfind("/0x"));
    internal[..suffix.unwrap_or(internal.len())].replace('/', ".")
}

/// The JVM writes a character beyond U+FFFF as two of three bytes each.
fn from_modified_utf8(mut bytes: Vec<u8>) -> String {
    let mut at = 0;
    while let Some(&[first, b, c, second, e, f]) = bytes.get(at..at + 6) {
        if (first, b >> 4, second, e >> 4) == (0xed, 0xa, 0xed, 0xb) {
            let bits = |high: u8, low: u8| u32::from(high & 0xf) << 6 | u32::from(low & 0x3f);
            let character = char::from_u32(0x10000 + (bits(b, c) << 10 | bits(e, f))).unwrap_or('?');
            bytes.splice(at..at + 6, character.to_string().into_bytes());
        }
        at += 1;
    }
    clean_text(&bytes)
}

pub fn read(memory: &impl Memory, layout: &Layout, method: u64) -> Option<ScriptCode> {
    let offsets = &layout.offsets;
    let word = |base: u64, offset: u16| memory.word(base, offset.into());
    let symbol = |base: u64, offset: u32| {
        let symbol = memory.word(base, offset)?;
        let length = u64::from(memory.short(symbol, offsets.symbol_length.into())?).min(MAX_TEXT_BYTES);
        memory.bytes(symbol.checked_add(offsets.symbol_text.into())?, length).map(from_modified_utf8)
    };

    let constant = word(method, offsets.method_constant)?;
    let field = |offset: u16| memory.short(constant, offset.into());
    let pool = word(constant, offsets.constant_pool)?;
    let holder = word(pool, offsets.pool_holder)?;
    let from_pool = |index: u16| symbol(pool, u32::from(offsets.pool_bytes) + 8 * u32::from(index));
    let (class, name) =
        (symbol(holder, offsets.class_name.into())?, from_pool(field(offsets.constant_name)?)?);
    let file =
        match memory.short(if offsets.pool_file == 0 { holder } else { pool }, offsets.class_file.into())? {
            0 => String::new(),
            index => from_pool(index)?,
        };

    let code_bytes = field(offsets.constant_code_bytes)?;
    let start = u64::from(offsets.constant_bytes) + u64::from(code_bytes);
    let rest = (u64::from(memory.half(constant, offsets.constant_words.into())?) * 8).checked_sub(start)?;
    let lines_within = |limit: u64| {
        let bytes = memory.bytes(constant.checked_add(start)?, rest.min(limit))?;
        decode_lines(Numbers { bytes: &bytes, excluded: layout.excluded_bytes }, code_bytes.into())
    };
    let lines = match u32::from(field(layout.constant_flags)?) & HAS_LINES {
        0 => Lines::default(),
        _ => lines_within(FIRST_LINE_BYTES).or_else(|| lines_within(MAX_LINE_BYTES))?,
    };
    Some(ScriptCode {
        name: format!("{}.{name}", class_name(&class)).into(),
        file: file.into(),
        lines,
        compiled: None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(mut value: u32, excluded: u8, out: &mut Vec<u8>) {
        let low = 192 - u32::from(excluded);
        for _ in 0..4 {
            if value < low {
                break;
            }
            out.push((192 + (value - low) % 64) as u8);
            value = (value - low) >> 6;
        }
        out.push(value as u8 + excluded);
    }

    #[test]
    fn names_are_those_that_java_prints() {
        assert_eq!(class_name("com/shop/Orders$$Lambda+0x000076d3c4001a18"), "com.shop.Orders$$Lambda");
        assert_eq!(from_modified_utf8(b"a\xed\xa1\x82\xed\xbe\xb7".into()), "a𠮷");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn numbers_survive(value: u32, shift in 0..32, excluded in 0..2u8) {
            let mut bytes = Vec::new();
            encode(value >> shift, excluded, &mut bytes);
            let mut numbers = Numbers { bytes: &bytes, excluded };
            prop_assert_eq!((numbers.unsigned(), numbers.bytes.len()), (Some(value >> shift), 0));
        }

        #[test]
        fn each_instruction_has_the_line_that_starts_before_it(steps in prop::collection::vec((1..300i32, -50..300i32), 1..30)) {
            let (mut bytes, mut expected, mut place) = (Vec::new(), Vec::new(), (0, 0));
            for (distance, difference) in [(0, 2000)].into_iter().chain(steps) {
                if distance < 31 && (0..8).contains(&difference) {
                    bytes.push((distance << 3 | difference) as u8);
                } else {
                    bytes.push(LONG_STEP);
                    for value in [distance, difference] {
                        encode((value << 1 ^ value >> 31) as u32, 1, &mut bytes);
                    }
                }
                place = (place.0 + distance, place.1 + difference);
                expected.push(place);
            }
            prop_assert_eq!(decode_lines(Numbers { bytes: &bytes, excluded: 1 }, 10_000), None);
            bytes.push(0);
            let lines = decode_lines(Numbers { bytes: &bytes, excluded: 1 }, 10_000).unwrap();
            prop_assert!(expected.iter().all(|&(position, line)| lines.at(position as u32) == line as u32));
        }
    }
}
