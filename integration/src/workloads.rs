//! Programs to profile: our own, built on the spot, and scripts for programs that we did not write.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::process::{command, run};

/// For `java/Oracle.java`. The first keeps the JVM from writing to the machine's /tmp. Where `spin` is inlined, the
/// JVM records too little to say which instructions are its own.
pub const JAVA_ORACLE_FLAGS: &[&str] = &[
    "-XX:-UsePerfData",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:+ShowHiddenFrames",
    "-XX:CompileCommand=quiet",
    "-XX:CompileCommand=dontinline,Oracle.spin",
    "-XX:CompileCommand=dontinline,Oracle.endRound",
];

pub fn source(name: &str) -> PathBuf {
    crate::repository().join("integration/workloads").join(name)
}

/// The path of a file of `workloads/`, as an argument.
pub fn script(name: &str) -> String {
    source(name).into_os_string().into_string().unwrap()
}

/// Builds a file of `workloads/` as distributions build programs: optimised, without frame pointers.
pub fn compile(name: &str, output: &str, flags: &[&str]) {
    let compiler = if name.ends_with(".cc") { "g++" } else { "gcc" };
    run(command(&[compiler, "-O2", "-fomit-frame-pointer", "-Wall", "-Werror", "-o", output])
        .arg(source(name))
        .args(flags));
}

/// `spin` with its innermost function under another name.
pub fn spin_with_leaf(leaf: &str, output: &str, flags: &[&str]) {
    compile("spin.c", output, &[&[&*format!("-DLEAF={leaf}")], flags].concat());
}

/// A shared library with only that innermost function.
pub fn library_with_leaf(leaf: &str, output: &str, flags: &[&str]) {
    spin_with_leaf(leaf, output, &[&["-DLIBRARY", "-shared", "-fPIC"], flags].concat());
}

/// Copies of `spin`, each with a build id and a leaf of its own.
pub struct DistinctPrograms {
    template: Vec<u8>,
}

impl DistinctPrograms {
    #[expect(clippy::new_without_default, reason = "it runs the compiler")]
    pub fn new() -> Self {
        let hex: String = Self::leaf(0).bytes().map(|byte| format!("{byte:02x}")).collect();
        spin_with_leaf(&Self::leaf(0), "template", &[&format!("-Wl,--build-id=0x{hex}")]);
        Self { template: fs::read("template").unwrap() }
    }

    /// It is the build id too.
    pub fn leaf(number: usize) -> String {
        format!("leaf_{number:011}")
    }

    pub fn write(&self, number: usize, path: &str) {
        let (mut bytes, old, new) = (self.template.clone(), Self::leaf(0), Self::leaf(number));
        for (position, _) in
            self.template.windows(old.len()).enumerate().filter(|(_, text)| *text == old.as_bytes())
        {
            bytes[position..][..new.len()].copy_from_slice(new.as_bytes());
        }
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(path)
            .unwrap()
            .write_all(&bytes)
            .unwrap();
    }
}

/// Writes a project of small C files, and returns a script that builds it once, with `jobs` jobs.
pub fn small_c_project(jobs: usize) -> String {
    fs::create_dir_all("project").unwrap();
    let mut objects = String::new();
    for file in 0..48 {
        let function = |number| {
            format!(
                "int f{file}_{number}(const char *text, int count) {{\n  int sum = {number};\n  \
                 for (int i = 0; i < count; i++) sum += text[i] * (i ^ {file}) + strlen(text + i);\n  \
                 return sum > 100 ? printf(\"%d\\n\", sum) : atoi(text);\n}}\n"
            )
        };
        let functions: String = (0..4).map(function).collect();
        fs::write(
            format!("project/{file}.c"),
            format!("#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n{functions}"),
        )
        .unwrap();
        objects += &format!(" {file}.o");
    }
    fs::write(
        "project/Makefile",
        format!("CFLAGS = -O2 -fPIC\nlibproject.so:{objects}\n\t$(CC) -shared -o $@ $^\n"),
    )
    .unwrap();
    format!("make -s -B -j{jobs} -C project CC=gcc")
}

/// Text that compresses about as well as source code.
pub fn write_text(path: &str, lines: u64) {
    let line = |number: u64| {
        format!(
            "order {number} of customer {:x} costs {}\n",
            number.wrapping_mul(0x9e37_79b9) % 50_021,
            number % 977
        )
    };
    fs::write(path, (0..lines).map(line).collect::<String>()).unwrap();
}

/// Hashes, sorts and regular expressions, `rounds` times over.
pub fn perl_script(rounds: u64) -> String {
    format!(
        r#"for (1..{rounds}) {{ my %seen; for my $n (1..20000) {{ "item-$n" =~ /(\w+)-(\d*7)$/ and $seen{{$2}} .= $1 }} my @keys = sort {{ $a <=> $b }} keys %seen }}"#
    )
}

/// A join and an aggregate for each of `rounds` rows.
pub fn sql_script(rounds: u64) -> String {
    format!(
        "CREATE TABLE orders(id INTEGER PRIMARY KEY, customer TEXT, price);\
         INSERT INTO orders SELECT value, hex(value % 997), value % 101 FROM generate_series(1, 20000);\
         SELECT sum((SELECT count(DISTINCT customer) FROM orders WHERE price > round.value % 100 AND customer LIKE '%3%'))\
         FROM generate_series(1, {rounds}) AS round;"
    )
}
