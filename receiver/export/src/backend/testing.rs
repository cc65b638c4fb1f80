//! A profile with several events, and a way to read uploads.

use prost::Message;
use stacktap_model::*;

use stacktap_formats::pprof::proto;

/// Each resource has one sample, of value 3, in each of `cpu`, `off_cpu` and a tracepoint.
pub fn profile_of(resources: &[&[(&str, &str)]]) -> Profile {
    let resource = |pairs: &&[(&str, &str)]| Resource {
        name: "app".into(),
        attributes: pairs.iter().map(|&(key, value)| Attribute::text(key, value)).collect(),
    };
    let mut stacks = Stacks::default();
    let stack = stacks.push([0]);
    let samples = |resource| {
        (0..3).map(move |event| Sample {
            event,
            resource,
            thread: None,
            stack,
            link: 0,
            unix_nanos: 100,
            value: 3,
        })
    };
    Profile {
        start_unix_nanos: 100,
        duration_nanos: 10,
        events: vec![
            Event::cpu(7),
            Event { name: "off_cpu".into(), measure: Measure::Blocked },
            Event { name: "tracepoint:sched:wake-up".into(), measure: Measure::Count },
        ],
        resources: resources.iter().map(resource).collect(),
        threads: Vec::new(),
        frames: vec![Frame::named(FrameKind::Native, "main")],
        stacks,
        links: Vec::new(),
        samples: (0..resources.len() as u32).flat_map(samples).collect(),
    }
}

/// A gzipped pprof as `type/unit total at time`.
pub fn describe(packed: &[u8]) -> String {
    let pprof = proto::Profile::decode(&*crate::transport::gunzip(packed).unwrap()).unwrap();
    let [kind] = pprof.sample_type[..] else { panic!("one column") };
    let [name, unit] = [kind.name, kind.unit].map(|index| &pprof.string_table[index as usize]);
    let total: u64 = pprof.sample.iter().map(|sample| sample.value[0]).sum();
    format!("{name}/{unit} {total} at {}", pprof.time_nanos)
}
