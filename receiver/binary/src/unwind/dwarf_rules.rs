//! Reduces DWARF's call frame programs to the few rule shapes that real code uses.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EndianSlice, FrameDescriptionEntry, LittleEndian, Operation, Register,
    RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow,
};
use smallvec::SmallVec;

use super::Spans;
use super::rule::{BASE, Cfa, FRAME_POINTER, FrameRule, GENERAL_REGISTERS, Rule, STACK_POINTER, Saved};
use crate::error::Result;
use crate::machine::IS_ARM64;

/// A real one only makes a system call. OCaml gives the same flag to its functions that switch stacks, so that
/// debuggers allow the jump.
const MAX_SIGNAL_TRAMPOLINE_BYTES: u64 = 32;

pub(super) type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Operations<'a> = SmallVec<[Operation<Slice<'a>>; 10]>;
pub(super) type Context = UnwindContext<usize, Storage>;

/// Smaller storage for gimli, which copies whole rows for each entry. Its default rows have room for 192
/// registers.
pub(super) struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 64];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// Adds the entry's rules, as far as they touch `range`.
pub(super) fn describe_entry<'a, S: UnwindSection<Slice<'a>>>(
    entry: &FrameDescriptionEntry<Slice<'a>>,
    section: &S,
    bases: &BaseAddresses,
    context: &mut Context,
    range: &Range<u64>,
    spans: &mut Spans,
) -> Result<()> {
    if entry.is_signal_trampoline() && entry.len() <= MAX_SIGNAL_TRAMPOLINE_BYTES {
        spans.push((entry.initial_address()..entry.end_address(), Rule::Signal));
        return Ok(());
    }
    let operations = |expression: &UnwindExpression<usize>| -> Option<Operations<'a>> {
        let mut stream = expression.get(section).ok()?.operations(entry.cie().encoding());
        std::iter::from_fn(|| stream.next().transpose()).take(10).collect::<Result<_, _>>().ok()
    };
    let (mut table, first) = (entry.rows(section, bases, context)?, spans.len());
    loop {
        let row = match table.next_row() {
            Ok(Some(row)) if row.start_address() < range.end => row,
            // OCaml's runtime adjusts a CFA that is an expression. The rest of that function is left to inference.
            Ok(_) | Err(gimli::Error::CfiInstructionInInvalidContext) => break,
            Err(error) => return Err(error.into()),
        };
        let span = row.start_address()..row.end_address().min(entry.end_address());
        if !span.is_empty() && span.end > range.start {
            let rule = rule(row, entry.cie().return_address_register(), &operations);
            spans.push((span, rule.unwrap_or(Rule::Unsupported)));
        }
    }
    if IS_ARM64 {
        count_what_the_plt_pushed(&mut spans[first..]);
    }
    Ok(())
}

/// On arm64, glibc's trampoline for lazy binding does not count the two words that the PLT has pushed in its
/// CFA. It is recognised by a return address that lies above its frame.
fn count_what_the_plt_pushed(rows: &mut [(Range<u64>, Rule)]) {
    const PUSHED: i16 = 16;
    let is_above = |(_, rule): &(_, Rule)| {
        matches!(
            rule,
            Rule::Frame(FrameRule {
                cfa: Cfa::Offset { register: STACK_POINTER, .. },
                return_address: Saved::AtCfa(8),
                ..
            })
        )
    };
    if !rows.iter().any(is_above) {
        return;
    }
    for (_, rule) in rows {
        if let Rule::Frame(FrameRule { cfa: Cfa::Offset { offset, .. }, return_address, .. }) = rule {
            *offset = offset.saturating_add(PUSHED.into());
            *return_address = Saved::AtCfa(8 - PUSHED);
        }
    }
}

