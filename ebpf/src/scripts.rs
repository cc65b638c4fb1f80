//! What a walk of an interpreter's stack yields, and that walk in user space.

use std::ffi::{c_int, c_void};

use zerocopy::{FromBytes, IntoBytes};

use crate::StackCopy;
use crate::shared::{
    DESCRIPTION_HAS_NAMES, DescriptionHeader, ExcerptHeader, MAX_USER_FRAMES, Outcome, RECORD_DESCRIPTION,
    Recipe, Registers, SampleHeader, ScriptFrame, ScriptHeader,
};

/// The memory that names one piece of script code, as it was when the code was first sampled.
pub struct Description {
    pub header: DescriptionHeader,
    excerpts: Box<[u8]>,
}

impl Description {
    pub fn parse(record: &[u8]) -> Option<Self> {
        let (header, excerpts) = DescriptionHeader::read_from_prefix(record).ok()?;
        Some(Self { header, excerpts: excerpts.into() })
    }

    /// The bytes from `address` to the end of the longest excerpt that has it.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let mut rest = &*self.excerpts;
        let excerpts = std::iter::from_fn(|| {
            let (header, bytes) = ExcerptHeader::read_from_prefix(rest).ok()?;
            let excerpt = bytes.get(..header.length as usize)?;
            rest = bytes.get(excerpt.len().next_multiple_of(8)..)?;
            Some((header.address, excerpt))
        });
        excerpts
            .filter_map(|(start, bytes)| bytes.get(address.checked_sub(start)? as usize..))
            .max_by_key(|bytes| bytes.len())
    }

    /// Whether the excerpts have the names of a Ruby method and its class.
    pub fn has_names(&self) -> bool {
        u32::from(self.header.flags) & DESCRIPTION_HAS_NAMES != 0
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.excerpts.len()
    }
}

/// The `executable_key` that the samples of a program will have. It is `executable_key` in C.
pub fn executable_key(inode: u64, size: u64) -> u64 {
    key_from(size << 32 ^ u64::from(inode as u32))
}

fn key_from(value: u64) -> u64 {
    let stir = |value: u64| (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = stir(stir(value));
    value ^ value >> 32 | 1
}

impl SampleHeader {
    /// Stands for the executable in the sample's cgroups. It is `service_key` in C.
    pub fn service_key(&self) -> u64 {
        key_from(self.executable_key ^ self.cgroup_key)
    }
}

#[derive(Default)]
pub struct ScriptWalk {
    pub descriptions: Vec<Description>,
    pub frames: Vec<ScriptFrame>,
}

/// Reads the memory of a process, and returns how many bytes, from the first, it could read.
type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> usize;

struct Process<'a> {
    read: Read<'a>,
    stack: &'a StackCopy,
    walk: ScriptWalk,
}

unsafe extern "C" {
    fn stacktap_walk_script(
        process: *mut c_void,
        recipe: &Recipe,
        header: &mut SampleHeader,
        regs: &Registers,
    );
    fn stacktap_walk_hotspot(
        process: *mut c_void,
        recipe: &Recipe,
        header: &mut SampleHeader,
        regs: &mut Registers,
        addresses: &mut [u64; MAX_USER_FRAMES as usize],
    ) -> c_int;
}

/// Runs the kernel side's walk on a thread that is not running, and notes the outcome in `header`.
pub fn walk_script(
    recipe: &Recipe,
    header: &mut SampleHeader,
    (registers, stack): (&Registers, &StackCopy),
    read: Read<'_>,
) -> ScriptWalk {
    let mut process = Process { read, stack, walk: ScriptWalk::default() };
    // SAFETY: the C code only hands the pointer back to the functions below, during this call.
    // It bounds every access to its own buffers, as the verifier checks of the same source.
    unsafe { stacktap_walk_script((&raw mut process).cast(), recipe, header, registers) };
    process.walk
}

/// Steps through a JVM's code cache, after the `user_frames` of `header`. Leaves `registers` at the
/// first frame outside it, and also gives the address of each frame.
pub fn walk_hotspot(
    recipe: &Recipe,
    mut header: SampleHeader,
    (registers, stack): (&mut Registers, &StackCopy),
    read: Read<'_>,
) -> (ScriptWalk, Vec<u64>, Outcome) {
    let mut process = Process { read, stack, walk: ScriptWalk::default() };
    let (first, mut addresses) = (header.user_frames.into(), [0; MAX_USER_FRAMES as usize]);
    // SAFETY: as in `walk_script`.
    let outcome = unsafe {
        stacktap_walk_hotspot((&raw mut process).cast(), recipe, &mut header, registers, &mut addresses)
    };
    let addresses = addresses.get(first..header.user_frames.into()).unwrap_or_default();
    (process.walk, addresses.into(), outcome as Outcome)
}

#[unsafe(no_mangle)]
extern "C" fn stacktap_read_stack_word(process: &mut Process<'_>, address: u64) -> u64 {
    let mut word = 0u64;
    process.stack.read(address, word.as_mut_bytes()).map_or(0, |()| word)
}

/// # Safety
/// `to` must be writable for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn stacktap_read_process(
    process: &mut Process<'_>,
    to: *mut u8,
    bytes: u64,
    address: u64,
) -> c_int {
    // SAFETY: the walk passes one of its buffers and a size within it. Zeroing makes the bytes initialised.
    let out = unsafe {
        to.write_bytes(0, bytes as usize);
        std::slice::from_raw_parts_mut(to, bytes as usize)
    };
    (process.read)(address, out) as c_int
}

/// # Safety
/// `record` must be readable for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn stacktap_take_record(process: &mut Process<'_>, record: *const u8, bytes: u64) {
    // SAFETY: the walk passes part of its scratch space, all of which was zeroed at its start.
    let record = unsafe { std::slice::from_raw_parts(record, bytes as usize) };
    match ScriptHeader::read_from_prefix(record) {
        Ok((header, _)) if u32::from(header.kind) == RECORD_DESCRIPTION => {
            process.walk.descriptions.extend(Description::parse(record))
        }
        Ok((_, frames)) => {
            process.walk.frames.extend_from_slice(<[ScriptFrame]>::ref_from_bytes(frames).unwrap_or_default())
        }
        Err(_) => {}
    }
}
