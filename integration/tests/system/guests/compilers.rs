//! HotSpot and V8 on arm64, against their own stack traces.

use stacktap_integration::workloads::{JAVA_ORACLE_FLAGS, script};
use stacktap_integration::*;

use crate::{java, javascript};

/// The emulated CPU needs longer than a real one until each compiler has had its turn.
const SLOWNESS: u32 = 3;
const FLAGS: &str = "--no-dwarf -F 199";

pub fn assert_java(machine: Machine, jdk: &str) {
    let include = java::in_home(jdk, "include");
    machine.compile(
        "java/relay.c",
        "relay.so",
        &["-shared", "-fPIC", "-I", &include, "-I", &format!("{include}/linux")],
    );
    let has_virtual_threads = jdk != "openjdk-17";
    let classes = ["Oracle", "Scenes", "Yielding"];
    java::compile_classes(jdk, &classes[..2 + usize::from(has_virtual_threads)], "guest/app");

    let guest = &mut machine.boot_exact_with(&format!("arm64-{jdk}"));
    let java = format!("{FLAGS} java -Dslowness={SLOWNESS} {}", JAVA_ORACLE_FLAGS.join(" "));
    java::assert_scenes_agree(&guest.record(&format!("{java} Scenes /app/relay.so")));
    if has_virtual_threads {
        java::assert_virtual_threads_agree(&guest.record(&format!("{java} -XX:+ShowCarrierFrames Yielding")));
    }
}

pub fn assert_node(machine: Machine, name: &str) {
    let include = built(&format!("rig/{name}/include/node"));
    machine.compile("javascript/relay.c", "relay.node", &["-shared", "-fPIC", "-I", &include]);
    shell(&format!("cp -r {} guest/app", script("javascript")));
    javascript::build_webassembly("guest/app/prices.wasm");

    let guest = &mut machine.boot_exact_with(&format!("arm64-{name}"));
    let node = format!("{FLAGS} env SLOWNESS={SLOWNESS} node");
    let scenes = guest.record(&format!("{node} javascript/scenes.js /app/relay.node"));
    javascript::assert_scenes_agree(&scenes);
    // Debian's is stripped of the symbols that these need.
    if name != "nodejs-20" {
        javascript::assert_builtins_are_named(&scenes.samples);
        let recording = guest.record(&format!("{node} javascript/prices.js prices.wasm 1500"));
        javascript::assert_webassembly_is_named(&recording.samples);
    }
}
