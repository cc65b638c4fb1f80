use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use stacktap_formats::chunk::{Chunk, decode};
use stacktap_formats::testing::{self, Detail, totals};
use stacktap_model::{Link, Profile};

use crate::*;

const SECOND: u64 = 1_000_000_000;
/// On the hour.
const START: u64 = 1_800_000_000 * SECOND;
const ALL: std::ops::Range<u64> = 0..u64::MAX;

fn batch(example: &Profile, minute: u64) -> Profile {
    let start = START + 60 * SECOND * minute;
    let mut profile = Profile { start_unix_nanos: start, duration_nanos: 60 * SECOND, ..example.clone() };
    profile.samples.iter_mut().for_each(|sample| sample.unix_nanos = start + sample.unix_nanos * 1000);
    profile
}

/// Of about 24 KiB, since its links do not compress.
fn large_batch(example: &Profile, minute: u64) -> Chunk {
    let mut profile = batch(example, minute);
    let id = |number: u64| {
        (number + (minute << 20))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            .wrapping_pow(3)
            .to_le_bytes()
    };
    profile.links = (1..=3000).map(|number| Link { span_id: id(number), ..Link::default() }).collect();
    profile.samples = (1..=3000).map(|link| stacktap_model::Sample { link, ..profile.samples[0] }).collect();
    Chunk::of(&profile)
}

fn fill(store: &mut Store, chunks: impl Iterator<Item = Chunk>, limits: &Limits) {
    for chunk in chunks {
        store.add(&chunk, limits).unwrap();
        while store.compact(chunk.span.end, limits).unwrap() {}
    }
}

/// All the samples, and the minutes that each chunk covers.
fn read(snapshot: &Snapshot) -> (Profile, Vec<u64>) {
    let (mut all, mut minutes) = (Profile::default(), Vec::new());
    let visit = |span: std::ops::Range<u64>, bytes: &[u8]| {
        minutes.push((span.end - span.start) / SECOND / 60);
        all.append(decode(bytes).unwrap());
        Ok::<_, Error>(())
    };
    snapshot.each(&ALL, visit).unwrap();
    (all, minutes)
}

