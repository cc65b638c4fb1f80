//! What a runtime may ask of the sampler while it places frames.

use std::any::Any;
use std::ops::Range;

use stacktap_host::ProcessMemory;
use stacktap_runtimes::{Context, Known, ProcessRead};

use crate::processes::{AddressSpace, ReadBudget};
use crate::script_code::ScriptNames;

pub struct PlacingContext<'a> {
    pub names: &'a mut ScriptNames,
    pub space: &'a AddressSpace,
    pub budget: &'a mut ReadBudget,
    pub memory: ProcessMemory,
    /// The sample's.
    pub time: u64,
}

impl Context for PlacingContext<'_> {
    fn known(&mut self, key: u64) -> Option<&Known> {
        self.names.get(key)
    }

    fn anonymous_code_start(&self, address: u64) -> Option<u64> {
        self.space.find(address).filter(|region| region.file.is_none()).map(|region| region.start)
    }

    fn code_of_file(&self, name: &[u8]) -> Option<Range<u64>> {
        let has_name =
            |path: &[u8]| path.rsplit(|&byte| byte == b'/').next().is_some_and(|own| own.starts_with(name));
        let mut regions = self.space.regions().iter();
        let region =
            regions.find(|region| region.file.as_ref().is_some_and(|file| has_name(&file.mmap.path)))?;
        Some(region.start..region.end)
    }

    fn now(&self) -> u64 {
        self.memory.host.now()
    }

    fn run(&mut self, read: ProcessRead) -> Option<Box<dyn Any + Send>> {
        self.budget.spend(self.memory.host, self.time, || self.memory.within_deadline(read))?.ok()
    }
}
