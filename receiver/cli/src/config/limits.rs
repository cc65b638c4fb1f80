//! The values of `memory_limit` and `cpu_limit`.

use stacktap_memory::MIN_LIMIT;
use stacktap_sampler::MemoryLimit;

use super::value::FromText;

impl FromText for MemoryLimit {
    const EXPECTED: &str = "a size of at least 48MiB, such as `128MiB` or `1GiB`, or `auto` or `none`";

    fn from_text(text: &str) -> Option<Self> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        // Kubernetes writes `Mi`, and its downward API gives bytes.
        let unit_bytes = match unit {
            "auto" if number.is_empty() => return Some(Self::OfCgroup),
            "none" if number.is_empty() => return Some(Self::None),
            "" => 1,
            "Mi" | "MiB" => 1 << 20,
            "Gi" | "GiB" => 1 << 30,
            _ => return None,
        };
        let bytes = number.trim_end().parse::<usize>().ok()?.checked_mul(unit_bytes)?;
        (MIN_LIMIT..1 << 60).contains(&bytes).then_some(Self::Bytes(bytes))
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
        for text in ["64MiB", "64 MiB", "64Mi", "67108864"] {
            assert_eq!(MemoryLimit::from_text(text), Some(MemoryLimit::Bytes(64 << 20)));
        }
        for text in ["64", "47MiB", "64MB", "-1GiB", "1none", "99999999999999GiB", ""] {
            assert_eq!(MemoryLimit::from_text(text), None, "{text}");
        }
        assert!(MemoryLimit::EXPECTED.contains(&format!("least {}MiB", MIN_LIMIT >> 20)));
        let cores = |text| CpuLimit::from_text(text).map(|limit| limit.0);
        assert_eq!(["2%", "20m", "none"].map(cores), [Some(Some(0.02)), Some(Some(0.02)), Some(None)]);
        assert_eq!(["2", "0%", "NaN%", "-1m"].map(cores), [None; 4]);
    }
}
