use proptest::prelude::*;
use prost::Message;
use stacktap_model::{Link, Profile};

use super::{proto, read, write};
use crate::reading::Builder;
use crate::recording::inflate;
use crate::testing::{self, Detail, Flat, totals};

fn written(profile: &Profile) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(profile, &mut bytes).unwrap();
    bytes
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_written_profile_reads_back(profile in testing::mixed_profiles()) {
        let profile = testing::with_start_lines(profile);
        let back = testing::read("p.pb.gz", &written(&profile));
        prop_assert_eq!(totals(&back, Detail::Labels), totals(&profile, Detail::Labels));
    }

    #[test]
    fn a_plain_protobuf_decoder_finds_every_sample(profile in testing::cpu_profiles()) {
        let decoded = proto::Profile::decode(&*inflate(&written(&profile)).unwrap()).unwrap();

        let text = |index: u32| decoded.string_table[index as usize].clone();
        let mut arrived = Vec::new();
        for sample in &decoded.sample {
            prop_assert_eq!(sample.value[1], sample.value[0] * 7);
            let lines = sample.location_id.iter().flat_map(|id| &decoded.location[*id as usize - 1].line);
            let lines = lines.map(|line| (text(decoded.function[line.function_id as usize - 1].name), line.line)).collect();
            let label = |key: &str| sample.label.iter().find(|label| text(label.key) == key).map(|label| text(label.str));
            let [trace, span] = ["trace_id", "span_id"].map(|key| label(key).unwrap_or_default());
            let link = Link::from_hex(trace.as_bytes(), span.as_bytes());
            let flat = Flat { process: text(sample.label[0].str), thread: label("thread.name"), link, lines, time: 0 };
            arrived.extend(vec![flat; sample.value[0] as usize]);
        }
        arrived.sort();
        let expected: Vec<_> = testing::flatten(&profile).into_iter().map(|flat| Flat { time: 0, ..flat }).collect();
        prop_assert_eq!(arrived, expected);
    }
}

#[test]
fn fuzz_pprof() {
    let seed = inflate(&written(&testing::example())).unwrap();
    stacktap_fuzz::run("pprof", &[seed], |bytes| read(bytes, &mut Builder::default()).is_ok());
}
