//! Two recordings side by side, and whether the later one is worse.

mod align;
mod print;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::str::FromStr;

use stacktap_formats::{Recording, UNNAMED_EVENT};
use stacktap_model::{Measure, Profile, Wait};

use crate::table::{Label, Tally};
use crate::{By, Error, Result, Sum, Table};

/// A growth by fewer standard deviations than this may be chance.
const NOISE_DEVIATIONS: f64 = 3.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// Time, bytes or counts, as they are.
    Amounts,
    /// Each side's amounts as parts of its own total.
    Shares,
}

/// The part of the earlier total by which nothing may grow.
#[derive(Clone, Copy)]
pub struct Gate(f64);

impl FromStr for Gate {
    type Err = &'static str;

    /// A bare number could be meant as a percentage or as a fraction.
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
        percent.map(|percent| Self(percent / 100.0)).ok_or("expected a percentage with its sign, such as 5%")
    }
}

pub struct Comparison {
    /// The two, with one name for each type, process and function that both have.
    pub sides: [Recording; 2],
    pub basis: Basis,
    gate: Option<Gate>,
    types: Vec<TypeChange>,
}

struct TypeChange {
    event: String,
    units: [&'static str; 2],
    total: Change,
    /// Those that changed.
    functions: Vec<FunctionChange>,
}

struct FunctionChange {
    label: Label,
    own: Change,
    total: Change,
}

#[derive(Clone, Copy)]
struct Change {
    amounts: [f64; 2],
    /// As a part of the earlier total.
    growth: f64,
    /// The growth, in standard deviations of sampling.
    deviations: f64,
    fails: bool,
}

impl Change {
    /// `wholes` are what the two amounts are divided by.
    fn of(sums: [Sum; 2], wholes: [f64; 2]) -> Self {
        let growth = sums[1].amount / wholes[1] - sums[0].amount / wholes[0];
        // Rounding must not decide whether something has changed, or has passed the gate.
        let growth = (growth * 1e12).round() / 1e12 + 0.0;
        let variance = sums[0].variance / wholes[0].powi(2) + sums[1].variance / wholes[1].powi(2);
        Self {
            amounts: sums.map(|sum| sum.amount),
            growth,
            deviations: growth / variance.sqrt(),
            fails: false,
        }
    }

    /// The more changes are judged together, the further the largest of them strays by chance. The bound keeps
    /// the odds of any false alarm among them near those of a single one.
    fn judge(&mut self, Gate(limit): Gate, judged_together: usize) {
        let noise = (NOISE_DEVIATIONS.powi(2) + 2.0 * (judged_together.max(1) as f64).ln()).sqrt();
        self.fails = self.growth > limit && self.deviations > noise;
    }
}

impl FunctionChange {
    /// Of the two changes, the one that fails most surely.
    fn failure(&self) -> Option<&Change> {
        [&self.total, &self.own]
            .into_iter()
            .filter(|change| change.fails)
            .max_by(|a, b| a.deviations.total_cmp(&b.deviations))
    }
}

impl Comparison {
    pub fn new(before: Recording, after: Recording, basis: Basis, gate: Option<Gate>) -> Result<Self> {
        let mut sides = [before, after];
        sides.iter_mut().for_each(|side| side.profile.keep_last_readings());
        if let Some(empty) = sides.iter().find(|side| side.profile.samples.is_empty()) {
            return Err(Error::Question(format!(
                "{} has no samples, so there is nothing to compare",
                empty.title
            )));
        }
        let events = common_events(&mut sides)?;
        let [before, after] = &mut sides;
        align::align([&mut before.profile, &mut after.profile]);
        let knows_waits = |side: &Recording| {
            side.profile.resources.iter().any(|resource| resource.get(Wait::KEY).is_some())
        };
        let wants_idle = !(knows_waits(before) && knows_waits(after));
        let tallies = [tally(&mut before.profile, wants_idle)?, tally(&mut after.profile, wants_idle)?];
        let mut types = Vec::new();
        for event in events {
            let tables = tallies.each_ref().map(|tally| tally.table(|name| name == event));
            let units = tables.each_ref().map(|table| table.unit);
            if basis == Basis::Amounts && units[0] != units[1] {
                let [before, after] = sides.each_ref().map(|side| &side.title);
                let units =
                    format!("the unit of {event} is {} in {before} and {} in {after}", units[0], units[1]);
                return Err(Error::Question(format!("{units}, so only --shares can compare them")));
            }
            types.extend(TypeChange::of(event, tables, basis, gate));
        }
        Ok(Self { sides, basis, gate, types })
    }

