//! Adds up the parts of a profile.

use std::ops::Range;

use hashbrown::HashMap;
use stacktap_model::{Frame, FrameKind, Interned, Line, Measure, Profile, Sample, type_name};

use super::{Label, Row, Sum, Table};
use crate::selection::value_of;
use crate::{By, Callee, Error, Result};

/// A value of memory may stand for many samples, and no file says for how many. This is the coarsest usual rate.
const BYTES_PER_SAMPLE: f64 = (512 << 10) as f64;

/// The unit in which amounts are shown, and how much of it a value of 1 is.
pub fn unit_of(measure: Measure) -> (&'static str, f64) {
    match measure {
        Measure::Millionths => ("count", 1e-6),
        other => (other.unit(), other.scale() as f64),
    }
}

pub struct Tally<'a> {
    by: &'a By,
    callee: Option<&'a Callee>,
    span: Option<Range<u64>>,
    labels: Interned<Label>,
    label_bytes: usize,
    columns: Vec<Column>,
    /// For each label, the number of the last stack that was added to its total.
    last_stacks: Vec<u64>,
    stacks: u64,
}

/// The sums of one type.
#[derive(Default)]
struct Column {
    event: String,
    unit: &'static str,
    moment: Option<u64>,
    total: Sum,
    idle: Sum,
    matched: f64,
    /// By label: its own sum, and its total.
    cells: Vec<[Sum; 2]>,
}

/// How the values of one event of a part are added.
#[derive(Clone, Copy)]
struct Scale {
    column: usize,
    factor: f64,
    /// The amount of one sample, unless each value is one sample.
    quantum: Option<f64>,
    is_level: bool,
}

impl Scale {
    /// Samples fall at random, so the variance of a sum is the sum of their squares.
    fn of(self, sample: &Sample) -> Sum {
        let amount = sample.value as f64 * self.factor;
        Sum { amount, variance: amount * self.quantum.map_or(amount, |quantum| quantum.min(amount)) }
    }
}

/// The label of each line of the frames of one part, and whether it is the callee. Found when first needed.
struct Places {
    of_frame: Vec<Range<u32>>,
    all: Vec<(u32, bool)>,
}

