//! Which CPython a file holds, and where that keeps things.

use std::collections::BTreeMap;
use std::fmt;

use stacktap_binary::Executable;
use stacktap_ebpf::abi::PythonLayout;
use zerocopy::FromBytes;

use super::LANGUAGE;
use crate::Unsupported;

const LAYOUTS: &str = include_str!("../../layouts/python.json");
/// `_Py_DebugOffsets` starts with this, the version, and whether the build is free-threaded.
const COOKIE: &[u8] = b"xdebugpy";
const PUBLISHED_BYTES: usize = 4096;
const MAX_OFFSET: u64 = 64 << 10;

type Fields<'a> = BTreeMap<&'a str, u32>;

/// The fields whose names begin with `tasks.`. Before 3.11 all are 0.
#[derive(Clone, Copy, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TaskLayout {
    pub object_bytes: u32,
    pub runtime_interpreters: u32,
    pub interpreter_modules: u32,
    pub module_dict: u32,
    pub module_state: u32,
    pub dict_keys: u32,
    pub dict_values: u32,
    pub keys_index_shift: u32,
    pub keys_kind: u32,
    pub keys_count: u32,
    pub keys_indices: u32,
    pub values_items: u32,
    pub type_keys: u32,
    pub set_mask: u32,
    pub set_table: u32,
    pub reference_object: u32,
    pub generator_frame: u32,
    pub generator_state: u32,
    pub state_created: u8,
    pub state_executing: u8,
    pub frame_stack_pointer: u32,
    pub frame_stack_top: u32,
}

pub(super) struct Release {
    major: u8,
    pub minor: u8,
    is_free_threaded: bool,
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}{}", self.major, self.minor, if self.is_free_threaded { "t" } else { "" })
    }
}

pub(super) fn of(executable: &Executable) -> Result<(Release, PythonLayout, TaskLayout), Unsupported> {
    // `Py_Version` came in 3.11. Each release before it is known by a function that it added.
    let [runtime, code_type, version, since_3_10, since_3_9, since_3_8] = executable.symbols([
        "_PyRuntime",
        "PyCode_Type",
        "Py_Version",
        "PyModule_AddObjectRef",
        "PyCMethod_New",
        "PyConfig_Clear",
    ]);
    let published = runtime.and_then(|runtime| executable.bytes_at(runtime.address, PUBLISHED_BYTES));
    let published = published.filter(|bytes| bytes.starts_with(COOKIE));
    let version = version.and_then(|version| executable.bytes_at(version.address, 4));
    let version = version.as_deref().or(published.as_ref().and_then(|bytes| bytes.get(8..12)));
    let (major, minor) = match version {
        Some(&[_, _, minor, major]) => (major, minor),
        _ => (
            3,
            [(since_3_10, 10), (since_3_9, 9), (since_3_8, 8)]
                .iter()
                .find(|(added, _)| added.is_some())
                .map_or(7, |release| release.1),
        ),
    };
    let is_free_threaded = published.as_ref().and_then(|bytes| word(bytes, 16)) == Some(1);
    let release = Release { major, minor, is_free_threaded };
    let version = if minor == 7 { "3.7 or older".into() } else { release.to_string() };
    let unsupported = |problem| Unsupported { runtime: LANGUAGE.name, version: version.clone(), problem };

    let fields = generated().remove(&*release.to_string()).ok_or(unsupported(Unsupported::UNKNOWN))?;
    let (layout, tasks) =
        complete(fields, published.as_deref()).ok_or(unsupported(Unsupported::OTHER_LAYOUT))?;
    // A debug build has larger objects.
    let size = code_type
        .and_then(|code_type| word(&executable.bytes_at(code_type.address, 128)?, layout.type_basic_size));
    if size.is_some_and(|size| size != u64::from(layout.code_bytes)) {
        return Err(unsupported(Unsupported::OTHER_LAYOUT));
    }
    Ok((release, layout, tasks))
}

fn generated() -> BTreeMap<&'static str, Fields<'static>> {
    serde_json::from_str(LAYOUTS).expect("the generated layouts are valid")
}

fn word(bytes: &[u8], offset: u32) -> Option<u64> {
    Some(u64::read_from_prefix(bytes.get(offset as usize..)?).ok()?.0)
}

/// What the interpreter publishes overrides what was generated.
fn complete(mut fields: Fields<'_>, published: Option<&[u8]>) -> Option<(PythonLayout, TaskLayout)> {
    let generated_code_bytes = *fields.get("code_bytes")?;
    let places: Vec<_> = fields.extract_if(.., |name, _| name.starts_with("published.")).collect();
    for (name, place) in places {
        let value = word(published?, place).filter(|&value| value < MAX_OFFSET)?;
        fields.insert(name.strip_prefix("published.")?, value as u32);
    }
    let tasks = fields.extract_if(.., |name, _| name.starts_with("tasks."));
    let tasks =
        serde_json::from_value(tasks.map(|(name, value)| (&name["tasks.".len()..], value)).collect()).ok()?;
    let mut layout: PythonLayout = serde_json::from_value(serde_json::to_value(fields).ok()?).ok()?;
    // Of the fields that are not published, this one lies near the end, and the version is optional.
    if layout.code_bytes != generated_code_bytes {
        layout.code_first_traceable =
            (layout.code_first_traceable + layout.code_bytes).checked_sub(generated_code_bytes)?;
        layout.code_version = 0;
    }
    Some((layout, tasks))
}

/// Each generated layout, with its minor version.
#[cfg(test)]
pub(super) fn all() -> &'static [(u8, (PythonLayout, TaskLayout))] {
    static ALL: std::sync::LazyLock<Vec<(u8, (PythonLayout, TaskLayout))>> = std::sync::LazyLock::new(|| {
        let layout = |(release, mut fields): (&str, Fields<'_>)| {
            fields.retain(|name, _| !name.starts_with("published."));
            (release[2..].trim_end_matches('t').parse().unwrap(), complete(fields, None).unwrap())
        };
        generated().into_iter().map(layout).collect()
    });
    &ALL
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_offsets_win_and_are_required() {
        let fields = generated().remove("3.14").unwrap();
        let mut published = vec![0; PUBLISHED_BYTES];
        for (name, &place) in
            fields.iter().filter_map(|(name, place)| Some((name.strip_prefix("published.")?, place)))
        {
            published[place as usize..][..4].copy_from_slice(&(fields[name] + 8).to_le_bytes());
        }
        let (layout, _) = complete(fields.clone(), Some(&published)).unwrap();
        assert_eq!(layout.frame_previous, fields["frame_previous"] + 8);
        assert_eq!(
            (layout.code_first_traceable, layout.code_version),
            (fields["code_first_traceable"] + 8, 0)
        );
        assert!(complete(fields.clone(), None).is_none());
        assert!(complete(fields, Some(&[0xff; PUBLISHED_BYTES])).is_none());
    }
}
