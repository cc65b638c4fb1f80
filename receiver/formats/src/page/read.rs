use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use prost::encoding::decode_varint;
use stacktap_model::{Attribute, FrameKind, Line, Link, Mapping, clean_text};

use super::{DATA_ELEMENT, Header, Label, NUMBERED_KINDS, PROCESS, VERSION};
use crate::reading::{Builder, Decoded, Owner, entry, json};
use crate::recording::inflate;

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let (_, element) = text.split_once(DATA_ELEMENT).ok_or("it holds no profile")?;
    if !element.starts_with(&format!("{VERSION}\"")) {
        return Err(format!("its data is not of version {VERSION}").into());
    }
    let data = element.split_once('>').and_then(|(_, rest)| rest.split_once('<')).ok_or("it is truncated")?.0;
    let mut packs = data.split_whitespace();
    let (Some(pack), None) = (packs.next(), packs.next()) else {
        return Err("it holds a comparison or a live view, not one profile".into());
    };
    unpack(&inflate(&BASE64.decode(pack)?)?, builder)
}

fn take<const N: usize>(rest: &mut &[u8]) -> Decoded<[u64; N]> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = decode_varint(rest)?;
    }
    Ok(numbers)
}

pub(super) fn unpack(mut bytes: &[u8], builder: &mut Builder) -> Decoded {
    let rest = &mut bytes;
    let length = usize::try_from(decode_varint(rest)?)?;
    let header = rest.split_off(..length).ok_or("it is truncated")?;
    let header: Header = json(header, builder)?;
    builder.cover(
        header.start_micros.saturating_mul(1000),
        header.duration_micros.saturating_sub(1).saturating_mul(1000),
    );
    let columns = header
        .events
        .iter()
        .map(|event| builder.column(&clean(&event.name), &clean(&event.unit), event.scale));
    let columns = columns.collect::<Decoded<Vec<_>>>()?;
    let stacks = stacks(&frames(rest, &header, builder)?, rest, builder)?;

    let (mut clock, mut owners) = (header.start_micros, hashbrown::HashMap::new());
    let count = decode_varint(rest)?;
    let mut after_samples = *rest;
    (0..count).try_for_each(|_| take::<6>(&mut after_samples).map(drop))?;
    let links = links(&mut after_samples, builder)?;
    for _ in 0..count {
        let [event, resource, thread, stack, step, value] = take(rest)?;
        let link = if links.len() > 1 { decode_varint(&mut after_samples)? } else { 0 };
        clock = clock.saturating_add(step);
        let owner = match owners.get(&(resource, thread)) {
            Some(&owner) => owner,
            None => *owners.entry((resource, thread)).or_insert(owner(&header, resource, thread, builder)?),
        };
        let (column, stack) = (*entry(&columns, event, "an event")?, *entry(&stacks, stack, "a stack")?);
        builder.sample(
            column,
            owner,
            stack,
            *entry(&links, link, "a link")?,
            clock.saturating_mul(1000),
            value,
        )?;
    }
    Ok(())
}

/// Returns the builder's number for each link, after a 0 for "no link". A profile without links ends
/// before this list.
fn links(rest: &mut &[u8], builder: &mut Builder) -> Decoded<Vec<u32>> {
    let mut links = vec![0];
    for _ in 0..if rest.is_empty() { 0 } else { decode_varint(rest)? } {
        let (trace_id, span_id) = rest.split_off(..24).ok_or("it is truncated")?.split_at(16);
        links.push(builder.link(Link::new(trace_id, span_id))?);
    }
    Ok(links)
}

fn clean(text: &str) -> String {
    clean_text(text.as_bytes())
}

/// Returns the frame of each place, or `None` for a place that names a process.
fn frames(rest: &mut &[u8], header: &Header, builder: &mut Builder) -> Decoded<Vec<Option<u32>>> {
    let names = NUMBERED_KINDS.into_iter().chain(header.kinds.iter().map(|name| &**name));
    let kinds: Vec<_> = names.map(FrameKind::named).collect();
    let mut frames = Vec::new();
    for _ in 0..decode_varint(rest)? {
        let [kind, name, file, module, line] = take(rest)?;
        let text = |index| entry(&header.texts, index, "a text").map(|text| clean(text));
        let line =
            Line { function: builder.function([&text(name)?, "", &text(file)?], 0)?, number: line as u32 };
        let mapping =
            Arc::new(Mapping { file_name: builder.text(text(module)?.as_bytes())?, ..Mapping::default() });
        let kind =
            (kind != u64::from(PROCESS)).then(|| entry(&kinds, kind - 1, "a kind of frame")).transpose()?;
        frames.push(kind.map(|&kind| builder.frame(kind, Some(mapping), 0, [line].into())).transpose()?);
    }
    Ok(frames)
}

fn stacks(frames: &[Option<u32>], rest: &mut &[u8], builder: &mut Builder) -> Decoded<Vec<u32>> {
    let (mut stacks, mut path) = (Vec::new(), Vec::new());
    for _ in 0..decode_varint(rest)? {
        let [shared, own] = take(rest)?;
        path.truncate(shared as usize);
        builder.charge((own as usize).min(usize::MAX / 16) * 8)?;
        for _ in 0..own {
            let frame = *entry(frames, decode_varint(rest)?, "a place")?;
            if frame.is_none() && !path.is_empty() {
                return Err("a process is inside a stack".into());
            }
            path.push(frame);
        }
        stacks.push(builder.stack(&path.iter().rev().flatten().copied().collect::<Vec<_>>())?);
    }
    Ok(stacks)
}

fn owner(header: &Header, resource: u64, thread: u64, builder: &mut Builder) -> Decoded<Owner> {
    let resource = entry(&header.resources, resource, "a resource")?;
    let attributes = resource.attributes.iter().map(|(key, label)| match label {
        Label::Text(text) => Attribute::text(clean(key), clean(text)),
        Label::Integer(number) => Attribute::integer(clean(key), *number),
    });
    let thread = thread.checked_sub(1).map(|index| entry(&header.threads, index, "a thread")).transpose()?;
    let thread = thread.map(|(id, name)| {
        [Attribute::integer("thread.id", *id), Attribute::text("thread.name", clean(name))]
    });
    let name = builder.text(resource.name.as_bytes())?;
    builder.owner(Some(&name), attributes.chain(thread.into_iter().flatten()))
}
