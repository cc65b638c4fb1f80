//! A YAML document as a tree. Scalars keep their text, since only the key says what type they have.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::Path;

use granit_parser::{Event, Parser, ScalarStyle, StrInput};

use super::MIB;
use super::mistake::{Location, Mistake};

const MAX_FILE_BYTES: u64 = MIB;
const MAX_DEPTH: usize = 32;
/// The bound on the size of the tree once its aliases are expanded.
const MAX_TREE_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Node {
    pub location: Location,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    Null,
    Text(String),
    List(Vec<Node>),
    Mapping(Vec<Entry>),
    /// The value of a `${…}` that stands alone, both as text and as YAML. The key above it decides which is
    /// used.
    Either(String, Box<Result<Node, Mistake>>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub location: Location,
    pub value: Node,
}

/// Stops just past the limit, where [`decode`] refuses it.
pub fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, as Windows saves it.
pub fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Mistake::at(Location::START, "expected a file of at most 1 MiB"));
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if is_damaged {
        let line =
            1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() as u32;
        let message = format!("expected {}: save the file in that encoding", encoding.name());
        return Err(Mistake::at(Location { line, ..Location::START }, message));
    }
    Ok(text.into_owned())
}

/// The one document that is not empty. `reference` is the `${…}` that the text comes from, if any.
pub fn parse(text: &str, reference: Option<Location>) -> Result<Node, Mistake> {
    let parser = Parser::new_from_str(text);
    let mut composer = Composer { text, parser, reference, anchors: HashMap::new(), tree_bytes: 0 };
    let mut document = Node { location: reference.unwrap_or(Location::START), content: Content::Null };
    loop {
        match composer.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(document),
            (Event::DocumentStart { .. }, start) => match (&document.content, composer.node(0)?) {
                (_, None | Some(Node { content: Content::Null, .. })) => {}
                (Content::Null, Some(node)) => document = node,
                _ => return Err(Mistake::at(start, "expected one document: remove this `---`")),
            },
            _ => {}
        }
    }
}

/// Mentions a no-break space near the mistake, as text copied from a web page often has. The parser may
/// notice one only on the next line.
pub fn blame_no_break_space(text: &str, mistake: Mistake) -> Mistake {
    let location = mistake.location();
    let mut near = (1..).zip(text.lines()).filter(|(line, _)| location.line.abs_diff(*line) <= 1);
    match near.find(|(_, text)| text.contains('\u{a0}')) {
        Some((line, _)) if !location.is_secret() => Mistake::at(
            location,
            format!("{mistake}; line {line} has a no-break space, which is no space in YAML"),
        ),
        _ => mistake,
    }
}

struct Composer<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    reference: Option<Location>,
    anchors: HashMap<usize, Node>,
    tree_bytes: usize,
}

impl<'a> Composer<'a> {
    fn locate(&self, marker: &granit_parser::Marker) -> Location {
        let (line, column) = (marker.line() as u32, marker.col() as u32 + 1);
        let inside = |reference| Location { inner_line: Some(line), ..reference };
        self.reference.map_or(Location { line, column, inner_line: None }, inside)
    }

    fn next(&mut self) -> Result<(Event<'a>, Location), Mistake> {
        let error = match self.parser.next() {
            Some(Ok((event, span))) => return Ok((event, self.locate(&span.start))),
            Some(Err(error)) => error,
            None => return Err(Mistake::at(self.reference.unwrap_or(Location::START), "expected more")),
        };
        let line = self.text.lines().nth(error.marker().line().saturating_sub(1)).unwrap_or_default();
        let message = match (self.reference, line.contains("${")) {
            (Some(_), _) => "expected valid YAML, with plain spaces and no tabs".into(),
            (None, true) => format!("{}; inside `[ ]` or `{{ }}`, `${{…}}` needs quotes", error.info()),
            (None, false) => error.info(),
        };
        Err(Mistake::at(self.locate(error.marker()), message))
    }

    /// `None` at the end of a list or a mapping.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Mistake> {
        let (event, location) = self.next()?;
        self.count(event.scalar().map_or(0, |(text, _)| text.len()), depth, location)?;
        let anchor = event.anchor_id();
        let content = match event {
            Event::Scalar { value, style, tag, .. } => {
                let is_null = matches!(style, ScalarStyle::Plain { .. })
                    && tag.is_none_or(|tag| tag.is_yaml_core_schema_tag("null"))
                    && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                if is_null { Content::Null } else { Content::Text(value.into()) }
            }
            Event::SequenceStart { .. } => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                Content::List(items.collect::<Result<_, _>>()?)
            }
            Event::MappingStart { .. } => Content::Mapping(self.entries(depth + 1)?),
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(&anchor_id).cloned();
                let node =
                    node.ok_or_else(|| Mistake::at(location, "expected no alias inside its anchor"))?;
                self.count(node.bytes(), depth + node.height(), location)?;
                node.content
            }
            _ => return Ok(None),
        };
        let node = Node { location, content };
        if let Some(anchor) = anchor {
            self.count(node.bytes(), depth, location)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Mistake> {
        let (mut entries, mut keys, mut merged) = (Vec::new(), HashSet::new(), Vec::new());
        while let Some(Node { location, content }) = self.node(depth)? {
            let (Content::Text(key), Some(mut value)) = (content, self.node(depth)?) else {
                return Err(Mistake::at(location, "expected text as a key"));
            };
            if key == "<<" {
                let sources = if let Content::List(items) = value.content { items } else { vec![value] };
                for source in sources {
                    match source.content {
                        Content::Mapping(entries) => merged.extend(entries),
                        Content::Null => {}
                        _ => return Err(Mistake::at(source.location, "expected a mapping to merge")),
                    }
                }
            } else if keys.insert(key.clone()) {
                // The parser places an empty value where the next key starts.
                if matches!(value.content, Content::Null) {
                    value.location = location;
                }
                entries.push(Entry { key, location, value });
            } else {
                return Err(Mistake::at(location, format!("duplicate key {}", location.quote(&key))));
            }
        }
        entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(entries)
    }

    fn count(&mut self, bytes: usize, depth: usize, location: Location) -> Result<(), Mistake> {
        self.tree_bytes += size_of::<Node>() + bytes;
        if self.tree_bytes > MAX_TREE_BYTES {
            return Err(Mistake::at(location, "expected at most 8 MiB of values, with those of aliases"));
        }
        if depth > MAX_DEPTH {
            return Err(Mistake::at(location, format!("expected at most {MAX_DEPTH} levels")));
        }
        Ok(())
    }
}

impl Node {
    fn height(&self) -> usize {
        match &self.content {
            Content::List(items) => items.iter().map(|item| item.height() + 1).max(),
            Content::Mapping(entries) => entries.iter().map(|entry| entry.value.height() + 1).max(),
            _ => None,
        }
        .unwrap_or(0)
    }

    /// The memory that its values take, roughly.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.content {
                Content::Null => 0,
                Content::Text(text) | Content::Either(text, _) => text.len(),
                Content::List(items) => items.iter().map(Self::bytes).sum(),
                Content::Mapping(entries) => {
                    entries.iter().map(|entry| entry.key.len() + entry.value.bytes()).sum()
                }
            }
    }
}
