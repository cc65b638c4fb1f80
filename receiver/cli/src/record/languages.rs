//! The flags of `record` for each language of the registry.

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use stacktap_runtimes::{LANGUAGES, Language};
use stacktap_sampler::Options;

/// Each language, with the names of its two flags.
static FLAGS: LazyLock<Vec<(&Language, String, String)>> = LazyLock::new(|| {
    LANGUAGES
        .iter()
        .map(|&language| (language, format!("no-{}", language.key), format!("{}-probes", language.key)))
        .collect()
});

pub struct LanguageFlags {
    left_out: Vec<&'static Language>,
    probed: Vec<(&'static Language, Vec<PathBuf>)>,
}

impl LanguageFlags {
    pub fn apply(&self, options: &mut Options) {
        options.runtimes.languages.retain(|language| !self.left_out.contains(language));
        self.probed.iter().for_each(|(language, files)| options.probe_calls(language, files.clone()));
    }
}

impl Args for LanguageFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().flat_map(|(Language { name, call_probes, .. }, leave_out, probes)| {
            let flag = |long: &'static str| Arg::new(long).long(long);
            let probes = flag(probes)
                .value_name("FILE")
                .value_parser(value_parser!(PathBuf))
                .action(ArgAction::Append)
                .help(format!("Keep {name} stacks from the function probes in this interpreter or library, whatever its version"));
            let leave_out = flag(leave_out).action(ArgAction::SetTrue).help(format!("Leave out {name} frames"));
            [leave_out].into_iter().chain(call_probes.is_some().then_some(probes))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LanguageFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let left_out =
            FLAGS.iter().filter(|(_, flag, _)| matches.get_flag(flag)).map(|&(language, ..)| language);
        let with_probes = FLAGS.iter().filter(|(language, ..)| language.call_probes.is_some());
        let probed = with_probes
            .filter_map(|(language, _, flag)| Some((*language, matches.get_many(flag)?.cloned().collect())));
        Ok(Self { left_out: left_out.collect(), probed: probed.collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
