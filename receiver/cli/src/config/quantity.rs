//! Numbers that must lie in a range, limits of time, and addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::value::{FromText, parse_duration, parse_number, parse_size};

/// A number that must lie in a range.
macro_rules! ranged {
    ($name:ident($type:ty), $range:expr, $expected:literal) => {
        ranged!($name($type), $range, $expected, parse_number);
    };
    ($name:ident($type:ty), $range:expr, $expected:literal, $parse:expr) => {
        #[derive(Clone, Copy)]
        pub struct $name(pub $type);

        impl FromText for $name {
            const EXPECTED: &str = $expected;

            fn from_text(text: &str) -> Option<Self> {
                $parse(text).filter(|number: &$type| $range.contains(number)).map(Self)
            }
        }
    };
}

ranged!(Frequency(u32), 1..=10_000, "a whole number of samples per second, from 1 to 10000");
ranged!(Every(u64), 1..=1_000_000_000, "a whole number from 1 to 1000000000");
ranged!(RateLimit(u32), 1..=1_000_000, "samples per second, from 1 to 1000000");
ranged!(Bytes(u64), 1024..=16 << 30, "a size from 1KiB to 16GiB, such as `16MiB`, or bytes", parse_size);
ranged!(RequestBytes(usize), 1024..=64 << 20, "a size from 1KiB to 64MiB, such as `4MB`, or bytes", |text| {
    parse_size(text).map(|bytes| bytes as usize)
});
ranged!(Count(u32), 1..=100_000, "a whole number from 1 to 100000");
ranged!(Port(u16), 1..=65_535, "a port from 1 to 65535");
ranged!(Percentage(u32), 0..=100, "a whole number from 0 to 100");
ranged!(CountOrZero(u32), 0..=u32::MAX, "a whole number");
ranged!(Multiplier(f64), 1.0..=10.0, "a number from 1 to 10");
ranged!(Fraction(f64), 0.0..=1.0, "a number from 0 to 1");

/// Zero means no limit.
pub struct Limit(pub Option<Duration>);

impl FromText for Limit {
    const EXPECTED: &str = "a duration such as `5m`, or `0` for no limit";

    fn from_text(text: &str) -> Option<Self> {
        let time = if text == "0" { Duration::ZERO } else { parse_duration(text)? };
        Some(Self(Some(time).filter(|time| !time.is_zero())))
    }
}

impl Limit {
    /// The timeout of one attempt to send. "No limit" becomes a year, since gRPC sends the deadline to the
    /// server.
    pub fn timeout(self) -> Duration {
        self.0.unwrap_or(Duration::from_secs(365 * 86_400))
    }
}

/// Where to listen, if at all.
pub struct Listen(pub Option<SocketAddr>);

impl FromText for Listen {
    const EXPECTED: &str = "an address such as `localhost:13190`, `0.0.0.0:13190` or `[::]:13190`, or `none`";

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "none" => Some(Self(None)),
            _ => SocketAddr::from_text(text).map(Some).map(Self),
        }
    }
}

impl FromText for SocketAddr {
    const EXPECTED: &str = "an address such as `localhost:13133`, `0.0.0.0:13133` or `[::]:13133`";

    fn from_text(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        text.parse().ok().or_else(|| {
            let host = IpAddr::from_text(host).filter(IpAddr::is_ipv4)?;
            Some(Self::new(host, port.parse().ok()?))
        })
    }
}

impl FromText for IpAddr {
    const EXPECTED: &str = "`localhost` or an IP address";

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            "" => Some(Ipv4Addr::UNSPECIFIED.into()),
            _ => text.trim_matches(['[', ']']).parse().ok(),
        }
    }
}
