//! Web applications that we did not write, as Debian ships them, each with two forked workers.

use std::net::TcpStream;

use crate::process::{Running, command, wait_until};
use crate::workloads::script;

pub struct WebApp {
    pub server: Running,
    port: u16,
    page: &'static str,
}

impl WebApp {
    /// httpbin, a Flask application, under gunicorn.
    pub fn python() -> Self {
        let words = ["gunicorn", "--bind=127.0.0.1:8001", "--workers=2", "--threads=2", "httpbin:app"];
        Self::start(&words, 8001, "/anything/orders?customer=7", "Booting worker")
    }

    /// YARD's documentation server, under Puma.
    pub fn ruby() -> Self {
        let rackup = script("ruby/config.ru");
        let words = [
            "puma",
            "--bind=tcp://127.0.0.1:8002",
            "--workers=2",
            "--threads=1:1",
            "--preload",
            "--quiet",
            &rackup,
        ];
        Self::start(&words, 8002, "/docs/Set", "booted in")
    }

    fn start(words: &[&str], port: u16, page: &'static str, booted: &str) -> Self {
        let mut server = Running::start(command(words).env("LC_ALL", "C.UTF-8"));
        server.wait_for_output(booted);
        wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { server, port, page }
    }

    pub fn load(&self, seconds: u64) -> Running {
        let (duration, url) =
            (format!("--duration={seconds}"), format!("http://127.0.0.1:{}{}", self.port, self.page));
        Running::start(&mut command(&[
            "wrk",
            "--threads=1",
            "--connections=4",
            "--timeout=30",
            &duration,
            &url,
        ]))
    }
}
