//! Times as people give them.

use std::ops::Range;
use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::{Span, Timestamp, Zoned};

#[derive(Clone, Debug)]
pub enum Moment {
    Ago(Span),
    /// On the local clock, as is `Local`.
    OfDay(Time),
    Local(DateTime),
    Exact(Timestamp),
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let clock =
            |text: &str| format!("{}{text}", if text.find(':') == Some(1) { "0" } else { "" }).parse().ok();
        // The library would also take `0300` for a time of day, `03:00:00` for a length of time, and a date with an
        // offset for a local one.
        let has_unit = text.ends_with(char::is_alphabetic) && !text.contains(':');
        let has_offset = text.get(11..).is_some_and(|time| time.contains(['+', '-']));
        let found = match text {
            "now" => Some(Self::Ago(Span::new())),
            _ if has_unit => text.parse().ok().map(|span: Span| Self::Ago(span.abs())),
            _ if text.contains(':') && !text.contains(['-', '+']) => clock(text).map(Self::OfDay),
            _ if has_offset || text.ends_with(['Z', 'z']) => text.parse().ok().map(Self::Exact),
            _ => text.parse().ok().filter(|_| text.contains('-')).map(Self::Local),
        };
        found.ok_or_else(|| {
            "expected a time such as 15m (ago), 03:00, '2026-05-17 03:00' or 2026-05-17T03:00:00Z".into()
        })
    }
}

impl Moment {
    /// A time of day is the first one after `after`, or else the last one up to `now`.
    fn at(&self, now: &Zoned, after: Option<&Zoned>) -> Result<Zoned, jiff::Error> {
        let zone = now.time_zone().clone();
        match (self, after) {
            (Self::Ago(span), _) => now.checked_sub(span),
            (Self::Local(time), _) => time.to_zoned(zone),
            (Self::Exact(time), _) => Ok(time.to_zoned(zone)),
            (Self::OfDay(time), Some(after)) => {
                let day = if *time > after.time() { after.date() } else { after.date().tomorrow()? };
                day.to_datetime(*time).to_zoned(zone)
            }
            (Self::OfDay(time), None) => {
                let day = if *time <= now.time() { now.date() } else { now.date().yesterday()? };
                day.to_datetime(*time).to_zoned(zone)
            }
        }
    }
}

/// In nanoseconds since 1970.
pub fn range(from: Option<&Moment>, to: Option<&Moment>, now: &Zoned) -> Result<Range<u64>, String> {
    let out_of_range = |error| format!("that time is out of range: {error}");
    let from = from.map(|from| from.at(now, None)).transpose().map_err(out_of_range)?;
    let to = to.map(|to| to.at(now, from.as_ref())).transpose().map_err(out_of_range)?;
    let nanos = |time: &Zoned| time.timestamp().as_nanosecond().clamp(0, u64::MAX.into()) as u64;
    match from.as_ref().zip(to.as_ref()) {
        Some((from, to)) if from >= to => {
            Err(format!("`from` is {from:.0}, which is not before `to`, {to:.0}"))
        }
        _ => Ok(from.as_ref().map_or(0, nanos)..to.as_ref().map_or(u64::MAX, nanos)),
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::{TimeZone, offset};

    use super::*;

    fn resolve(from: &str, to: &str) -> Result<String, String> {
        let now = "2026-05-17T03:30+02:00".parse::<Timestamp>().unwrap().to_zoned(TimeZone::fixed(offset(2)));
        let range = range(Some(&from.parse()?), Some(&to.parse()?), &now)?;
        let show =
            |nanos: u64| Timestamp::from_nanosecond(nanos.into()).unwrap().to_zoned(now.time_zone().clone());
        Ok(format!("{} {}", show(range.start).strftime("%d-%T"), show(range.end).strftime("%d-%T")))
    }

    #[test]
    fn each_form_gives_its_time() {
        for (from, to, expected) in [
            ("15m", "now", "17-03:15:00 17-03:30:00"),
            ("2d", "1h30m ago", "15-03:30:00 17-02:00:00"),
            ("3:00", "04:00", "17-03:00:00 17-04:00:00"),
            ("23:00", "01:00:30", "16-23:00:00 17-01:00:30"),
            ("2026-05-16", "2026-05-16 03:00", "16-00:00:00 16-03:00:00"),
            ("2026-05-16T01:00:00Z", "2026-05-16T01:00:00-05:00", "16-03:00:00 16-08:00:00"),
        ] {
            assert_eq!(resolve(from, to).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn what_could_mean_several_times_is_refused() {
        for text in ["15", "0300", "20260516", "25:00", "03:00+02:00", "3am", ""] {
            assert!(resolve(text, "now").unwrap_err().starts_with("expected a time"), "{text}");
        }
        assert!(resolve("5m", "10m").unwrap_err().contains("not before"));
    }

    #[test]
    fn fuzz_moment() {
        let seeds = ["1h30m ago", "3:00", "2026-05-16 03:00", "2026-05-16T01:00:00-05:00"];
        stacktap_fuzz::run("moment", &seeds, |text| resolve(&String::from_utf8_lossy(text), "now").is_ok());
    }
}
