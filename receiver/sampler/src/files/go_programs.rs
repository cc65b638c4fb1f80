//! Which executables are Go's, and what has been read from those.

use hashbrown::HashMap;
use stacktap_binary::Executable;
use stacktap_model::BuildIds;

const MAX_KNOWN_PROGRAMS: usize = 4096;

/// By the key of the executable, which a rebuilt one may have too. `None` for one in another language.
pub struct GoPrograms<Layout>(HashMap<u64, Option<(BuildIds, Layout)>>);

impl<Layout> Default for GoPrograms<Layout> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<Layout> GoPrograms<Layout> {
    /// If so, its file need not be opened.
    pub fn is_other(&self, key: u64) -> bool {
        matches!(self.0.get(&key), Some(None))
    }

    /// `None` for a program in another language.
    pub fn layout(
        &mut self,
        key: u64,
        file: &Executable,
        read: fn(&Executable) -> Layout,
    ) -> Option<&Layout> {
        if self.0.len() >= MAX_KNOWN_PROGRAMS {
            self.0.clear();
        }
        let known = self.0.entry(key).or_default();
        if known.as_ref().is_none_or(|(build_ids, _)| build_ids != file.build_ids()) {
            *known = file.is_go().then(|| (file.build_ids().clone(), read(file)));
        }
        known.as_ref().map(|(_, layout)| layout)
    }
}
