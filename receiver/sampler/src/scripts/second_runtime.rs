//! Notices the scripts of a second runtime, which have no frames: a process has one recipe.

use std::rc::Rc;

use stacktap_runtimes::{Language, Role};

use crate::attachment::Hosted;
use crate::code::Source;
use crate::unwinder::Stack;

/// The language of a runtime other than `hosted` that may be running scripts on this stack.
pub fn on(stack: &Stack, hosted: &Hosted) -> Option<Language> {
    let from_root = stack.frames.iter().rev().take(stack.user_addresses.len());
    let mut frames = from_root
        .skip_while(|(code, _)| code.interpreter.is_none() || Rc::ptr_eq(code, &hosted.code))
        .peekable();
    let (file, _) = *frames.peek()?;
    let interpreter = file.interpreter.as_ref()?;
    let runs_scripts = if interpreter.language().is_compiled() {
        frames.any(|(code, address)| match code.source {
            Source::Executable(_) => Rc::ptr_eq(code, file) && interpreter.is_builtin(*address),
            _ => true,
        })
    } else {
        let own = frames.filter(|(code, _)| Rc::ptr_eq(code, file));
        let mut roles: Vec<_> = own.map(|&(_, in_file)| (Role::Interpreter, in_file)).collect();
        !interpreter.assign_roles(&mut roles, 0, false)
            || roles.iter().any(|(role, _)| *role != Role::Interpreter)
    };
    runs_scripts.then(|| interpreter.language())
}
