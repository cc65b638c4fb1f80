//! Trace links in a guest.

use stacktap_integration::*;

pub fn build(machine: Machine) {
    machine.compile("publisher.c", "publisher", &["-static"]);
    let go = if machine.is_arm64() { "rig/gospans-arm64" } else { "rig/gospans-plain" };
    std::fs::copy(built(go), "guest/app/gospans").unwrap();
}

pub fn assert_samples_have_links(guest: &mut Guest) {
    guest.shell(
        "./publisher shop </dev/null >/c.out & c=$!; ./gospans 1000000 </dev/null >/go.out & go=$!; \
         until [ -s /c.out -a -s /go.out ]; do sleep 0.1; done",
    );
    let samples = guest.record("-F 99 -d 2 -p $c -p $go").samples;
    guest.shell("kill $c $go; wait; true");
    let has = |key, id: &str| samples.iter().any(|sample| sample.attribute(key) == id);
    assert!(has("span_id", "0100000000000000"), "no link from a thread context");
    assert!(has("trace_id", &"a2".repeat(16)), "no link from Go's labels");
}
