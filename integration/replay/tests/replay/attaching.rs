//! What the sampler does to have walk configurations in time, and to be rid of them.

use std::sync::Arc;
use std::time::Duration;

use stacktap_replay::{Fixture, World};

/// How often the sampling thread asks to be woken before it can sleep until its next poll.
fn count_wake_ups(world: &mut World) -> usize {
    let sleeps = std::iter::from_fn(|| {
        let sleep = Some(world.wake()).filter(|&sleep| sleep != Duration::MAX)?;
        Some(world.pass(sleep))
    });
    sleeps.take(1000).count()
}

#[test]
fn a_program_that_only_looks_like_an_interpreter_is_waited_for_once() {
    let mut impostor = Fixture::clone(&Fixture::load("program-first"));
    impostor.manifest.files[0].path = "/opt/app/python-helper".into();
    let (impostor, mut world) = (Arc::new(impostor), World::with_agent());
    let wake_ups = [1000, 2000, 3000].map(|pid| {
        world.spawn(pid, &impostor);
        count_wake_ups(&mut world)
    });
    assert_eq!(wake_ups, [6, 0, 0]);
}

#[test]
fn the_configurations_of_a_process_end_with_it() {
    for (name, while_alive, afterwards) in [("openjdk-21", 1, 0), ("ruby-3.4", 2, 1), ("two-languages", 3, 1)]
    {
        let mut world = World::with_agent();
        world.spawn(1000, &Fixture::load(name));
        for pause in [0, 0, 0, 100] {
            world.pass(Duration::from_secs(pause));
            world.drain();
            world.tick(1000);
        }
        world.drain();
        assert_eq!(world.config_sets(), while_alive, "{name}");
        world.exit(1000);
        for _ in 0..3 {
            world.pass(Duration::from_secs(400));
            world.drain();
        }
        // The suggestion for the executable stays, for its next process.
        assert_eq!(world.config_sets(), afterwards, "{name}");
    }
}