impl<'a> Tally<'a> {
    pub fn new(by: &'a By, callee: Option<&'a Callee>) -> Self {
        let (labels, columns, last_stacks) = Default::default();
        Self { by, callee, span: None, labels, label_bytes: 0, columns, last_stacks, stacks: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        self.label_bytes
            + self.labels.len() * (2 * size_of::<Row>() + self.columns.len() * size_of::<[Sum; 2]>())
    }

    /// Call it before [`Self::add_to_rows`]. It takes out the idle samples, unless those are wanted.
    pub fn add_to_totals(&mut self, part: &mut Profile, wants_idle: bool) -> Result {
        for event in &part.events {
            let unit = unit_of(event.measure).0;
            match self.column_of(&event.name).map(|index| self.columns[index].unit) {
                None => self.columns.push(Column { event: event.name.clone(), unit, ..Column::default() }),
                Some(known) if known != unit => return Err(Error::units(&event.name, known, unit)),
                Some(_) => {}
            }
        }
        let (own, scales) = (part.span(), self.scales(part));
        self.span = Some(
            self.span.take().map_or(own.clone(), |span| span.start.min(own.start)..span.end.max(own.end)),
        );
        let is_left_out: Vec<_> =
            part.resources.iter().map(|resource| !wants_idle && resource.is_idle()).collect();
        part.samples.retain(|sample| {
            let (scale, is_left_out) = (scales[sample.event as usize], is_left_out[sample.resource as usize]);
            let column = &mut self.columns[scale.column];
            *(if is_left_out { &mut column.idle } else { &mut column.total }) += scale.of(sample);
            column.moment = column.moment.max(scale.is_level.then_some(sample.unix_nanos));
            !is_left_out
        });
        Ok(())
    }

    fn column_of(&self, event: &str) -> Option<usize> {
        let event = type_name(event);
        self.columns.iter().position(|column| type_name(&column.event) == event)
    }

    fn scales(&self, part: &Profile) -> Vec<Scale> {
        let has_times = part.has_times();
        let scale = |event: &stacktap_model::Event| {
            let factor = unit_of(event.measure).1;
            // A format without times has added up equal samples.
            let quantum =
                (!has_times || matches!(event.measure, Measure::Ticks { .. })).then_some(factor.max(1.0));
            let quantum = match event.measure {
                _ if !event.is_of_memory() => quantum,
                Measure::Bytes => Some(BYTES_PER_SAMPLE),
                _ => None,
            };
            Scale {
                column: self.column_of(&event.name).expect("the totals come first"),
                factor,
                quantum,
                is_level: event.is_level(),
            }
        };
        part.events.iter().map(scale).collect()
    }

    pub fn add_to_rows(&mut self, part: &Profile) {
        let (scales, mut sums, mut values) = (self.scales(part), HashMap::<_, Sum>::new(), HashMap::new());
        for sample in &part.samples {
            let value = matches!(self.by, By::Attribute(_)).then(|| {
                let value = value_of(part, sample, self.by.name());
                *values
                    .entry(value)
                    .or_insert_with_key(|value| self.label(value.as_deref().unwrap_or(Label::NONE), "", 0))
            });
            let scale = scales[sample.event as usize];
            *sums.entry((sample.stack, scale.column, value)).or_default() += scale.of(sample);
        }
        // In order, so that the same samples give the same sums to the last digit.
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_unstable_by_key(|(key, _)| *key);

        let (mut places, mut path) =
            (Places { of_frame: vec![0..0; part.frames.len()], all: Vec::new() }, Vec::new());
        for ((stack, column, value), sum) in sums {
            path.clear();
            if value.is_none() || self.callee.is_some() {
                for &frame in part.stacks.get(stack) {
                    path.extend_from_slice(self.places_of(&mut places, frame, &part.frames[frame as usize]));
                }
            }
            let only = match self.callee {
                // The outermost call counts, so that recursion does not hide who started it.
                Some(_) => match path.iter().rposition(|&(_, is_callee)| is_callee) {
                    Some(at) => value
                        .or(path.get(at + 1).map(|caller| caller.0))
                        .or_else(|| Some(self.label("[no caller]", "", 0))),
                    None => continue,
                },
                None => value.or_else(|| path.is_empty().then(|| self.label("[no stack]", "", 0))),
            };
            match only {
                Some(label) => self.add(column, sum, [label].into_iter()),
                None => self.add(column, sum, path.iter().map(|place| place.0)),
            }
        }
    }

    /// `labels` are those of one stack, leaf first.
    fn add(&mut self, column: usize, sum: Sum, labels: impl Iterator<Item = u32>) {
        let column = &mut self.columns[column];
        column.cells.resize(self.labels.len(), Default::default());
        self.last_stacks.resize(self.labels.len(), 0);
        (self.stacks, column.matched) = (self.stacks + 1, column.matched + sum.amount);
        for (depth, label) in labels.enumerate() {
            let [own, total] = &mut column.cells[label as usize];
            if depth == 0 {
                *own += sum;
            }
            if std::mem::replace(&mut self.last_stacks[label as usize], self.stacks) != self.stacks {
                *total += sum;
            }
        }
    }

    fn places_of<'p>(&mut self, places: &'p mut Places, index: u32, frame: &Frame) -> &'p [(u32, bool)] {
        let known = &mut places.of_frame[index as usize];
        if known.end == 0 {
            let start = places.all.len() as u32;
            places.all.extend(frame.lines.iter().map(|line| self.place_of(frame, line)));
            *known = start..places.all.len() as u32;
        }
        &places.all[known.start as usize..known.end as usize]
    }

    fn place_of(&mut self, frame: &Frame, Line { function, number }: &Line) -> (u32, bool) {
        let (name, file) = (&*function.name, &*function.file);
        // Includes and macros spread the lines of one compiled function over several source files.
        let is_compiled =
            matches!(frame.kind, FrameKind::Native | FrameKind::Rust) && !frame.module().is_empty();
        let home = if is_compiled { frame.module() } else { file };
        let label = match self.by {
            By::Function => self.label(name, home, 0),
            By::Line => self.label(name, file, *number),
            By::File => self.label(
                [file, frame.module()].into_iter().find(|name| !name.is_empty()).unwrap_or(Label::NONE),
                "",
                0,
            ),
            By::Attribute(_) => 0,
        };
        let is_callee = |callee: &Callee| {
            callee.name.matches(name) && callee.file.as_ref().is_none_or(|wanted| wanted == home)
        };
        (label, self.callee.is_some_and(is_callee))
    }

    fn label(&mut self, name: &str, file: &str, line: u32) -> u32 {
        let (index, is_new) = self.labels.insert_full(Label { name: name.into(), file: file.into(), line });
        self.label_bytes += if is_new { 2 * (name.len() + file.len()) } else { 0 };
        index as u32
    }

    /// Of `cpu` if that is wanted and has samples, or else of the first such type.
    pub fn table(&self, is_wanted: impl Fn(&str) -> bool) -> Table {
        let wanted = self.columns.iter().filter(|column| is_wanted(&column.event));
        let empty = Column { unit: "count", ..Column::default() };
        let column = wanted
            .min_by_key(|column| (column.total.amount + column.idle.amount == 0.0, column.event != "cpu"))
            .unwrap_or(&empty);
        let cells = self.labels.iter().zip(&column.cells).filter(|(_, [_, total])| total.amount > 0.0);
        let mut rows: Vec<_> =
            cells.map(|(label, &[own, total])| Row { label: label.clone(), own, total }).collect();
        rows.sort_by(|a, b| {
            let larger =
                b.own.amount.total_cmp(&a.own.amount).then(b.total.amount.total_cmp(&a.total.amount));
            larger.then_with(|| a.label.cmp(&b.label))
        });
        Table {
            event: column.event.clone(),
            unit: column.unit,
            span: self.span.clone().unwrap_or_default(),
            moment: column.moment,
            total: column.total,
            idle: column.idle.amount,
            matched: column.matched,
            by: self.by.clone(),
            callee: self.callee.map(|callee| callee.text.clone()),
            rows,
            ..Table::default()
        }
    }
}