    pub fn fails(&self) -> bool {
        self.types.iter().any(TypeChange::fails)
    }
}

fn tally(profile: &mut Profile, wants_idle: bool) -> Result<Tally<'static>> {
    let (mut tally, all) = (Tally::new(&By::Function, None), profile.samples.clone());
    tally.add_to_totals(profile, wants_idle)?;
    tally.add_to_rows(profile);
    profile.samples = all;
    Ok(tally)
}

/// Gives each type that both have one name, and returns those names.
fn common_events([before, after]: &mut [Recording; 2]) -> Result<Vec<String>> {
    let (old, new) = (&mut before.profile.events, &mut after.profile.events);
    // pprof keeps only the type's name, and folded stacks do not say what they count.
    let partner = |index: usize| old.iter().position(|event| event.type_name() == new[index].type_name());
    let mut pairs: Vec<_> = (0..new.len()).filter_map(|index| Some((partner(index)?, index))).collect();
    if pairs.is_empty() && [&old[0], &new[0]].iter().any(|event| event.name == UNNAMED_EVENT) {
        pairs.push((0, 0));
    }
    let mut names = Vec::new();
    for (old_index, new_index) in pairs {
        let (old, new) = (&mut old[old_index], &mut new[new_index]);
        let name = if new.name == UNNAMED_EVENT { old.name.clone() } else { new.name.clone() };
        (old.name, new.name) = (name.clone(), name.clone());
        match (old.measure, new.measure) {
            (_, Measure::Millionths) | (Measure::Millionths, _) => {}
            // Folded stacks hold the values without their measure.
            (Measure::Count, other) | (other, Measure::Count) => (old.measure, new.measure) = (other, other),
            _ => {}
        }
        names.extend(Some(name).filter(|name| !names.contains(name)));
    }
    if names.is_empty() {
        let types = |side: &Recording| {
            let names: Vec<_> = side.profile.events.iter().map(|event| &*event.name).collect();
            format!("{} has {}", side.title, names.join(", "))
        };
        return Err(Error::Question(format!(
            "no profile type is in both: {}, and {}",
            types(before),
            types(after)
        )));
    }
    Ok(names)
}

impl TypeChange {
    /// `None` if neither side has a sample.
    fn of(event: String, tables: [Table; 2], basis: Basis, gate: Option<Gate>) -> Option<Self> {
        let (totals, units) =
            (tables.each_ref().map(|table| table.total), tables.each_ref().map(|table| table.unit));
        let first = totals.iter().map(|total| total.amount).find(|&amount| amount > 0.0)?;
        let wholes =
            totals.map(|own| if basis == Basis::Shares && own.amount > 0.0 { own.amount } else { first });
        let mut sums = BTreeMap::<Label, [[Sum; 2]; 2]>::new();
        for (side, table) in tables.into_iter().enumerate() {
            for row in table.rows {
                let [own, total] = sums.entry(row.label).or_default();
                (own[side], total[side]) = (row.own, row.total);
            }
        }
        let functions = sums.into_iter().map(|(label, [own, total])| FunctionChange {
            label,
            own: Change::of(own, wholes),
            total: Change::of(total, wholes),
        });
        let mut functions: Vec<_> =
            functions.filter(|function| function.own.growth != 0.0 || function.total.growth != 0.0).collect();
        functions.sort_by(|a, b| {
            b.own.growth.total_cmp(&a.own.growth).then(b.total.growth.total_cmp(&a.total.growth))
        });
        let mut total = Change::of(totals, wholes);
        if let Some(gate) = gate {
            total.judge(gate, 1);
            let changes = functions.iter_mut().flat_map(|function| [&mut function.own, &mut function.total]);
            let candidates: Vec<_> =
                changes.filter(|change| change.amounts[1] / wholes[1] > gate.0).collect();
            let count = candidates.len();
            candidates.into_iter().for_each(|change| change.judge(gate, count));
        }
        Some(Self { event, units, total, functions })
    }

    fn fails(&self) -> bool {
        self.total.fails || self.functions.iter().any(|function| function.failure().is_some())
    }
}
