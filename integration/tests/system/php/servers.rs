//! PHP under FPM and in Apache.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use stacktap_integration::survey::RealProgram;
use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{MAIN, opcache, workload};

const ADDRESS: &str = "127.0.0.1:9000";

fn wait_for_server() {
    wait_until("the server listens", || TcpStream::connect(ADDRESS).is_ok());
}

fn start_fpm(settings: &str, flags: &[String]) -> Running {
    fs::write(
        "fpm.conf",
        format!("error_log = fpm.log\n[shop]\nlisten = {ADDRESS}\npm = static\n{settings}\n"),
    )
    .unwrap();
    let fpm = built(&format!("rig/{MAIN}/bin/php-fpm"));
    let server =
        Running::start(command(&[&fpm, "-n", "-F", "-R", "-p", &folder(), "-y", "fpm.conf"]).args(flags));
    wait_for_server();
    server
}

fn folder() -> String {
    std::env::current_dir().unwrap().display().to_string()
}

fn request(name: &str, number: u32) -> String {
    let rig = built(&format!("rig/{MAIN}/usr"));
    let answer = run(command(&[&format!("{rig}/bin/cgi-fcgi"), "-bind", "-connect", ADDRESS])
        .env("LD_LIBRARY_PATH", format!("{rig}/lib/x86_64-linux-gnu"))
        .env("REQUEST_METHOD", "GET")
        .env("SCRIPT_FILENAME", workload(name))
        .env("QUERY_STRING", format!("folder={}&number={number}", folder())));
    assert!(!answer.contains("Status: "), "{answer}");
    answer
}

/// The log has the server's answers.
fn record_server(server: &Running, requests: impl FnOnce() -> String) -> Recording {
    let recorder = Recorder::start(&["-p", &server.pid().to_string()]);
    let answers = requests();
    recorder.0.signal(Signal::INT);
    let Recording { samples, log } = recorder.finish();
    Recording { samples, log: log + &answers }
}

fn job_of(sample: &Sample) -> Option<(i64, &Frame)> {
    sample.frames.iter().find_map(|frame| Some((frame.name.rsplit_once("::job_")?.1.parse().ok()?, &**frame)))
}

#[test]
fn code_that_takes_the_addresses_of_the_last_request_s_has_its_own_names() {
    isolated(|| {
        let server = start_fpm("pm.max_children = 2", &[]);
        let recording =
            record_server(&server, || (0..100).map(|number| request("request", number)).collect());
        let mut samples = Vec::from_iter(recording.samples.iter());
        samples.sort_by_key(|sample| sample.unix_nanos);
        let jobs = Vec::from_iter(samples.into_iter().filter_map(job_of));
        assert!(jobs.is_sorted_by_key(|&(number, _)| number));
        assert!(BTreeSet::from_iter(jobs.iter().map(|&(number, _)| number)).len() >= 90);
        for (number, frame) in jobs {
            assert_eq!(frame.name, format!("Cjob_{number:06}::job_{number:06}"));
            assert_eq!(
                (&frame.file, frame.line),
                (&format!("{}/job_{number:06}.php", folder()), number % 7 + 1)
            );
        }
        recording.samples.assert_share(0.99, "whole", Sample::is_whole);
    });
}

#[test]
fn the_workers_of_an_idle_master_share_the_names_of_code_that_each_request_compiles_anew() {
    isolated(|| {
        let server = start_fpm("pm.max_children = 4\npm.max_requests = 2", &[]);
        let recording = record_server(&server, || (0..100).map(|_| request("request", 1)).collect());
        assert_stacks_agree(&recording, true);
        recording.samples.assert_share(1.0, "attached", |sample| !sample.path().contains("not attached"));
        let workers =
            BTreeSet::from_iter(recording.samples.iter().map(|sample| sample.attribute("process.pid")));
        assert!(workers.len() >= 40, "{workers:?}");
        // The names of one worker take 3 KiB.
        assert!((1..8 << 10).contains(&recording.figure("script_name_bytes")), "{}", recording.log);
    });
}

#[test]
fn a_name_that_another_worker_has_put_in_opcache_is_found() {
    isolated(|| {
        let server = start_fpm("pm.max_children = 1\npm.max_requests = 1", &opcache(MAIN, "off"));
        request("untouched", 0);
        let samples = record_server(&server, || request("untouched", 300)).samples.within("spin");
        samples.assert_share(0.99, "named, as far as names go", |sample| {
            sample.is_whole() && sample.frame(&"B".repeat(1024)).is_some()
        });
    });
}

