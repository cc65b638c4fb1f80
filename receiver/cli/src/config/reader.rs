//! Deserializes a file's YAML tree into the structs of its blocks, and gives each mistake its location.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{
    self, Deserialize, Deserializer, Expected, IntoDeserializer, MapAccess, Unexpected, Visitor,
};

use super::collector_keys;
use super::mistake::{Location, Mistake, Notes};
use super::yaml::{Content, Entry, Node};

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub location: Location,
    content: &'a Content,
    pub notes: &'a Notes,
}

impl<'a> Reader<'a> {
    pub fn new(node: &'a Node, notes: &'a Notes) -> Self {
        Self { location: node.location, content: &node.content, notes }
    }

    pub fn read<T: Deserialize<'a>>(self) -> Result<T, Mistake> {
        T::deserialize(self).map_err(|mistake| mistake.or_at(self.location))
    }

    pub fn inside(self, node: &'a Node) -> Self {
        Self::new(node, self.notes)
    }

    pub fn text(self) -> Option<&'a str> {
        match self.content {
            Content::Text(text) | Content::Either(text, _) => Some(text),
            _ => None,
        }
    }

    /// What a `${…}` gives is taken as YAML.
    fn collection(self) -> Result<&'a Content, Mistake> {
        match self.content {
            Content::Either(_, document) => match &**document {
                Ok(document) => self.inside(document).collection(),
                Err(mistake) => Err(mistake.clone()),
            },
            content => Ok(content),
        }
    }

    pub fn entries(self) -> Result<&'a [Entry], Mistake> {
        match self.collection()? {
            Content::Mapping(entries) => Ok(entries),
            Content::Null => Ok(&[]),
            _ => Err(Mistake::at(self.location, "expected a mapping")),
        }
    }

    pub fn items(self) -> Result<&'a [Node], Mistake> {
        match self.collection()? {
            Content::List(items) => Ok(items),
            Content::Null => Ok(&[]),
            _ => Err(Mistake::at(self.location, "expected a list")),
        }
    }

    /// The entries with one of the `own` keys. Any other key must be one of the Collector's in this block.
    pub fn own_entries(self, block: &str, own: &[&str]) -> Result<Vec<&'a Entry>, Mistake> {
        let (entries, others): (Vec<_>, Vec<_>) =
            self.entries()?.iter().partition(|entry| own.contains(&&*entry.key));
        others.into_iter().try_for_each(|entry| collector_keys::check(block, own, entry, self))?;
        Ok(entries)
    }

    fn visit_entries<V: Visitor<'a>>(
        self,
        entries: impl IntoIterator<Item = &'a Entry>,
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        let pairs = entries.into_iter().map(|entry| (Key(entry), self.inside(&entry.value)));
        visitor.visit_map(MapDeserializer::new(pairs)).map_err(|mistake| mistake.or_at(self.location))
    }
}

fn visit_text<'a, V: Visitor<'a>>(text: &str, location: Location, visitor: V) -> Result<V::Value, Mistake> {
    let discreet = location.is_secret().then(|| format!("expected {}", &visitor as &dyn Expected));
    let visited: Result<_, Mistake> = visitor.visit_str(text);
    visited.map_err(|mistake| discreet.map_or(mistake.or_at(location), |words| Mistake::at(location, words)))
}

impl<'a> Deserializer<'a> for Reader<'a> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        match self.collection() {
            Ok(Content::List(_)) => self.deserialize_seq(visitor),
            Ok(Content::Mapping(_)) => self.deserialize_map(visitor),
            Ok(Content::Null) => visitor.visit_unit().map_err(|error: Mistake| error.or_at(self.location)),
            _ => self.deserialize_string(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let found = match self.content {
            Content::Text(text) | Content::Either(text, _) => {
                return visit_text(text, self.location, visitor);
            }
            Content::Null => Unexpected::Unit,
            Content::List(_) => Unexpected::Seq,
            Content::Mapping(_) => Unexpected::Map,
        };
        Err(<Mistake as de::Error>::invalid_type(found, &visitor).or_at(self.location))
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        if matches!(self.content, Content::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let items = SeqDeserializer::new(self.items()?.iter().map(|item| self.inside(item)));
        visitor.visit_seq(items).map_err(|mistake| mistake.or_at(self.location))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.visit_entries(self.entries()?, visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        block: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        self.visit_entries(self.own_entries(block, keys)?, visitor)
    }

    /// Only [`Located`] asks for this.
    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        let Location { line, column, inner_line } = self.location;
        let location = vec![line, column, inner_line.unwrap_or(0)];
        visitor.visit_map(MapDeserializer::new(std::iter::once((location, self))))
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct
        enum identifier ignored_any
    }
}

impl<'a> IntoDeserializer<'a, Mistake> for Reader<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Key<'a>(&'a Entry);

impl<'a> Deserializer<'a> for Key<'a> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visit_text(&self.0.key, self.0.location, visitor)
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'a> IntoDeserializer<'a, Mistake> for Key<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// A value with its location, for reporting a mistake that only shows in combination with other values.
pub struct Located<T> {
    pub value: T,
    pub location: Location,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pair<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Pair<T> {
            type Value = Located<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a place and a value")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut pair: A) -> Result<Located<T>, A::Error> {
                let ([line, column, inner_line], value): ([u32; 3], T) =
                    pair.next_entry()?.ok_or_else(|| de::Error::invalid_length(0, &self))?;
                let inner_line = (inner_line > 0).then_some(inner_line);
                Ok(Located { value, location: Location { line, column, inner_line } })
            }
        }

        deserializer.deserialize_newtype_struct("Located", Pair(PhantomData))
    }
}
