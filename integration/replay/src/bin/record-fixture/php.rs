//! The workloads of the fixtures of PHP.

use std::time::Duration;

use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install, install_runtime};

/// For a name such as `php-8.5`, `php-8.5-jit` or `php-8.5-fiber`.
pub fn prepare(name: &str) -> Option<Workload> {
    let release = name.strip_prefix("php-")?;
    let (release, variant) = release.split_once('-').unwrap_or((release, ""));
    install_runtime(&format!("php-{release}"));
    install(&["php/oracle.php", "php/parked.php"]);
    let mut command = vec![format!("{RUNTIME}/bin/php"), "-n".into()];
    if variant == "jit" {
        command.extend((release < "8.5").then(|| "-dzend_extension=opcache".into()));
        let settings = ["enable_cli=1", "file_update_protection=0", "jit_buffer_size=16M", "jit=tracing"];
        command.extend(settings.map(|setting| format!("-dopcache.{setting}")));
    }
    command.extend([format!("{APP}/parked.php"), variant.into()]);
    Some(Workload {
        command,
        runtimes: 1,
        warm_up: Duration::from_millis(300),
        walk: Walk::Anywhere,
        calls: None,
    })
}
