//! The list of languages.

use std::sync::Arc;

use stacktap_binary::Executable;

use crate::{Image, Language, Options, Runtime, Unsupported};

/// Each one's configuration key and flag follow from its line here.
#[rustfmt::skip]
pub const LANGUAGES: &[&Language] = &[
    &crate::python::LANGUAGE,
    &crate::ruby::LANGUAGE,
    &crate::hotspot::LANGUAGE,
    &crate::v8::LANGUAGE,
    &crate::php::LANGUAGE,
    &crate::dotnet::LANGUAGE,
    &crate::perl::LANGUAGE,
    &crate::erlang::LANGUAGE,
    &crate::gdb_jit::LANGUAGE,
];

/// A runtime in a file.
pub struct RuntimeFile {
    pub language: &'static Language,
    pub image: Box<dyn Image>,
}

/// For each language, its runtime if that is wanted.
pub struct Runtimes([Option<Box<dyn Runtime>>; LANGUAGES.len()]);

impl Runtimes {
    pub fn start(options: &Options) -> Self {
        let start = |language: &Language| options.wants(language).then(|| (language.start)(options));
        Self(std::array::from_fn(|index| start(LANGUAGES[index])))
    }

    /// The runtimes in a file. It goes by symbols, so the file's name does not matter.
    pub fn recognise(&self, file: &Arc<Executable>) -> Vec<Result<RuntimeFile, Unsupported>> {
        if file.is_go() || self.0.iter().all(Option::is_none) {
            return Vec::new();
        }
        let markers =
            file.symbols::<{ LANGUAGES.len() }>(std::array::from_fn(|index| LANGUAGES[index].marker));
        let recognise = |index: usize| {
            let image = self.0[index].as_ref()?.recognise(file, markers[index]?);
            Some(image.map(|image| RuntimeFile { language: LANGUAGES[index], image }))
        };
        (0..LANGUAGES.len()).filter_map(recognise).collect()
    }

    pub fn sweep(&self, now: u64) {
        self.0.iter().flatten().for_each(|runtime| runtime.sweep(now));
    }
}

/// Whether a file's path suggests a runtime.
pub fn may_hold_runtime(path: &[u8]) -> bool {
    LANGUAGES.iter().any(|language| (language.is_likely_name)(library_name(path)))
}

/// Whether a file is only a way for a runtime to map its generated code twice. It then counts as anonymous memory.
pub fn holds_generated_code(path: &[u8]) -> bool {
    LANGUAGES.iter().filter_map(|language| language.code_file).any(|name| path.starts_with(name))
}

/// Without its folder and without `lib`.
pub(crate) fn library_name(path: &[u8]) -> &[u8] {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.strip_prefix(b"lib").unwrap_or(name)
}
