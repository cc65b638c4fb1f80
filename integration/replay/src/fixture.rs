//! One stopped process, and how it is stored.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stacktap_ebpf::{InodeId, Mmap};

use crate::Sparse;

pub const FORMAT_VERSION: u32 = 1;
pub(crate) const DEVICE: (u32, u32) = (8, 1);

/// Memory, or a file.
pub trait Source: Send + Sync {
    /// Returns how many bytes, from the first, can be read. `None` if the fixture does not say.
    fn read(&self, start: u64, out: &mut [u8]) -> Option<usize>;
}

#[derive(Clone)]
pub struct Fixture {
    pub manifest: Manifest,
    /// The memory, and then each of the manifest's files.
    pub sources: Vec<Arc<dyn Source>>,
}

/// All but the bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    pub architecture: String,
    pub made_by: String,
    pub command: Vec<String>,
    /// Those that the recorded bytes come from.
    pub packages: Vec<Package>,
    /// How many copies of runtimes the process has.
    pub runtimes: usize,
    #[serde(default)]
    pub walk: Walk,
    /// The process's own, as `comm` has it.
    pub name: String,
    /// The program first.
    pub files: Vec<File>,
    /// The executable ones.
    pub mappings: Vec<Mapping>,
    pub stack_start: u64,
    pub robust_list: u64,
    pub threads: Vec<Thread>,
}

/// Where its stacks can be walked whole.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Walk {
    #[default]
    Anywhere,
    /// It runs generated code whose rules are inferred.
    InUserSpace,
    /// It has frames that a copy of its stack lacks.
    InKernel,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub licence: String,
}

#[derive(Clone, PartialEq, Hash, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub size: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// An index into the files. `None` for anonymous code.
    pub file: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Thread {
    /// By DWARF number.
    pub registers: Vec<u64>,
    pub pc: u64,
    pub thread_pointer: u64,
}

pub fn fixtures_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("fixtures")
}

impl File {
    /// Made up, and the same in every fixture that has this file.
    pub(crate) fn inode(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self) >> 33 | 1
    }
}

impl Manifest {
    /// What perf reports of each mapping.
    pub fn mmaps(&self) -> impl Iterator<Item = Mmap> {
        self.mappings.iter().map(|&Mapping { start, end, offset, file }| {
            let (inode, path) =
                file.map_or((0, ""), |index| (self.files[index].inode(), &self.files[index].path));
            let file = InodeId { device: DEVICE, inode, generation: Some(1) };
            Mmap { start, end, file_offset: offset, file, path: path.as_bytes().into() }
        })
    }
}

impl Fixture {
    pub fn new(manifest: Manifest, sources: &[Sparse]) -> Arc<Self> {
        Arc::new(Self {
            manifest,
            sources: sources.iter().map(|source| Arc::new(source.clone()) as _).collect(),
        })
    }

    pub fn load(name: &str) -> Arc<Self> {
        let read = |file| {
            let path = fixtures_folder().join(name).join(file);
            fs::read(&path).unwrap_or_else(|error| {
                panic!("{}: {error}; `make fixture NAME={name}` records it", path.display())
            })
        };
        let manifest: Manifest = serde_json::from_slice(&read("manifest.json")).unwrap();
        assert_eq!(manifest.format_version, FORMAT_VERSION, "`make fixture NAME={name}` records it anew");
        let bytes = zstd::decode_all(&read("bytes.zst")[..]).unwrap();
        let mut rest = &bytes[..];
        let sources: Vec<_> = (0..=manifest.files.len()).map(|_| Sparse::parse(&mut rest).unwrap()).collect();
        Self::new(manifest, &sources)
    }

    /// The stacks that a replay must give.
    pub fn expected_stacks(name: &str) -> String {
        fs::read_to_string(fixtures_folder().join(name).join("stacks.txt")).unwrap()
    }

    pub fn save(name: &str, manifest: &Manifest, sources: &[Sparse], stacks: &str) {
        let (folder, mut bytes) = (fixtures_folder().join(name), Vec::new());
        sources.iter().for_each(|source| source.write(&mut bytes));
        // A line for each field.
        let serde_json::Value::Object(fields) = serde_json::to_value(manifest).unwrap() else {
            unreachable!()
        };
        let fields: Vec<_> = fields.iter().map(|(key, value)| format!("  \"{key}\": {value}")).collect();
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("manifest.json"), format!("{{\n{}\n}}\n", fields.join(",\n"))).unwrap();
        fs::write(folder.join("bytes.zst"), zstd::encode_all(&bytes[..], 19).unwrap()).unwrap();
        fs::write(folder.join("stacks.txt"), stacks).unwrap();
    }
}
