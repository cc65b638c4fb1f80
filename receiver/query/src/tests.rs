use clap::Parser;
use proptest::prelude::*;
use stacktap_formats::chunk::Chunk;
use stacktap_formats::{Recording, testing};
use stacktap_history::Snapshot;
use stacktap_model::{Attribute, Event, Mapping, Measure, OOM_KILLED, Profile};

use crate::*;

const SHOP: &str = "\
cart;[cpu];main;serve (shop.py:9);price (shop.py:3);round 40
cart;[cpu];main;serve (shop.py:10);render (page.py:6);render (page.py:7);price (shop.py:4) 20
mail;[cpu];main;send (mail.py:2);render (mail.py:5) 30
mail;[cpu];[truncated: why];poll 10
mail;[off_cpu];main;poll 7000";

fn file(profile: Profile) -> Source {
    Source::File(Recording { title: "shop".into(), profile }.into())
}

fn shop() -> Source {
    file(testing::read("shop.folded", SHOP.as_bytes()))
}

fn ask(words: &str, sources: Vec<Source>) -> std::result::Result<String, String> {
    let question = Question::parse_from(["report"].into_iter().chain(words.split_whitespace()));
    let (format, mut out) = (question.format.unwrap_or(Format::Text), Vec::new());
    let answer = Query::new(&question.filter)
        .and_then(|query| query.answer(&question, format, &mut sources.into_iter().map(Ok)));
    answer.map_err(|error| error.to_string())?.write(format, |_| String::new(), &mut out).unwrap();
    Ok(String::from_utf8(out).unwrap())
}

