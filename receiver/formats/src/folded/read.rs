use hashbrown::HashMap;
use stacktap_model::{FrameKind, Measure};

use super::{MILLION, event_in, measure_of};
use crate::reading::{Builder, Decoded, UNNAMED_EVENT, numbered_lines};

struct Row<'a> {
    names: &'a str,
    whole: u64,
    millionths: u64,
    /// Whether the names end as the first count of two would.
    has_two_counts: bool,
}

impl<'a> Row<'a> {
    /// py-spy writes a count alone for the samples that have no frames.
    fn of(line: &'a str) -> Option<Self> {
        let (names, count) = line.rsplit_once([' ', '\t']).unwrap_or(("", line));
        let (whole, millionths) = count_in(count)?;
        let has_two_counts = !line[names.len()..].starts_with('\t')
            && names.trim_end().rsplit(' ').next().and_then(count_in).is_some();
        Some(Self { names: names.trim_end(), whole, millionths, has_two_counts })
    }
}

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let lines = || numbered_lines(&text).filter(|(line, _)| !is_comment(line));
    let (mut has_events, mut has_fractions, mut has_two_counts) = (true, false, None);
    for (line, number) in lines() {
        let row =
            Row::of(line).ok_or_else(|| format!("line {number} does not end in a space and a count"))?;
        // Only our own files of several events are known to start with the process.
        has_events &= row.names.split(';').nth(1).and_then(event_in).is_some();
        has_fractions |= row.millionths > 0;
        *has_two_counts.get_or_insert(true) &= row.has_two_counts;
    }
    if has_two_counts == Some(true) {
        return Err(
            "each line ends in two counts, as those of a comparison do: give `stacktap diff` the two \
                    profiles or, if the first number is part of a name, put a tab before the second"
                .into(),
        );
    }

    let (mut frames, mut heads, mut stack) = (HashMap::new(), HashMap::new(), Vec::new());
    for row in lines().filter_map(|(line, _)| Row::of(line)) {
        let mut names = row.names.split(';');
        let head = if has_events { names.next().zip(names.next().and_then(event_in)) } else { None };
        let (column, owner) = match heads.get(&head) {
            Some(&known) => known,
            None => {
                let (process, event) = head.unwrap_or(("", UNNAMED_EVENT));
                let (process, event) = (builder.text(process.as_bytes())?, builder.text(event.as_bytes())?);
                let unit = if has_fractions { Measure::Millionths } else { measure_of(&event) }.unit();
                *heads
                    .entry(head)
                    .or_insert((builder.column(&event, unit, 1)?, builder.owner(Some(&process), [])?))
            }
        };
        stack.clear();
        for name in names.rev().filter(|name| !name.is_empty()) {
            stack.push(match frames.get(name) {
                Some(&frame) => frame,
                None => *frames.entry(name).or_insert(frame(name, builder)?),
            });
        }
        let scaled = row.whole.checked_mul(MILLION).and_then(|whole| whole.checked_add(row.millionths));
        let value =
            if has_fractions { scaled.filter(|&value| value <= i64::MAX as u64) } else { Some(row.whole) };
        let stack = builder.stack(&stack)?;
        builder.sample(
            column,
            owner,
            stack,
            0,
            0,
            value.ok_or("a count is too large to have a fraction")?,
        )?;
    }
    Ok(())
}

/// A private method of JavaScript begins with `#` too.
fn is_comment(line: &str) -> bool {
    line.strip_prefix('#').is_some_and(|rest| {
        rest.starts_with([' ', '\t', '#']) || !rest.contains(';') || Row::of(line).is_none()
    })
}

/// The whole part, and the fraction in millionths.
fn count_in(text: &str) -> Option<(u64, u64)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let whole = whole.parse::<i64>().ok()?.try_into().ok().filter(|_| !text.starts_with('-'))?;
    if fraction.is_empty() {
        return Some((whole, 0));
    }
    let is_digits = fraction.bytes().all(|digit| digit.is_ascii_digit());
    let fraction: f64 = format!("0.{fraction}").parse().ok().filter(|_| is_digits)?;
    Some((whole, (fraction * MILLION as f64).round() as u64))
}

/// Understands the suffixes of flamegraph.pl and async-profiler, such as `name_[k]`, py-spy's
/// `name (file.py:12)` and rbspy's `name - file.rb:12`.
fn frame(text: &str, builder: &mut Builder) -> Decoded<u32> {
    // The others tell how the code was compiled, which makes no other function of it.
    let bare = ["_[k]", "_[j]", "_[i]", "_[0]", "_[1]"].iter().find_map(|suffix| text.strip_suffix(suffix));
    let (kind, text) = (text.ends_with("_[k]").then_some(FrameKind::Kernel), bare.unwrap_or(text));
    let located = text.strip_suffix(')').and_then(|text| text.rsplit_once(" (")).or(text.rsplit_once(" - "));
    let located = located.and_then(|(name, place)| {
        let (file, line) = place.rsplit_once(':')?;
        Some((name, file, line.parse().ok()?))
    });
    let (name, file, number) = located.unwrap_or((text, "", 0));
    builder.source_frame(kind, name, file, number)
}
