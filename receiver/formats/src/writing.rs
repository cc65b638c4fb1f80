//! What the writers share.

use stacktap_model::{Profile, Sample};

/// For a format without times: the samples that may be added up, with equal ones as neighbours.
pub fn sorted_samples(profile: &Profile) -> Vec<Sample> {
    let mut samples = profile.summable_samples();
    samples.sort_unstable();
    samples
}

/// Whether a format without timestamps can add the two samples together.
pub fn differ_only_in_time(a: &Sample, b: &Sample) -> bool {
    differ_only_in_time_and_link(a, b) && a.link == b.link
}

pub fn differ_only_in_time_and_link(a: &Sample, b: &Sample) -> bool {
    (a.event, a.resource, a.thread, a.stack) == (b.event, b.resource, b.thread, b.stack)
}

pub fn total(samples: &[Sample]) -> u64 {
    samples.iter().fold(0, |total, sample| total.saturating_add(sample.value))
}

/// Writes a protobuf string field. prost's own function would need an owned string.
pub fn encode_text(field: u32, text: &str, out: &mut Vec<u8>) {
    prost::encoding::encode_key(field, prost::encoding::WireType::LengthDelimited, out);
    prost::encoding::encode_varint(text.len() as u64, out);
    out.extend_from_slice(text.as_bytes());
}
