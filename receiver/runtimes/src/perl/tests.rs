use proptest::prelude::*;
use stacktap_ebpf::abi::{self, PerlLayout, WalkConfig};
use stacktap_fuzz::Reads;

use super::layout::{Perl, generated};
use super::names;
use super::order::{Native, Order, Part, Script};
use crate::common::config::new_config;
use crate::common::fuzz;
use crate::common::interleave::Slot;
use crate::common::memory::Memory;
use crate::common::threads::find_paths;

/// `P` is `perl_run`, `L` the loop, `C` `call_sv` and `O` overloading. `T` is `call_sv` with a JMPENV, and `J`
/// another function with one.
fn native(letter: u8) -> Native {
    let part = match letter {
        b'P' => Part::Program,
        b'L' => Part::RunLoop,
        b'C' | b'T' => Part::CallFromC,
        b'O' => Part::Overloading,
        _ => Part::Other,
    };
    Native { part, holds_jump: b"PTJ".contains(&letter) }
}

/// `m` is the top level, `c` a sub that C has called, `t` its trap and `b` a block. A digit is like `c`, and
/// comes after the native frame with that index.
fn script(letter: u8) -> Script {
    let flags = match letter {
        b'm' => abi::PERL_FRAME_TOP_LEVEL,
        b'c' | b'0'..=b'9' => abi::SCRIPT_ENTRY,
        b't' => abi::SCRIPT_ENTRY | abi::PERL_FRAME_TRAP,
        b'b' => abi::SCRIPT_ENTRY | abi::PERL_FRAME_BLOCK,
        _ => 0,
    };
    Script { flags, after: letter.is_ascii_digit().then(|| usize::from(letter - b'0')) }
}

/// Also says whether the stacks fit.
fn slots(natives: &str, scripts: &str) -> (Vec<Slot>, bool) {
    let (natives, scripts) =
        (Vec::from_iter(natives.bytes().map(native)), Vec::from_iter(scripts.bytes().map(script)));
    let (order, mut slots) = (Order::new(&natives, &scripts), Vec::new());
    let fits = order.merge(&mut slots);
    if !fits {
        order.keep_ends(true, &mut slots);
    }
    (slots, fits)
}