fn size_of(folder: &Path) -> u64 {
    folder.read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

fn expected(minutes: std::ops::Range<u64>) -> Profile {
    let (example, mut all) = (testing::example(), Profile::default());
    minutes.for_each(|minute| all.append(batch(&example, minute)));
    all
}

#[test]
fn merging_keeps_every_sample_and_an_open_snapshot() {
    let (folder, example, limits) = (tempfile::tempdir().unwrap(), testing::example(), Limits::default());
    let mut store = Store::open(folder.path()).unwrap();
    let chunks = |minutes: std::ops::Range<u64>| minutes.map(|minute| Chunk::of(&batch(&example, minute)));
    fill(&mut store, chunks(0..3), &limits);
    let early = Snapshot::open(folder.path()).unwrap();
    fill(&mut store, chunks(3..73), &limits);

    let (all, minutes) = read(&Snapshot::open(folder.path()).unwrap());
    assert_eq!(minutes, [60, 5, 5, 1, 1, 1]);
    assert_eq!(totals(&all, Detail::All), totals(&expected(0..73), Detail::All));
    assert_eq!(read(&early).1, [1, 1, 1]);
}

#[test]
fn the_oldest_chunks_make_way_by_age() {
    let (folder, example) = (tempfile::tempdir().unwrap(), testing::example());
    let limits = Limits { retention: Duration::from_secs(120), ..Limits::default() };
    fill(
        &mut Store::open(folder.path()).unwrap(),
        (0..5).map(|minute| Chunk::of(&batch(&example, minute))),
        &limits,
    );
    let extent = Snapshot::open(folder.path()).unwrap().extent(&ALL).unwrap();
    assert_eq!(
        extent,
        Some(Extent { span: expected(3..5).span(), samples: 2 * example.samples.len() as u64 })
    );
}

#[test]
fn the_files_stay_within_the_size_also_when_it_is_lowered_or_a_reader_stays() {
    let (folder, example) = (tempfile::tempdir().unwrap(), testing::example());
    let mut store = Store::open(folder.path()).unwrap();
    for (minutes, bytes) in [(0..120, 2 << 20), (120..160, 1 << 20)] {
        for minute in minutes {
            fill(
                &mut store,
                [large_batch(&example, minute)].into_iter(),
                &Limits { bytes, ..Limits::default() },
            );
            assert!(
                size_of(folder.path()) <= bytes,
                "{} bytes after minute {minute}",
                size_of(folder.path())
            );
        }
        assert!(size_of(folder.path()) > bytes / 2);
    }
    let (reader, limits) =
        (Snapshot::open(folder.path()).unwrap(), Limits { bytes: 1 << 20, ..Limits::default() });
    assert_eq!(reader.extent(&ALL).unwrap().unwrap().span.end, START + 160 * 60 * SECOND);
    let refusal = (160..200).find_map(|minute| store.add(&large_batch(&example, minute), &limits).err());
    assert!(matches!(refusal, Some(Error::HeldOpen)) && size_of(folder.path()) <= 1 << 20, "{refusal:?}");
    drop(reader);
    store.add(&large_batch(&example, 200), &limits).unwrap();
}

#[test]
fn a_history_is_silent_once_its_next_chunk_is_overdue() {
    let (folder, example) = (tempfile::tempdir().unwrap(), testing::example());
    let mut store = Store::open(folder.path()).unwrap();
    let silent_since =
        |second: u64| Snapshot::open(folder.path()).unwrap().silent_since(START + second * SECOND).unwrap();
    assert_eq!(silent_since(0), None);
    store.add(&Chunk::of(&batch(&example, 0)), &Limits::default()).unwrap();
    assert_eq!([121, 130].map(silent_since), [None, Some(START + 60 * SECOND)]);
}

#[test]
fn a_snapshot_has_each_submitted_chunk_once() {
    let (folder, example) = (tempfile::tempdir().unwrap(), testing::example());
    let archive = Archive::open(folder.path()).unwrap();
    for minute in 0..20 {
        archive.submit(Arc::new(Chunk::of(&batch(&example, minute))), Limits::default());
        let extent = archive.snapshot().unwrap().extent(&ALL).unwrap().unwrap();
        assert_eq!(extent.samples, (minute + 1) * example.samples.len() as u64);
    }
}

#[test]
fn a_history_that_is_deleted_starts_again() {
    let (folder, example) = (tempfile::tempdir().unwrap(), testing::example());
    let archive = Archive::open(folder.path()).unwrap();
    for minute in 0..2 {
        folder
            .path()
            .read_dir()
            .unwrap()
            .for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
        archive.submit(Arc::new(Chunk::of(&batch(&example, minute))), Limits::default());
        while archive.is_writing() {
            std::thread::yield_now();
        }
        let extent = Snapshot::open(folder.path()).unwrap().extent(&ALL).unwrap().unwrap();
        assert_eq!(extent.span, batch(&example, minute).span());
    }
}

#[test]
fn only_the_owner_can_read_and_only_one_can_write() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("history");
    let mut store = Store::open(&folder).unwrap();
    store.add(&Chunk::of(&testing::example()), &Limits::default()).unwrap();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&folder), 0o700);
    assert_eq!(
        Vec::from_iter(folder.read_dir().unwrap().map(|file| mode(&file.unwrap().path()))),
        [0o600; 3]
    );
    assert!(matches!(Store::open(&folder), Err(Error::InUse)));
}

#[test]
fn what_is_not_this_history_is_refused_and_left_alone() {
    let errors = |prepare: &dyn Fn(&Path)| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("history.db");
        prepare(&file);
        let before = std::fs::read(&file).unwrap();
        let errors = [Snapshot::open(folder.path()).err(), Store::open(folder.path()).err()];
        assert_eq!(std::fs::read(&file).unwrap(), before);
        errors.map(|error| error.unwrap().to_string())
    };
    let run = |file: &Path, sql| rusqlite::Connection::open(file).unwrap().execute_batch(sql).unwrap();
    assert_eq!(
        errors(&|file| run(file, "CREATE TABLE notes (text)")),
        ["its history.db is not stacktap's"; 2]
    );
    assert_eq!(errors(&|file| std::fs::write(file, [b'x'; 5000]).unwrap()), ["file is not a database"; 2]);
    let later = |file: &Path| {
        drop(Store::open(file.parent().unwrap()).unwrap());
        run(file, "PRAGMA user_version = 2");
    };
    assert_eq!(errors(&later), ["it has version 2, and this stacktap knows only version 1"; 2]);
}
