//! The BEAM behind the interface of a runtime.

use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{ErlangOffsets, WALK_OWN_STACK, WALKER_ERLANG, WalkConfig};
use stacktap_host::ProcessMemory;

use super::program::Program;
use super::{functions, layout, stacks};
use crate::common::config::{new_config, with_layout};
use crate::common::memory::Described;
use crate::common::threads::find_paths;
use crate::{
    Context, Finding, GeneratedCode, Image, Instance, Named, Placement, Runtime, Stacks, Unsupported,
    Unwinder,
};

pub struct BeamRuntime;

struct Beam {
    program: Arc<Program>,
    bias: u64,
    unwinder: Unwinder,
    /// It has no layout, which only a live process shows.
    template: WalkConfig,
}

impl Runtime for BeamRuntime {
    fn recognise(&self, file: &Arc<Executable>, _: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        Ok(Box::new(Arc::new(Program::new(file)?)))
    }
}

impl Image for Arc<Program> {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        let operands = (self.scheduler_return.wrapping_sub(bias), 0);
        Arc::new(Beam {
            program: Arc::clone(self),
            bias,
            unwinder: Unwinder { walker: WALKER_ERLANG, addresses: None, config: None, operands },
            template: new_config(WALKER_ERLANG, WALK_OWN_STACK, &ErlangOffsets::default()),
        })
    }
}

impl Instance for Beam {
    fn version(&self) -> &str {
        &self.program.release
    }

    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.template)
    }

    /// The sampled thread need not be a scheduler, so it always goes by the first of those.
    fn attach(&self, memory: ProcessMemory, _: Option<u64>) -> Option<WalkConfig> {
        let layout = layout::read(&memory, &self.program.variables, self.bias)?;
        let paths = find_paths(&memory, layout.its_thread_pointer, |state| state == layout.first_scheduler)?;
        Some(WalkConfig { paths, ..with_layout(self.template, &layout.offsets) })
    }

    fn adopt(&self, found: &WalkConfig) -> Option<WalkConfig> {
        Some(*found)
    }

    /// It compiles its first modules before it starts its schedulers.
    fn starts_slowly(&self) -> bool {
        true
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        GeneratedCode::Unwinder(&self.unwinder)
    }

    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        functions::name(&Described::new(description, processes))
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        stacks::place(&self.program, stacks, context, out)
    }
}
