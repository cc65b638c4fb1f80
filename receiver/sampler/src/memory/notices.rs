//! Says what the memory events cannot see, and which can.

use hashbrown::HashSet;
use stacktap_model::clean_text;
use stacktap_runtimes::{LANGUAGES, Language, OwnHeap};

use super::holding::Events;
use crate::common::procfs;
use crate::processes::{Identity, SampleContext};

const MAX_NOTICES: usize = 64;

pub struct Notices {
    events: Events,
    /// By the name of the process, and by what was said.
    told: HashSet<(Box<[u8]>, &'static str)>,
}

impl Notices {
    pub fn new(events: Events, traps_malloc: bool) -> Self {
        let has_refills =
            |language: &&&Language| language.own_heap.as_ref().is_some_and(|heap| !heap.refills.is_empty());
        let refilling: String =
            LANGUAGES.iter().filter(has_refills).map(|language| format!(" and {}", language.name)).collect();
        for (event, name, others) in [(events.alloc, "alloc", &*refilling), (events.heap, "heap", "")] {
            if event.is_some() && !traps_malloc {
                tracing::info!(
                    "`{name}` sees only Go{others} programs, since it has no targets of its own to slow down: `resident` sees all"
                );
            }
        }
        Self { events, told: HashSet::new() }
    }

    fn names(&self, with_alloc: bool) -> Option<&'static str> {
        match (self.events.alloc.is_some() && with_alloc, self.events.heap.is_some()) {
            (true, true) => Some("`alloc` and `heap`"),
            (true, false) => Some("`alloc`"),
            (false, true) => Some("`heap`"),
            (false, false) => None,
        }
    }

    fn is_news(&mut self, identity: &Identity, topic: &'static str) -> bool {
        self.told.len() < MAX_NOTICES && self.told.insert((identity.name.clone(), topic))
    }

    pub fn of_go(&mut self, identity: &Identity, reason: &'static str) {
        if let Some(events) = self.names(true).filter(|_| self.is_news(identity, reason)) {
            let (pid, name) = (identity.pid, clean_text(&identity.name));
            tracing::warn!("{events} cannot see process {pid} ({name}), since {reason}: `resident` can");
        }
    }

    /// For a sample of `malloc`.
    pub fn of_runtimes(&mut self, context: &SampleContext<'_>) {
        let identity = &context.process.identity;
        for known in &context.process.runtimes.instances {
            let Language {
                name: language, own_heap: Some(OwnHeap { contents, switch, refills, .. }), ..
            } = known.language
            else {
                continue;
            };
            let Some(events) = self.names(refills.is_empty()).filter(|_| self.is_news(identity, language))
            else {
                continue;
            };
            let setting = switch.map(|(variable, value)| format!("{variable}={value}"));
            let is_set = |setting: &String| {
                procfs::start_up_file(context.host(), identity.pid, context.tid, "environ").is_none_or(
                    |block| block.split(|&byte| byte == 0).any(|entry| entry.starts_with(setting.as_bytes())),
                )
            };
            if !setting.as_ref().is_some_and(is_set) {
                let others = if refills.is_empty() { "`resident`" } else { "`alloc` and `resident`" };
                let (pid, name) = (identity.pid, clean_text(&identity.name));
                let unless = setting
                    .map(|setting| format!(", unless it is started with {setting}"))
                    .unwrap_or_default();
                tracing::warn!(
                    "{events} cannot see {language}'s {contents} in process {pid} ({name}){unless}: {others} can"
                );
            }
        }
    }
}
