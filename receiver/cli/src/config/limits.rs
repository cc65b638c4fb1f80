//! The values of `memory_limit` and `cpu_limit`.

use stacktap_memory::MIN_LIMIT;
use stacktap_sampler::MemoryLimit;

use super::value::{FromText, parse_size};

impl FromText for MemoryLimit {
    const EXPECTED: &str =
        "a size of at least 48MiB, such as `128MiB`, `200MB` or `1GiB`, or `auto` or `none`";

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "auto" => Some(Self::OfCgroup),
            "none" => Some(Self::None),
            _ => {
                let bytes = usize::try_from(parse_size(text)?).ok();
                bytes.filter(|bytes| (MIN_LIMIT..1 << 60).contains(bytes)).map(Self::Bytes)
            }
        }
    }
}

/// In cores.
pub struct CpuLimit(pub Option<f64>);

impl FromText for CpuLimit {
    const EXPECTED: &str = "a part of one core from 0.1% up, such as `2%` or `20m`, or `none`";

    fn from_text(text: &str) -> Option<Self> {
        if text == "none" {
            return Some(Self(None));
        }
        // A bare 2 could be meant as cores or as percent.
        let in_unit = |(suffix, per_core)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? / per_core);
        let cores = [('%', 100.0), ('m', 1000.0)].into_iter().find_map(in_unit)?;
        (0.001..=1024.0).contains(&cores).then_some(Self(Some(cores)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_as_kubernetes_and_people_write_them() {
        for text in ["64MiB", "64 MiB", "64Mi", "64mib", "0.0625Gi", "65536KiB", "67_108_864", "67108864"] {
            assert_eq!(MemoryLimit::from_text(text), Some(MemoryLimit::Bytes(64 << 20)));
        }
        for text in ["128MB", "128M", "128 mb", "0.128GB"] {
            assert_eq!(MemoryLimit::from_text(text), Some(MemoryLimit::Bytes(128_000_000)));
        }
        for text in ["64", "47MiB", "50MB", "64m", "1,5GiB", "-1GiB", "1none", "99999999999999GiB", ""] {
            assert_eq!(MemoryLimit::from_text(text), None, "{text}");
        }
        assert!(MemoryLimit::EXPECTED.contains(&format!("least {}MiB", MIN_LIMIT >> 20)));
        let cores = |text| CpuLimit::from_text(text).map(|limit| limit.0);
        assert_eq!(["2%", "20m", "none"].map(cores), [Some(Some(0.02)), Some(Some(0.02)), Some(None)]);
        assert_eq!(["2", "0%", "NaN%", "-1m"].map(cores), [None; 4]);
    }
}
