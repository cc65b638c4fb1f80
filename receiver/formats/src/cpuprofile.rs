//! V8's `.cpuprofile`, as Chrome and `node --cpu-prof` write it: a tree of calls, and the node of each sample.

use hashbrown::HashMap;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use stacktap_model::FrameKind;

use crate::reading::{Builder, Decoded, json};

const JAVASCRIPT: FrameKind = FrameKind::script("v8js");

/// Times are in microseconds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    nodes: Vec<Node>,
    start_time: f64,
    end_time: f64,
    #[serde(default)]
    samples: Vec<u64>,
    #[serde(default)]
    time_deltas: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: u64,
    call_frame: CallFrame,
    #[serde(default)]
    children: Vec<u64>,
    parent: Option<u64>,
    #[serde(default)]
    hit_count: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallFrame {
    function_name: String,
    #[serde(default)]
    url: String,
    /// Of the declaration, counted from 0.
    line_number: Option<i32>,
}

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let file: File = json(bytes, builder)?;
    if !file.time_deltas.is_empty() && file.time_deltas.len() != file.samples.len() {
        return Err(
            format!("it has {} times for {} samples", file.time_deltas.len(), file.samples.len()).into()
        );
    }
    let mut stacks = Stacks::of(&file.nodes, builder)?;
    let hits =
        file.nodes.iter().filter(|_| file.samples.is_empty()).map(|node| (node.id, node.hit_count.into()));
    let samples: Vec<(u64, u64)> = file.samples.iter().map(|&id| (id, 1)).chain(hits).collect();
    let nanos = |micros: f64| (1000.0 * micros) as u64;
    let duration = nanos(file.end_time - file.start_time);
    builder.cover(0, duration);

    // The first sample comes late, by the time that the profiler takes to start.
    let count = samples.iter().map(|sample| sample.1).sum::<u64>();
    let period = match &file.time_deltas[..] {
        [_, rest @ ..] if !rest.is_empty() => nanos(rest.iter().sum::<f64>() / rest.len() as f64),
        _ => duration / count.max(1),
    };
    let column = builder.column("cpu", if period > 1 { "nanoseconds" } else { "count" }, period)?;
    let (owner, mut clock) = (builder.owner(None, [])?, 0.0);
    for (index, (id, value)) in samples.into_iter().enumerate() {
        clock += file.time_deltas.get(index).unwrap_or(&0.0);
        if let Some(stack) = stacks.of_node(id, builder)? {
            builder.sample(column, owner, stack, 0, nanos(clock), value)?;
        }
    }
    Ok(())
}

struct Stacks<'a> {
    /// Each node's name and frame.
    nodes: HashMap<u64, (&'a str, u32)>,
    parents: HashMap<u64, u64>,
    known: HashMap<u64, u32>,
}

impl<'a> Stacks<'a> {
    fn of(nodes: &'a [Node], builder: &mut Builder) -> Decoded<Self> {
        let mut this = Self { nodes: HashMap::new(), parents: HashMap::new(), known: HashMap::new() };
        for Node {
            id, call_frame: CallFrame { function_name, url, line_number }, children, parent, ..
        } in nodes
        {
            let name = if function_name.is_empty() { "(anonymous)" } else { function_name };
            let path = url.strip_prefix("file://").map(|path| percent_decode_str(path).decode_utf8_lossy());
            let line = line_number.map_or(0, |line| line.saturating_add(1).max(0) as u32);
            let kind = (!url.is_empty()).then_some(JAVASCRIPT);
            this.nodes
                .insert(*id, (name, builder.source_frame(kind, name, path.as_deref().unwrap_or(url), line)?));
            this.parents
                .extend(children.iter().map(|&child| (child, *id)).chain(parent.map(|parent| (*id, parent))));
        }
        Ok(this)
    }

    /// `None` while the program was idle, which takes no CPU time.
    fn of_node(&mut self, id: u64, builder: &mut Builder) -> Decoded<Option<u32>> {
        if let Some(&stack) = self.known.get(&id) {
            return Ok(Some(stack));
        }
        let mut frames = Vec::new();
        for (depth, id) in std::iter::successors(Some(id), |id| self.parents.get(id).copied()).enumerate() {
            match self.nodes.get(&id).ok_or("it refers to a node that it does not have")? {
                _ if depth >= self.nodes.len() => return Err("a node is its own caller".into()),
                ("(idle)", _) if depth == 0 => return Ok(None),
                ("(root)", _) if !self.parents.contains_key(&id) => {}
                (_, frame) => frames.push(*frame),
            }
        }
        Ok(Some(*self.known.entry(id).or_insert(builder.stack(&frames)?)))
    }
}
