//! `${env:NAME:-default}` and `${file:PATH}`, as the Collector reads them.

use std::collections::HashSet;
use std::path::Path;

use super::mistake::{Location, Mistake};
use super::yaml::{self, Content, Node};

/// A variable or a file may refer to another.
const MAX_DEPTH: usize = 8;
/// The bound on all the text that references insert.
const MAX_BYTES: usize = 16 << 20;
/// Each reference counts as at least this size, so that empty ones cannot multiply without end.
const REFERENCE_BYTES: usize = 1024;

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn substitute(document: &mut Node, variables: Variables<'_>) -> Result<(), Mistake> {
    Substitution { variables, bytes: 0, warnings: HashSet::new() }.in_node(document, 0)
}

struct Substitution<'a> {
    variables: Variables<'a>,
    bytes: usize,
    warnings: HashSet<String>,
}

/// What a reference gives.
enum Found {
    Variable(String),
    File(String),
    Default(String),
    Unset,
}

impl Substitution<'_> {
    fn in_node(&mut self, node: &mut Node, depth: usize) -> Result<(), Mistake> {
        match &mut node.content {
            Content::List(items) => items.iter_mut().try_for_each(|item| self.in_node(item, depth)),
            Content::Mapping(entries) => {
                entries.iter_mut().try_for_each(|entry| self.in_node(&mut entry.value, depth))
            }
            Content::Text(text) if text.contains('$') => {
                let text = std::mem::take(text);
                self.in_text(&text, node.location, depth).map(|substituted| *node = substituted)
            }
            _ => Ok(()),
        }
    }

    fn in_text(&mut self, text: &str, mut location: Location, depth: usize) -> Result<Node, Mistake> {
        let whole = text
            .strip_prefix("${")
            .filter(|rest| closing_brace(rest).is_some_and(|end| end + 1 == rest.len()));
        let Some(reference) = whole.map(|rest| &rest[..rest.len() - 1]) else {
            let content = Content::Text(self.expand(text, &mut location, depth)?);
            return Ok(Node { location, content });
        };
        let found = self.look_up(reference, &mut location, depth)?;
        // A missing value must not become an empty list, which could remove a rule that keeps profiles from
        // being exported.
        let document = match &found {
            Found::Unset => Err(Mistake::at(location, "expected this variable to be set")),
            Found::File(source) if source.trim().is_empty() => {
                Err(Mistake::at(location, "that file is empty; expected at least `{}` or `[]`"))
            }
            Found::Variable(source) | Found::File(source) | Found::Default(source) => {
                self.document(source, location, depth)
            }
        };
        match (self.text_of(found, &mut location, depth), document) {
            (Ok(text), document) => Ok(Node { location, content: Content::Either(text, document.into()) }),
            // A comment in a document may hold a `${` that is no reference.
            (Err(_), Ok(node @ Node { content: Content::List(_) | Content::Mapping(_), .. })) => Ok(node),
            (Err(mistake), _) => Err(mistake),
        }
    }

    fn document(&mut self, source: &str, reference: Location, depth: usize) -> Result<Node, Mistake> {
        let mut document = yaml::parse(source, Some(reference))?;
        self.count(document.bytes(), reference)?;
        self.in_node(&mut document, depth + 1)?;
        Ok(document)
    }

    /// Also updates `location` to say whether any part of the result came from outside the file.
    fn expand(&mut self, mut text: &str, location: &mut Location, depth: usize) -> Result<String, Mistake> {
        let (mut expanded, start) = (String::new(), *location);
        while let Some((before, rest)) = text.split_once('$') {
            expanded.push_str(before);
            let Some(rest) = rest.strip_prefix('{') else {
                expanded.push('$');
                text = rest.strip_prefix('$').unwrap_or(rest);
                continue;
            };
            let not_closed = || Mistake::at(start, "`${` is not closed; write `$$` for a dollar sign");
            let (reference, rest) = rest.split_at(closing_brace(rest).ok_or_else(not_closed)?);
            text = &rest[1..];
            let mut part = start;
            let found = self.look_up(reference, &mut part, depth)?;
            expanded += &self.text_of(found, &mut part, depth)?;
            location.inner_line = location.inner_line.or(part.inner_line);
        }
        Ok(expanded + text)
    }

    fn text_of(&mut self, found: Found, location: &mut Location, depth: usize) -> Result<String, Mistake> {
        let text = match found {
            Found::Variable(text) | Found::Default(text) => text,
            // Editors and `echo` end a file with a line break, which is no part of the token in it.
            Found::File(text) => text.trim().into(),
            Found::Unset => String::new(),
        };
        if text.contains("${") { self.expand(&text, location, depth + 1) } else { Ok(text) }
    }

    fn look_up(&mut self, reference: &str, location: &mut Location, depth: usize) -> Result<Found, Mistake> {
        if depth > MAX_DEPTH {
            return Err(Mistake::at(*location, "the variables or files refer to each other in a circle"));
        }
        self.count(REFERENCE_BYTES, *location)?;
        let found = match reference.split_once(':') {
            Some(("file", path)) => Found::File(self.file(path, *location, depth)?),
            Some(("http" | "https" | "yaml" | "s3" | "secretsmanager" | "googlesecretmanager", rest))
                if !rest.starts_with('-') =>
            {
                let message = "stacktap reads only `${env:NAME}` and `${file:PATH}`: put the value in one";
                return Err(Mistake::at(*location, message));
            }
            _ => self.variable(reference, *location)?,
        };
        if let Found::Variable(text) | Found::File(text) = &found {
            self.count(text.len(), *location)?;
            location.inner_line.get_or_insert(1);
        }
        Ok(found)
    }

    fn variable(&mut self, reference: &str, location: Location) -> Result<Found, Mistake> {
        // A password may hold `${…}` by chance, but hardly `${env:…}`.
        let may_be_named = !location.is_secret() || reference.starts_with("env:");
        let reference = reference.strip_prefix("env:").unwrap_or(reference);
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
        if !is_name(name) {
            // What follows a colon may be a secret that was meant as the default.
            let name = name.split_once(':').map_or(name.into(), |(start, _)| format!("{start}:…"));
            let expected = "expected `${env:NAME}`, `${env:NAME:-default}` or `${file:PATH}`";
            let name = location.quote(&name);
            return Err(Mistake::at(
                location,
                format!("{name} is no name of an environment variable; {expected}"),
            ));
        }
        let found = (self.variables)(name).map(Found::Variable);
        Ok(found.or(default.map(|default| Found::Default(default.into()))).unwrap_or_else(|| {
            let warning = match may_be_named {
                true => format!("the configuration uses the environment variable {name}, which is not set"),
                false => format!("what line {} brings in uses a variable that is not set", location.line),
            };
            self.warn(warning);
            Found::Unset
        }))
    }

    fn file(&mut self, written: &str, location: Location, depth: usize) -> Result<String, Mistake> {
        let path = self.expand(written, &mut { location }, depth + 1)?;
        let mistake = |cause: String| {
            Mistake::at(location, format!("cannot read {}: {cause}", location.quote(written)))
        };
        // Only a regular file is accepted. A pipe could block for ever, and cannot be read again on a reload.
        if !std::fs::metadata(&path).map_err(|error| mistake(error.to_string()))?.is_file() {
            return Err(mistake("expected a regular file".into()));
        }
        let bytes = yaml::read_file(Path::new(&path)).map_err(|error| mistake(error.to_string()))?;
        let text = yaml::decode(&bytes).map_err(|error| mistake(error.to_string()))?;
        if text.trim().is_empty() {
            self.warn(format!("the configuration uses the file {}, which is empty", location.quote(written)));
        }
        Ok(text)
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }

    fn count(&mut self, bytes: usize, location: Location) -> Result<(), Mistake> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            return Err(Mistake::at(location, "expected at most 16 MiB from all variables and files"));
        }
        Ok(())
    }
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_variables(text: &str) -> Result<String, Mistake> {
        let variables = [
            ("A", "1"),
            ("EMPTY", ""),
            ("VIA", "${A}"),
            ("LOOP", "${LOOP}"),
            ("LIKE_YAML", "[a, {b: 007}] # c"),
        ];
        let mut node = Node { location: Location::START, content: Content::Text(text.into()) };
        substitute(&mut node, &|name| match name.strip_prefix("FAN") {
            Some("7") => Some(String::new()),
            Some(level) => Some(format!("${{FAN{}}}", level.parse::<u8>().unwrap() + 1).repeat(100)),
            None => variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string()),
        })?;
        let (Content::Text(text) | Content::Either(text, _)) = node.content else { panic!("it is text") };
        Ok(text)
    }

    #[test]
    fn references_follow_the_collector() {
        for (text, expected) in [
            ("${env:A}-${A}", "1-1"),
            ("$A $$ $${A}", "$A $ ${A}"),
            ("${env:UNSET:-x:y}", "x:y"),
            ("${env:EMPTY:-x}", ""),
            ("${env:UNSET}", ""),
            ("${VIA} ${UNSET:-${A}}", "1 1"),
            ("${LIKE_YAML}", "[a, {b: 007}] # c"),
        ] {
            assert_eq!(with_variables(text).as_deref(), Ok(expected), "{text}");
        }
        for (text, expected) in [
            ("${1A}", "no name"),
            ("${}", "no name"),
            ("${A", "not closed"),
            ("${LOOP}", "in a circle"),
            ("${FAN0}", "at most 16 MiB"),
            ("${https://host/token}", "reads only"),
            ("${file:/dev/zero}", "a regular file"),
            ("${file:/absent}", "cannot read `/absent`: No such file"),
        ] {
            let message = with_variables(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(crate::config::tests::seeded())]

        #[test]
        fn escaped_text_comes_back(text in "[$}{:Aé-]{0,20}") {
            prop_assert_eq!(with_variables(&text.replace('$', "$$")), Ok(text));
        }
    }
}