fn rule<'a>(
    row: &UnwindTableRow<usize, Storage>,
    return_address: Register,
    operations: &impl Fn(&UnwindExpression<usize>) -> Option<Operations<'a>>,
) -> Option<Rule> {
    if row.register(return_address) == Some(RegisterRule::Undefined) {
        return Some(Rule::Root);
    }
    // `longjmp` and similar functions declare that the caller's stack pointer is not the CFA.
    if !matches!(row.register(Register(STACK_POINTER.into())), None | Some(RegisterRule::ValOffset(0))) {
        return None;
    }
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Offset { register: general(*register)?, offset: (*offset).try_into().ok()? }
        }
        CfaRule::Expression(expression) => computed_cfa(&operations(expression)?)?,
    };
    let return_address = match saved(row.register(return_address), cfa, operations)? {
        // The return address is still in a link register. On x86-64 its number is not that of a general
        // register, so this fails there.
        Saved::Unchanged => Saved::InRegister(general(return_address)?),
        place => place,
    };
    let callee_saved =
        |number: u8| saved(row.register(Register(number.into())), cfa, operations).unwrap_or(Saved::Lost);
    Some(Rule::Frame(FrameRule {
        cfa,
        return_address,
        frame_pointer: callee_saved(FRAME_POINTER),
        base: callee_saved(BASE),
    }))
}

fn general(register: Register) -> Option<u8> {
    u8::try_from(register.0).ok().filter(|&number| number < GENERAL_REGISTERS)
}

fn saved<'a>(
    rule: Option<RegisterRule<usize>>,
    cfa: Cfa,
    operations: &impl Fn(&UnwindExpression<usize>) -> Option<Operations<'a>>,
) -> Option<Saved> {
    match rule {
        None | Some(RegisterRule::SameValue) => Some(Saved::Unchanged),
        Some(RegisterRule::Offset(offset)) => Saved::at(cfa, offset),
        Some(RegisterRule::Register(register)) => general(register).map(Saved::InRegister),
        // gcc writes this in functions that realign the stack.
        Some(RegisterRule::Expression(expression)) => match operations(&expression)?[..] {
            [Operation::RegisterOffset { register, offset, .. }]
                if general(register) == Some(FRAME_POINTER) =>
            {
                offset.try_into().ok().map(Saved::AtFramePointer)
            }
            _ => None,
        },
        Some(_) => None,
    }
}

fn computed_cfa(operations: &[Operation<Slice<'_>>]) -> Option<Cfa> {
    use Operation::{And, Deref, Ge, Mul, Plus, PlusConstant, RegisterOffset, Shl, UnsignedConstant};

    let (RegisterOffset { register, offset, .. }, rest) = operations.split_first()? else { return None };
    let (register, offset) = (general(*register)?, (*offset).try_into().ok()?);
    match *rest {
        [] => Some(Cfa::Offset { register, offset }),
        [Deref { size: 8, .. }] => Some(Cfa::Deref { register, offset, addend: 0 }),
        [Deref { size: 8, .. }, PlusConstant { value }] => {
            Some(Cfa::Deref { register, offset, addend: value.try_into().ok()? })
        }
        [Deref { size: 8, .. }, PlusConstant { value: 0 }, Deref { size: 8, .. }, PlusConstant { value }] => {
            Some(Cfa::DerefTwice { register, offset, addend: value.try_into().ok()? })
        }
        [
            RegisterOffset { register: index, offset: 0, .. },
            UnsignedConstant { value: 8 },
            Mul,
            Plus,
            Deref { size: 8, .. },
            PlusConstant { value },
        ] if register == STACK_POINTER => {
            Some(Cfa::DerefIndexed { index: general(index)?, offset, addend: value.try_into().ok()? })
        }
        [
            RegisterOffset { register: gimli::X86_64::RA, offset: 0, .. },
            UnsignedConstant { value: 15 },
            And,
            UnsignedConstant { value: pushed_at },
            Ge,
            UnsignedConstant { value: 3 },
            Shl,
            Plus,
        ] => Some(Cfa::Plt { register, offset, pushed_at: pushed_at.try_into().ok()? }),
        _ => None,
    }
}
