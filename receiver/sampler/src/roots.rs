//! Keeps the root folders of processes open, so that their files outlive them for a moment.

use hashbrown::HashMap;
use stacktap_binary::Root;

/// One descriptor for each distinct root.
#[derive(Default)]
pub struct Roots(HashMap<(u64, u64, u64), Root>);

impl Roots {
    /// Updates `known` to the task's present root. Leaves it alone if the task is gone.
    pub fn refresh(&mut self, task: u32, known: &mut Option<Root>) {
        let link = format!("/proc/{task}/root");
        if known.as_ref().is_none_or(|root| root.is_behind(&link) == Some(false))
            && let Ok(root) = Root::open(&link)
        {
            *known = Some(self.0.entry(root.identity()).or_insert(root).clone());
        }
    }

    pub fn sweep(&mut self) {
        self.0.retain(|_, root| root.is_shared());
    }
}
