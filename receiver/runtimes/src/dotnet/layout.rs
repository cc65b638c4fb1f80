//! Where each series of .NET has its fields, and whether a process bears that out.

use serde::Deserialize;
use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::{DOTNET_FRAGMENT_SECTION, DOTNET_MAP_LEVELS, DOTNET_SECTION_MODULE, DotnetLayout};

use super::LANGUAGE;
use super::image::Image;
use crate::Unsupported;
use crate::common::memory::Memory;

/// Written by `scripts/add-dotnet-layout`.
const LAYOUTS: &str = include_str!("../../layouts/dotnet.json");
const VERSION_MARK: &[u8] = b"@(#)Version ";
const MAX_DATA_BYTES: u64 = 4 << 20;
const MAP_FAN_OUT: usize = 256;
/// Of the entries in each level of the range map, for the check of a layout.
const MAX_FOLLOWED: usize = 64;

#[derive(Clone, Deserialize)]
pub struct Layout {
    pub major: u32,
    pub walk: DotnetLayout,
    /// In a `ReadyToRunInfo`.
    pub image_composite: u32,
    pub image_entry_points: u32,
    /// From a `Module`, each is a chain of pointers: to its file in memory, and to the metadata of emitted code.
    pub module_image: Vec<u32>,
    pub module_metadata: Vec<u32>,
    pub metadata_data: u32,
}

pub fn all() -> Vec<Layout> {
    serde_json::from_str(LAYOUTS).expect("the generated layouts are valid")
}

impl Layout {
    pub fn of(file: &Executable) -> Result<Self, Unsupported> {
        let major = major_version(file);
        if IS_ARM64 {
            return Err(unsupported(major, "runs on arm64"));
        }
        let layout = all().into_iter().find(|layout| Some(layout.major) == major);
        let mut layout = layout.ok_or_else(|| unsupported(major, Unsupported::UNKNOWN))?;
        layout.walk.has_nibble_pointers = (layout.major >= 10).into();
        Ok(layout)
    }

    /// Whether one of the process's ReadyToRun images is where this layout says, if it has any.
    pub fn check(&self, memory: &impl Memory, range_map: u64) -> Result<(), Unsupported> {
        let mut entries = vec![range_map];
        for _ in 0..DOTNET_MAP_LEVELS {
            let below = entries.iter().flat_map(|&level| memory.words(level, MAP_FAN_OUT));
            entries = below.map(|entry| entry & !1).filter(|&entry| entry != 0).take(MAX_FOLLOWED).collect();
        }
        let sections = entries.iter().filter_map(|&fragment| memory.word(fragment, DOTNET_FRAGMENT_SECTION));
        let fits = |section| {
            let module = memory.word(section, DOTNET_SECTION_MODULE).filter(|&module| module != 0)?;
            let functions =
                follow(memory, module, &[self.walk.module_ready_to_run, self.walk.image_functions]);
            let code = memory.word(section, 0)?..memory.word(section, 8)?;
            let image = follow(memory, module, &self.module_image).and_then(|base| Image::read(memory, base));
            Some(functions.is_some_and(|functions| code.contains(&functions)) && image.is_some())
        };
        match sections.filter_map(fits).reduce(|one, other| one || other) {
            Some(false) => Err(unsupported(Some(self.major), Unsupported::OTHER_LAYOUT)),
            _ => Ok(()),
        }
    }
}

/// `None` at a null pointer.
pub fn follow(memory: &impl Memory, start: u64, path: &[u32]) -> Option<u64> {
    path.iter().try_fold(start, |at, &offset| memory.word(at, offset).filter(|&next| next != 0))
}

fn unsupported(major: Option<u32>, problem: &'static str) -> Unsupported {
    let version = major.map_or("of this build".into(), |major| major.to_string());
    Unsupported { runtime: LANGUAGE.name, version, problem }
}

/// No symbol leads to it. It is a text for `what`, among the variables.
fn major_version(file: &Executable) -> Option<u32> {
    file.initialised_data().take(4).find_map(|data| {
        let bytes = file.bytes_at(data.start, (data.end - data.start).min(MAX_DATA_BYTES) as usize)?;
        let rest = &bytes[memchr::memmem::find(&bytes, VERSION_MARK)? + VERSION_MARK.len()..];
        str::from_utf8(rest.split(|&byte| byte == b'.').next()?).ok()?.parse().ok()
    })
}