/// Each row's name, place, own amount and total.
fn rows(words: &str) -> Vec<String> {
    let json: serde_json::Value =
        serde_json::from_str(&ask(&format!("--format json {words}"), vec![shop()]).unwrap()).unwrap();
    let cells = |row: &serde_json::Value| {
        let cells = ["name", "file", "line", "self", "total"]
            .map(|key| &row[key])
            .into_iter()
            .filter(|cell| !cell.is_null());
        cells.map(|cell| cell.to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    json["rows"].as_array().unwrap().iter().map(cells).collect()
}

#[test]
fn wall_needs_cpu_time_and_not_just_ticks() {
    let total = |measure| {
        let mut profile = testing::read("shop.folded", SHOP.as_bytes());
        profile.events[0].measure = measure;
        ask("--type wall", vec![file(profile)]).map(|text| text.lines().next().unwrap().to_owned())
    };
    assert_eq!(total(Measure::Ticks { period_nanos: 10 }).as_deref(), Ok("wall: 8 µs"));
    assert!(total(Measure::Count).unwrap_err().starts_with("there is no type \"wall\""));
}

#[test]
fn wall_has_every_part_of_a_large_chunk() {
    let text = "shop;[cpu];price 1\n".repeat(60_000) + "shop;[off_cpu];poll 7";
    let mut profile = testing::read("p.folded", text.as_bytes());
    profile.events[0].measure = Measure::Ticks { period_nanos: 10 };
    let history = Source::History("here".into(), Snapshot::in_memory(vec![Chunk::of(&profile).into()]));
    let folded = ask("--type wall --format folded", vec![history]).unwrap();
    assert_eq!(folded, "shop;poll 7\nshop;price 600000\n");
}

#[test]
fn the_text_has_the_hottest_functions() {
    let expected = "\
cpu: 100, of which 50 (50.0%) match

             self            total  function
        30  30.0%        30  30.0%  render  mail.py
        20  20.0%        20  20.0%  price  shop.py

4 more rows are past the limit.

Other types: off_cpu
";
    assert_eq!(ask("--match ^rend --limit 2", vec![shop()]).unwrap(), expected);
}

#[test]
fn rows_are_functions_lines_files_or_attributes() {
    assert_eq!(
        rows("--limit 4"),
        ["round 40 40", "render mail.py 30 30", "price shop.py 20 60", "poll 10 10"]
    );
    assert!(rows("").contains(&"render page.py 0 20".into()), "recursion counts once");
    assert_eq!(
        rows("--by line --where process=c* --limit 2 --frames script"),
        ["price shop.py 3 40 40", "price shop.py 4 20 20"]
    );
    assert_eq!(rows("--by file"), ["[none] 50 100", "mail.py 30 30", "shop.py 20 60", "page.py 0 20"]);
    assert_eq!(rows("--by process"), ["cart 60 60", "mail 40 40"]);
    assert_eq!(rows("--type off_cpu"), ["poll 7000 7000", "main 0 7000"]);
}

#[test]
fn a_compiled_function_is_one_row_whatever_it_includes() {
    let mut profile =
        testing::read("p.folded", b"print (print.c:1) 2\nprint (cases.h:9) 3\nprint (other.c:1) 4");
    for (frame, module) in profile.frames.iter_mut().zip(["libc.so", "libc.so", "shop"]) {
        frame.mapping = Some(Mapping { file_name: module.into(), ..Mapping::default() }.into());
    }
    let text = ask("", vec![file(profile)]).unwrap();
    assert!(
        text.contains("5  55.6%  print  libc.so\n") && text.ends_with("4  44.4%  print  shop\n"),
        "{text}"
    );
}

#[test]
fn callers_are_those_of_the_outermost_call() {
    assert_eq!(rows("--callers price"), ["serve shop.py 40 40", "render page.py 20 20"]);
    assert_eq!(rows("--callers rend* --by line"), ["send mail.py 2 30 30", "serve shop.py 10 20 20"]);
    assert_eq!(rows("--callers main"), ["[no caller] 90 90"]);
    assert_eq!(rows("--callers render --by process"), ["mail 30 30", "cart 20 20"]);
}

#[test]
fn hiding_frames_keeps_the_total_and_the_marks() {
    let folded = |frames| {
        ask(&format!("--format folded --type cpu --where process=mail --frames {frames}"), vec![shop()])
            .unwrap()
    };
    assert_eq!(folded("script"), "mail;[truncated: why];[no script frames] 10\nmail;send;render 30\n");
    assert_eq!(folded("native"), "mail;[truncated: why];poll 10\nmail;main 30\n");
}

#[test]
fn a_mistaken_question_is_told_what_there_is() {
    for (words, cause) in [
        ("--type heap", "there is no type \"heap\"; the types are cpu, off_cpu"),
        ("--where proces=cart", "no sample has the attribute \"proces\"; they have process"),
        ("--by pod", "no sample has the attribute \"pod\""),
        ("--callers prize", "no stack has a function named \"prize\""),
        ("--from 5m", "shop does not say when each of its samples was taken"),
        ("--by line --format pprof", "need the format text or json"),
    ] {
        assert!(ask(words, vec![shop()]).unwrap_err().contains(cause), "{words}");
    }
    let of_parameter = |key: &str, value: &str| {
        Question::of_parameters([(key.into(), value.into())].into_iter()).unwrap_err().to_string()
    };
    assert_eq!(of_parameter("output", "x"), "unexpected parameter 'output' found");
    assert!(of_parameter("limit", "x").starts_with("invalid value 'x' for 'limit <N>'"));
}

#[test]
fn sources_of_different_rates_add_up_as_time() {
    let at_period = |period_nanos| {
        let profile = testing::read("p.folded", b"f 3");
        file(Profile { events: vec![Event::cpu(period_nanos)], ..profile })
    };
    assert_eq!(ask("--format folded", vec![at_period(10), at_period(10)]).unwrap(), "f 6\n");
    assert_eq!(ask("--format folded", vec![at_period(10), at_period(7)]).unwrap(), "f 51\n");
    for format in ["text", "pprof"] {
        let error = ask(&format!("--format {format}"), vec![at_period(10), shop()]).unwrap_err();
        assert!(error.starts_with("the unit of cpu is nanoseconds in one source and count in another"));
    }
}

#[test]
fn thinning_keeps_the_amounts() {
    let text = ["a 1\n".repeat(900), "b 1\n".repeat(300)].concat();
    let history = Snapshot::in_memory(vec![Chunk::of(&testing::read("p.folded", text.as_bytes())).into()]);
    let filter = Filter::default();
    let mut query = Query::new(&filter).unwrap();
    query.stride = 30;
    let source = Source::History("here".into(), history);
    let thinned = query.profile(stacktap_formats::chunk::KEPT, &mut source.alone()).unwrap();
    assert_eq!(thinned.samples.len(), 40);
    assert_eq!(ask("--format folded", vec![file(thinned)]).unwrap(), "a 900\nb 300\n");
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_file_a_history_and_a_stream_give_one_answer(mut profile in testing::mixed_profiles(), cut: prop::sample::Index) {
        profile.samples.iter_mut().for_each(|sample| sample.unix_nanos = 1_001_000_000 + 1000 * sample.unix_nanos);
        profile.set_span(1_000_000_000..3_000_000_000);
        let history = || Snapshot::in_memory(vec![Chunk::of(&profile).into()]);
        let mut stream = Vec::new();
        write_chunks(&history(), &(0..u64::MAX), |bytes| { stream.extend(bytes); Ok(()) }).unwrap();
        let streamed = |bytes: &[u8]| Source::Chunks("agent".into(), Box::new(std::io::Cursor::new(bytes.to_vec())));
        for words in ["--format json --by line", "--format folded --frames script", "--to 1970-01-01T00:00:01.5Z --by process"] {
            let expected = ask(words, vec![file(profile.clone())]);
            prop_assert!(expected.is_ok());
            prop_assert_eq!(&ask(words, vec![Source::History("here".into(), history())]), &expected);
            prop_assert_eq!(&ask(words, vec![streamed(&stream)]), &expected);
        }
        let error = ask("", vec![streamed(&stream[..cut.index(stream.len())])]);
        prop_assert_eq!(error, Err("cannot read agent: its answer was cut short".into()));
    }
}

/// Readings of `heap` at seconds 1, 2 and 3, as the history has them. `cart` is killed at the second.
fn readings() -> Vec<Profile> {
    let reading = |(second, lines): (u64, &str)| {
        let mut profile = testing::read("heap.folded", format!("{lines}\nmail;[cpu];idle 1").as_bytes());
        profile.samples.pop();
        profile.events = vec![Event { name: "heap".into(), measure: Measure::Bytes }];
        profile.samples.iter_mut().for_each(|sample| sample.unix_nanos = second * 1_000_000_000);
        profile.set_span((second - 1) * 1_000_000_000 + 1_000_000..second * 1_000_000_000);
        let victims = profile.resources.iter_mut().filter(|resource| second == 2 && resource.name == "cart");
        victims.for_each(|resource| {
            resource.attributes =
                vec![Attribute::text(OOM_KILLED, "true"), Attribute::integer("process.pid", 7)]
        });
        profile
    };
    let lines = [
        "cart;[heap];leak 100\nmail;[heap];load 5",
        "cart;[heap];leak 900\nmail;[heap];load 6",
        "mail;[heap];load 7",
    ];
    (1..).zip(lines).map(reading).collect()
}

#[test]
fn a_level_is_its_last_reading_among_the_chosen_samples() {
    let history = |profiles: &[Profile]| {
        Source::History(
            "h".into(),
            Snapshot::in_memory(profiles.iter().map(|profile| Chunk::of(profile).into()).collect()),
        )
    };
    let (mut all, mut reversed) = (Profile::default(), readings());
    readings().into_iter().for_each(|profile| all.append(profile));
    reversed.reverse();
    let pages = || file(testing::read("p.otlp", &stacktap_formats::otlp::encode(&all)));
    for (words, total) in
        [("", 7), ("--to 1970-01-01T00:00:02.5Z", 906), ("--where stacktap.oom_killed=true", 900)]
    {
        for source in [history(&readings()), history(&reversed), history(std::slice::from_ref(&all)), pages()]
        {
            let table: serde_json::Value =
                serde_json::from_str(&ask(&format!("--format json {words}"), vec![source]).unwrap()).unwrap();
            assert_eq!(
                (&table["total"], &table["oom_kills"][0]["pid"]),
                (&total.into(), &7.into()),
                "{words}"
            );
        }
    }
    assert_eq!(ask("--format folded", vec![history(&readings())]).unwrap(), "mail;load 7\n");
}

#[test]
fn a_thinned_history_keeps_its_kills_and_its_last_reading_whole() {
    let chunks = readings().iter().map(|profile| Chunk::of(profile).into()).collect();
    let (filter, history) = (Filter::default(), Source::History("h".into(), Snapshot::in_memory(chunks)));
    let mut query = Query::new(&filter).unwrap();
    (query.stride, query.range) = (2, 0..1_000_000_000_000);
    let profile = query.profile(stacktap_formats::chunk::KEPT, &mut history.alone()).unwrap();
    let mut values = Vec::from_iter(profile.samples.iter().map(|sample| sample.value));
    values.sort_unstable();
    assert_eq!(values, [5, 6, 7, 100, 900]);
}

#[test]
fn the_levels_of_files_that_name_no_host_are_added() {
    let files = readings().into_iter().map(file).collect();
    assert!(ask("--format json", files).unwrap().contains(r#""total":1018"#));
}
