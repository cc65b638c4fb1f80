//! Removes the differences that come of how two profiles were saved, or of where their code was built.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use stacktap_model::{Function, Interned, Profile, Resource, Stacks};

pub fn align([before, after]: [&mut Profile; 2]) {
    take_processes_from_roots(before, after);
    take_processes_from_roots(after, before);
    let processes = |profile: &Profile| -> HashSet<String> {
        profile.resources.iter().map(|resource| resource.name.clone()).collect()
    };
    // One format has the process's name, another its executable's, and a third none.
    let (old, new) = (processes(before), processes(after));
    if !(old.is_subset(&new) || new.is_subset(&old)) {
        before.resources.iter_mut().chain(&mut after.resources).for_each(|resource| resource.name.clear());
    }
    align_functions([before, after]);
}

/// The names of a stack's outermost functions.
fn outermost(profile: &Profile, stack: u32) -> impl Iterator<Item = &str> {
    profile.lines(stack).rev().map(|(_, line)| &*line.function.name)
}

/// Folded stacks may begin with the process, and do not say so. They do if their second frames are the
/// other profile's first.
fn take_processes_from_roots(profile: &mut Profile, other: &Profile) {
    let has_names = |profile: &Profile| profile.resources.iter().any(|resource| !resource.name.is_empty());
    if has_names(profile) || !has_names(other) || profile.frames.iter().any(|frame| frame.lines.len() > 1) {
        return;
    }
    let roots: HashSet<_> =
        other.samples.iter().map(|sample| outermost(other, sample.stack).next().map(spelling)).collect();
    let fitting = |depth| {
        let names =
            profile.samples.iter().map(|sample| outermost(profile, sample.stack).nth(depth).map(spelling));
        names.filter(|name| roots.contains(name)).count()
    };
    if fitting(1) <= fitting(0) {
        return;
    }
    let mut resources = Interned::default();
    for index in 0..profile.samples.len() {
        let sample = profile.samples[index];
        let name = outermost(profile, sample.stack).next().unwrap_or_default().into();
        let resource = Resource { name, ..profile.resources[sample.resource as usize].clone() };
        profile.samples[index].resource = resources.insert_full(resource).0 as u32;
    }
    let mut stacks = Stacks::default();
    profile
        .stacks
        .iter()
        .for_each(|stack| _ = stacks.push(stack[..stack.len().saturating_sub(1)].iter().copied()));
    (profile.resources, profile.stacks) = (resources.into_iter().collect(), stacks);
}

/// As folded stacks must spell it.
fn spelling(name: &str) -> String {
    name.replace(';', ":")
}

/// The functions of one name, each by its file, on each side.
type Namesakes = [Interned<Box<str>>; 2];

fn align_functions(profiles: [&mut Profile; 2]) {
    let mut by_name = HashMap::<String, (Box<str>, Namesakes)>::new();
    for (side, profile) in profiles.iter().enumerate() {
        for function in profile.frames.iter().flat_map(|frame| &frame.lines).map(|line| &line.function) {
            let (name, files) = by_name.entry(spelling(&function.name)).or_default();
            if name.is_empty() || function.name.contains(';') {
                name.clone_from(&function.name);
            }
            files[side].insert(function.file.clone());
        }
    }
    for (side, profile) in profiles.into_iter().enumerate() {
        // Two builds may have any names, so only source files tell namesakes apart.
        profile.frames.iter_mut().for_each(|frame| frame.mapping = None);
        let mut aligned = HashMap::<Arc<Function>, Arc<Function>>::new();
        for line in profile.frames.iter_mut().flat_map(|frame| &mut frame.lines) {
            let function = aligned.entry(line.function.clone()).or_insert_with_key(|function| {
                let (name, files) = &by_name[&spelling(&function.name)];
                let name = match name.rsplit_once("+0x") {
                    // Code without a name moves with each build.
                    Some((module, _)) if files[1 - side].is_empty() => format!("{module}+…").into(),
                    _ => name.clone(),
                };
                Arc::new(Function {
                    name,
                    file: common_file(&function.file, side, files).into(),
                    ..Function::default()
                })
            });
            line.function = function.clone();
        }
    }
}

/// Two files are one if each ends more like the other than like any further file. It gets its later path.
fn common_file<'a>(file: &'a str, side: usize, files: &'a Namesakes) -> &'a str {
    // Where one side has no files, only names can be compared.
    let lacks_files = |side: usize| files[side].len() == 1 && files[side][0].is_empty();
    if lacks_files(0) || lacks_files(1) {
        return "";
    }
    if side == 1 || files[1].contains(file) {
        return file;
    }
    nearest(file, &files[1]).filter(|later| nearest(later, &files[0]) == Some(file)).unwrap_or(file)
}

fn nearest<'a>(file: &str, candidates: &'a Interned<Box<str>>) -> Option<&'a str> {
    /// More functions of one name would take quadratic time.
    const MAX_CANDIDATES: usize = 2000;
    let shared = |other: &str| file.rsplit('/').zip(other.rsplit('/')).take_while(|(a, b)| a == b).count();
    (candidates.len() <= MAX_CANDIDATES).then_some(())?;
    let candidates = || candidates.iter();
    let most = candidates().map(|other| shared(other)).max().filter(|&most| most > 0)?;
    let mut best = candidates().filter(|other| shared(other) == most);
    best.next().filter(|_| best.next().is_none()).map(|file| &**file)
}
