//! What `make dist` gives, installed where there is nothing else.

use std::fs;
use std::net::UdpSocket;

use serde_json::Value;
use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use crate::privileges::{LEAST, bounding_set};

/// The path of the static binary. The other files add an ending to it.
fn artefact() -> String {
    let arch = shell("dpkg --print-architecture");
    built(&format!("quick/dist/stacktap_{}_{}", env!("CARGO_PKG_VERSION"), arch.trim()))
}

fn dpkg(arguments: &str) -> String {
    shell(&format!("dpkg --root=$PWD/root --log=dpkg.log --force-script-chrootless {arguments}"))
}

fn install() -> String {
    shell("mkdir -p root/{proc,sys,dev,tmp,var/lib/dpkg/{info,updates}}; touch root/var/lib/dpkg/status");
    compile("spin.c", "root/spin", &["-static"]);
    dpkg(&format!("--install {}.deb", artefact()))
}

fn answer_every_name_with_loopback() {
    let socket = UdpSocket::bind("127.0.0.1:53").unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let mut reply = query[..length].to_vec();
            reply[2..4].copy_from_slice(&[0x81, 0x80]);
            // Only a question of type A gets a record.
            if reply.ends_with(&[0, 1, 0, 1]) {
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, 1]);
            }
            socket.send_to(&reply, client).unwrap();
        }
    });
}

#[test]
fn the_checksums_and_the_bill_describe_the_binary() {
    isolated(|| {
        let binary = artefact();
        let checked = shell(&format!("cd $(dirname {binary}); sha256sum --check SHA256SUMS"));
        assert_eq!(checked.matches(": OK").count(), 3);
        let bill: Value = serde_json::from_slice(&fs::read(format!("{binary}.cdx.json")).unwrap()).unwrap();
        let digest = bill["metadata"]["component"]["hashes"][0]["content"].as_str().unwrap();
        assert!(shell(&format!("sha256sum {binary}")).starts_with(digest));
        let components = bill["components"].as_array().unwrap();
        let has = |name: &str| components.iter().any(|component| component["name"] == name);
        assert!(
            ["aya", "ring", "glibc"].map(has) == [true; 3] && ["proptest", "bindgen"].map(has) == [false; 2]
        );
        assert!(components.iter().all(|component| component["licenses"].is_array()));
    });
}

