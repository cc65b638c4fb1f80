//! A comparison as text, as Markdown and as JSON.

use std::fmt::{self, Write};

use serde_json::{Value, json};

use super::{Basis, Change, Comparison, FunctionChange, Gate, TypeChange};
use crate::table::Label;
use crate::words::{self, json_number};

const ROWS: usize = 10;
/// A smaller growth would print as zero.
const LEAST_GROWTH: f64 = 0.0005;

/// Functions under a title, each with one of its changes.
struct List<'a> {
    title: String,
    rows: Vec<(&'a Label, &'a Change)>,
}

impl Comparison {
    fn verdict(&self) -> Option<String> {
        let Gate(limit) = self.gate?;
        let (verdict, subject) = if self.fails() { ("FAIL", "something") } else { ("PASS", "nothing") };
        let percent = (limit * 1e8).round() / 1e6;
        Some(format!(
            "{verdict}: {subject} grew by more than {percent}% of the earlier total and by more than sampling explains"
        ))
    }

    fn totals(&self, TypeChange { event, units, total, .. }: &TypeChange) -> String {
        let [before, after] = [0, 1].map(|side| words::amount(total.amounts[side], units[side]));
        let growth = match self.basis {
            Basis::Amounts if total.fails => {
                format!(" ({:+.1}%, which fails)", 100.0 * total.growth)
            }
            Basis::Amounts => format!(" ({:+.1}%)", 100.0 * total.growth),
            Basis::Shares => String::new(),
        };
        format!("{event}: {before} before, {after} after{growth}")
    }

    fn lists<'a>(&self, change: &'a TypeChange) -> impl Iterator<Item = List<'a>> {
        let own = change.functions.iter().map(|function| (&function.label, &function.own));
        let grown: Vec<_> = own.clone().filter(|(_, own)| own.growth >= LEAST_GROWTH).collect();
        let shrunk: Vec<_> = own.rev().filter(|(_, own)| own.growth <= -LEAST_GROWTH).collect();
        let failures =
            change.functions.iter().filter_map(|function| Some((&function.label, function.failure()?)));
        // The function at fault grows as much as its callers do, but from less, so it comes first.
        let mut failures: Vec<_> = failures.collect();
        failures.sort_by(|a, b| b.1.deviations.total_cmp(&a.1.deviations));
        let list = |verb, rows: Vec<_>| List {
            title: format!("{} {verb}", if rows.is_empty() { "nothing" } else { "what" }),
            rows,
        };
        let failures =
            (!failures.is_empty()).then(|| list("fails, by itself or with what it calls", failures));
        [list("grew", grown), list("shrank", shrunk)].into_iter().chain(failures)
    }

    fn cells(&self, of_type: &TypeChange, change: &Change) -> [String; 3] {
        let side = |side: usize| match self.basis {
            Basis::Amounts => words::amount(change.amounts[side], of_type.units[side]),
            Basis::Shares => format!(
                "{:.1}%",
                100.0 * change.amounts[side] / of_type.total.amounts[side].max(f64::MIN_POSITIVE)
            ),
        };
        let sign = if self.basis == Basis::Amounts { "%" } else { "" };
        [side(0), side(1), format!("{:+.1}{sign}", 100.0 * change.growth)]
    }

    /// What the rows hold, and the title of the column of changes.
    fn captions(&self) -> (&'static str, &'static str) {
        match self.basis {
            Basis::Amounts => ("Self amounts", "change"),
            Basis::Shares => ("Self shares", "points"),
        }
    }

    pub fn markdown(&self) -> Result<String, fmt::Error> {
        let ([before, after], (subject, growth)) =
            (self.sides.each_ref().map(|side| code(&side.title)), self.captions());
        let mut out = self.verdict().map_or(String::new(), |verdict| format!("**{verdict}.**\n\n"));
        write!(out, "{subject}, from {before} to {after}")?;
        for of_type in &self.types {
            write!(
                out,
                "\n\n### {}",
                self.totals(of_type).replacen(&of_type.event, &code(&of_type.event), 1)
            )?;
            for List { title, rows } in self.lists(of_type) {
                if rows.is_empty() {
                    write!(out, "\n\nN{}.", &title[1..])?;
                    continue;
                }
                write!(out, "\n\n| {title} | file | before | after | {growth} |\n|---|---|--:|--:|--:|")?;
                for (label, change) in rows.iter().take(ROWS) {
                    let cells = self.cells(of_type, change).join(" | ");
                    write!(out, "\n| {} | {} | {cells} |", code(&label.name), code(&label.file))?;
                }
                if rows.len() > ROWS {
                    write!(out, "\n| and {} more | | | | |", rows.len() - ROWS)?;
                }
            }
        }
        Ok(out)
    }

    pub fn json(&self) -> Value {
        let change = |change: &Change| {
            let [before, after] = change.amounts.map(json_number);
            json!({ "before": before, "after": after, "growth": change.growth, "fails": change.fails })
        };
        let function = |FunctionChange { label, own, total }: &FunctionChange| {
            let file = Some(&label.file).filter(|file| !file.is_empty());
            json!({ "name": label.name, "file": file, "self": change(own), "total": change(total) })
        };
        let types = self.types.iter().map(|of_type| {
            json!({
                "type": of_type.event,
                "units": of_type.units,
                "fails": of_type.fails(),
                "total": change(&of_type.total),
                "functions": Value::from_iter(of_type.functions.iter().map(function)),
            })
        });
        json!({
            "before": self.sides[0].title,
            "after": self.sides[1].title,
            "compares": if self.basis == Basis::Amounts { "amounts" } else { "shares" },
            "fail_above": self.gate.map(|Gate(limit)| limit),
            "fails": self.fails(),
            "types": Value::from_iter(types),
        })
    }
}

/// A code span, inside which nothing is markup, a link or a mention.
fn code(text: &str) -> String {
    let longest_run = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let (fence, space) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    if text.is_empty() {
        String::new()
    } else {
        format!("{fence}{space}{}{space}{fence}", text.replace('|', "\\|"))
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (subject, growth) = self.captions();
        write!(out, "{subject}, from {} to {}", self.sides[0].title, self.sides[1].title)?;
        for of_type in &self.types {
            write!(out, "\n\n{}", self.totals(of_type))?;
            for List { title, rows } in self.lists(of_type) {
                write!(out, "\n\n{}: {title}", of_type.event)?;
                if !rows.is_empty() {
                    write!(out, "\n{:>9} {:>9} {growth:>8}  function", "before", "after")?;
                }
                for (label, change) in rows.iter().take(ROWS) {
                    let [before, after, growth] = self.cells(of_type, change);
                    let name = format!("{}  {}", label.name, label.file);
                    write!(out, "\n{before:>9} {after:>9} {growth:>8}  {}", name.trim_end())?;
                }
                if rows.len() > ROWS {
                    write!(out, "\n  and {} more", rows.len() - ROWS)?;
                }
            }
        }
        self.verdict().map_or(Ok(()), |verdict| write!(out, "\n\n{verdict}"))
    }
}
