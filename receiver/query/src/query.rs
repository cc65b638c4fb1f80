//! Runs a question over its sources.

use std::io::{self, Write};
use std::ops::Range;

use jiff::Zoned;
use stacktap_formats::{Recording, folded, otlp, pprof, speedscope};
use stacktap_model::{Event, Kept, Measure, Merger, Profile, Resource, Sample};

use crate::readings::{LastReadings, Thinning};
use crate::selection::Selection;
use crate::table::{Tally, unit_of};
use crate::{By, Callee, Error, Filter, Format, Question, Result, Source, Sources, Table, time};

const TEXT_ROWS: usize = 20;

pub struct Query<'a> {
    filter: &'a Filter,
    /// In nanoseconds since 1970.
    pub range: Range<u64>,
    /// About the most memory that the answer may take.
    pub max_bytes: usize,
    /// Asked between parts.
    pub is_wanted: &'a dyn Fn() -> bool,
    /// Takes only one in this many samples, and scales its value. Of a level it then takes only some readings.
    pub stride: u64,
}

pub enum Answer {
    Table(Table),
    Profile(Profile),
}

impl<'a> Query<'a> {
    pub fn new(filter: &'a Filter) -> Result<Self> {
        let range =
            time::range(filter.from.as_ref(), filter.to.as_ref(), &Zoned::now()).map_err(Error::Question)?;
        Ok(Self { filter, range, max_bytes: 2 << 30, is_wanted: &|| true, stride: 1 })
    }

    pub fn answer(&self, question: &Question, format: Format, sources: Sources<'_>) -> Result<Answer> {
        if format.is_table() {
            let mut table =
                self.table(&question.by.clone().unwrap_or_default(), question.callers.as_ref(), sources)?;
            table.limit =
                question.limit.or((format == Format::Text).then_some(TEXT_ROWS)).filter(|&limit| limit > 0);
            return Ok(Answer::Table(table));
        }
        if question.shapes_a_table() {
            return Err(Error::Question(
                "`by`, `callers` and `limit` shape a table, so they need the format text or json".into(),
            ));
        }
        let kept = Kept { times: matches!(format, Format::Otlp | Format::Html), addresses: true };
        self.profile(kept, sources).map(Answer::Profile)
    }

    /// `visit` gets each part after its samples have been chosen, and returns the memory that it holds. With
    /// `readings`, it gets only the last reading of each level, and gets those last.
    fn run(
        &self,
        mut readings: Option<&mut LastReadings>,
        sources: Sources<'_>,
        mut visit: impl FnMut(&Selection<'_>, &mut Profile) -> Result<usize>,
    ) -> Result<Selection<'a>> {
        let (mut selection, mut seen) = (Selection::new(self.filter), 0u64);
        let mut thinning = Thinning::of(&self.range);
        for source in sources {
            let mut source = source?;
            let is_history = matches!(source, Source::History(..));
            readings.iter_mut().for_each(|readings| readings.moments.begin_source());
            let keeps = |event: &Event, resource: &Resource, sample: &mut Sample| {
                if event.is_level() {
                    return self.stride == 1 || thinning.keeps(resource, sample);
                }
                (seen, sample.value) = (seen + 1, sample.value.saturating_mul(self.stride));
                seen.is_multiple_of(self.stride)
            };
            let mut add = |part: &mut Profile| {
                (self.is_wanted)().then_some(()).ok_or(Error::Abandoned)?;
                selection.choose_samples(part);
                let held_bytes = readings.as_mut().map_or(0, |readings| {
                    readings.take_from(part);
                    readings.size_bytes()
                });
                let is_too_large = visit(&selection, part)? + held_bytes > self.max_bytes;
                if is_too_large { Err(Error::TooLarge(self.max_bytes)) } else { Ok(()) }
            };
            source.each_part(&self.range, keeps, &mut add)?;
            // No other source can be read twice.
            for moment in thinning.take_missed().into_iter().filter(|_| is_history) {
                source.each_part(&(moment..moment + 1), |event, _, _| event.is_level(), &mut add)?;
            }
        }
        for part in readings.into_iter().flat_map(|readings| readings.take_parts(self.max_bytes)) {
            visit(&selection, &mut part.ok_or(Error::TooLarge(self.max_bytes))?)?;
        }
        Ok(selection)
    }

