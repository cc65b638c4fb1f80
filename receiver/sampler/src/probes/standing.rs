//! Whether the rules let a process be trapped, for each thing that is wanted.

use std::sync::Arc;

use stacktap_discovery::{Decision, Discovery, Subject};

use super::sites::Wanted;
use super::task::{Task, membership_of};

#[derive(Default)]
pub struct Standing {
    pub subject: Subject,
    /// By the index of what is wanted.
    pub decisions: Vec<Decision>,
    /// Of the program that `subject` describes; 0 if it does not.
    described_stack: u64,
}

impl Standing {
    pub fn forget_program(&mut self) {
        self.described_stack = 0;
    }

    /// Reads of the program only what a decision waits for. `None` if the process has ended.
    pub fn renew(
        &mut self,
        task: &Task,
        parent: Option<&Self>,
        discovery: &Discovery,
        wanted: &[Wanted],
    ) -> Option<()> {
        self.subject.membership = Arc::new(membership_of(task.thread)?);
        if self.described_stack != task.stack_start {
            self.forget_program();
        }
        self.decisions = self.decide(discovery, wanted);
        if self.described_stack == 0 && self.decisions.contains(&Decision::Undecided) {
            let subject = &mut self.subject;
            // A server may since have overwritten what it was started with.
            match parent.filter(|parent| parent.described_stack == task.stack_start) {
                Some(Self { subject: parent, .. }) => {
                    subject.executable.clone_from(&parent.executable);
                    subject.environment.clone_from(&parent.environment);
                    subject.command_line.clone_from(&parent.command_line);
                }
                None => task.describe(subject, discovery),
            }
            self.described_stack = subject.environment.as_ref().map_or(0, |_| task.stack_start);
            self.decisions = self.decide(discovery, wanted);
        }
        Some(())
    }

    /// By what is known of it already.
    pub fn decide(&self, discovery: &Discovery, wanted: &[Wanted]) -> Vec<Decision> {
        let (subject, membership) = (&self.subject, &*self.subject.membership);
        let described = Some(subject).filter(|_| self.described_stack != 0);
        let common =
            if subject.is_target { Decision::Included } else { discovery.decide(membership, described) };
        wanted.iter().map(|wanted| common.and(wanted.decide(discovery, membership, described))).collect()
    }
}
