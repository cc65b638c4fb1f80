//! Code is written for an assembler, and each line says which rule it must have.

use std::process::Command;

use proptest::prelude::*;

use super::*;
use crate::elf::Elf;
use crate::unwind::{Cfa, FrameRule, Saved};
use crate::x86::{END_BRANCH, PUSH_SLOT};

const ADDRESS: u64 = 0x1000;
const REGISTERS: [&str; 8] = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp"];

fn infer(code: &[u8], entry: u64) -> Spans {
    let mut spans = Spans::new();
    Gap { code, address: ADDRESS }.describe(entry, None, &mut spans);
    spans.sort_by_key(|(span, _)| span.start);
    spans
}

fn text_of(rule: Rule) -> String {
    let Rule::Frame(FrameRule { cfa, return_address, frame_pointer, base }) = rule else {
        return format!("{rule:?}");
    };
    let cfa = match cfa {
        Cfa::Offset { register, offset } => format!("{}+{offset}", REGISTERS[usize::from(register)]),
        Cfa::Deref { register, offset, addend } => {
            format!("[{}+{offset}]+{addend}", REGISTERS[usize::from(register)])
        }
        other => format!("{other:?}"),
    };
    let place = |(name, saved)| match saved {
        Saved::AtCfa(-8) if name == "rip" => String::new(),
        Saved::AtCfa(offset) => format!(" {name}@{offset}"),
        Saved::InRegister(register) => format!(" {name}={}", REGISTERS[usize::from(register)]),
        Saved::Lost => format!(" {name}?"),
        _ => String::new(),
    };
    cfa + &[("rip", return_address), ("rbp", frame_pointer), ("rbx", base)].map(place).concat()
}

/// What follows `#` is the rule before the line's first instruction. `far` lies outside the code.
#[track_caller]
fn assert_rules(source: &str, entry: u64) {
    let expected: Vec<_> = source.lines().filter_map(|line| Some(line.split_once('#')?.1.trim())).collect();
    // The offset of each such line goes into a section of its own.
    let mark = |line: &str| match line.contains('#') {
        true => format!("9: .pushsection .note.marks; .long 9b - start; .popsection; {line}\n"),
        false => format!("{line}\n"),
    };
    let folder = tempfile::tempdir().unwrap();
    let lines: String = source.lines().map(mark).collect();
    let header = ".section .plt, \"ax\"; start: far = start + 0x100001\n";
    std::fs::write(folder.path().join("code.s"), format!("{header}{lines}")).unwrap();
    let mut clang = Command::new(std::env::var("CLANG").unwrap_or("clang".into()));
    assert!(
        clang.current_dir(&folder).args(["-c", "code.s"]).status().expect("clang is installed").success()
    );

    let object =
        Elf::parse_with_sections(std::fs::read(folder.path().join("code.o")).unwrap().into()).unwrap();
    let [code, marks] = [".plt", ".note.marks"]
        .map(|name| object.load_section(object.section(name).unwrap(), 1 << 20).unwrap());
    let spans = infer(&code, entry);
    let rule_at = |mark: &[u8; 4]| {
        let address = ADDRESS + u64::from(u32::from_le_bytes(*mark));
        text_of(spans.iter().rfind(|(span, _)| span.start <= address).unwrap().1)
    };
    assert_eq!(marks.as_chunks().0.iter().map(rule_at).collect::<Vec<_>>(), expected);
}

#[test]
fn a_frame_pointer_holds_while_the_stack_grows_by_any_amount() {
    assert_rules(
        ".long 0
        push %rbp               # rsp+8
        mov %rsp, %rbp          # rsp+16 rbp@-16
        push %rbx               # rbp+16 rbp@-16
        sub %rdi, %rsp
        call far                # rbp+16 rbp@-16 rbx@-24
        mov -8(%rbp), %rbx; leave
        ret                     # rsp+8",
        0,
    );
}

#[test]
fn a_long_gap_of_framed_functions_is_as_exact_without_decoding() {
    assert_rules(
        "push %rbp              # rsp+8 rbx?
        mov %rsp, %rbp          # rsp+16 rbp@-16 rbx?
        call far                # GuessFramePointer
        pop %rbp
        ret                     # rsp+8 rbx?
        .balign 16, 0xcc
        xor %eax, %eax; ret     # rsp+8
        .rept 64; .balign 512, 0xcc; push %rbp; mov %rsp, %rbp; pop %rbp; ret; .endr",
        0,
    );
}

#[test]
fn a_framed_function_in_a_long_gap_may_begin_with_endbr64_and_end_with_leave() {
    assert_rules(
        "endbr64                # rsp+8 rbx?
        push %rbp               # rsp+8 rbx?
        mov %rsp, %rbp          # rsp+16 rbp@-16 rbx?
        leave                   # GuessFramePointer
        ret                     # rsp+8 rbx?
        endbr64                 # rsp+8 rbx?
        .rept 64; push %rbp; mov %rsp, %rbp; pop %rbp; ret; .balign 512, 0xcc; .endr",
        0,
    );
}