#[test]
fn each_segment_follows_a_call_of_its_kind() {
    for (natives, scripts, expected, what) in [
        ("P.L.", "ms", "P.Lms.", "the program"),
        ("PL.CL.OL.", "mcsc", "PLm.CLcs.OLc.", "calls from C"),
        ("P..TL.", "mts", "Pm..TLts.", "BEGIN"),
        (".TL.", "mts", ".TLts.", "END, or another thread"),
        ("PL.CL.JL..L.", "mcsb", "PLm.CLcs..Lb.", "a second loop for an eval"),
        ("PL.....JL.", "ms", "PLms.....JL.", "folding constants"),
        ("PL.CL..", "m", "PLm.CL..", "an XS sub that C has called"),
        ("PL.CL.CL.", "m3", "PLm.CL.CL3.", "its callback"),
        ("PL..", "mb", "PLm..", "a block between its calls"),
        ("PL..CL..L", "mbcb", "PLmb..CLc..Lb", "magic meanwhile"),
        ("PL.CL..TL.", "mts", "PLm.CL..TLts.", "a destructor that `die` runs"),
        ("PL..L.", "mc", "!PLmc.", "a call that is missing"),
    ] {
        let (slots, fits) = slots(natives, scripts);
        let letter = |slot| match slot {
            Slot::Native(index) => &natives[index..=index],
            Slot::Script(index) => &scripts[index..=index],
        };
        let merged =
            String::from_iter((!fits).then_some("!").into_iter().chain(slots.into_iter().map(letter)));
        assert_eq!(merged, expected, "{what}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_two_stacks_keep_their_orders_and_their_subs(natives in "[PLLCTOJ..]{0,16}", scripts in "m?[sssctb0-9]{0,8}") {
        let (mut of_native, mut of_script) = (Vec::new(), Vec::new());
        for slot in slots(&natives, &scripts).0 {
            match slot {
                Slot::Native(index) => of_native.push(index),
                Slot::Script(index) => of_script.push(index),
            }
        }
        prop_assert!([&of_native, &of_script].iter().all(|indices| indices.is_sorted_by(|one, next| one < next)));
        prop_assert!(scripts.bytes().enumerate().all(|(index, letter)| b"mb".contains(&letter) || of_script.contains(&index)));
    }
}

fn config(layout: &PerlLayout) -> WalkConfig {
    new_config(abi::WALKER_PERL, abi::WALK_OWN_STACK, layout)
}

/// An interpreter that runs the sub `P::f`. Its call is on line 9, alone in a block of a statement on line 7.
fn seed_of_walk(layout: &PerlLayout) -> Vec<u8> {
    let [
        pointer,
        interpreter,
        array,
        info,
        context,
        cop,
        caller,
        op,
        cv,
        body,
        stash,
        extension,
        name,
        package,
        file,
        glob,
    ] = std::array::from_fn(|number| fuzz::object(number as u64));
    let (flags, [mark, call]) = (abi::PERL_VALUE_FLAGS, [op + 0x100, op + 0x200]);
    let hek = |hek, text: u8| [(hek, abi::PERL_HEK_LENGTH, 1), (hek, abi::PERL_HEK_TEXT, text.into())];
    let place = if layout.has_file_globs == 0 { file + u64::from(abi::PERL_HEK_TEXT) + 2 } else { glob };
    let words = [
        (pointer, 0, interpreter),
        (interpreter, layout.interpreter_main_stack, array),
        (interpreter, layout.interpreter_stack_info, info),
        (interpreter, layout.interpreter_cop, cop),
        (array, flags, layout.type_array.into()),
        (info, layout.info_stack, array),
        (info, layout.info_contexts, context),
        (context, 0, layout.context_sub.into()),
        (context, layout.context_cop, caller),
        (context, layout.context_return_op, cop),
        (context, layout.sub_cv, cv),
        (cop, layout.cop_file, place),
        (caller, layout.cop_file, place),
        (caller, layout.cop_line, 7),
        (caller, layout.op_bits, (layout.op_nextstate | layout.op_has_sibling).into()),
        (caller, layout.op_sibling, op),
        (op, layout.op_flags, layout.op_has_children.into()),
        (op, layout.op_first, mark),
        (mark, layout.op_target, layout.op_nextstate.into()),
        (mark, layout.cop_line, 9),
        (mark, layout.op_bits, layout.op_has_sibling.into()),
        (mark, layout.op_sibling, call),
        (call, layout.op_next, cop),
        (cv, 0, body),
        (cv, flags, layout.type_sub.into()),
        (body, layout.cv_flags, layout.cv_is_named.into()),
        (body, layout.cv_glob, name),
        (body, layout.cv_stash, stash),
        (stash, 0, extension - u64::from(layout.hash_extension)),
        (stash, flags, (layout.type_hash | layout.hash_has_extension).into()),
        (stash, 16, extension - 8),
        (extension, layout.extension_name, package),
        (glob, 0, glob + 0x100),
        (glob + 0x100, layout.glob_name, file),
        (file, abi::PERL_HEK_TEXT, u32::from_le_bytes(*b"_<a\0").into()),
    ];
    fuzz::seed_of_walk(config(layout), &[&words[..], &hek(name, b'f'), &hek(package, b'P')].concat())
}

#[test]
fn fuzz_perl_memory() {
    let builds = (28..=44).step_by(2).flat_map(|series| {
        [0, 1].map(|has_file_globs| PerlLayout { has_file_globs, ..generated(series).unwrap() })
    });
    let perls: Vec<_> =
        builds.map(|layout| Perl { version: String::new(), layout, variables: None }).collect();
    let named = |perl: &Perl, input: &[u8]| {
        let memory = Reads::new(input);
        let descriptions =
            fuzz::walk(config(&perl.layout), &|address, out| Memory::read(&memory, address, out));
        Vec::from_iter(descriptions.iter().filter_map(names::name))
    };
    let parse = |input: &[u8]| {
        let [build, part, input @ ..] = input else { return false };
        let perl = &perls[usize::from(*build) % perls.len()];
        if part % 4 == 0 {
            let memory = Reads::new(input);
            return find_paths(&memory, Reads::POINTER, |state| perl.is_interpreter(&memory, state))
                .is_some();
        }
        named(perl, input).into_iter().fold(false, |any, named| any | fuzz::is_code(Some(named.code)))
    };
    let mut seeds = Reads::seeds();
    for (perl, build) in perls.iter().zip(0..) {
        let walk = seed_of_walk(&perl.layout);
        let frames = named(perl, &walk)
            .into_iter()
            .map(|named| format!("{} {}:{}", named.code.name, named.code.file, named.extra));
        assert_eq!(Vec::from_iter(frames), ["P::f a:0", "(top level) a:9"], "build {build}");
        seeds.push([vec![build, 1], walk].concat());
    }
    stacktap_fuzz::run("perl_memory", &seeds, parse);
}
