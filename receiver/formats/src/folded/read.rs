use hashbrown::HashMap;
use stacktap_model::{FrameKind, Line, clean_text};

use crate::reading::{Builder, Decoded, UNNAMED_EVENT};

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined have a byte order mark each.
    let lines = || {
        let lines = text.lines().flat_map(|line| line.split('\r')).zip(1..);
        lines
            .map(|(line, number)| (line.trim_start_matches('\u{feff}').trim(), number))
            .filter(|line| !line.0.is_empty())
    };
    // Only our own files of several events are known to start with the process.
    let has_events = lines().all(|(line, _)| line.split(';').nth(1).and_then(event_in).is_some());
    let (mut frames, mut heads, mut stack) = (HashMap::new(), HashMap::new(), Vec::new());
    for (line, number) in lines() {
        let parts = line.rsplit_once([' ', '\t']).and_then(|(names, count)| Some((names, count_in(count)?)));
        let Some((names, count)) = parts else {
            if line.starts_with('#') {
                continue;
            }
            return Err(format!("line {number} does not end in a space and a whole number").into());
        };
        let mut names = names.trim_end().split(';');
        let head = if has_events { names.next().zip(names.next().and_then(event_in)) } else { None };
        let (column, owner) = match heads.get(&head) {
            Some(&known) => known,
            None => {
                let (process, event) = head.unwrap_or(("", UNNAMED_EVENT));
                let (process, event) = (builder.text(process.as_bytes())?, builder.text(event.as_bytes())?);
                let column =
                    builder.column(&event, if event == "off_cpu" { "nanoseconds" } else { "count" }, 1)?;
                *heads.entry(head).or_insert((column, builder.owner(Some(&process), [])?))
            }
        };
        stack.clear();
        for name in names.rev().filter(|name| !name.is_empty()) {
            stack.push(match frames.get(name) {
                Some(&frame) => frame,
                None => *frames.entry(name).or_insert(frame(name, builder)?),
            });
        }
        let stack = builder.stack(&stack)?;
        builder.sample(column, owner, stack, 0, 0, count)?;
    }
    Ok(())
}

/// Some tools write `12.0`.
fn count_in(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let count = whole.parse::<i64>().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))?;
    count.try_into().ok()
}

fn event_in(frame: &str) -> Option<&str> {
    let name = frame.strip_prefix('[')?.strip_suffix(']')?;
    let source = name.split_once(':').map(|(source, _)| source);
    (matches!(name, "cpu" | "off_cpu")
        || matches!(source, Some("tracepoint" | "kprobe" | "uprobe" | "usdt" | "perf")))
    .then_some(name)
}

/// Understands perf's `name_[k]`, py-spy's `name (file.py:12)` and rbspy's `name - file.rb:12`.
fn frame(text: &str, builder: &mut Builder) -> Decoded<u32> {
    let text = clean_text(text.as_bytes());
    let kernel_name = text.strip_suffix("_[k]");
    let located = text.strip_suffix(')').and_then(|text| text.rsplit_once(" (")).or(text.rsplit_once(" - "));
    let located = located.and_then(|(name, place)| {
        let (file, line) = place.rsplit_once(':')?;
        Some((name, file, line.parse().ok()?))
    });
    let (name, file, number) = located.unwrap_or((kernel_name.unwrap_or(&text), "", 0));
    let line = Line { function: builder.function([name, "", file], 0)?, number };
    builder.frame(kernel_name.map(|_| FrameKind::Kernel), None, 0, [line].into())
}
