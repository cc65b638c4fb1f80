use std::hash::Hash;

use hashbrown::HashMap;

/// Numbers distinct values from 1, since OTLP and pprof both keep 0 for "none".
pub struct Interner<K>(HashMap<K, u32>);

impl<K> Default for Interner<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq> Interner<K> {
    /// The value's number, and whether it has just been given it.
    pub fn intern(&mut self, value: K) -> (u32, bool) {
        let next = self.0.len() as u32 + 1;
        let number = *self.0.entry(value).or_insert(next);
        (number, number == next)
    }
}
