//! Numbers and times as people read them. The page's `format.js` writes them alike.

use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

pub fn amount(value: f64, unit: &str) -> String {
    let magnitudes: &[(f64, &str)] = match unit {
        "nanoseconds" => {
            &[(3600e9, " h"), (60e9, " min"), (1e9, " s"), (1e6, " ms"), (1e3, " µs"), (1.0, " ns")]
        }
        "bytes" => &[
            (1024f64 * 1073741824.0, " TiB"),
            (1073741824.0, " GiB"),
            (1048576.0, " MiB"),
            (1024.0, " KiB"),
            (1.0, " B"),
        ],
        _ => &[(1e12, " T"), (1e9, " G"), (1e6, " M")],
    };
    let (size, suffix) = magnitudes.iter().find(|(size, _)| value >= *size).unwrap_or(&(1.0, ""));
    let scaled = value / size;
    let factor = 10f64.powi((2 - scaled.log10().floor().max(-4.0) as i32).max(0));
    format!("{}{suffix}", (scaled * factor).round() / factor)
}

/// Never rounds a part to nothing or to the whole.
pub fn share(share: f64) -> String {
    match share {
        ..=0.0 => "0%".into(),
        ..0.0005 => "<0.1%".into(),
        0.999_999_999_999.. => "100%".into(),
        0.9995.. => ">99.9%".into(),
        _ => format!("{:.1}%", 100.0 * share),
    }
}

pub fn timestamp(unix_nanos: u64) -> Timestamp {
    Timestamp::from_nanosecond(unix_nanos.into()).expect("the library reaches past the year 2554")
}

/// In the local time zone.
pub fn span(span: &Range<u64>) -> String {
    let [start, end] = [span.start, span.end].map(|time| timestamp(time).to_zoned(TimeZone::system()));
    let end_form = if start.date() == end.date() { "%T %Z" } else { "%F %T %Z" };
    format!("from {} to {}", start.strftime("%F %T"), end.strftime(end_form))
}

/// In the local time zone.
pub fn moment(unix_nanos: u64) -> String {
    timestamp(unix_nanos).to_zoned(TimeZone::system()).strftime("%F %T %Z").to_string()
}

/// A whole number has no decimal point.
pub(crate) fn json_number(value: f64) -> serde_json::Value {
    if value.fract() == 0.0 && value.abs() < 9e18 { (value as i64).into() } else { value.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn amounts_have_three_digits() {
        let amounts = [
            (0.0, "count"),
            (7.5, "count"),
            (12345.0, "count"),
            (1.2345e9, "nanoseconds"),
            (2048.0, "bytes"),
        ];
        assert_eq!(
            amounts.map(|(value, unit)| super::amount(value, unit)),
            ["0", "7.5", "12345", "1.23 s", "2 KiB"]
        );
        assert_eq!(
            [0.0, 1e-9, 0.75, 0.9999, 1.0].map(super::share),
            ["0%", "<0.1%", "75.0%", ">99.9%", "100%"]
        );
    }
}
