//! The names that Coroot and its agent give to containers and services. They go by the name of a pod,
//! whatever owns it.

/// The alphabet of the five random letters that Kubernetes puts at the end of a pod's name.
const RANDOM_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const TOP_SLICES: [&str; 6] = ["system", "runtime", "reserved", "kube", "azure", "podruntime"];
const MINUTE_NANOS: u64 = 60_000_000_000;
/// A pod counts as a cron job's if its name holds a time that is within this many minutes of now.
const CRON_WINDOW_MINUTES: u64 = 7 * 24 * 60;

pub struct Names {
    pub container: String,
    pub service: String,
}

impl Names {
    fn same(path: String) -> Self {
        Self { service: path.clone(), container: path }
    }

    pub fn of_pod(namespace: &str, pod: &str, container: &str, unix_nanos: u64) -> Self {
        if let Some(job) = cron_job(pod, unix_nanos / MINUTE_NANOS) {
            return Self::same(format!("/k8s-cronjob/{namespace}/{job}/{container}"));
        }
        let container = format!("/k8s/{namespace}/{pod}/{container}");
        match stem(pod) {
            Some(stem) => Self { container, service: format!("/k8s/{namespace}/{stem}") },
            None => Self::same(container),
        }
    }

    pub fn of_docker(name: &str) -> Self {
        Self::same(format!("/docker/{name}"))
    }

    /// Coroot goes by the cgroup right below one of a few top slices. A slice's name is its path, with dashes.
    pub fn of_unit(unit: &str, slice: &str) -> Option<Self> {
        let mut levels = slice.strip_suffix(".slice")?.split('-');
        let top = levels.next().filter(|top| TOP_SLICES.contains(top))?;
        let below = levels.next().map_or(unit.into(), |level| format!("{top}-{level}.slice"));
        Some(Self::same(format!("/{top}.slice/{}", below.replace(r"\x2d", "-"))))
    }
}

fn is_random(word: &[u8]) -> bool {
    word.len() == 5 && word.iter().all(|letter| RANDOM_LETTERS.contains(letter))
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|digit| digit.is_ascii_digit())
}

/// Strips a hash and a random suffix from a pod's name. Failing that, it strips only the suffix, and failing
/// that, a number.
fn stem(pod: &str) -> Option<&str> {
    let is_hash = |word: &str| {
        (1..=10).contains(&word.len()) && word.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    };
    let (stem, last) = pod.rsplit_once('-').filter(|_| !pod.contains('.'))?;
    if is_random(last.as_bytes()) {
        Some(stem.rsplit_once('-').filter(|(_, word)| is_hash(word)).map_or(stem, |(stem, _)| stem))
    } else {
        is_number(last).then_some(stem)
    }
}

/// Returns the cron job's name: the text before the scheduled minute and the random suffix, back to the last
/// dot.
fn cron_job(pod: &str, now_minute: u64) -> Option<&str> {
    let (job, minute) = pod.split('.').find_map(|piece| {
        piece.rmatch_indices('-').find_map(|(at, _)| {
            let (minute, rest) = piece[at + 1..].split_once('-')?;
            let fits = minute.len() == 8 && is_number(minute) && is_random(rest.as_bytes().get(..5)?);
            fits.then_some((&piece[..at], minute))
        })
    })?;
    (minute.parse::<u64>().ok()?.abs_diff(now_minute) < CRON_WINDOW_MINUTES).then_some(job)
}
