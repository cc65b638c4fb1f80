//! Python and Ruby in a guest.

use stacktap_integration::*;

const RUBY: &str = "ruby3.1 --disable-gems";

pub fn assert_both_have_frames(guest: &mut Guest) {
    let both = format!(
        "python3.11 -S python/guest.py; {RUBY} -r ./ruby/oracle.rb -e \"[1].each {{ probe(3000) }}\""
    );
    let samples = guest.record(&format!("--no-dwarf -F 99 sh -c '{both}'")).samples;
    for (executable, order) in [
        ("python3.11", &["__libc_start_main", "<module>", "Ledger.rank"][..]),
        ("ruby3.1", &["__libc_start_main", "<main>", "Array#each", "block in <main>", "Object#spin"]),
    ] {
        samples
            .of(executable)
            .assert_share(0.5, executable, |sample| sample.is_whole() && sample.passes_through(order));
    }
}

/// Holds an interpreter until the recorder has attached to it, as `record_held` does outside a guest.
fn record_held(guest: &mut Guest, flags: &str, line: &str) -> Recording {
    guest.shell(&format!(
        "rm -f /hold; mkfifo /hold; : >/printed; \
         PYTHONPATH=/app/python/held RUBYOPT=-r/app/ruby/held.rb {line} </hold >/printed & held=$!; exec 3>/hold; \
         while kill -0 $held && ! grep -q ready /printed; do sleep 0.1; done"
    ));
    let Recording { samples, log } =
        guest.record_to_end(&format!("{flags} -p $held"), "echo >&3; wait $held");
    Recording { samples, log: log + &guest.shell("cat /printed") }
}

/// Every way to run code, against the interpreters' own backtraces.
pub fn assert_all(machine: Machine) {
    let guest = &mut machine.boot_exact();
    let (mut pythons, mut rubies) = (vec!["python3.11"], vec![RUBY]);
    if machine.is_arm64() {
        pythons.push("python3.13");
        rubies.push("ruby3.3 --disable-gems");
    }
    for python in pythons {
        let recording = record_held(guest, "-F 199", &format!("PYTHONUTF8=1 {python} python/scenes.py"));
        assert_agrees_with_oracle(&recording, true);
        assert!(!recording.log.contains("WARN"), "{}", recording.log);
    }
    for ruby in rubies {
        // Each scene calls for 30 ticks, of which the agent may take some: it shares the CPU.
        let recording =
            record_held(guest, "-F 99", &format!("PROBE_MILLISECONDS=300 {ruby} -E UTF-8 ruby/scenes.rb"));
        assert_agrees_with_oracle(&recording, false);
        let samples = recording.samples;
        for name in ["Shop::Cart#total", "Array#each", "Zlib.deflate", "(garbage collection)"] {
            let count = samples.within(name).len();
            assert!(count >= 10, "{count} samples in {name}");
        }
    }
}
