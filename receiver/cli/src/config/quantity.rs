//! The numbers and addresses that exporters and telemetry take.

use std::net::SocketAddr;
use std::time::Duration;

use super::value::{FromText, parse_duration};

/// A number that must lie in a range.
macro_rules! ranged {
    ($name:ident($type:ty), $range:expr, $expected:literal) => {
        pub struct $name(pub $type);

        impl FromText for $name {
            const EXPECTED: &str = $expected;

            fn from_text(text: &str) -> Option<Self> {
                text.parse().ok().filter(|number: &$type| $range.contains(number)).map(Self)
            }
        }
    };
}

ranged!(Bytes(u64), 1024..=16 << 30, "a whole number of bytes, from 1024 to 17179869184");
ranged!(RequestBytes(usize), 1024..=64 << 20, "a whole number of bytes, from 1024 to 67108864");
ranged!(Count(u32), 1..=100_000, "a whole number from 1 to 100000");
ranged!(Consumers(usize), 1..=64, "a whole number from 1 to 64");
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

/// Where to listen, if at all.
pub struct Listen(pub Option<SocketAddr>);

impl FromText for Listen {
    const EXPECTED: &str = "an address such as `localhost:13190`, `0.0.0.0:13190` or `[::]:13190`, or `none`";

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "none" => Some(Self(None)),
            _ => text.replacen("localhost:", "127.0.0.1:", 1).parse().ok().map(Some).map(Self),
        }
    }
}
