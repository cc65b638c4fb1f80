//! Keeps the root folders of processes open, so that their files outlive them for a moment.

use stacktap_binary::Root;

#[derive(Default)]
pub struct Roots;

impl Roots {
    /// Updates `known` to the task's present root. Leaves it alone if the task is gone.
    pub fn refresh(&mut self, task: u32, known: &mut Option<Root>) {
        if let Some(root) = Root::of_task(task, known.as_ref()) {
            *known = Some(root);
        }
    }
}
