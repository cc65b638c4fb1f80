//! Lines and inlined calls from DWARF that is split, or that other compilers have written.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

/// The samples in the function `total`, of a recording that has no warning.
fn record_total(total: &str) -> Samples {
    let Recording { samples, log } = record(&["./inlined", "600"]);
    assert!(!log.contains(" WARN "), "{log}");
    samples.within(total)
}

#[track_caller]
fn assert_inlined(samples: &Samples, (total, call_line): (&str, i64), (file, line): (&str, i64)) {
    samples.assert_share(0.95, "in the inlined function, at its lines", |sample| {
        let is_in_place =
            |price: &Frame| price.is_inlined && price.file.ends_with(file) && price.line == line;
        sample.frame("price").is_some_and(is_in_place) && sample.frame(total).unwrap().line == call_line
    });
}

fn build_split(compiler: &str) {
    shell(&format!(
        "rm -rf build *.dw?; mkdir build; cd build; {compiler} -O2 -gsplit-dwarf -c {}; gcc inlined.o -o ../inlined",
        script("inlined.c")
    ));
}

#[test]
fn split_dwarf_has_its_inlined_calls() {
    isolated(|| {
        for (compiler, afterwards) in [
            ("gcc -gdwarf-5", ""),
            ("gcc -gdwarf-4", "mv build/inlined.dwo ."),
            ("gcc -gdwarf-4", "dwp -o inlined.dwp build/inlined.dwo; rm -r build"),
            ("clang -gdwarf-5", ""),
        ] {
            build_split(compiler);
            shell(afterwards);
            assert_inlined(&record_total("total"), ("total", 14), ("inlined.c", 8));
        }
    });
}

#[test]
fn a_split_unit_of_another_build_is_not_used() {
    isolated(|| {
        build_split("gcc -g -Dprice=older");
        shell("mv build/inlined.dwo stale");
        build_split("gcc -g");
        shell("mv stale build/inlined.dwo");
        record_total("total").assert_share(1.0, "only a line", |sample| {
            sample.frame("older").is_none() && sample.frame("total").unwrap().line > 0
        });
    });
}

#[test]
#[ignore = "make test-all"]
fn zigs_dwarf_has_its_inlined_calls() {
    isolated(|| {
        shell(&format!(
            "ZIG_GLOBAL_CACHE_DIR=$PWD/cache {} build-exe {}",
            built("rig/zig/bin/zig"),
            script("inlined.zig")
        ));
        assert_inlined(&record_total("inlined.total"), ("inlined.total", 9), ("inlined.zig", 5));
    });
}
