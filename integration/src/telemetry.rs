//! The agent's probes and metrics, as a client sees them.

use std::io::{Read, Write};
use std::net::TcpStream;

/// The status and the body.
pub fn get(path: &str) -> (u16, String) {
    get_from("127.0.0.1:13190", path)
}

pub fn get_from(address: &str, path: &str) -> (u16, String) {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
}

/// One scrape.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Metrics {
    pub fn scrape() -> Self {
        Self(get("/metrics").1)
    }

    /// The sum of the series of `stacktap_NAME` whose labels contain this text.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &str) -> f64 {
        let series = self.0.lines().filter_map(|line| line.strip_prefix("stacktap_")?.strip_prefix(name));
        let series = series.filter(|rest| rest.starts_with(['{', ' ']) && rest.contains(labels));
        let values = series.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values
            .reduce(|sum, value| sum + value)
            .unwrap_or_else(|| panic!("no {name} with {labels} in:\n{}", self.0))
    }

    #[track_caller]
    pub fn of(&self, exporter: &str, name: &str) -> u64 {
        self.sum(&format!("exporter_{name}"), &format!("exporter=\"{exporter}\"")) as u64
    }
}
