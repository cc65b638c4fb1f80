//! What the BEAM's executable says of itself.

use std::ops::{Range, RangeInclusive};

use stacktap_binary::{Executable, IS_ARM64, Symbol};

use super::layout::Variables;
use super::{LANGUAGE, arm64};
use crate::Unsupported;
use crate::common::instructions::direct_calls;
use crate::common::threads::program_start;

/// The layout is read from the process, but not how frames and lines are encoded.
const RELEASES: RangeInclusive<u32> = 25..=29;
/// The walk reads generated instructions, and those of later releases have not been tested.
const LAST_ARM64_RELEASE: u32 = 27;
const MAX_THREAD_FUNCTION_BYTES: u64 = 16 << 10;
const MAX_CANDIDATES: usize = 64;

/// Its addresses are in the file's own numbering.
pub(super) struct Program {
    pub release: String,
    pub variables: Variables,
    /// It jumps to the generated loop of a scheduler.
    pub process_main: u64,
    /// Where that loop would return to.
    pub scheduler_return: u64,
    pub dirty_process_main: Range<u64>,
    /// Where a scheduler is between two processes.
    pub schedule: Range<u64>,
}

impl Program {
    pub fn new(file: &Executable) -> Result<Self, Unsupported> {
        let [release, banner, jit] = file.symbols(["etp_otp_release", "erts_system_version", "beamasm_init"]);
        let release = release.or(banner).and_then(|text| number_in(&file.bytes_at(text.address, 16)?));
        let version = release.map_or("of this build".into(), |release| format!("OTP {release}"));
        let problem = match release {
            None => "is stripped of the symbols that stacktap needs",
            Some(release) if !RELEASES.contains(&release) => Unsupported::UNKNOWN,
            _ if jit.is_none() => "is built without its JIT",
            Some(release) if IS_ARM64 && release > LAST_ARM64_RELEASE => "is not walked on arm64",
            _ => match Self::read(file, &version) {
                Some(program) => return Ok(program),
                None => Unsupported::OTHER_LAYOUT,
            },
        };
        Err(Unsupported { runtime: LANGUAGE.name, version, problem })
    }

    fn read(file: &Executable, release: &str) -> Option<Self> {
        let [main, dirty_main, schedule, start, size_of_ranges, variables @ ..] = file.symbols([
            "process_main",
            "erts_dirty_process_main",
            "erts_schedule",
            "erts_start_schedulers",
            "erts_ranges_sz",
            "erts_aligned_scheduler_data",
            "erts_aligned_dirty_cpu_scheduler_data",
            "erts_code_purger",
            "beam_normal_exit",
            "the_active_code_index",
            "erts_atom_table",
        ]);
        let [schedulers, dirty_schedulers, purger, normal_exit, active_code_index, atom_table] =
            variables.map(|symbol| symbol.map(|symbol| symbol.address));
        let code = |symbol: Option<Symbol>| file.functions_at([symbol?.address]).pop()?;
        let variables = Variables {
            program_start: program_start(file),
            schedulers: schedulers?,
            dirty_schedulers: dirty_schedulers?,
            purger: purger?,
            normal_exit: normal_exit?,
            active_code_index: active_code_index?,
            atom_table: atom_table?,
            beside_ranges: *addresses_in(file, &code(size_of_ranges)?).first()?,
        };
        Some(Self {
            release: release.into(),
            variables,
            process_main: main?.address,
            scheduler_return: scheduler_return(file, &code(start)?, main?.address)?,
            dirty_process_main: code(dirty_main)?,
            schedule: code(schedule)?,
        })
    }
}

/// The first, as in `27` or `Erlang/OTP 29 [erts-17.0]`.
fn number_in(text: &[u8]) -> Option<u32> {
    let digits = text.split(|byte| !byte.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn code_of(file: &Executable, function: &Range<u64>) -> Option<Vec<u8>> {
    file.bytes_at(function.start, (function.end - function.start).min(MAX_THREAD_FUNCTION_BYTES) as usize)
}

fn addresses_in(file: &Executable, function: &Range<u64>) -> Vec<u64> {
    if IS_ARM64 {
        arm64::addresses_in(&code_of(file, function).unwrap_or_default(), function.start)
    } else {
        file.data_used_by(function)
    }
}

/// A scheduler's first function is static. It is among those that the function which starts them points to.
fn scheduler_return(file: &Executable, starter: &Range<u64>, process_main: u64) -> Option<u64> {
    let code = file.code();
    let pointers = addresses_in(file, starter).into_iter().filter(|address| code.contains(address));
    file.functions_at(pointers.take(MAX_CANDIDATES)).into_iter().flatten().find_map(|function| {
        let calls = direct_calls(&code_of(file, &function)?, function.start);
        calls.into_iter().find_map(|(end, target)| (target == process_main).then_some(end))
    })
}
