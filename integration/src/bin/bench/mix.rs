//! The loads.

use stacktap_integration::survey::RealProgram;
use stacktap_integration::web_apps::WebApp;
use stacktap_integration::workloads::{perl_script, script, small_c_project, sql_script, write_text};
use stacktap_integration::{Running, built, command, run};

pub const FOR_EVER: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Mix {
    /// Long-running programs, with Python, Ruby, Java and Node.js among them. None starts another.
    Services,
    /// A parallel build of small C files, again and again.
    Build,
    /// These four are the survey's real programs, one for each runtime.
    Mediawiki,
    Aspnet,
    Exiftool,
    Rabbitmq,
}

impl Mix {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn real_program(self) -> Option<RealProgram> {
        (!matches!(self, Self::Services | Self::Build)).then(|| RealProgram::named(&self.name()))
    }

    pub fn start(self) -> Vec<Running> {
        let start = |words: &[&str]| Running::start(&mut command(words));
        match self {
            Self::Mediawiki | Self::Aspnet | Self::Exiftool | Self::Rabbitmq => {
                Vec::from_iter(self.real_program().map(|program| Running::start(&mut program.endlessly())))
            }
            Self::Build => vec![start(&["sh", "-c", &format!("while {}; do :; done", small_c_project(3))])],
            Self::Services => {
                write_text("orders.txt", 400_000);
                let mut redis = start(&["redis-server", "--bind", "127.0.0.1", "--save", ""]);
                redis.wait_for_output("Ready to accept");
                let endless_text =
                    "open my $file, '<', 'orders.txt'; local $/; my $text = <$file>; print $text while 1";
                // Before the others, which would slow their start.
                let services = [java_service(), node_service()];
                let apps = [WebApp::python(), WebApp::ruby()];
                let mut programs = vec![
                    start(&[
                        "sh",
                        "-c",
                        "exec redis-benchmark -q -l -n 200000 -c 20 -P 8 -r 10000 -t set,get,zadd,hset >/dev/null",
                    ]),
                    redis,
                    start(&["sh", "-c", "perl -e \"$0\" | xz -2 >/dev/null", endless_text]),
                    start(&["perl", "-e", &perl_script(FOR_EVER)]),
                    start(&["sqlite3", ":memory:", &sql_script(FOR_EVER)]),
                    start(&[&built("rig/gospin"), &FOR_EVER.to_string()]),
                ];
                programs.extend(apps.into_iter().flat_map(|app| [app.load(FOR_EVER), app.server]));
                programs.extend(services.map(|mut service| {
                    service.release();
                    service
                }));
                programs
            }
        }
    }
}

fn java_service() -> Running {
    let [javac, java] = ["javac", "java"].map(|tool| built(&format!("rig/openjdk-21/bin/{tool}")));
    if !std::path::Path::new("Orders.class").exists() {
        run(&mut command(&[&javac, "-J-XX:-UsePerfData", "-d", ".", &script("java/Orders.java")]));
    }
    Running::ready(&[&java, "-XX:-UsePerfData", "-cp", ".", "Orders", &FOR_EVER.to_string()])
}

fn node_service() -> Running {
    Running::ready(&[
        &built("rig/nodejs-24/bin/node"),
        &script("javascript/orders.js"),
        &FOR_EVER.to_string(),
    ])
}