    /// Of the chosen type, or else of CPU time or the first type.
    pub fn table(&self, by: &By, callee: Option<&Callee>, sources: Sources<'_>) -> Result<Table> {
        let (mut tally, mut readings) = (Tally::new(by, callee), LastReadings::default());
        let selection = self.run(Some(&mut readings), sources, |selection, part| {
            tally.add_to_totals(part, self.filter.wants_idle())?;
            selection.choose_stacks(part);
            tally.add_to_rows(part);
            Ok(tally.size_bytes())
        })?;
        selection.check(matches!(by, By::Attribute(_)).then(|| by.name()))?;
        let mut table = tally.table(|event| self.filter.wants(event));
        table.other_events = selection.events().filter(|&event| *event != table.event).cloned().collect();
        table.kills = readings.kills.into_iter().collect();
        table.is_narrowed = callee.is_some() || !self.filter.patterns.is_empty();
        match callee
            .filter(|callee| callee.file.is_none() && table.rows.is_empty() && table.total.amount > 0.0)
        {
            Some(callee) => Err(Error::Question(format!("no stack has a function named {:?}", callee.text))),
            None => Ok(table),
        }
    }

    pub fn profile(&self, kept: Kept, sources: Sources<'_>) -> Result<Profile> {
        let (mut merger, mut readings) = (Merger::new(kept), (!kept.times).then(LastReadings::default));
        let selection = self.run(readings.as_mut(), sources, |selection, part| {
            selection.choose_stacks(part);
            merger.add(part);
            Ok(merger.size_bytes())
        })?;
        selection.check(None)?;
        let mut profile = merger.finish(self.max_bytes).ok_or(Error::TooLarge(self.max_bytes))?;
        self.unify_events(&mut profile)?;
        Ok(profile)
    }

    /// Leaves one event for each chosen type. Sources may have sampled it at different rates.
    fn unify_events(&self, profile: &mut Profile) -> Result {
        let mut unified: Vec<Event> = Vec::new();
        for event in profile.events.iter().filter(|event| self.filter.wants(&event.name)) {
            let Some(known) = unified.iter_mut().find(|known| known.type_name() == event.type_name()) else {
                unified.push(event.clone());
                continue;
            };
            known.measure = match [known.measure, event.measure].map(|measure| unit_of(measure).0) {
                _ if known.measure == event.measure => known.measure,
                ["nanoseconds", "nanoseconds"] => Measure::Blocked,
                ["count", "count"] => Measure::Millionths,
                [first, second] => return Err(Error::units(&event.name, first, second)),
            };
        }
        let place_of = |event: &Event| {
            let index = unified.iter().position(|known| known.type_name() == event.type_name())?;
            Some((
                index as u32,
                (unit_of(event.measure).1 / unit_of(unified[index].measure).1).round() as u64,
            ))
        };
        let places: Vec<_> = profile.events.iter().map(place_of).collect();
        for sample in &mut profile.samples {
            let (event, factor) =
                places[sample.event as usize].expect("only samples of the chosen types are left");
            (sample.event, sample.value) = (event, sample.value.saturating_mul(factor).min(i64::MAX as u64));
        }
        profile.events = unified;
        Ok(())
    }
}

impl Error {
    pub(crate) fn units(event: &str, first: &str, second: &str) -> Self {
        Self::Question(format!(
            "the unit of {event} is {first} in one source and {second} in another, so they cannot be added"
        ))
    }
}

impl Answer {
    /// The profile itself or, for the formats of a table, its functions.
    pub fn of_recording(profile: Profile, format: Format) -> Result<Self> {
        if !format.is_table() {
            return Ok(Self::Profile(profile));
        }
        let (question, source) =
            (Question::default(), Source::File(Recording { title: String::new(), profile }.into()));
        Query::new(&question.filter)?.answer(&question, format, &mut source.alone())
    }

    /// `page` makes the HTML, which only the viewer can.
    pub fn write(&self, format: Format, page: fn(&Profile) -> String, out: &mut dyn Write) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        match (self, format) {
            (Self::Table(table), Format::Json) => writeln!(out, "{}", table.json()),
            (Self::Table(table), _) => write!(out, "{table}"),
            (Self::Profile(profile), Format::Html) => out.write_all(page(profile).as_bytes()),
            (Self::Profile(profile), Format::Pprof) => pprof::write(profile, &mut out),
            (Self::Profile(profile), Format::Otlp) => out.write_all(&otlp::encode(profile)),
            (Self::Profile(profile), Format::Speedscope) => speedscope::write(profile, &mut out),
            (Self::Profile(profile), _) => folded::write(profile, &mut out),
        }?;
        out.flush()
    }
}
