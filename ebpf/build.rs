//! Compiles the kernel side, its walks for user space, and Rust types from `abi/abi.h`.

mod compile;

use std::env;
use std::path::{Path, PathBuf};

use bindgen::callbacks::{AttributeInfo, DeriveInfo, ParseCallbacks};

fn main() {
    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-env-changed=CLANG");
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let architecture = match target.split_once('-') {
        Some(("x86_64", system)) if system.contains("linux") => "-DTARGET_X86_64",
        Some(("aarch64", system)) if system.contains("linux") => "-DTARGET_ARM64",
        _ => panic!("stacktap needs Linux on x86-64 or arm64"),
    };

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let list = compile::runtime_list(Path::new("c/runtimes"));
    std::fs::write(out.join("runtime_list.h"), list).expect("OUT_DIR is writable");
    let flags = [architecture, "-Ic", &format!("-I{}", out.display())];
    for name in ["ticks", "events"] {
        let (source, object) = (format!("c/programs/{name}.bpf.c"), out.join(format!("{name}.bpf.o")));
        compile::kernel_side(&flags, &source, &object);
        if env::var("DEBUG").is_ok_and(|level| level == "false") {
            compile::drop_line_table(&object);
        }
    }
    cc::Build::new()
        .compiler(compile::clang())
        .files(["c/user_space/step.c", "c/user_space/walks.c"])
        .flags(flags)
        .flag("-fno-strict-aliasing")
        .warnings(true)
        .extra_warnings(false)
        .warnings_into_errors(true)
        .compile("walks");
    bindgen::builder()
        .header(out.join("runtime_list.h").display().to_string())
        .clang_args(flags)
        .clang_arg("-DLAYOUT_ONLY")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_eq(true)
        .derive_hash(true)
        .generate_comments(false)
        .blocklist_type("u(8|16|32|64)")
        .parse_callbacks(Box::new(PlainData))
        .generate()
        .expect("the headers translate to Rust")
        .write_to_file(out.join("abi.rs"))
        .expect("OUT_DIR is writable");
}

#[derive(Debug)]
struct PlainData;

impl ParseCallbacks for PlainData {
    fn add_derives(&self, info: &DeriveInfo<'_>) -> Vec<String> {
        let plain =
            ["FromBytes", "IntoBytes", "Immutable", "KnownLayout"].map(|name| format!("zerocopy::{name}"));
        plain.into_iter().chain(info.name.ends_with("Layout").then(|| "serde::Deserialize".into())).collect()
    }

    fn add_attributes(&self, info: &AttributeInfo<'_>) -> Vec<String> {
        Vec::from_iter(info.name.ends_with("Layout").then(|| "#[serde(default, deny_unknown_fields)]".into()))
    }

    fn item_name(&self, item: bindgen::callbacks::ItemInfo<'_>) -> Option<String> {
        let is_type = matches!(item.kind, bindgen::callbacks::ItemKind::Type);
        let is_integer = item.name.ends_with(|last: char| last.is_ascii_digit());
        (is_type && !is_integer).then(|| {
            item.name
                .split('_')
                .flat_map(|word| {
                    word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1))
                })
                .collect()
        })
    }
}
