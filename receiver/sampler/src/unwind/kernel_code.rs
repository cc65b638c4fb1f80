//! The code that the kernel generates, such as eBPF programs, at the moment that the timeline has reached.

use std::collections::BTreeMap;
use std::rc::Rc;

use stacktap_ebpf::KernelSymbol;
use stacktap_model::{FrameKind, clean_text};

use crate::files::{Code, RawFrame, Source};

const MAX_SYMBOLS: usize = 1 << 16;

pub struct KernelCode {
    /// The kernel proper, its modules, and whatever has no name.
    other: Rc<Code>,
    /// By first address, each with its end.
    generated: BTreeMap<u64, (u64, Rc<Code>)>,
}

impl Default for KernelCode {
    fn default() -> Self {
        Self { other: Code::new(Source::Kernel), generated: BTreeMap::new() }
    }
}

impl KernelCode {
    pub fn update(&mut self, KernelSymbol { address, length, name }: KernelSymbol) {
        let end = address.saturating_add(length.max(1).into());
        while let Some((&start, _)) =
            self.generated.range(..end).next_back().filter(|(_, old)| old.0 > address)
        {
            self.generated.remove(&start);
        }
        if let Some(name) = name.filter(|_| self.generated.len() < MAX_SYMBOLS) {
            self.generated.insert(address, (end, Code::label(FrameKind::Kernel, &clean_text(&name))));
        }
    }

    pub fn forget(&mut self) {
        self.generated.clear();
    }

    pub fn frame(&self, address: u64) -> RawFrame {
        match self.generated.range(..=address).next_back() {
            Some((_, (end, code))) if address < *end => (Rc::clone(code), 0),
            _ => (Rc::clone(&self.other), address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_covers_its_own_code_for_as_long_as_that_lasts() {
        let mut code = KernelCode::default();
        let symbol = |address, length, name: Option<&str>| KernelSymbol {
            address,
            length,
            name: name.map(|name| name.as_bytes().into()),
        };
        let names = |code: &KernelCode| {
            [0xff, 0x100, 0x17f, 0x180].map(|address| match &code.frame(address).0.source {
                Source::Label(_, name) => name.to_string(),
                _ => String::new(),
            })
        };
        code.update(symbol(0x100, 0x80, Some("old")));
        assert_eq!(names(&code), ["", "old", "old", ""]);
        code.update(symbol(0x140, 0x80, Some("new")));
        assert_eq!(names(&code), ["", "", "new", "new"]);
        code.update(symbol(0x140, 0x80, None));
        assert_eq!(names(&code), ["", "", "", ""]);
    }
}
