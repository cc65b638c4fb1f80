//! The configuration file as a whole.

use std::path::Path;

use stacktap_export::Backend;

use super::Config;
use super::components::{Defined, read_block};
use super::exporters::{Exporter, ExporterConfig, Surroundings};
use super::extensions::Extensions;
use super::mistake::{Location, Mistake, Notes};
use super::processors::{self, Processor};
use super::reader::Reader;
use super::receiver::Receiver;
use super::service::Service;
use super::substitution::{Variables, substitute};
use super::yaml::{self, Content};
use crate::UsageError;

const BLOCKS: [&str; 5] = ["receivers", "processors", "exporters", "extensions", "service"];

impl Config {
    pub fn from_file(path: &Path) -> Result<Self, UsageError> {
        let name = path.display();
        let bytes =
            yaml::read_file(path).map_err(|error| UsageError(format!("cannot read {name}: {error}")))?;
        let mut config = Self::from_bytes(&bytes, &|name| std::env::var(name).ok()).map_err(|mistake| {
            let Location { line, column, .. } = mistake.location();
            UsageError(format!("{name}:{line}:{column}: {mistake}"))
        })?;
        config.notes.iter_mut().for_each(|note| *note = format!("{name}:{note}"));
        Ok(config)
    }

    pub(super) fn from_bytes(bytes: &[u8], variables: Variables<'_>) -> Result<Self, Mistake> {
        let text = yaml::decode(bytes)?;
        Self::from_text(&text, variables).map_err(|mistake| yaml::blame_no_break_space(&text, mistake))
    }

    fn from_text(text: &str, variables: Variables<'_>) -> Result<Self, Mistake> {
        let mut document = yaml::parse(text, None)?;
        match &mut document.content {
            // As in a Compose file, top-level keys that start with `x-` only hold anchors.
            Content::Mapping(entries) => entries.retain(|entry| !entry.key.starts_with("x-")),
            Content::Null => {
                let message = "the file is empty; expected `receivers`, `exporters` and `service`";
                return Err(Mistake::at(Location::START, message));
            }
            _ => {}
        }
        substitute(&mut document, variables)?;
        let notes = Notes::default();
        let config = Self::from_blocks(Reader::new(&document, &notes), variables)?;
        Ok(Self { notes: notes.into_lines(), ..config })
    }

    fn from_blocks(file: Reader<'_>, variables: Variables<'_>) -> Result<Self, Mistake> {
        let entries = file.own_entries("document", &BLOCKS)?;
        let block =
            |key| entries.iter().find(|entry| entry.key == key).map(|entry| file.inside(&entry.value));
        let required =
            |key| block(key).ok_or_else(|| Mistake::at(file.location, format!("missing key `{key}`")));

        let receivers = read_block::<Receiver>(Some(required("receivers")?))?;
        let Ok([receiver]) = <[_; 1]>::try_from(receivers) else {
            let message = "expected one `stacktap` receiver, which any number of pipelines can share";
            return Err(Mistake::at(required("receivers")?.location, message));
        };
        let has_memory_limit = receiver.component.has_memory_limit();
        let mut receiver = receiver.build(|receiver, _| receiver.into_options())?;
        let processors = read_block::<Processor>(block("processors"))?;
        let exporters = read_block::<Exporter>(Some(required("exporters")?))?;
        let extensions = read_block(block("extensions"))?;
        let service: Service = required("service")?.read()?;
        let extensions = Extensions::new(service.extensions(), &extensions)?;

        let interval = receiver.component.interval;
        let surroundings = Surroundings { interval, extensions: &extensions, variables, notes: file.notes };
        let build = |exporter: Defined<Exporter>| {
            exporter.build(|exporter, location| exporter.into_config(location, &surroundings))
        };
        let exporters: Vec<_> = exporters.into_iter().map(build).collect::<Result<_, _>>()?;
        check_paths_differ(&exporters)?;
        if let Some(limit) = processors::memory_limit(&service.used(&processors)?) {
            if has_memory_limit {
                file.notes.ignore(limit.location, "limit_mib", "the receiver has its own `memory_limit`");
            } else {
                receiver.component.limits.memory = limit.value;
            }
        }
        service.into_config(receiver, &processors, exporters, &extensions, file.notes)
    }
}

fn check_paths_differ(exporters: &[Defined<ExporterConfig>]) -> Result<(), Mistake> {
    let mut paths = std::collections::HashSet::new();
    for exporter in exporters {
        if let ExporterConfig::Queued(options) = &exporter.component
            && let Backend::File(file) = &options.backend
            && !paths.insert(&file.path)
        {
            return Err(Mistake::at(exporter.location, "expected a `path` that no other exporter has"));
        }
    }
    Ok(())
}
