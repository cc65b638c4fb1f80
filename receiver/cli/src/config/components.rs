//! A block of receivers, processors, exporters or extensions. The part of an id before `/` is its type.

use super::mistake::{Location, Mistake};
use super::reader::{Located, Reader};
use super::value::Value;

pub trait Component: Sized {
    /// As in "unknown exporter".
    const NOUN: &str;
    const TYPES: &[&str];
    /// What to do about a type of the Collector's that stacktap lacks.
    const OTHERWISE: &str;

    /// `None` for an unknown type. `id` is the place of the component's id.
    fn read(kind: &str, id: Location, keys: Reader<'_>) -> Result<Option<Self>, Mistake>;
}

pub struct Defined<T> {
    pub id: String,
    pub location: Location,
    pub component: T,
}

pub fn read_block<T: Component>(block: Option<Reader<'_>>) -> Result<Vec<Defined<T>>, Mistake> {
    let Some(block) = block else { return Ok(Vec::new()) };
    let mut defined = Vec::new();
    for entry in block.entries()? {
        let (kind, location) = (entry.key.split('/').next().unwrap_or_default(), entry.location);
        let component = T::read(kind, location, block.inside(&entry.value))?.ok_or_else(|| {
            let (noun, kind, types) = (T::NOUN, location.quote(kind), T::TYPES.join("`, `"));
            let one_of = if T::TYPES.len() > 1 { "one of " } else { "" };
            let message = format!("unknown {noun} type {kind}, expected {one_of}`{types}`; {}", T::OTHERWISE);
            Mistake::at(location, message)
        })?;
        defined.push(Defined { id: entry.key.clone(), location, component });
    }
    Ok(defined)
}

impl<T> Defined<T> {
    pub fn build<U>(
        self,
        build: impl FnOnce(T, Location) -> Result<U, Mistake>,
    ) -> Result<Defined<U>, Mistake> {
        let Self { id, location, component } = self;
        Ok(Defined { id, location, component: build(component, location)? })
    }
}

pub type Id = Located<Value<String>>;

/// The components that these ids name, in their order.
pub fn look_up<'a, T>(
    ids: &[Id],
    noun: &str,
    defined: &'a [Defined<T>],
) -> Result<Vec<&'a Defined<T>>, Mistake> {
    let find = |(index, Located { value: Value(id), location }): (usize, &Id)| {
        let shown = location.quote(id);
        if ids[..index].iter().any(|earlier| earlier.value.0 == *id) {
            return Err(Mistake::at(*location, format!("expected {shown} only once in this list")));
        }
        defined.iter().find(|known| known.id == *id).ok_or_else(|| {
            let known: Vec<_> = defined.iter().map(|known| known.location.quote(&known.id)).collect();
            let known = if known.is_empty() { "there is none".into() } else { known.join(", ") };
            Mistake::at(*location, format!("unknown {noun} {shown}, expected one under `{noun}s`: {known}"))
        })
    };
    ids.iter().enumerate().map(find).collect()
}
