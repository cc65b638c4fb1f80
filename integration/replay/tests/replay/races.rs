//! Processes change while their samples wait in the ring. Each sample must show its own moment.

use std::time::Duration;

use stacktap_replay::{Fixture, World, scenarios};

use crate::{folded, native_stack};

const PID: u32 = 1000;

/// A world in which the kernel side walks the fixture's process by itself.
fn settled(name: &str) -> World {
    let mut world = World::with_agent();
    world.spawn(PID, &Fixture::load(name));
    world.drain();
    world.tick(PID);
    world.export();
    world
}

#[test]
fn a_process_that_ends_before_its_first_sample_is_read_is_unwound_and_named() {
    let mut world = World::with_agent();
    world.spawn(PID, &Fixture::load("program-first"));
    world.tick(PID);
    world.exit(PID);
    assert_eq!(folded(&world.export()), [native_stack("first", "first")]);
}

#[test]
fn names_outlast_the_process_and_its_file_which_is_closed_meanwhile() {
    let mut world = World::with_agent();
    world.spawn(PID, &Fixture::load("program-first"));
    world.tick(PID);
    world.drain();
    world.exit(PID);
    world.delete("/opt/app/first");
    // The naming thread comes to the file only now.
    world.pass(Duration::from_secs(30));
    world.drain();
    world.name();
    assert_eq!(world.open_files(), 0);
    assert_eq!(folded(&world.export()), [native_stack("first", "first")]);
}

#[test]
fn a_file_that_is_gone_before_it_was_opened_leaves_a_mark_and_no_name() {
    let mut world = World::with_agent();
    world.spawn(PID, &Fixture::load("program-first"));
    world.tick(PID);
    world.exit(PID);
    world.delete("/opt/app/first");
    let frames = world.export().remove(0).frames;
    let names: Vec<_> = frames.iter().map(|frame| frame.name.split("+0x").next().unwrap()).collect();
    assert_eq!(names, ["[truncated: unreadable file]", "first"]);
}

#[test]
fn a_script_that_ends_before_its_first_sample_is_read_keeps_its_frames() {
    for name in ["python-3.8", "python-3.14"] {
        let mut world = World::with_agent();
        world.spawn(PID, &Fixture::load(name));
        world.drain();
        world.tick(PID);
        world.exit(PID);
        assert_eq!(scenarios::text_of(&world.export()), Fixture::expected_stacks(name));
    }
}

#[test]
fn a_reused_pid_gets_neither_the_mappings_nor_the_names_of_its_last_owner() {
    let mut world = settled("program-first");
    world.tick(PID);
    world.exit(PID);
    world.spawn(PID, &Fixture::load("program-other"));
    world.tick(PID);
    assert_eq!(folded(&world.export()), [native_stack("first", "first"), native_stack("other", "other")]);
}

#[test]
fn samples_on_either_side_of_an_exec_have_their_own_programs() {
    let programs = ["program-first", "program-other"].map(Fixture::load);
    let mut world = World::with_agent();
    world.spawn(PID, &programs[0]);
    for program in [1, 0] {
        world.tick(PID);
        world.exec(PID, &programs[program]);
    }
    world.tick(PID);
    assert_eq!(folded(&world.export()), ["first", "other", "first"].map(|word| native_stack(word, word)));
}

#[test]
fn an_exec_into_another_runtime_starts_afresh() {
    let mut world = settled("python-3.14");
    world.tick(PID);
    // A fixture has only its own parts of the C library, so the two cannot share that file.
    let mut ruby = Fixture::clone(&Fixture::load("ruby-3.4"));
    ruby.manifest.files.iter_mut().for_each(|file| file.path = file.path.replace("/usr/lib/", "/lib/"));
    world.exec(PID, &ruby.into());
    assert_eq!(scenarios::text_of(&world.export()), Fixture::expected_stacks("python-3.14"));
    world.tick(PID);
    assert_eq!(scenarios::text_of(&world.export()), Fixture::expected_stacks("ruby-3.4"));
}

#[test]
fn a_library_in_the_place_of_a_closed_one_is_never_unwound_by_its_rules() {
    let mut world = settled("plugin-first");
    world.tick(PID);
    world.change_libraries(PID, &Fixture::load("plugin-other"));
    // The kernel side still has the old mapping.
    world.tick(PID);
    let expected = [native_stack("loader", "first"), "loader;[truncated: code replaced];spin".into()];
    assert_eq!(folded(&world.export()), expected);
    for pause in [0, 3, 0] {
        world.pass(Duration::from_secs(pause));
        world.tick(PID);
        assert_eq!(folded(&world.export()), [native_stack("loader", "other")]);
    }
    // The first sample of each library, and two more until the second had lasted.
    assert_eq!(world.statistics().missed, 3);
}
