//! A build id is a hint: files that share one keep their own names, and no root chooses another's.

use stacktap_integration::workloads::{compile, library_with_leaf, spin_with_leaf};
use stacktap_integration::*;

const PINNED: &str = "-Wl,--build-id=0x0123456789abcdef";

/// The same file but for the name of its leaf.
fn rename_leaf(from: &str, to: &str) {
    shell(&format!("perl -0777 -pe 's/price_old/price_new/g' {from} >{to}; chmod +x {to}"));
}

#[test]
fn a_rebuild_that_keeps_its_build_id_has_its_own_names() {
    isolated(|| {
        for flags in [&[][..], &[PINNED, "-static", "-g"]] {
            let collector = Collector::start();
            let agent = Agent::start("frequency: 499, group_by: process, symbols: { dwarf: true }");
            let runs = ["price_old", "price_new"].map(|leaf| {
                spin_with_leaf(leaf, "spin", flags);
                let spin = Running::start(&mut command(&["./spin", "300"]));
                let pid = spin.pid().to_string();
                spin.finish();
                (leaf, pid, shell("readelf -n spin | grep 'Build ID'"))
            });
            assert_eq!(runs[0].2, runs[1].2);
            let samples = agent.finish(collector).samples;
            for (leaf, pid, _) in runs {
                samples.with("process.pid", &pid).assert_calls(&format!("main;a;b;{leaf}"));
            }
        }
    });
}

