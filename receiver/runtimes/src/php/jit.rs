//! Tells the kernel side how to get from the code of opcache's JIT back into the eval loop.

use std::ops::Range;

use stacktap_binary::unwind::{Cfa, Rule};
use stacktap_binary::{Executable, IS_ARM64, Symbol};
use stacktap_ebpf::abi::{
    PHP_JIT_FRAME_SHIFT, PHP_JIT_FRAME_UNIT, PHP_JIT_REACH_SHIFT, PHP_JIT_REACH_UNIT, REG_STACK, WALKER_PHP,
};

use crate::Unwinder;

/// The loop's prologue and its way out lie well within this.
const SEARCHED_BYTES: u64 = 1024;

/// A place in the eval loop at which its frame is whole, as it is when it jumps to the JIT's code.
pub(super) struct Resumption {
    /// Like `code`, in the file's own numbering.
    address: u64,
    /// The size of the frame. 0 if the frame pointer leads to it.
    frame_units: u8,
    code: Range<u64>,
}

impl Resumption {
    pub fn find(executable: &Executable, eval: Symbol) -> Option<Self> {
        let end = eval.address.checked_add(eval.size.min(SEARCHED_BYTES))?;
        let rows = executable.rows(eval.address..end).ok()?;
        let ends = rows.iter().skip(1).map(|row| row.address).chain([end]);
        let (row, _) = rows.iter().zip(ends).max_by_key(|(row, end)| end.saturating_sub(row.address))?;
        let Rule::Frame(rule) = row.rule else { return None };
        let frame_units = match rule.cfa {
            Cfa::Offset { register, offset } if u32::from(register) == REG_STACK && !IS_ARM64 => {
                u8::try_from(offset / PHP_JIT_FRAME_UNIT as i32).ok()?
            }
            _ => 0,
        };
        Some(Self { address: row.address, frame_units, code: executable.code() })
    }

    pub fn unwinder(&self, bias: u64) -> Unwinder {
        let reach = |bytes: u64| (bytes / u64::from(PHP_JIT_REACH_UNIT)).min(u16::MAX.into()) as u32;
        let before = reach(self.address.saturating_sub(self.code.start));
        let after = reach(self.code.end.saturating_sub(self.address));
        let place = self.address.wrapping_sub(bias) | u64::from(self.frame_units) << PHP_JIT_FRAME_SHIFT;
        let operands = (place, before << PHP_JIT_REACH_SHIFT | after);
        Unwinder { walker: WALKER_PHP, addresses: None, config: None, operands }
    }
}
