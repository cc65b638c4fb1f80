//! Unwind rules from Go's frame sizes. Unlike frame pointers alone, they also hold in leaves and prologues.

use std::ops::Range;

use super::{Function, GoReader, GoTable, field, rows_arm64};
use crate::error::{Error, Result};
use crate::machine::IS_ARM64;
use crate::unwind::{Rule, Saved, Spans};

const IS_TOP_FRAME: u8 = 1;
const WRITES_STACK_POINTER: u8 = 2;
/// `mov %rsp, %rbp`
const SET_FRAME_POINTER_BYTES: u64 = 3;
const MAX_STEPS_PER_RANGE: usize = 1 << 20;

impl GoTable {
    pub fn describe(&self, range: Range<u64>, spans: &mut Spans) -> Result<()> {
        let mut reader = GoReader::new(self);
        let mut steps = 0;
        for position in reader.position_of(range.start)?.. {
            let Some(function) =
                reader.function(position)?.filter(|function| function.code.start <= range.end)
            else {
                break;
            };
            let mut sizes = Vec::new();
            let table = reader.field(&function, field::FRAME_SIZES)?;
            reader.walk(&function, table, |code, size| {
                sizes.push((code, size));
                true
            })?;
            steps += sizes.len() + 16;
            if steps > MAX_STEPS_PER_RANGE {
                return Err(Error::TooLarge("Go line table"));
            }
            // The padding after a function takes its last rule, so that it does not count as undescribed
            // code.
            if let Some((last, _)) = sizes.last_mut() {
                last.end = function.code.end;
                describe_function(&mut reader, &function, sizes, spans)?;
            }
        }
        Ok(())
    }
}

fn describe_function(
    reader: &mut GoReader<'_>,
    function: &Function,
    sizes: Vec<(Range<u64>, i32)>,
    spans: &mut Spans,
) -> Result<()> {
    let [id, flags, ..] = reader.field(function, reader.table.layout.flags_offset())?.to_le_bytes();
    let name = if flags == 0 && id == 0 { &[] } else { reader.name(function)? };
    let switches_stacks = flags & WRITES_STACK_POINTER != 0;
    let code = function.code.clone();

    if name.starts_with(b"runtime.sigreturn") {
        spans.push((code.start.saturating_sub(1)..code.end, Rule::Signal));
    } else if name == b"runtime.mcall" || (flags & IS_TOP_FRAME != 0 && name != b"runtime.sigtramp") {
        // The scheduler runs from `mcall`, on behalf of no goroutine.
        spans.push((code, Rule::Root));
    } else if switches_stacks && (name == b"runtime.morestack" || sizes.iter().all(|&(_, size)| size == 0)) {
        spans.push((code, Rule::StackSwitch));
    } else if IS_ARM64 {
        rows_arm64::describe_frames(name, switches_stacks, sizes, spans);
    } else {
        for (span, size) in sizes {
            let saved = if size > 0 { Saved::AtCfa(-16) } else { Saved::Unchanged };
            spans.push((span.clone(), Rule::sized(size.saturating_add(8), saved)));
            // Only the frame pointer leads back from the system stack.
            if switches_stacks && size > 0 {
                let framed_from = span.start.max(code.start.saturating_add(1 + SET_FRAME_POINTER_BYTES));
                spans.extend(
                    Some((framed_from..span.end, Rule::framed())).filter(|(span, _)| !span.is_empty()),
                );
            }
        }
    }
    Ok(())
}
