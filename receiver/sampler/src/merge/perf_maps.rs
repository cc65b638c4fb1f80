//! Names generated code from the perf maps of its processes.

use std::rc::Rc;
use std::sync::Arc;

use stacktap_ebpf::abi::SampleHeader;
use stacktap_model::FrameKind;
use stacktap_runtimes::ScriptCode;

use crate::files::{Code, RawFrame, ScriptAddress, Source};
use crate::processes::{Process, Processes, SampleContext, Writer};

pub struct PerfMaps {
    /// `None` if they are switched off.
    source: Option<Rc<Code>>,
    /// The processes whose maps may be open.
    open: Vec<u32>,
}

impl PerfMaps {
    pub fn new(is_enabled: bool) -> Self {
        Self { source: is_enabled.then(|| Code::new(Source::Script(FrameKind::Native))), open: Vec::new() }
    }

    /// Adds the frame's name to `script_code`.
    pub fn frame(
        &mut self,
        address: u64,
        header: &SampleHeader,
        context: &mut SampleContext<'_>,
        script_code: &mut Vec<Arc<ScriptCode>>,
    ) -> Option<RawFrame> {
        let source = self.source.as_ref()?;
        let Process { perf_map, root, space, executed_at, .. } = context.process;
        let mut writer =
            Writer { header, root, space, executed_at: *executed_at, timeline: context.timeline };
        if self.open.last() != Some(&header.pid) {
            self.open.push(header.pid);
        }
        script_code.push(perf_map.get_or_insert_default().name_at(address, &mut writer)?);
        let index = script_code.len() as u32 - 1;
        Some((Rc::clone(source), ScriptAddress { name_of: index, file_of: index, line: 0 }.pack()))
    }

    /// At the end of each drain, so that no map keeps a file system busy.
    pub fn close(&mut self, processes: &mut Processes) {
        for pid in self.open.drain(..) {
            if let Some(map) = processes.get_mut(pid).and_then(|process| process.perf_map.as_mut()) {
                map.close();
            }
        }
    }
}
