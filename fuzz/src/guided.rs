//! Hands a target to libFuzzer.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::{env, fs, process};

type Parse<'a> = &'a dyn Fn(&[u8]) -> bool;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: &mut c_int,
        arguments: &mut *const *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

thread_local! {
    static TARGET: Cell<*const Parse<'static>> = const { Cell::new(std::ptr::null()) };
}

/// # Safety
/// `bytes` must be readable for `length` bytes, and `run` must be on this thread's stack.
unsafe extern "C" fn try_input(bytes: *const u8, length: usize) -> c_int {
    // SAFETY: the caller vouches for both.
    unsafe { (*TARGET.get())(std::slice::from_raw_parts(bytes, length)) };
    0
}

/// Does not return. `FUZZ_FOLDER` is where corpora and findings go, and `FUZZ_FLAGS` is for libFuzzer.
pub fn run(name: &str, inputs: &[Vec<u8>], parse: Parse<'_>) {
    let folder = format!("{}/{name}", env::var("FUZZ_FOLDER").unwrap());
    let corpus = format!("{folder}/corpus");
    fs::create_dir_all(&corpus).unwrap();
    for (index, input) in inputs.iter().enumerate() {
        fs::write(format!("{corpus}/seed-{index}"), input).unwrap();
    }
    // A panic that the agent would catch is a finding too.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort()
    }));

    let (flags, prefix) = (env::var("FUZZ_FLAGS").unwrap_or_default(), format!("-artifact_prefix={folder}/"));
    let words = [name, &prefix].into_iter().chain(flags.split_whitespace()).chain([&*corpus]);
    let words: Vec<_> = words.map(|word| CString::new(word).unwrap()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    TARGET.set((&raw const parse).cast());
    // SAFETY: the arguments are C strings that outlive the call, and libFuzzer calls back on this thread.
    process::exit(unsafe {
        LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), try_input)
    })
}
