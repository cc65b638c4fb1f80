//! The sums for each function, line, file or value of an attribute.

mod print;
mod tally;

use std::ops::{AddAssign, Range};

pub(crate) use tally::{Tally, unit_of};

use crate::{By, Kill};

/// Of one profile type.
#[derive(Clone, Debug, Default)]
pub struct Table {
    pub event: String,
    /// `nanoseconds`, `bytes` or `count`.
    pub unit: &'static str,
    pub other_events: Vec<String>,
    /// Starts at 0 if the sources do not say when they were made.
    pub span: Range<u64>,
    /// For a level: when its reading was taken, or the latest of several hosts' readings.
    pub moment: Option<u64>,
    /// Among the chosen samples, the oldest first.
    pub kills: Vec<Kill>,
    /// What shares are relative to.
    pub total: Sum,
    /// The time spent waiting for work that is not in the total.
    pub idle: f64,
    /// Whether a pattern or a callee has chosen among the stacks.
    pub is_narrowed: bool,
    /// Of the stacks that the rows cover.
    pub matched: f64,
    pub by: By,
    pub callee: Option<String>,
    /// The largest first.
    pub rows: Vec<Row>,
    /// The most rows that are printed.
    pub limit: Option<usize>,
}

/// A function is known by its name and its file together: its source file or, for C, C++ and Rust, its binary.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Label {
    pub name: Box<str>,
    /// Empty when unknown, as a `line` is 0.
    pub file: Box<str>,
    pub line: u32,
}

impl Label {
    /// The name of the row for the samples that lack the attribute, or the file.
    pub const NONE: &str = "[none]";

    /// `FILE`, `FILE:LINE`, or nothing.
    pub fn place(&self) -> String {
        if self.line == 0 { self.file.to_string() } else { format!("{}:{}", self.file, self.line) }
    }
}

#[derive(Clone, Debug)]
pub struct Row {
    pub label: Label,
    /// Of the stacks that end here.
    pub own: Sum,
    /// Of the stacks that pass through here, each once.
    pub total: Sum,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub amount: f64,
    /// How much the amount would vary from one recording to the next by sampling alone.
    pub variance: f64,
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        (self.amount, self.variance) = (self.amount + other.amount, self.variance + other.variance);
    }
}

impl Table {
    pub fn share(&self, amount: f64) -> f64 {
        if self.total.amount > 0.0 { amount / self.total.amount } else { 0.0 }
    }

    /// Each stack counts in one row only if the rows are callers or values of an attribute.
    pub fn has_own_amounts(&self) -> bool {
        self.callee.is_none() && !matches!(self.by, By::Attribute(_))
    }
}
