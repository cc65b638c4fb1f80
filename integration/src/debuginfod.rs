//! elfutils' debuginfod server.

use crate::{Running, built, command, wait_until};

pub struct Debuginfod(pub Running);

impl Debuginfod {
    pub const URL: &str = "http://127.0.0.1:8002/";

    /// Serves the folder `served`, and returns once it has the file with this build id.
    pub fn start(build_id: &str) -> Self {
        let mut server = command(&[
            &built("rig/debuginfod/usr/bin/debuginfod"),
            "-p",
            "8002",
            "-d",
            ":memory:",
            "-F",
            "served",
        ]);
        server.env("LD_LIBRARY_PATH", built("rig/debuginfod/usr/lib/x86_64-linux-gnu"));
        let mut server = Running::start(&mut server);
        let url = format!("{}buildid/{build_id}/debuginfo", Self::URL);
        wait_until("debuginfod has scanned its folder", || {
            assert!(server.is_alive(), "{}", server.output());
            command(&["busybox", "wget", "-qO", "/dev/null", &url]).output().unwrap().status.success()
        });
        Self(server)
    }
}
