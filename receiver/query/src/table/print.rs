//! A table as text and as JSON.

use std::fmt;

use serde_json::{Value, json};
use stacktap_model::{OOM_KILLED, clean_text};

use super::{Row, Table};
use crate::Kill;
use crate::words::{self, json_number};

const PRINTED_KILLS: usize = 10;

impl Table {
    fn printed_rows(&self) -> &[Row] {
        &self.rows[..self.limit.unwrap_or(usize::MAX).min(self.rows.len())]
    }

    /// What the table is of, in one line.
    pub fn heading(&self) -> String {
        let amount = |amount| words::amount(amount, self.unit);
        if self.total.amount + self.idle == 0.0 && self.moment.is_none() {
            return "There are no such samples.".into();
        }
        let mut heading = format!("{}: {}", self.event, amount(self.total.amount));
        match self.moment {
            _ if self.span.start == 0 => {}
            Some(moment) => heading += &format!(" at {}", words::moment(moment)),
            None => heading += &format!(" {}", words::span(&self.span)),
        }
        if self.is_narrowed {
            let verb = self
                .callee
                .as_ref()
                .map_or("match".into(), |callee| format!("are in {}", clean_text(callee.as_bytes())));
            heading += &format!(
                ", of which {} ({}) {verb}",
                amount(self.matched),
                words::share(self.share(self.matched))
            );
        }
        if self.idle > 0.0 {
            heading += &format!(", without {} idle (--idle)", amount(self.idle));
        }
        heading
    }

    /// The title of the column of names.
    pub fn subject(&self) -> String {
        let is_caller = self.callee.is_some() && !matches!(self.by, crate::By::Attribute(_));
        clean_text(format!("{}{}", if is_caller { "calling " } else { "" }, self.by.name()).as_bytes())
    }

    pub(crate) fn json(&self) -> Value {
        let time = |time: u64| (self.span.start > 0).then(|| words::timestamp(time).to_string());
        let row = |Row { label, own, total }: &Row| {
            json!({
                "name": label.name,
                "file": Some(&label.file).filter(|file| !file.is_empty()),
                "line": Some(label.line).filter(|&line| line > 0),
                "self": json_number(own.amount),
                "self_share": self.share(own.amount),
                "total": json_number(total.amount),
                "total_share": self.share(total.amount),
            })
        };
        let kill = |Kill { unix_nanos, pid, process, service }: &Kill| json!({ "at": time(*unix_nanos), "pid": pid.parse::<u32>().ok(), "process": process, "service": service });
        json!({
            "type": self.event,
            "unit": self.unit,
            "other_types": self.other_events,
            "from": time(self.span.start),
            "to": time(self.span.end),
            "at": self.moment.and_then(time),
            "oom_kills": Value::from_iter(self.kills.iter().map(kill)),
            "total": json_number(self.total.amount),
            "idle_left_out": json_number(self.idle),
            "matched": json_number(self.matched),
            "by": self.by.name(),
            "callers_of": self.callee,
            "rows": Value::from_iter(self.printed_rows().iter().map(row)),
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.heading())?;
        let own = |text: String| if self.has_own_amounts() { text } else { String::new() };
        if !self.rows.is_empty() {
            writeln!(out, "\n{}{:>17}  {}", own(format!("{:>17}", "self")), "total", self.subject())?;
        }
        let cell = |amount| {
            format!("{:>10}{:>7}", words::amount(amount, self.unit), words::share(self.share(amount)))
        };
        for Row { label, own: own_sum, total } in self.printed_rows() {
            let line = format!(
                "{}{}  {}  {}",
                own(cell(own_sum.amount)),
                cell(total.amount),
                label.name,
                label.place()
            );
            writeln!(out, "{}", line.trim_end())?;
        }
        if self.rows.len() > self.printed_rows().len() {
            writeln!(out, "\n{} more rows are past the limit.", self.rows.len() - self.printed_rows().len())?;
        }
        if !self.kills.is_empty() {
            let earlier = self.kills.len().saturating_sub(PRINTED_KILLS);
            writeln!(
                out,
                "\nKilled for lack of memory (--where {OOM_KILLED}=true shows the last, and process.pid another):"
            )?;
            for Kill { unix_nanos, pid, process, service } in &self.kills[earlier..] {
                writeln!(out, "  {}  {pid:>7}  {process}  {service}", words::moment(*unix_nanos))?;
            }
            if earlier > 0 {
                writeln!(out, "  and {earlier} before those")?;
            }
        }
        if !self.other_events.is_empty() {
            writeln!(out, "\nOther types: {}", self.other_events.join(", "))?;
        }
        Ok(())
    }
}
