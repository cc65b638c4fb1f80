//! The names of Ruby's classes and modules.
//!
//! Before 3.3 a name is a hidden instance variable, and no header says where a class keeps those.
//! The way is the one by which `String` turns out to have that name.

use stacktap_binary::Executable;
use stacktap_ebpf::abi::{RUBY_CLASS, RUBY_MODULE, RubyLayout};

use super::objects::Objects;
use super::symbols::Symbols;
use crate::common::memory::{Memory, is_pointer};

/// Hash, key and value.
const TABLE_ENTRY_WORDS: usize = 3;
const MAX_VARIABLES: usize = 256;
/// A symbol that is no object has its id above this many bits.
const SYMBOL_TAG_BITS: u32 = 8;
const CLASS_PATH: &str = "__classpath__";
const ATTACHED: &str = "__attached__";

#[derive(Clone, Copy)]
pub(super) enum Classes {
    /// The name is a field of the class.
    Fields,
    /// The class points at an extension, and that at a hash table.
    Table { extension: u32, table: u32 },
    /// The class points at its values. Its shape, which the VM holds, says what each is.
    Shaped { values: u32, vm_variable: u64, list: u32 },
}

/// An anonymous class, and one inside that, may have a path that is made from its address.
pub(super) fn is_given_name(path: &str) -> bool {
    !path.starts_with("#<")
}

impl Classes {
    #[cfg(test)]
    pub fn any(layout: &RubyLayout) -> Self {
        match (layout.class_path, layout.vm_shapes) {
            (0, 0) => Self::Table { extension: 0, table: 0 },
            (0, list) => Self::Shaped { values: 0, vm_variable: 0, list },
            _ => Self::Fields,
        }
    }

    pub fn find(
        objects: &Objects<'_, impl Memory>,
        symbols: &Symbols,
        executable: &Executable,
        bias: u64,
        string_class: u64,
    ) -> Option<Self> {
        let offsets = || (0..64).step_by(8);
        let ways = if objects.layout.class_path != 0 {
            vec![Self::Fields]
        } else if objects.layout.vm_shapes != 0 {
            let vm_variable = executable.symbols(["ruby_current_vm_ptr"])[0]?.address;
            // Two locks come before the list in the VM, and glibc's are a word larger on arm64.
            let lists = [0, 16].map(|extra| objects.layout.vm_shapes + extra);
            let ways = |list| offsets().map(move |values| Self::Shaped { values, vm_variable, list });
            lists.into_iter().flat_map(ways).collect()
        } else {
            offsets()
                .flat_map(|extension| offsets().map(move |table| Self::Table { extension, table }))
                .collect()
        };
        ways.into_iter().find(|way| way.fits(objects, symbols, bias, string_class))
    }

    pub fn fits(
        &self,
        objects: &Objects<'_, impl Memory>,
        symbols: &Symbols,
        bias: u64,
        string_class: u64,
    ) -> bool {
        self.name(objects, symbols, bias, string_class) == Some(("String".into(), false))
    }

    /// The ids of the variables that hold the name of a class, and the object of a singleton class.
    pub fn hidden_ids(
        &self,
        objects: &Objects<'_, impl Memory>,
        symbols: &Symbols,
        bias: u64,
        string_class: u64,
    ) -> Option<[u32; 2]> {
        if matches!(self, Self::Fields) {
            return Some([0; 2]);
        }
        let id = |class, name| {
            let mut ids = self.variables(objects, bias, class)?.into_iter().map(|(id, _)| id);
            ids.find(|&id| symbols.name(objects, bias, id).as_deref() == Some(name))?.try_into().ok()
        };
        Some([id(string_class, CLASS_PATH)?, id(objects.memory.word(string_class, 8)?, ATTACHED)?])
    }

    /// Tells the kernel side the way.
    pub fn add_to(&self, layout: &mut RubyLayout) {
        match *self {
            Self::Fields => {}
            Self::Table { extension, table } => {
                (layout.class_extension, layout.class_variables) = (extension, table)
            }
            Self::Shaped { values, list, .. } => (layout.class_variables, layout.vm_shapes) = (values, list),
        }
    }

    /// The name that a method of `class` is qualified with, and whether it is a singleton method.
    /// `None` where Ruby gives none either: for an anonymous class, and for one object's own methods.
    pub fn name(
        &self,
        objects: &Objects<'_, impl Memory>,
        symbols: &Symbols,
        bias: u64,
        class: u64,
    ) -> Option<(String, bool)> {
        let layout = objects.layout;
        let is_singleton = |class| {
            objects.flags(class, RUBY_CLASS).is_some_and(|flags| flags & layout.class_is_singleton != 0)
        };
        let variable = |class, name: &str, field| match self {
            Self::Fields => objects.memory.word(class, field),
            _ => self
                .variables(objects, bias, class)?
                .into_iter()
                .find_map(|(id, value)| (symbols.name(objects, bias, id)? == name).then_some(value)),
        };
        let named =
            if is_singleton(class) { variable(class, ATTACHED, layout.class_attached)? } else { class };
        objects
            .flags(named, RUBY_CLASS)
            .or(objects.flags(named, RUBY_MODULE))
            .filter(|_| !is_singleton(named))?;

        let path = variable(named, CLASS_PATH, layout.class_path).and_then(|path| objects.string(path));
        // Until 2.7 the path was made on first use, from this.
        let own_name = || {
            let symbol = variable(named, "__classid__", 0)
                .filter(|&symbol| !matches!(self, Self::Fields) && !is_pointer(symbol))?;
            symbols.name(objects, bias, symbol >> SYMBOL_TAG_BITS)
        };
        path.or_else(own_name).filter(|name| is_given_name(name)).map(|name| (name, named != class))
    }

    /// The ids and values of a class's instance variables.
    fn variables(
        &self,
        objects: &Objects<'_, impl Memory>,
        bias: u64,
        class: u64,
    ) -> Option<Vec<(u64, u64)>> {
        let (memory, layout) = (objects.memory, objects.layout);
        match *self {
            Self::Fields => None,
            Self::Table { extension, table } => {
                let table = memory.word(memory.word(class, extension)?, table)?;
                let count = memory.word(table, layout.table_end)?.min(MAX_VARIABLES as u64) as usize;
                let words =
                    memory.words(memory.word(table, layout.table_entries)?, count * TABLE_ENTRY_WORDS);
                Some(words.as_chunks().0.iter().map(|&[_, key, value]| (key, value)).collect())
            }
            Self::Shaped { values, vm_variable, list } => {
                let shapes = memory.word(memory.word(vm_variable.wrapping_sub(bias), 0)?, list)?;
                let (values, mut variables) = (memory.word(class, values)?, Vec::new());
                // The high half of an object's flags is its shape. Each shape adds at most one variable to its parent.
                let mut id = memory.half(class, 4)?;
                for _ in 0..MAX_VARIABLES {
                    let shape = shapes.checked_add(u64::from(id) * u64::from(layout.shape_bytes))?;
                    let Some(index) = memory.half(shape, layout.shape_count)?.checked_sub(1) else { break };
                    variables.push((
                        memory.word(shape, layout.shape_name)?,
                        memory.word(values, index.checked_mul(8)?)?,
                    ));
                    id = memory.half(shape, layout.shape_parent)?;
                }
                variables.reverse();
                Some(variables)
            }
        }
    }
}
