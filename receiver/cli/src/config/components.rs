//! A block of exporters or processors. The part of an id before `/` says which keys it takes.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

pub trait Component: Sized {
    /// Reads the map's next value as the keys of this type.
    fn read<'de, A: MapAccess<'de>>(kind: &str, map: &mut A) -> Result<Self, A::Error>;
}

pub struct Components<T>(pub Vec<(Spanned<String>, T)>);

/// A component with nothing under it takes every default.
pub fn keys<'de, T: Default + Deserialize<'de>, A: MapAccess<'de>>(map: &mut A) -> Result<T, A::Error> {
    Ok(map.next_value::<Option<T>>()?.unwrap_or_default())
}

impl<'de, T: Component> Deserialize<'de> for Components<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Component> Visitor<'de> for Components<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping of ids, each a type or `type/name`")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(id) = map.next_key::<Spanned<String>>()? {
            let component = T::read(id.value.split('/').next().unwrap_or_default(), &mut map)?;
            self.0.push((id, component));
        }
        Ok(self)
    }
}
