//! `--container` and `--target`, and the sampler for someone who waits for its result.

use std::collections::BTreeMap;
use std::time::Duration;

use stacktap_discovery::{Condition, Rule};
use stacktap_ebpf::Targets;
use stacktap_sampler::{GroupBy, MemoryLimit, Options, Purpose};

use crate::config::default_sampler;

/// The shortest prefix of an id that Docker shows.
const SHORT_ID_DIGITS: usize = 12;

#[derive(clap::Args)]
pub struct Selection {
    /// Choose the container with this name or id; may be repeated
    #[arg(long = "container", value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    containers: Vec<String>,
    /// Choose the processes whose attribute matches. Repeated, every KEY must match one of its globs
    #[arg(long = "target", value_name = "KEY=GLOB", value_parser = key_and_glob)]
    targets: Vec<(String, String)>,
}

fn key_and_glob(text: &str) -> Result<(String, String), String> {
    let (key, glob) = text
        .split_once('=')
        .filter(|(_, glob)| !glob.is_empty())
        .ok_or("expected KEY=GLOB, such as service.name=cart")?;
    Condition::new(key, &[glob]).map(|_| (key.into(), glob.into()))
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.containers.is_empty() && self.targets.is_empty()
    }

    /// For these, the named processes and perhaps the agent's own children. Detail and promptness count for
    /// more than cost.
    pub fn sampler_options(&self, pids: &[u32], own_children: bool) -> Options {
        let mut options = default_sampler();
        let (has_processes, among_others) = (own_children || !pids.is_empty(), !self.is_empty());
        options.kernel.targets = has_processes.then(|| Targets {
            pids: pids.into(),
            own_children,
            with_descendants: true,
            among_others,
        });
        options.discovery.targets.include = self.rules();
        // Naming a target overrides its opt-out.
        options.discovery.targets.honours_opt_out = self.is_empty();
        options.discovery.chooses_own_pod = true;
        (options.symbols.dwarf, options.symbols.cache_bytes) = (true, 4 << 30);
        options.runtimes.hide_interpreter_frames = true;
        options.poll_period = Duration::from_millis(10);
        (options.group_by, options.labels, options.purpose) =
            (GroupBy::Thread, vec!["*".into()], Purpose::Recording);
        options.limits.memory = MemoryLimit::None;
        options
    }

    fn rules(&self) -> Vec<Rule> {
        let condition = |key, globs: &[String]| Condition::new(key, globs).expect("the key was checked");
        let mut globs = BTreeMap::<_, Vec<_>>::new();
        self.targets.iter().for_each(|(key, glob)| globs.entry(&**key).or_default().push(glob.clone()));
        let shared: Rule = globs.iter().map(|(key, globs)| condition(key, globs)).collect();
        if self.containers.is_empty() {
            return Vec::from_iter((!shared.is_empty()).then_some(shared));
        }

        let is_id =
            |name: &str| name.len() >= SHORT_ID_DIGITS && name.bytes().all(|digit| digit.is_ascii_hexdigit());
        let ids: Vec<_> = self
            .containers
            .iter()
            .map(|name| if is_id(name) { format!("{name}*") } else { name.clone() })
            .collect();
        let ways = [
            ("container.name", &self.containers),
            ("docker.compose.service", &self.containers),
            ("k8s.container.name", &self.containers),
            ("container.id", &ids),
        ];
        ways.into_iter()
            .map(|(key, globs)| shared.iter().cloned().chain([condition(key, globs)]).collect())
            .collect()
    }
}
