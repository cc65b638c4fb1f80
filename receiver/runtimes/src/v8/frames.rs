//! Puts JavaScript frames in the place of the native frames that they ran in.

use std::sync::Arc;

use stacktap_ebpf::abi::{CODE_CHECK_SHIFT, NO_POSITION, ScriptFrame, V8_IS_MOVING, V8_LEAVES_WASM};

use super::code_cache::{CodeReader, Sighting};
use super::machine_code::{CodeKind, MachineCode};
use super::wasm::WRAPPER;
use crate::{Context, Label, Origin, Placement, Shown, Stacks};

static REGULAR_EXPRESSION: Label =
    Label { name: "[regular expression]", is_script: true, is_internal: false };
static NAMELESS: Label = Label { name: "[compiled code]", is_script: false, is_internal: false };

pub struct Placer<'a, 'c> {
    pub stacks: &'a Stacks<'a>,
    pub code: &'a CodeReader,
    pub context: &'a mut (dyn Context + 'c),
    pub out: &'a mut Placement,
}

impl Placer<'_, '_> {
    fn code_at(&mut self, address: u64, frame: &ScriptFrame, seen: Sighting) -> Option<Arc<MachineCode>> {
        let seen = Sighting { address, check: (frame.position >> CODE_CHECK_SHIFT) as u8, ..seen };
        self.code.find(seen, self.stacks, self.context)
    }

    /// For the native frame with this index. `own` has the function of the frame that the frame pointer leads
    /// to. A leaf may be other code, with no frame of its own, which returns to that function at the address
    /// in `hint`.
    pub fn add(&mut self, index: usize, own: &ScriptFrame, hint: Option<&ScriptFrame>) {
        self.out.has_unreadable_code |= own.flags & V8_IS_MOVING != 0;
        if own.flags & V8_LEAVES_WASM != 0 && hint.is_none() {
            self.out.hidden.push(index);
            return self.out.added.push((index, Shown::Label(&WRAPPER)));
        }
        let known = |context: &mut dyn Context| {
            context.known(own.key).map(|known| (Arc::clone(&known.code), known.extra))
        };
        let function = (own.key != 0).then(|| known(self.context));
        let seen = Sighting {
            function: function.as_ref().map(|known| known.as_ref().map_or(0, |&(_, identity)| identity)),
            is_leaf: hint.is_some(),
            ..Sighting::default()
        };
        let is_own =
            |code: &Arc<MachineCode>| seen.function.is_some_and(|function| code.belongs_to(function));
        let native = self.stacks.native[index];
        let (mut address, is_generated) = (native.address, native.origin == Origin::Anonymous);
        let mut code = is_generated.then(|| self.code_at(address, own, seen)).flatten();
        let mut keeps_native = false;
        if !code.as_ref().is_some_and(is_own) {
            // Otherwise it is the interpreter's frame, or code that is gone, and the function stands for it.
            let other = code.take();
            let is_gone =
                is_generated && other.as_ref().is_none_or(|code| matches!(code.kind, CodeKind::Unknown));
            let is_shown = function.is_none() || (seen.is_leaf && !is_gone);
            keeps_native = is_shown && !is_generated;
            if is_shown && is_generated {
                self.add_code(index, other.as_deref(), address);
            }
            if let Some(hint) = hint.filter(|_| function.is_some()) {
                (address, code) = (hint.key, self.code_at(hint.key, hint, seen).filter(is_own));
            }
        }
        self.out.hidden.extend((!keeps_native).then_some(index));
        let caller = index + usize::from(keeps_native);
        let Some(function) = function else { return };
        let position = match code.as_deref() {
            Some(code @ MachineCode { kind: CodeKind::Optimised(_), .. }) => {
                return self.add_code(caller, Some(code), address);
            }
            Some(MachineCode { kind: CodeKind::Baseline(offsets), addresses, .. }) => {
                offsets.at((address - addresses.start) as u32).wrapping_sub(1)
            }
            _ => own.position & NO_POSITION,
        };
        let function = function.as_ref().map(|(function, _)| function);
        if function.is_some_and(|function| *function.name == *WRAPPER.name) {
            return self.out.added.push((caller, Shown::Label(&WRAPPER)));
        }
        let line = self.out.add_code(function, function.map_or(0, |function| function.lines.at(position)));
        self.out.added.push((caller, Shown::Script(line)));
    }

    /// What the code itself says of an address.
    fn add_code(&mut self, caller: usize, code: Option<&MachineCode>, address: u64) {
        let shown = match code.map(|code| (&code.kind, (address - code.addresses.start) as u32)) {
            Some((CodeKind::Optimised(compiled), offset)) => {
                return self.out.add_inlined(caller, compiled.frames(Some(offset)));
            }
            Some((CodeKind::RegularExpression, _)) => Shown::Label(&REGULAR_EXPRESSION),
            Some((CodeKind::WebAssembly(function), _)) => Shown::Script(self.out.add_code(Some(function), 0)),
            Some((CodeKind::Wrapper, _)) => Shown::Label(&WRAPPER),
            Some((&CodeKind::Builtins(bias), _)) => Shown::InRuntime(address.wrapping_add(bias)),
            _ => Shown::Nameless(address, &NAMELESS),
        };
        self.out.added.push((caller, shown));
    }
}