#[test]
fn a_caller_needs_no_frame_pointer() {
    assert_rules(
        "push %rbx; push %rbp; sub $24, %rsp; mov %rdi, %rbp
        call far                # rsp+48 rbp@-24 rbx@-16
        add $24, %rsp; pop %rbp
        pop %rbx                # rsp+16 rbx@-16
        jmp far                 # rsp+8",
        0,
    );
}

#[test]
fn a_case_has_the_frame_of_its_switch() {
    assert_rules(
        "push %rbx
        jmp *%rax               # rsp+16 rbx@-16
        pop %rbx; ret           # rsp+16 rbx@-16
        call far; ud2           # rsp+16 rbx@-16
        xor %eax, %eax; ret     # rsp+8",
        0,
    );
}

#[test]
fn the_middle_of_a_function_is_not_taken_for_its_start() {
    assert_rules(
        "xor %eax, %eax; pop %rbx; ret      # Unknown
        call far; jmp far                   # Unknown",
        0,
    );
}

#[test]
fn a_call_that_never_returns_does_not_lead_into_the_next_function() {
    assert_rules(
        "push %rax
        call far                # rsp+16
        push %rbx               # rsp+8
        call far                # rsp+16 rbx@-16
        xor %eax, %eax; ret     # rsp+8",
        0,
    );
}

#[test]
fn assembly_may_call_its_helpers_with_a_bare_stack() {
    assert_rules("1: ret\n call 1b; ret      # rsp+8", 0);
}

#[test]
fn an_aligned_stack_is_left_by_a_copy_of_the_stack_pointer() {
    assert_rules(
        "sub $96, %rsp; mov %rbx, (%rsp); mov %rbp, 8(%rsp); mov %rsp, %rbx; and $-4096, %rsp
        xor %ebp, %ebp          # rbx+104 rbp@-96 rbx@-104
        mov %rbx, %rsp; mov (%rsp), %rbx; mov 8(%rsp), %rbp; add $96, %rsp
        ret                     # rsp+8
        mov %rsp, %rax; and $-32, %rsp
        sub $64, %rsp           # rax+8
        mov %rax, 32(%rsp); xor %eax, %eax
        call far                # [rsp+32]+8
        mov 32(%rsp), %rsp; ret",
        0,
    );
}

#[test]
fn every_vector_instruction_is_stepped_over() {
    assert_rules(
        "push %rbx; kxnorb %k1, %k1, %k1; kshiftlb $5, %k1, %k2; vpgatherdd 64(%rsi, %zmm16, 2), %zmm19 {%k2}
        vpsrlw $4, 0x7b505(%rip), %zmm16; vpperm 0xc3c3(%rsp), %xmm1, %xmm0, %xmm2; vphaddwq %xmm1, %xmm1
        pop %rbx; ret           # rsp+16 rbx@-16",
        0,
    );
}

#[test]
fn vfork_and_clone_are_understood() {
    assert_rules(
        "pop %rdx
        syscall                 # rsp+0 rip=rdx
        push %rdx
        ret                     # rsp+8
        syscall; test %eax, %eax; jnz 1f
        xor %ebp, %ebp; pop %rdi
        call *%r9; hlt          # Root
        1: ret                  # rsp+8",
        0,
    );
}

#[test]
fn a_plt_entry_that_begins_with_endbr64_pushes_sooner() {
    let (code, mut spans) = ([&PUSH_SLOT[..], &[0; 14], &END_BRANCH, &[0; 12]].concat(), Spans::new());
    Gap { code: &code, address: ADDRESS }.describe(0, Some(&(ADDRESS..ADDRESS + 32)), &mut spans);
    let rule = Rule::plain(Cfa::Plt { register: RSP, offset: 8, pushed_at: 9 }, Saved::Unchanged);
    assert_eq!(spans.last(), Some(&(ADDRESS + 16..ADDRESS + 32, rule)));
}

#[test]
fn only_a_real_entry_point_is_a_root() {
    assert_rules("mov %rsp, %rdi; call far; jmp *%r12     # Root", ADDRESS);
    assert_rules("push %rax; call far; pop %rax; ret      # rsp+8", ADDRESS);
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn any_bytes_give_rules_inside_the_gap(code in prop::collection::vec(any::<u8>(), 0..400)) {
        for (span, _) in infer(&code, ADDRESS) {
            prop_assert!(span.start >= ADDRESS - 1 && span.end <= ADDRESS + code.len() as u64);
        }
    }
}
