//! Every .NET, against its own stack traces.

mod events;
mod lives;

use stacktap_integration::*;

use crate::guests::x86_64;

const USUAL: &str = "10";
/// The runtime would otherwise make sockets in the machine's /tmp.
const PRIVATE: &str = "DOTNET_EnableDiagnostics=0";

fn home(series: &str) -> String {
    built(&format!("rig/dotnet-{series}/lib/dotnet"))
}

fn programs(series: &str) -> String {
    built(&format!("rig/csharp-{series}"))
}

/// The shell's words for a workload of `Program.cs`, after these variables and any command that is to run it.
fn shop(series: &str, variables: &str, workload: &str) -> String {
    format!("env {PRIVATE} {variables} {}/dotnet {}/shop.dll {workload}", home(series), programs(series))
}

fn ready(line: &str) -> Running {
    Running::ready(&["sh", "-c", &format!("exec {line}")])
}

/// Records a workload from its first line to its last. It stays until the recorder has read all its code.
fn record_whole(line: &str) -> Recording {
    let mut workload = ready(&format!("{line} held"));
    let recorder = Recorder::attach(&mut workload);
    workload.wait_for_output("<done>");
    recorder.0.signal(rustix::process::Signal::INT);
    let Recording { samples, log } = recorder.finish();
    workload.release();
    Recording { samples, log: log + &workload.finish() }
}

fn record_shop(series: &str, variables: &str, workload: &str) -> Recording {
    record_whole(&shop(series, variables, workload))
}

fn managed(sample: &Sample) -> Vec<&str> {
    sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name).collect()
}

fn assert_scenes_agree(Recording { samples, log }: &Recording) {
    // A dynamic method has no name in the samples that missed before it was first seen. Those must be marked.
    let is_early = |sample: &Sample| {
        sample.frames[0].name == "[truncated: dotnet unreadable code]"
            && sample.passes_through(&["System.Threading.Tasks.Task.ExecuteWithThreadLocal", "[unknown]"])
    };
    let recording = &Recording { samples: samples.filter(|sample| !is_early(sample)), log: log.clone() };
    assert_stacks_agree(recording, true);
    assert_whole_and_named(&recording.samples, 200);
    assert!(!recording.log.contains(" WARN "), "{}", recording.log);

    let spinning = recording.samples.within("Oracle.spin");
    spinning.assert_share(0.99, "the line being run", |sample| {
        let frame = sample.frame("Oracle.spin").unwrap();
        (frame.kind(), &*frame.file) == ("dotnet", "/opt/app/Oracle.cs") && (25..=31).contains(&frame.line)
    });
    let order =
        ["__libc_start_main", "Program.Main", "Shop.Scenes.Relay", "relay_call", "Shop.Scenes.Callback"];
    let calling_back = spinning.within("Shop.Scenes.Callback");
    calling_back.assert_share(0.99, "native code in between", |sample| sample.passes_through(&order));
    for name in
        ["Shop.Cart.Price", "Shop.Cart.Box`1.Open", "Shop.Scenes.Größe", "Discount", "Shop.Proxy.Forward"]
    {
        assert!(!spinning.within(name).is_empty(), "no sample has {name}");
    }
}

fn assert_scenes(series: &str, variables: &str) {
    assert_scenes_agree(&record_shop(series, variables, "scenes 90"));
}

/// No whole stack may lack a caller or have one too many.
fn assert_edges(series: &str, variables: &str) {
    const CALLS: [(&str, &str); 9] = [
        ("Program.Main", "Edges.Run"),
        ("Edges.Run", "Edges.Growing"),
        ("Edges.Growing", "Edges.Saving"),
        ("Edges.Saving", "Edges.Store"),
        ("Edges.Saving", "Edges.Frameless"),
        ("Edges.Saving", "Edges.Dispatch"),
        ("Edges.Frameless", "Edges.Leaf"),
        ("Edges.Dispatch", "Edges.Square.Area"),
        ("Edges.Dispatch", "Edges.Line.Area"),
    ];
    let samples = record_shop(series, variables, "edges 100000000").samples;
    assert_whole_and_named(&samples, 200);
    let is_own = |name: &&str| name.starts_with("Edges.") && !name.contains("ctor");
    let inside = samples.filter(|sample| sample.is_whole() && managed(sample).iter().any(is_own));
    inside.assert_share(1.0, "each called by its caller", |sample| {
        let names = managed(sample);
        names[0] == "Program.Main"
            && names.windows(2).all(|pair| !is_own(&pair[1]) || CALLS.contains(&(pair[0], pair[1])))
    });
    assert!(!inside.within("Edges.Frameless").is_empty());
}

fn assert_works(series: &str) {
    assert_scenes(series, "");
    assert_edges(series, "");
}

versions! {
    assert_works;
    #[ignore = "make test-all"] v8: "8",
    #[ignore = "make test-all"] v9: "9",
    v10: "10",
}

#[test]
#[ignore = "make test-all"]
fn each_way_to_compile() {
    isolated(|| {
        for series in ["8", "9", USUAL] {
            for variables in [
                "DOTNET_TieredCompilation=0",
                "DOTNET_ReadyToRun=0 DOTNET_EnableWriteXorExecute=0",
                "DOTNET_JITMinOpts=1 DOTNET_gcServer=1",
            ] {
                println!("{series} with {variables}");
                assert_scenes(series, variables);
                assert_edges(series, variables);
            }
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn linux_5_10_walks_it() {
    isolated(|| {
        let (home, programs) = (home(USUAL), programs(USUAL));
        shell(&format!(
            "mkdir -p guest/app/shared guest/usr/lib; cp -r {home}/dotnet {home}/host {programs}/* guest/app; \
             cp -r {home}/shared/Microsoft.NETCore.App guest/app/shared; \
             cp -L {home}/../libstdc++.so.6 {home}/../libgcc_s.so.1 guest/usr/lib"
        ));
        let guest = &mut x86_64("linux-5.10").boot_exact();
        let line =
            format!("--no-dwarf -F 199 env {PRIVATE} LD_LIBRARY_PATH=/usr/lib ./dotnet shop.dll scenes 5");
        assert_scenes_agree(&guest.record(&line));
    });
}

#[test]
fn an_unknown_version_gives_native_frames_and_one_warning() {
    isolated(|| {
        let (home, library) = (home(USUAL), "shared/Microsoft.NETCore.App/*/libcoreclr.so");
        shell(&format!(
            "LC_ALL=C sed 's/@(#)Version 10/@(#)Version 99/' {home}/{library} >patched; mount --bind patched {home}/{library}"
        ));
        let once = shop(USUAL, "", "spin 100000000");
        let Recording { samples, log } = record(&["sh", "-c", &format!("{once}; {once}")]);
        assert_eq!(
            (log.matches(".NET 99 is not a version").count(), log.matches("WARN").count()),
            (1, 1),
            "{log}"
        );
        samples.assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
        assert!(!samples.within("coreclr_execute_assembly").is_empty());
    });
}
