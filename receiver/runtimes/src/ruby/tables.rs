//! The ways to the names of methods and classes, which only a live process can show.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use stacktap_binary::Executable;
use stacktap_ebpf::abi::RubyLayout;

use super::classes::Classes;
use super::objects::Objects;
use super::symbols::Symbols;
use crate::common::lock;
use crate::common::memory::{Cached, Memory};

/// A search for the names of classes can fail because the process moves a table meanwhile.
const CLASS_SEARCH_RETRIES: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Tables {
    pub symbols: Symbols,
    pub classes: Option<Classes>,
    hidden_ids: Option<[u32; 2]>,
}

impl Tables {
    /// `layout` with the ways that the kernel side needs to find these names itself.
    pub fn added_to(&self, mut layout: RubyLayout, bias: u64) -> Option<RubyLayout> {
        self.symbols.add_to(&mut layout, bias);
        self.classes?.add_to(&mut layout);
        [layout.id_class_path, layout.id_attached] = self.hidden_ids?;
        Some(layout)
    }
}

/// For one fork family.
#[derive(Default)]
pub(super) struct TableFinder {
    proven: OnceLock<Tables>,
    /// What the last process of the file has found. It spares the others the search, but not the proof.
    suggested: Arc<Mutex<Option<Tables>>>,
    failed_class_searches: AtomicU32,
}

impl TableFinder {
    pub fn for_family(&self) -> Self {
        Self { suggested: Arc::clone(&self.suggested), ..Self::default() }
    }

    pub fn proven(&self) -> Option<&Tables> {
        self.proven.get()
    }

    pub fn find(
        &self,
        live: &impl Memory,
        layout: &RubyLayout,
        executable: &Executable,
        bias: u64,
    ) -> Option<&Tables> {
        if let Some(tables) = self.proven() {
            return Some(tables);
        }
        let suggestion = || lock(&self.suggested);
        let (suggested, objects) = (*suggestion(), &Objects { memory: &Cached::new(live), layout });
        let symbols = suggested.map(|tables| tables.symbols).filter(|symbols| symbols.fits(objects, bias));
        let symbols = symbols.or_else(|| Symbols::find(objects, executable, bias))?;
        // An interpreter that is still starting has no class with a name.
        let string_class = symbols.string_class(objects, bias)?;
        let classes = (suggested.and_then(|tables| tables.classes))
            .filter(|classes| classes.fits(objects, &symbols, bias, string_class))
            .or_else(|| Classes::find(objects, &symbols, executable, bias, string_class));
        let hidden_ids =
            classes.and_then(|classes| classes.hidden_ids(objects, &symbols, bias, string_class));
        if hidden_ids.is_none() {
            // Nor has one that has just ended.
            symbols.string_class(&Objects { memory: live, layout }, bias)?;
            if self.failed_class_searches.fetch_add(1, Ordering::Relaxed) < CLASS_SEARCH_RETRIES {
                return None;
            }
        }
        let tables = Tables { symbols, classes, hidden_ids };
        *suggestion() = Some(tables);
        Some(self.proven.get_or_init(|| tables))
    }
}
