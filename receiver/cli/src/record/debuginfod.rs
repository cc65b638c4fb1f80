//! The debuginfod servers that the environment names, as it does for gdb and perf.

use std::path::PathBuf;
use std::time::Duration;

use stacktap_binary::{DebuginfodOptions, Downloads};

use crate::config::{DEBUGINFOD_CACHE, DEBUGINFOD_CACHE_BYTES, variable};

const DOWNLOAD_TIME: Duration = Duration::from_secs(600);

pub fn options(downloads: &Downloads) -> Option<DebuginfodOptions> {
    // The list may also hold directives, such as `ima:enforcing`.
    let is_url = |word: &&str| word.starts_with("http://") || word.starts_with("https://");
    let urls: Vec<_> =
        variable("DEBUGINFOD_URLS")?.split_whitespace().filter(is_url).map(String::from).collect();
    urls.first()?;
    let is_writable =
        |folder: &PathBuf| std::fs::create_dir_all(folder).is_ok() && tempfile::tempfile_in(folder).is_ok();
    let own = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(PathBuf::from(variable("HOME")?).join(".cache")));
    let folders = [Some(DEBUGINFOD_CACHE.into()), own.map(|own| own.join("stacktap/debuginfod"))];
    let Some(cache_directory) = folders.into_iter().flatten().find(is_writable) else {
        tracing::warn!(
            "DEBUGINFOD_URLS is not used, because neither {DEBUGINFOD_CACHE} nor ~/.cache can be written"
        );
        return None;
    };
    let (cache_bytes, awaited) = (DEBUGINFOD_CACHE_BYTES, Some(downloads.clone()));
    Some(DebuginfodOptions { urls, cache_directory, cache_bytes, timeout: DOWNLOAD_TIME, awaited })
}

pub fn progress(downloads: &Downloads) -> Option<String> {
    let (files, bytes) = downloads.progress()?;
    let (noun, amount) =
        (if files == 1 { "file" } else { "files" }, stacktap_query::words::amount(bytes as f64, "bytes"));
    Some(format!("waiting for {files} debug {noun} from debuginfod, {amount} so far (Ctrl-C skips them)"))
}
