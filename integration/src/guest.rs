//! A machine under QEMU, with a shell on its console. Tests may change any setting in it.

use std::fs;

use crate::process::{Running, command, run, shell};
use crate::{Recording, built, decode_request, workloads};

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 none /sys/fs/cgroup
# Ruby would otherwise wait for the first entropy.
head -c 1 /dev/random >/dev/null
export TERM=dumb
stty -echo -onlcr
cd /app
echo '<booted>'
while read -r line; do eval \"$line\"; done
";

#[derive(Clone, Copy)]
pub struct Machine {
    /// A folder of the rig.
    pub kernel: &'static str,
    /// QEMU's model, for arm64.
    pub arm64_cpu: Option<&'static str>,
}

pub struct Guest {
    pub machine: Machine,
    qemu: Running,
    commands: usize,
}

impl Machine {
    pub fn is_arm64(self) -> bool {
        self.arm64_cpu.is_some()
    }

    /// Builds a file of `workloads/` into the folder that the guest starts in.
    pub fn compile(self, name: &str, output: &str, flags: &[&str]) {
        fs::create_dir_all("guest/app").unwrap();
        let output = format!("guest/app/{output}");
        if !self.is_arm64() {
            return workloads::compile(name, &output, flags);
        }
        // The header for USDT probes is one for all architectures.
        shell("mkdir -p include/sys; cp /usr/include/*/sys/sdt*.h include/sys");
        run(command(&["aarch64-linux-gnu-gcc", "-O2", "-fomit-frame-pointer", "-Wall", "-Werror"])
            .args(["-isystem", "include", "-o", &output, &workloads::script(name)])
            .args(flags));
    }

    /// Boots with two CPUs, and with whatever has been put under `guest/`.
    pub fn boot(self) -> Guest {
        self.boot_with("-m 1024 -smp 2")
    }

    /// Boots with a clock that counts instructions. A timer can then interrupt any of them, not only
    /// the first after a branch, and a busy host takes no samples away. Two such CPUs starve each other.
    pub fn boot_exact(self) -> Guest {
        self.boot_with("-m 1024 -smp 1 -icount shift=2")
    }

    /// The same, with a large runtime of the rig laid over its root.
    pub fn boot_exact_with(self, runtime: &str) -> Guest {
        shell(&format!(
            "mkdir -p guest; cd {}; cp -a -t $OLDPWD/guest $(ls -d etc usr 2>/dev/null)",
            built(&format!("rig/{runtime}"))
        ));
        self.boot_with("-m 2048 -smp 1 -icount shift=1")
    }

    fn boot_with(self, hardware: &str) -> Guest {
        let stacktap = if self.is_arm64() { "aarch64-unknown-linux-gnu/emulated" } else { "release" };
        shell(&format!(
            "mkdir -p guest/app; cp -r {} {} {}/{{python,ruby}} guest/app",
            built(&format!("{stacktap}/stacktap")),
            built(&format!("rig/{}/brd.ko", self.kernel)),
            workloads::script("")
        ));
        self.launch(&format!("-nic none {hardware}"), "")
    }

    /// `hardware` holds flags of QEMU, and `parameters` those of the kernel.
    pub(crate) fn launch(self, hardware: &str, parameters: &str) -> Guest {
        let (root, qemu, console) = match self.arm64_cpu {
            None => ("amd64", "qemu-system-x86_64".into(), "ttyS0"),
            Some(cpu) => ("arm64", format!("qemu-system-aarch64 -machine virt -cpu {cpu}"), "ttyAMA0"),
        };
        let [root, kernel] =
            [format!("rig/guest-{root}"), format!("rig/{}/vmlinuz", self.kernel)].map(|path| built(&path));
        fs::create_dir_all("guest/app").unwrap();
        fs::write("guest/init", INIT).unwrap();
        shell(&format!(
            "chmod +x guest/init; \
             for folder in {root} guest; do (cd $folder; find . | cpio --quiet -o -H newc); done >initramfs"
        ));
        let qemu = format!(
            "exec {qemu} -accel tcg {hardware} -display none -no-reboot -serial stdio -kernel {kernel} \
             -initrd initramfs -append 'console={console} quiet loglevel=1 panic=-1 {parameters}'"
        );
        let mut qemu = Running::start(&mut command(&["sh", "-c", &qemu]));
        qemu.wait_for_output("<booted>");
        Guest { machine: self, qemu, commands: 0 }
    }
}

impl Guest {
    pub(crate) fn assert_running(&mut self) {
        assert!(self.qemu.is_alive(), "the guest has ended:\n{}", self.qemu.output());
    }

    /// Runs one line that must succeed, and returns its output.
    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        self.commands += 1;
        let (start, end) = (self.qemu.output().len(), format!("<end {}>", self.commands));
        self.qemu.say(&format!("{line}; echo \"<status $?>{end}\""));
        self.qemu.wait_for_output(&end);
        let console = self.qemu.output();
        let (output, status) = console[start..].rsplit_once("<status ").unwrap();
        assert!(status.starts_with("0>"), "`{line}` failed:\n{output}");
        output.trim_start().into()
    }

    /// Runs `stacktap record` with these arguments.
    #[track_caller]
    pub fn record(&mut self, arguments: &str) -> Recording {
        println!("record {arguments}");
        let log = self.shell(&format!("./stacktap record --log-level=debug -o /recording.otlp {arguments}"));
        self.fetch_recording(log)
    }

    /// Records while `work` runs beside the recorder.
    #[track_caller]
    pub fn record_during(&mut self, flags: &str, work: &str) -> Recording {
        self.record_and_end(flags, work, "kill $recorder;")
    }

    /// The same, for work with which the recorder's targets end. A signal would interrupt its naming.
    #[track_caller]
    pub fn record_to_end(&mut self, flags: &str, work: &str) -> Recording {
        self.record_and_end(flags, work, "")
    }

    #[track_caller]
    fn record_and_end(&mut self, flags: &str, work: &str, ending: &str) -> Recording {
        println!("record {flags} during {work}");
        self.shell(&format!(
            ": >/log; ./stacktap record --log-level=debug -o /recording.otlp {flags} >/log 2>&1 & recorder=$!; \
             while kill -0 $recorder && ! grep -q 'DEBUG recording' /log; do sleep 0.1; done"
        ));
        // Each line has its own time limit.
        work.lines().for_each(|line| drop(self.shell(line)));
        let log = self.shell(&format!("{ending} wait $recorder; cat /log"));
        self.fetch_recording(log)
    }

    fn fetch_recording(&mut self, log: String) -> Recording {
        fs::write("packed", self.shell("gzip </recording.otlp | base64 && rm /recording.otlp")).unwrap();
        shell("base64 -d packed | gunzip >recording.otlp");
        Recording { samples: decode_request(&fs::read("recording.otlp").unwrap()), log }
    }
}
