//! The tables in which libjvm describes its own structs, for debuggers.

use std::collections::HashMap;

use stacktap_binary::Executable;

use crate::common::memory::Memory;

pub const PREFIX: &str = "gHotSpotVM";
/// OpenJDK has about a thousand in each.
const MAX_ENTRIES: u64 = 8192;
const MAX_NAME_BYTES: usize = 128;

/// Offsets under `Type::field`, sizes under `Type`, and the run-time addresses of static fields.
pub struct Tables(HashMap<String, u64>);

impl Tables {
    pub fn read(memory: &impl Memory, executable: &Executable, bias: u64) -> Option<Self> {
        let symbols: HashMap<_, _> = executable.exported_with_prefix(PREFIX).into_iter().collect();
        Self::from_variables(memory, |name| memory.word(symbols.get(name)?.address.wrapping_sub(bias), 0))
    }

    fn from_variables(memory: &impl Memory, variable: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let entries = |table: &str, entry: &str| {
            let (first, stride) = (variable(table)?, variable(&format!("{entry}ArrayStride"))?);
            Some((0..MAX_ENTRIES).map(move |index| first.wrapping_add(index.wrapping_mul(stride))))
        };
        let column = |name: &str| variable(&format!("{name}Offset")).map(|offset| offset as u32);
        let text = |entry, column| {
            String::from_utf8(memory.c_string(memory.word(entry, column)?, MAX_NAME_BYTES)?).ok()
        };

        let mut values = HashMap::new();
        let [holder, field, is_static, offset, address] =
            ["TypeName", "FieldName", "IsStatic", "Offset", "Address"]
                .map(|name| column(&format!("StructEntry{name}")));
        for entry in entries("Structs", "StructEntry")? {
            let Some(holder) = text(entry, holder?) else { break };
            let value = if memory.half(entry, is_static?)? != 0 { address? } else { offset? };
            values.insert(format!("{holder}::{}", text(entry, field?)?), memory.word(entry, value)?);
        }
        let (name, size) = (column("TypeEntryTypeName")?, column("TypeEntrySize")?);
        for entry in entries("Types", "TypeEntry")? {
            let Some(name) = text(entry, name) else { break };
            values.insert(name, memory.word(entry, size)?);
        }
        Some(Self(values))
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use stacktap_fuzz::Reads;

    use super::*;

    #[test]
    fn fuzz_hotspot_tables() {
        stacktap_fuzz::run("hotspot_tables", &Reads::seeds(), |input| {
            let memory = Reads::new(input);
            Tables::from_variables(&memory, |_| memory.word()).is_some()
        });
    }
}
