//! Infers the rules of x86-64 code.

mod frame;
mod paths;
mod patterns;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use self::paths::Finding;
use crate::unwind::{Rule, Spans};
use crate::x86::FRAME_SETUP;
use crate::x86::decode::{self, Effect, Flow, Instruction, RBP, RSP};

/// In a gap this long whose functions keep frame pointers, such as all of Chromium, those are not decoded.
const LONG_GAP_BYTES: usize = 16 << 10;
/// Such a gap has at least one function with a frame pointer in this many bytes.
const BYTES_PER_FRAMED_FUNCTION: usize = 2 << 10;
const FUNCTION_ALIGNMENT: u64 = 16;
const SET_FRAME_POINTER: Effect = Effect::Move { to: RBP, from: RSP, offset: 0 };
static FRAME_SETUPS: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(&FRAME_SETUP));

/// Code that no table describes.
pub struct Gap<'a> {
    pub code: &'a [u8],
    pub address: u64,
}

impl Gap<'_> {
    pub fn describe(&self, entry: u64, plt: Option<&Range<u64>>, spans: &mut Spans) {
        let framed = FRAME_SETUPS.find_iter(self.code).count();
        let skips_framed =
            self.code.len() > LONG_GAP_BYTES && framed * BYTES_PER_FRAMED_FUNCTION >= self.code.len();
        let (mut instructions, mut recognised, mut at) = (Vec::new(), Spans::new(), 0);
        while at < self.code.len() {
            let is_entry = self.address + at as u64 == entry;
            at = (self.signal_return(at, &mut recognised))
                .or_else(|| self.lazy_plt(at, plt?, &mut recognised))
                .or_else(|| is_entry.then(|| self.entry_point(at, &mut recognised))?)
                .or_else(|| skips_framed.then(|| self.framed_function(at, &mut recognised))?)
                .unwrap_or_else(|| {
                    let instruction = Instruction::decode(self.code, at);
                    instructions.push(instruction);
                    instruction.end() as usize
                });
        }
        let keeps_frame_pointers = skips_framed || keeps_frame_pointers(&instructions);
        self.add_findings(&instructions, keeps_frame_pointers, spans);
        // These come last, since the later of two spans with one start holds.
        spans.append(&mut recognised);
    }

    fn add_findings(&self, instructions: &[Instruction], keeps_frame_pointers: bool, spans: &mut Spans) {
        let fallback = if keeps_frame_pointers { Rule::GuessFramePointer } else { Rule::Unknown };
        let first = spans.len();
        for (instruction, finding) in
            instructions.iter().zip(paths::follow(instructions, self.address, keeps_frame_pointers))
        {
            let rule = match finding {
                Some(Finding::Frame(frame)) => frame.rule(),
                Some(Finding::Root) => Rule::Root,
                None if instruction.is_padding() => continue,
                None => fallback,
            };
            let addresses = self.addresses(instruction.at as usize..instruction.end() as usize);
            match spans[first..].last_mut() {
                Some((span, last)) if span.end == addresses.start && *last == rule => {
                    span.end = addresses.end
                }
                _ => spans.push((addresses, rule)),
            }
        }
    }

    fn addresses(&self, offsets: Range<usize>) -> Range<u64> {
        self.address + offsets.start as u64..self.address + offsets.end as u64
    }
}

/// Whether the first instructions of this code grow the stack.
pub fn builds_frame(code: &[u8]) -> bool {
    let next = |last: &Instruction| {
        let at = last.end() as usize;
        (at < code.len() && !last.may_end_run()).then(|| Instruction::decode(code, at))
    };
    std::iter::successors(Some(Instruction::decode(code, 0)), next)
        .any(|instruction| instruction.grows_stack())
}

/// The offsets of the returns and tail calls that follow a pop of `rbp`.
pub fn exits_after_frame_pointer(code: &[u8]) -> impl Iterator<Item = u32> {
    let decode = |at: u32| ((at as usize) < code.len()).then(|| Instruction::decode(code, at as usize));
    let instructions = std::iter::successors(decode(0), move |last| decode(last.end()));
    let pops = instructions
        .filter(|instruction| matches!(instruction.effect, Effect::Pop(Some(RBP)) | Effect::Leave));
    let next = pops.filter_map(move |pop| decode(pop.end()));
    next.filter(|next| {
        matches!(next.flow, Flow::Return | Flow::Jump(_) | Flow::JumpThroughSlot | Flow::IndirectJump)
    })
    .map(|exit| exit.at)
}

/// Whether `rbp` is more often made a frame pointer than given any other use.
fn keeps_frame_pointers(instructions: &[Instruction]) -> bool {
    let vote = |pair: &[Instruction]| match (pair[0].effect, pair[1].effect) {
        (Effect::Push(Some(RBP)), SET_FRAME_POINTER) => 1,
        (_, SET_FRAME_POINTER) => 0,
        (_, Effect::Move { to: RBP, .. } | Effect::Load { to: RBP, .. } | Effect::Clear(RBP)) => -1,
        (_, Effect::Write(registers)) if registers & 1 << RBP != 0 => -1,
        _ => 0,
    };
    instructions.windows(2).map(vote).sum::<i32>() > 0
}
