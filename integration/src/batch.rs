//! Batches that are made up, for sizes and names that no workload of a test could give.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use stacktap_export::{Backend, Delivery, Exporter, ExporterOptions, Prepared};
use stacktap_model::*;

/// Ten seconds of CPU samples, and of `off_cpu` as event 1, that have just ended.
pub struct Batch(pub Profile);

impl Batch {
    pub const PERIOD_NANOS: i64 = 1000;

    /// Has this many functions, `f0` and so on, spread over three files.
    pub fn with_functions(count: u32) -> Self {
        let mappings = [0x40_0000, 0x2_6000, 0x1000].map(|start| {
            let file_name = format!("lib{start:x}.so");
            Arc::new(Mapping {
                file_name,
                start,
                limit: start + 0x80_0000,
                file_offset: start,
                ..Mapping::default()
            })
        });
        let frames = (0..count).zip(mappings.iter().cycle()).map(|(number, mapping)| {
            let (name, file) = (format!("f{number}").into(), "main.c".into());
            let function = Arc::new(Function { name, file, ..Function::default() });
            Frame {
                kind: FrameKind::Native,
                mapping: Some(Arc::clone(mapping)),
                address: mapping.start + u64::from(number),
                lines: vec![Line { function, number: number + 1 }].into(),
            }
        });
        let (now, length) = (SystemTime::UNIX_EPOCH.elapsed().unwrap(), Duration::from_secs(10));
        let off_cpu = Event { name: "off_cpu".into(), measure: Measure::Blocked };
        Self(Profile {
            start_unix_nanos: (now - length).as_nanos() as u64,
            duration_nanos: length.as_nanos() as u64,
            events: vec![Event::cpu(Self::PERIOD_NANOS as u64), off_cpu],
            frames: frames.collect(),
            ..Profile::default()
        })
    }

    /// Adds a resource, whose samples follow.
    pub fn process(&mut self, attributes: &[(&str, &str)]) {
        let attributes = attributes.iter().map(|&(key, value)| Attribute::text(key, value)).collect();
        self.0.resources.push(Resource { name: "app".into(), attributes });
    }

    /// Adds a stack of these functions, leaf first, and a CPU sample of it for each value. The first
    /// is at the very start of the batch.
    pub fn samples(&mut self, functions: impl IntoIterator<Item = u32>, values: &[u64]) -> &mut [Sample] {
        let (profile, known) = (&mut self.0, values.len());
        let (stack, resource) = (profile.stacks.push(functions), profile.resources.len() as u32 - 1);
        let samples = values.iter().zip(profile.start_unix_nanos..);
        profile.samples.extend(samples.map(|(&value, unix_nanos)| Sample {
            event: 0,
            resource,
            thread: None,
            stack,
            link: 0,
            unix_nanos,
            value,
        }));
        let first = profile.samples.len() - known;
        &mut profile.samples[first..]
    }
}

/// Hands batches to an exporter with the default options, except for shorter pauses, and waits until it
/// has settled every sample.
pub fn deliver(backend: Backend, batches: &[&Profile]) -> Delivery {
    let mut options = ExporterOptions::new(backend);
    // They must grow. A refused request still empties Pyroscope's bucket, which takes half a second to fill.
    (options.retry.initial_interval, options.retry.max_interval) =
        (Duration::from_millis(5), Duration::from_secs(1));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let mut exporter = Exporter::start(Prepared::new("test", &options, None).unwrap());
    batches.iter().for_each(|batch| exporter.submit(batch, 0));
    let settled = async {
        while exporter.delivery().queued > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let waited = runtime.block_on(tokio::time::timeout(crate::process::TIMEOUT, settled));
    assert!(waited.is_ok(), "samples are still queued: {}", exporter.delivery());
    exporter.delivery()
}
