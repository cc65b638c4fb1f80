//! The `runtimes` block, which has a key for each language of the registry.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use stacktap_runtimes::{LANGUAGES, Language};
use stacktap_sampler::Options;

use super::value::Value;

#[derive(Default)]
pub struct Runtimes(Vec<Setting>);

enum Setting {
    Switch(Switch, bool),
    Probes(&'static Language, Vec<PathBuf>),
}

#[derive(Clone, Copy)]
enum Switch {
    Language(&'static Language),
    PerfMaps,
    FullPaths,
    HideInterpreterFrames,
}

#[derive(Clone, Copy)]
enum Key {
    Switch(Switch),
    Probes(&'static Language),
}

static KEYS: LazyLock<Vec<(String, Key)>> = LazyLock::new(|| {
    let languages = LANGUAGES.iter().map(|&language| (language.key, Switch::Language(language)));
    let others = [
        ("perf_maps", Switch::PerfMaps),
        ("full_paths", Switch::FullPaths),
        ("hide_interpreter_frames", Switch::HideInterpreterFrames),
    ];
    let switches = languages.chain(others).map(|(name, switch)| (name.into(), Key::Switch(switch)));
    let probed = LANGUAGES.iter().filter(|language| language.call_probes.is_some());
    switches
        .chain(probed.map(|&language| (format!("{}_probes", language.key), Key::Probes(language))))
        .collect()
});

impl Runtimes {
    pub fn apply(self, options: &mut Options) {
        for setting in self.0 {
            let runtimes = &mut options.runtimes;
            match setting {
                Setting::Switch(Switch::Language(language), is_on) => {
                    runtimes.languages.retain(|&other| is_on || other != language)
                }
                Setting::Switch(Switch::PerfMaps, is_on) => runtimes.perf_maps = is_on,
                Setting::Switch(Switch::FullPaths, is_on) => runtimes.full_paths = is_on,
                Setting::Switch(Switch::HideInterpreterFrames, is_on) => {
                    runtimes.hide_interpreter_frames = is_on
                }
                Setting::Probes(language, files) => options.probe_calls(language, files),
            }
        }
    }
}

impl<'de> Deserialize<'de> for Runtimes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| KEYS.iter().map(|(name, _)| &**name).collect());
        deserializer.deserialize_struct("Runtimes", &NAMES, Self::default())
    }
}

impl<'de> Visitor<'de> for Runtimes {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            let (_, key) =
                KEYS.iter().find(|(known, _)| *known == name).expect("the reader refuses other keys");
            self.0.extend(match *key {
                Key::Switch(switch) => {
                    entries.next_value::<Option<Value<bool>>>()?.map(|is_on| Setting::Switch(switch, is_on.0))
                }
                Key::Probes(language) => {
                    let files = entries.next_value::<Option<Vec<Value<PathBuf>>>>()?;
                    files.map(|files| {
                        Setting::Probes(language, files.into_iter().map(|file| file.0).collect())
                    })
                }
            });
        }
        Ok(self)
    }
}
