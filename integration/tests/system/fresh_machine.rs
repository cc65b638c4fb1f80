//! The README's first commands, as a newcomer runs them.
//!
//! Each builds from a copy of the sources, with less optimisation, which takes minutes less.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use rustix::process::Signal;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

fn shell_in(folder: &Path, script: &str) -> String {
    let mut bash = command(&["bash", "-euo", "pipefail", "-c", script]);
    run(bash.current_dir(folder).env("REPOSITORY", repository()).env_remove("CARGO_TARGET_DIR"))
}

/// What a clone would hold after a commit of the working tree.
fn copy_sources(folder: &Path, to: &str) {
    let list = "git ls-files -z --cached --others --exclude-standard -- . ':!target'";
    let pack = "tar -c --null --ignore-failed-read -T -";
    shell_in(folder, &format!("mkdir -p {to}; (cd \"$REPOSITORY\"; {list} | {pack}) | tar -x -C {to}"));
}

/// Those that `make test` has compiled. Cargo compares their times to the nanosecond.
fn copy_compiled_dependencies(folder: &Path, to: &str) {
    let own = "--exclude='*stacktap*' --exclude='deps/system-*' --exclude='deps/bench-*'";
    let pack = format!("tar -c --format=posix -C '{}' {own} .fingerprint build deps", built("quick"));
    shell_in(folder, &format!("mkdir -p {to}; {pack} | tar -x -C {to}"));
}

#[test]
fn an_old_clang_is_refused_with_the_version_that_is_needed() {
    let folder = tempfile::tempdir().unwrap();
    let with_clang = |version: &str| {
        shell_in(folder.path(), &format!("printf '#!/bin/sh\\necho {version}\\n' >clang; chmod +x clang"));
        let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
        let mut script = command(&["scripts/install-tools", "build"]);
        let output = script.current_dir(repository()).env("PATH", path).env_remove("CLANG").output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    for version in ["9.0.1", "13.0.1"] {
        let (is_accepted, message) = with_clang(version);
        assert!(!is_accepted && message.contains(&format!("version {version}: put clang 14")), "{message}");
    }
    assert_eq!(with_clang("14.0.0"), (true, String::new()));
}

#[test]
#[ignore = "make test-all"]
fn cargo_installs_it_from_a_url_and_it_records_a_program() {
    let install = |folder: &Path| {
        // Cargo names its own clone after the URL's last part.
        let name = folder.file_name().unwrap().to_str().unwrap();
        copy_sources(folder, name);
        copy_compiled_dependencies(folder, "build/quick");
        shell_in(
            folder,
            &format!(
                "(cd {name}; git init -q; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm all)
                 trap 'rm -rf {name} build \"${{CARGO_HOME:-$HOME/.cargo}}\"/git/{{db,checkouts}}/{name}-*' EXIT
                 \"$CARGO\" install --locked --git file://$PWD/{name} stacktap \
                     --root installed --profile quick --target-dir build --config \"$REPOSITORY/.cargo/tests.toml\""
            ),
        );
    };
    alone_after(install, || {
        compile("spin.c", "spin", &[]);
        let folded = shell("installed/bin/stacktap record -F 99 -o - -- ./spin 2000");
        assert!(folded.contains(";main;a;b;c "), "{folded}");
        // The viewer's page is in the binary, since the sources are gone.
        shell("installed/bin/stacktap record -F 99 -- ./spin 500");
        assert!(fs::read_to_string("profile.html").unwrap().contains("<script"));
    });
}

/// Adds sudo and the user 7100 to this mount namespace alone, and lends them a Rust toolchain.
const ADD_USER: &str = r#"
for top in etc usr; do
    mkdir -p layers/$top/{upper,work}
    cp -r "$SUDO"/$top/. layers/$top/upper
    mount -t overlay -o lowerdir=/$top,upperdir=layers/$top/upper,workdir=layers/$top/work none /$top
done
chmod 4755 /usr/bin/sudo
echo "newcomer:x:7100:7100::$PWD/home:/bin/bash" >>/etc/passwd
echo 'newcomer:*:20000::::::' >>/etc/shadow
echo newcomer:x:7100: >>/etc/group
printf 'Defaults !fqdn, env_reset, secure_path="/usr/sbin:/usr/bin:/sbin:/bin"\nnewcomer ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers
chmod 440 /etc/sudoers
chown -R 7100:7100 home
mkdir rust
mount --bind -o ro "$(cat toolchain)" rust
"#;

#[test]
#[ignore = "make test-all"]
fn make_run_works_for_a_user_who_has_only_sudo() {
    let prepare = |folder: &Path| {
        copy_sources(folder, "home/stacktap");
        // There is no network, so the crates are downloaded already.
        shell_in(
            folder,
            r#"mkdir -p home/.cargo/registry; cp -r "${CARGO_HOME:-$HOME/.cargo}"/registry/{cache,index} home/.cargo/registry
               printf '[profile.release]\nopt-level = 0\nlto = "off"\ncodegen-units = 16\n' >home/.cargo/config.toml
               (cd "$REPOSITORY"; rustc --print sysroot) >toolchain"#,
        );
    };
    alone_after(prepare, || {
        compile("spin.c", "spin", &[]);
        let collector = Collector::start();
        shell(&format!("SUDO='{}'{ADD_USER}", built("rig/sudo")));
        let make_run = |variables: &str| {
            let script = format!(
                "here=$PWD; cd home/stacktap; exec setpriv --reuid=7100 --regid=7100 --clear-groups \
                 env -i HOME=$here/home PATH=$here/rust/bin:/usr/bin:/bin {variables} make run"
            );
            let mut make = Running::start(&mut command(&["bash", "-c", &script]));
            // A build takes longer than `wait_until` allows.
            while !make.output().contains("sampling at") {
                assert!(make.is_alive(), "{}", make.output());
                std::thread::sleep(Duration::from_millis(200));
            }
            make
        };
        let interrupt = |mut make: Running| {
            make.signal_group(Signal::INT);
            make.wait();
            assert!(make.output().contains("stopped sampling"), "{}", make.output());
        };

        let make = make_run("");
        assert!(make.output().contains("the flame graph is at http://127.0.0.1:"), "{}", make.output());
        interrupt(make);

        let make = make_run("OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317");
        shell("./spin 2000");
        interrupt(make);
        collector.finish().of("spin").assert_calls("main;a;b;c");
        assert_eq!(shell("find home ! -uid 7100"), "", "only the agent runs as root");
    });
}