#[test]
fn the_package_and_the_binary_profile_in_a_root_with_no_libraries() {
    isolated(|| {
        assert!(install().contains("set a destination"));
        assert_eq!(dpkg("--verify stacktap"), "");
        shell(&format!(
            "cp {} root/alone; mount -t proc proc root/proc; mount -t sysfs -o ro sysfs root/sys",
            artefact()
        ));
        shell("touch root/dev/null; mount --bind /dev/null root/dev/null");
        let folded = shell("chroot root /alone record -o - -- /spin 500");
        assert!(folded.contains(";main;a;b;c "), "{folded}");

        assert!(shell("zcat root/usr/share/man/man1/stacktap-record.1.gz").contains(r"\-\-frequency"));
        let completed = shell(
            "source root/usr/share/bash-completion/completions/stacktap; COMP_WORDS=(stacktap record --freq); \
             COMP_CWORD=2; _stacktap stacktap --freq record; echo ${COMPREPLY[@]}",
        );
        assert_eq!(completed, "--frequency\n");

        let unit = fs::read_to_string("root/usr/lib/systemd/system/stacktap.service").unwrap();
        let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        let service = || command(&Vec::from_iter(["chroot", "root"].into_iter().chain(start.split(' '))));
        let mut refused = Running::start(&mut service());
        assert!(refused.wait().code() == Some(2) && refused.output().contains("OTEL_EXPORTER_OTLP_ENDPOINT"));

        // The name is only in DNS, and the host's first source is a module that must not be loaded.
        fs::write("root/etc/nsswitch.conf", "hosts: myhostname [!SUCCESS=return] files\n").unwrap();
        fs::write("root/etc/resolv.conf", "nameserver 127.0.0.1\n").unwrap();
        answer_every_name_with_loopback();
        let collector = Collector::start();
        let agent = Agent::launch(service().env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://gateway.test:4317"));
        run(&mut command(&["root/spin", "2000"]));
        agent.finish(collector).samples.of("spin").assert_calls("main;a;b;c");

        let hosted = Mock::start(false, |_, _| Reply::default());
        let variables =
            [("ENDPOINT", &*hosted.endpoint), ("PROTOCOL", "http/protobuf"), ("HEADERS", "key=a%20b")];
        let agent = Agent::launch(
            service().envs(variables.map(|(key, value)| (format!("OTEL_EXPORTER_OTLP_{key}"), value))),
        );
        run(&mut command(&["root/spin", "500"]));
        agent.stop();
        assert_eq!(hosted.received()[0].headers["key"], "a b");

        dpkg("--purge stacktap");
        assert!(!fs::exists("root/usr/bin/stacktap").unwrap() && !fs::exists("root/etc/stacktap").unwrap());
    });
}

#[test]
fn the_static_binary_finds_a_user_that_only_the_hosts_modules_know() {
    isolated(|| {
        // It stands for a directory service.
        let getent = "#!/bin/sh\ncase $2 in passwd) echo remote:x:7001:7002::/home/remote:/bin/sh;; *) echo remote 7003;; esac\n";
        fs::write("getent", getent).unwrap();
        shell("chmod +x getent; mount --bind getent /usr/bin/getent");
        let record = [&artefact(), "record", "--user=remote", "sh", "-c", "echo $HOME $(id -u) $(id -G)"];
        assert_eq!(run(&mut command(&record)), "/home/remote 7001 7002 7003\n");
    });
}

/// Debian's kernels, with their own settings, under the unit's sandbox.
#[test]
#[ignore = "make test-all"]
fn systemd_runs_the_unit_in_a_guest() {
    alone(|| {
        install();
        let script = format!(
            "/setpriv {least} stacktap doctor
             systemctl start stacktap; until systemctl is-failed -q stacktap; do sleep 1; done
             systemctl show stacktap -p ExecMainStatus -p NRestarts
             sed -i 's/^#OTEL/OTEL/; s|=grpc|=http/protobuf|' /etc/default/stacktap; echo 127.0.0.1 localhost >/etc/hosts
             sleep 999 | nc -l -p 4317 >/request &
             systemctl start stacktap; until grep -a -i authorization /request; do /spin 500; done
             sed -i 's|^exporters:|&\\n  file: {{ path: /var/lib/stacktap/p.folded }}|; s|\\[otlp_env]|[file]|' /etc/stacktap/stacktap.yaml
             systemctl reload stacktap; until grep -q reloaded /log; do sleep 1; done
             briefs() {{ for brief in $(seq $1 $2); do cp /spin /brief$brief; /brief$brief 50; echo ran $brief; done; }}
            /spin 3000; briefs 1 20; killall -STOP stacktap; briefs 21 40; killall -CONT stacktap
             systemctl stop stacktap; systemctl show stacktap -p Result; cat /log; grep -e ^spin -e ^brief /var/lib/stacktap/p.folded
             mkdir -p /image/proc /image/sys /image/etc; cp /usr/bin/stacktap /spin /image; echo image >/image/etc/machine-id
             mount -t proc proc /image/proc; mount -t sysfs sysfs /image/sys
             chroot /image /stacktap record -o /p.otlp -- /spin 500
             grep -q $(cat /etc/machine-id) /image/p.otlp && echo the id is that of the host
             echo 2 >/proc/sys/kernel/perf_event_paranoid
             /setpriv {least},+sys_resource stacktap doctor && echo the least set works
             echo guest finished",
            least = bounding_set(&LEAST)
        );
        fs::write("root/script", script).unwrap();
        shell(
            "cd root; programs=$(ls /lib/systemd/systemd /bin/systemctl; ls /lib/systemd/systemd-executor 2>/dev/null || true); \
             cp --parents -L $programs /bin/busybox $(ldd $programs /usr/bin/setpriv | grep -o '\t.*' | grep -o '/[^ ]*' | sort -u) .; \
             cp /usr/bin/setpriv .; mkdir -p run etc/systemd/system/stacktap.service.d; touch etc/os-release; \
             printf '#!/bin/busybox sh\\n/bin/busybox --install -s /bin; mkdir /new; mount -t tmpfs none /new\\n\
             cp -a $(ls -d /* | grep -v ^/new) /new; exec switch_root /new /lib/systemd/systemd\\n' >init; chmod +x init; \
             cd etc/systemd/system; echo '[Unit]' | tee sysinit.target >basic.target; \
             printf '[Unit]\\nWants=script.service\\n' >default.target; \
             printf '[Service]\\nStandardOutput=append:/log\\n' >stacktap.service.d/log.conf; \
             printf '[Service]\\nEnvironment=PATH=/bin:/usr/bin SYSTEMD_PAGER=cat\\nExecStart=/bin/sh /script\\nStandardOutput=tty\\n' >script.service; \
             cd ../../..; find . | cpio --quiet -o -H newc >../initramfs",
        );
        for (series, remedy) in
            [("5.10", "grant CAP_SYS_RESOURCE"), ("6.12", "perf_event_paranoid is 3, so grant CAP_SYS_ADMIN")]
        {
            let mut qemu = command(&Vec::from_iter(
                "qemu-system-x86_64 -accel tcg -nic none -m 1024 -display none -no-reboot -serial stdio -initrd initramfs".split(' '),
            ));
            qemu.args([
                "-kernel",
                &built(&format!("rig/linux-{series}/vmlinuz")),
                "-append",
                "console=ttyS0 quiet no_timer_check panic=-1",
            ]);
            let mut guest = Running::start(&mut qemu);
            // On a busy host the whole script takes longer than one wait may.
            while !guest.output().contains("guest finished") && guest.is_alive() {
                let so_far = guest.output();
                wait_until(&format!("the guest goes on after:\n{so_far}"), || {
                    guest.output() != so_far || !guest.is_alive()
                });
            }
            let console = guest.output();
            // Files of processes that have ended are opened in another way, which a sandbox can block.
            assert!(!console.contains("[truncated: unreadable file]"), "{console}");
            let whole = |name: &str| {
                console.lines().filter(|line| line.starts_with(name) && line.contains(";main;a;b;c ")).count()
            };
            assert!(whole("spin") >= 1 && whole("brief") >= 30, "{console}");
            for line in [
                remedy,
                "ExecMainStatus=2",
                "NRestarts=0",
                "authorization: Bearer TOKEN",
                "the id is that of the host",
                "Result=success",
                "the least set works",
            ] {
                assert!(console.contains(line), "no `{line}` on {series}:\n{console}");
            }
        }
    });
}
