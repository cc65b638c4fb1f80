//! The fixtures of code that is hard to unwind or to put in order: one for each cause.

use std::time::Duration;

use stacktap_integration::shell;
use stacktap_integration::workloads::script;
use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install, install_runtime};

/// In seconds.
const FOR_EVER: u32 = 100_000;

fn python(runtime: &str, words: &str) -> String {
    install_runtime(runtime);
    install(&["python/ranking.py", "python/greenlets.py", "python/matmul.py", "python/compiled.py"]);
    format!("env SECONDS={FOR_EVER} {}", words.replace("python", &format!("{RUNTIME}/bin/python -B")))
}

/// `None` if the fixture is none of these.
pub fn prepare(name: &str) -> Option<Workload> {
    let (mut walk, mut warm_up) = (Walk::Anywhere, Duration::from_secs(1));
    let (command, calls): (String, &[&str]) = match name {
        "musl" => {
            shell(&format!("musl-gcc -O2 -o {APP}/work {}", script("libc_work.c")));
            (format!("{APP}/work {FOR_EVER}"), &["_start", "main", "a", "b", "qsort", "strcmp"])
        }
        "openssl" => (
            format!("/usr/bin/openssl speed -seconds {FOR_EVER} -bytes 1048576 -evp aes-256-gcm"),
            &["__libc_start_main", "EVP_EncryptUpdate", "libcrypto", "libcrypto"],
        ),
        "ocaml" => {
            walk = Walk::InKernel;
            install_runtime("ocaml");
            install(&["basket.ml"]);
            shell(&format!(
                "cd {APP}; PATH={RUNTIME}/bin:$PATH OCAMLLIB={RUNTIME}/lib/ocaml ocamlopt basket.ml -o basket"
            ));
            (
                format!("{APP}/basket {FOR_EVER}"),
                &["main", "caml_start_program", "camlBasket.serve", "camlBasket.price", "caml_c_call"],
            )
        }
        "openblas" => (
            python(
                "numerics",
                &format!("OPENBLAS_NUM_THREADS=1 OPENBLAS_CORETYPE=Haswell python matmul.py {FOR_EVER}"),
            ),
            &["serve", "multiply", "DOUBLE_matmul", "dgemm_nn", "dgemm_kernel_HASWELL"],
        ),
        "numba" => {
            (walk, warm_up) = (Walk::InUserSpace, Duration::from_secs(5));
            (python("numerics", "python compiled.py"), &["serve", "Dispatcher_call", "__main__::mix"])
        }
        "greenlet" => {
            walk = Walk::InUserSpace;
            (
                python("numerics", "python greenlets.py resumed"),
                &["greenlet::UserGreenlet::inner_bootstrap", "pause_and_serve", "rank", "list_sort", "weigh"],
            )
        }
        "jit-of-python" => {
            walk = Walk::InUserSpace;
            (
                python("python-3.14", "PYTHON_JIT=1 python ranking.py"),
                &["rank", "list_sort", "weigh", "[jit]"],
            )
        }
        "perf-trampolines" => {
            walk = Walk::InUserSpace;
            (
                python("python-3.12", "python -X perf ranking.py"),
                &["rank", "list_sort", "[trampoline]", "weigh"],
            )
        }
        "subinterpreter" => {
            let command = python("python-3.14", &format!("PYTHONPATH={APP} python nesting.py"));
            install(&["python/nesting.py"]);
            (command, &["<module>", "interp_exec", "<module>", "rank", "list_sort", "weigh"])
        }
        "virtual-thread" => {
            (walk, warm_up) = (Walk::InKernel, Duration::from_secs(3));
            install_runtime("openjdk-21");
            let sources = ["Oracle", "Yielding"].map(|class| script(&format!("java/{class}.java"))).join(" ");
            shell(&format!("{RUNTIME}/bin/javac -J-XX:-UsePerfData -d {APP} {sources}"));
            (
                format!("{RUNTIME}/bin/java -XX:-UsePerfData -Dslowness={FOR_EVER} Yielding"),
                &["java.util.concurrent.ForkJoinWorkerThread.run", "Yielding.outermost", "Oracle.spin"],
            )
        }
        "webassembly" => {
            install_runtime("nodejs-24");
            install(&["javascript/prices.js"]);
            let source = script("javascript/prices.c");
            shell(&format!(
                "clang --target=wasm32 -O1 -nostdlib -Wl,--no-entry -o {APP}/prices.wasm {source}"
            ));
            (
                format!("{RUNTIME}/bin/node prices.js prices.wasm {FOR_EVER}000"),
                &["serve", "total", "discount", "ask"],
            )
        }
        _ => return None,
    };
    let command = command.split(' ').map(String::from).collect();
    Some(Workload { command, runtimes: 1, warm_up, walk, calls: Some(calls) })
}