#[test]
fn a_program_that_is_overwritten_the_moment_it_ends_keeps_its_names() {
    isolated(|| {
        spin_with_leaf("price_old", "old", &["-static"]);
        rename_leaf("old", "new");
        // As reproducible builds are: one size, one time.
        shell("touch -d 2020-01-01 old new");
        let runs =
            "for build in old new; do cp -p $build spin; OTEL_SERVICE_NAME=$build ./spin 700; done; : >spin";
        let by_agent = Agent::profile("frequency: 499", || drop(shell(runs))).samples;
        for samples in [by_agent, record(&["sh", "-c", runs]).samples] {
            for build in ["old", "new"] {
                samples.with("service.name", build).assert_calls(&format!("main;a;b;price_{build}"));
            }
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn a_service_that_is_stopped_and_overwritten_keeps_the_names_of_its_last_moments() {
    isolated(|| {
        // Too many names for the agent to keep a copy of them.
        let filler: String = (0..5000).map(|number| format!("char filler_{number:0100};\n")).collect();
        std::fs::write("filler.c", filler).unwrap();
        compile("second_act.c", "service", &["filler.c"]);
        let work = || drop(shell("./service 11; sleep 0.6; : >service"));
        let samples = Agent::profile("frequency: 499, collection_interval: 60s", work).samples.of("service");
        samples.assert_share(0.25, "named", |sample| sample.passes_through(&["main", "second_act"]));
    });
}

#[test]
fn a_file_that_is_overwritten_before_it_is_read_gives_no_names() {
    alone(|| {
        spin_with_leaf("price_old", "spin", &["-static"]);
        rename_leaf("spin", "new");
        shell("touch -d 2020-01-01 spin new");
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199");
        shell(&format!("kill -STOP {0}; ./spin 200; cp -p new spin; kill -CONT {0}", agent.0.pid()));
        let samples = agent.finish(collector).samples.of("spin");
        assert!(samples.within("price_new").is_empty());
        samples.assert_share(0.9, "marked", |sample| sample.frame("[truncated: unreadable file]").is_some());
    });
}

#[test]
fn touching_a_running_program_costs_no_names() {
    isolated(|| {
        compile("split.c", "split", &["-pthread"]);
        let is_named =
            |sample: &Sample| ["sixty", "thirty", "ten"].iter().any(|name| sample.frame(name).is_some());
        let collector = Collector::start();
        let agent = Agent::start("frequency: 499, collection_interval: 200ms");
        let split = Running::start(&mut command(&["./split", "600000"]));
        for change in ["touch split", "chmod g-x split", "true"] {
            let before = collector.samples().of("split").len();
            wait_until("it has been sampled", || collector.samples().of("split").len() > before + 400);
            shell(change);
        }
        drop(split);
        agent.finish(collector).samples.of("split").assert_share(0.97, "named", is_named);
    });
}

#[test]
fn a_stale_debug_file_does_not_name_a_rebuild() {
    isolated(|| {
        spin_with_leaf("price_old", "old", &["-g", PINNED]);
        rename_leaf("old", "full");
        shell(
            "objcopy --only-keep-debug full spin.debug; objcopy -S --add-gnu-debuglink=spin.debug full stripped; \
             objcopy -g --add-gnu-debuglink=spin.debug full; \
             objcopy --only-keep-debug old spin.debug; touch -d 2020-01-01 spin.debug",
        );
        record(&["./full", "200"]).samples.assert_calls("main;a;b;price_new");
        record(&["./stripped", "200"]).samples.assert_share(0.8, "nameless", |sample| {
            sample.path().contains(";stripped+0x") && sample.frame("price_old").is_none()
        });
    });
}

#[test]
fn no_other_root_user_or_build_names_a_stripped_program() {
    isolated(|| {
        shell("mkdir victim forger");
        spin_with_leaf("price_old", "full", &["-static", "-g", PINNED]);
        shell("strip -o victim/spin full");
        // The same id, and other code.
        spin_with_leaf("price_new", "victim/rebuilt", &["-static", PINNED, "-fcf-protection=full"]);
        rename_leaf("full", "forger/spin");
        shell(
            "cp forger/spin victim/foreign; chown nobody victim/foreign; \
             mkdir -p forger/usr/lib/debug/.build-id/01; cp forger/spin forger/usr/lib/debug/.build-id/01/23456789abcdef.debug; \
             ln victim/spin forger/linked",
        );
        let runs = "for run in 'forger /spin' 'forger /linked' 'victim /foreign' 'victim /rebuilt'; do chroot $run 100; done; \
                    OTEL_SERVICE_NAME=victim chroot victim /spin 300";
        let samples = record(&["sh", "-c", runs]).samples;
        samples.of("linked").assert_calls("main;a;b;price_new");
        let victim = samples.with("service.name", "victim");
        assert!(victim.within("price_new").is_empty());
        victim
            .assert_share(0.9, "nameless", |sample| sample.is_whole() && sample.path().contains(";spin+0x"));
    });
}

#[test]
fn a_fork_that_changes_its_root_does_not_name_its_parents_frames() {
    isolated(|| {
        library_with_leaf("price_old", "full.so", &[PINNED]);
        shell("strip -o libleaf.so full.so; mkdir -p jail/usr/lib/debug/.build-id/01");

        shell(
            "objcopy --redefine-sym price_old=forged_leaf full.so jail/usr/lib/debug/.build-id/01/23456789abcdef.debug",
        );
        let python = "import ctypes, os; leaf = ctypes.CDLL('./libleaf.so').price_old\n\
                      if os.fork() == 0: os.chroot('jail'); leaf(300); os._exit(0)\n\
                      os.wait(); leaf(300)";
        let samples = record(&["python3", "-c", python]).samples;
        let in_library =
            samples.filter(|sample| sample.frames.iter().any(|frame| frame.mapping == "libleaf.so"));
        in_library.assert_share(1.0, "its own name", |sample| sample.frame("price_old").is_some());
    });
}

#[test]
fn a_stripped_program_that_has_ended_gets_the_names_of_a_later_copy() {
    isolated(|| {
        compile("spin.c", "full", &[]);
        shell("strip -o stripped full");
        let samples = record(&["sh", "-c", "./stripped 200; ./full 100; sleep 1.5"]).samples;
        samples.of("stripped").assert_calls("main;a;b;c");
    });
}
