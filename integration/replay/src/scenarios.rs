//! The ways in which every fixture is replayed. All must give the same stacks.

use std::sync::Arc;

use stacktap_model::FrameKind;

use crate::{Fixture, Manifest, Stack, Walk, World, default_options};

const PID: u32 = 1000;
const CHILD: u32 = 2000;

/// The stacks of the fixture's threads, or why they cannot be had.
pub type Outcome = Result<Vec<Stack>, String>;

pub fn text_of(stacks: &[Stack]) -> String {
    Vec::from_iter(stacks.iter().map(Stack::to_string)).join("\n")
}

fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    holds.then_some(()).ok_or_else(problem)
}

fn ensure_same(first: &[Stack], second: &[Stack], what: &str) -> Result<(), String> {
    let [first, second] = [first, second].map(text_of);
    ensure(first == second, || format!("{what} has\n\n{second}\nin place of\n\n{first}"))
}

/// Also fails if a read was missing.
fn run(mut world: World, scenario: impl FnOnce(&mut World) -> Outcome) -> Outcome {
    let (outcome, missing) = (scenario(&mut world), world.take_missing());
    ensure(missing.is_empty(), || format!("the fixture lacks {missing:#?}")).and(outcome)
}

/// Also says how many of the samples were unwound in user space.
fn sample(world: &mut World, pid: u32) -> (Vec<Stack>, usize) {
    let before = world.statistics().missed;
    world.tick(pid);
    (world.export(), (world.statistics().missed - before) as usize)
}

/// Samples a process that is new to the agent until the kernel side walks it alone. User space must have found
/// the same stacks for the first samples.
fn settle(world: &mut World, pid: u32, manifest: &Manifest) -> Outcome {
    let (first, misses) = sample(world, pid);
    ensure(misses == first.len(), || "the kernel side has walked a process that it cannot know".into())?;
    if manifest.walk == Walk::InKernel {
        // Only this one comes to the code beyond the other stack.
        sample(world, pid);
    }
    let (later, misses) = sample(world, pid);
    ensure(misses == 0 || manifest.walk == Walk::InUserSpace, || {
        format!("the kernel side goes on missing in\n\n{}", text_of(&later))
    })?;
    // Only one runtime of a process is attached to before a sample has hit it.
    if manifest.runtimes > 1 || manifest.walk == Walk::InKernel {
        let differing = Vec::from_iter(
            first.iter().filter(|stack| later.iter().all(|other| other.frames != stack.frames)),
        );
        let is_marked = |stack: &&Stack| stack.frames[0].kind == FrameKind::Truncated;
        ensure(!differing.is_empty() && differing.iter().all(is_marked), || {
            format!("the first samples are\n\n{}", text_of(&first))
        })?;
    } else {
        ensure_same(&later, &first, "the walk in user space")?;
    }
    Ok(later)
}

/// The process starts while the agent runs. It is then sampled in a fork too, whose code has shared keys.
pub fn started_later(fixture: &Arc<Fixture>) -> Outcome {
    run(World::with_agent(), |world| {
        world.spawn(PID, fixture);
        world.drain();
        let stacks = settle(world, PID, &fixture.manifest)?;
        world.fork(PID, CHILD);
        if fixture.manifest.walk == Walk::InKernel {
            sample(world, CHILD);
        }
        for _ in 0..2 {
            ensure_same(&stacks, &sample(world, CHILD).0, "a fork")?;
        }
        Ok(stacks)
    })
}

/// The process is older than the agent, which must read it from /proc.
pub fn running_before(fixture: &Arc<Fixture>) -> Outcome {
    run(World::without_agent(), |world| {
        world.spawn(PID, fixture);
        let mut options = default_options();
        options.kernel.targets = Some(stacktap_ebpf::Targets { pids: vec![PID], ..Default::default() });
        world.start_agent(&options);
        settle(world, PID, &fixture.manifest)
    })
}

/// Its only samples are those of blocked threads, at the end of a recording.
pub fn blocked(fixture: &Arc<Fixture>) -> Outcome {
    run(World::without_agent(), |world| {
        world.spawn(PID, fixture);
        world.start_agent(&default_options());
        world.stop_while_blocked(PID);
        Ok(world.export())
    })
}

pub fn all(fixture: &Arc<Fixture>) -> Outcome {
    let stacks = started_later(fixture)?;
    ensure_same(&stacks, &running_before(fixture)?, "a process that is older than the agent")?;
    if fixture.manifest.walk != Walk::InKernel {
        ensure_same(&stacks, &blocked(fixture)?, "a blocked thread")?;
    }
    Ok(stacks)
}