#[test]
fn a_worker_that_waits_for_a_request_is_idle() {
    isolated(|| {
        let server = start_fpm("pm.max_children = 2", &[]);
        // One worker reads from this connection, and the other waits for a connection.
        let mut connection = TcpStream::connect(ADDRESS).unwrap();
        connection.write_all(&[1]).unwrap();
        let calls = || shell("grep -ls php-fpm /proc/*/comm | sed s/comm/syscall/ | xargs cut -d' ' -f1");
        wait_until("they are in `read` and in `accept`", || {
            BTreeSet::from_iter(calls().split_whitespace()).is_superset(&["0", "43"].into())
        });
        let recorder = Recorder::start(&["-e", "off_cpu", "-d", "0.3", "-p", &server.pid().to_string()]);
        let samples = recorder
            .finish()
            .samples
            .filter(|sample| sample.attribute("process.pid") != server.pid().to_string());
        let waits =
            samples.iter().map(|sample| (sample.attribute("process.pid"), sample.attribute("stacktap.wait")));
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(waits).into_iter().map(|(_, wait)| wait)), ["idle"; 2]);
    });
}

#[test]
#[ignore = "make test-all"]
fn apache_s_module() {
    isolated(|| {
        let rig = built("rig/php-apache/usr");
        let modules =
            [("mpm_prefork", "mod_mpm_prefork"), ("authz_core", "mod_authz_core"), ("php", "libphp8.2")].map(
                |(name, file)| format!("LoadModule {name}_module {rig}/lib/apache2/modules/{file}.so\n"),
            );
        let settings = format!(
            "ServerName shop\nListen {ADDRESS}\nUser nobody\nGroup nogroup\nPidFile pid\nErrorLog errors\n\
             DocumentRoot php\nSetHandler application/x-httpd-php\n"
        );
        fs::write("apache.conf", modules.concat() + &settings).unwrap();
        shell(&format!("cp -r {} .; mkdir -m 777 jobs", script("php")));
        let server = Running::start(
            command(&[&format!("{rig}/sbin/apache2"), "-DFOREGROUND", "-d", &folder(), "-f", "apache.conf"])
                .env("LD_LIBRARY_PATH", format!("{rig}/lib/x86_64-linux-gnu")),
        );
        wait_for_server();
        let get = |number: u32| {
            let (mut connection, mut answer) = (TcpStream::connect(ADDRESS).unwrap(), String::new());
            write!(
                connection,
                "GET /request.php?folder={}/jobs&number={} HTTP/1.0\r\n\r\n",
                folder(),
                number % 5
            )
            .unwrap();
            connection.read_to_string(&mut answer).unwrap();
            answer
        };
        let recording = record_server(&server, || (0..100).map(get).collect());
        assert_stacks_agree(&recording, true);
        recording.samples.assert_share(0.99, "whole", Sample::is_whole);
    });
}

fn assert_mediawiki_is_whole_and_named(setting: &str) {
    let serve = || drop(run(RealProgram::named("mediawiki").once().env("PHP_SETTING", setting)));
    let samples = Agent::profile("frequency: 499", serve).samples.of("php-fpm8.2");
    let is_good = |sample: &Sample| sample.is_whole() && sample.frame("[unknown]").is_none();
    let in_code = samples.filter(|sample| sample.has_scripts() || !sample.is_whole());
    println!("{:.2}% of {} samples are whole and named", 100.0 * in_code.share(is_good), in_code.len());
    in_code.assert_share(0.99, "whole and named", is_good);
    samples.assert_share(0.1, "in the parser", |sample| {
        sample.passes_through(&["{main}", "MediaWiki::run", "Article::view", "Parser::parse"])
    });
}

mod mediawiki {
    use super::*;

    versions! {
        alone: assert_mediawiki_is_whole_and_named;
        #[ignore = "make test-all"] with_opcache: "",
        #[ignore = "make test-all"] with_the_jit: "opcache.jit_buffer_size = 64M",
        #[ignore = "make test-all"] without_opcache: "opcache.enable = 0",
    }
}
