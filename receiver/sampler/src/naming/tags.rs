//! Turns the tags of samples into attributes. What a wait was for is known only once its stack has names.

use hashbrown::HashMap;
use stacktap_model::{Attribute, Profile, Resource};
use stacktap_runtimes::waits::classify;

use crate::aggregate::Tags;
use crate::processes::Owner;

/// Gives the profile a resource, with only those attributes, for each of the owners that it returns.
pub fn apply(profile: &mut Profile, owners: Vec<Owner>, tags: &[Tags]) -> Vec<Owner> {
    if tags.iter().all(|tags| *tags == Tags::default()) {
        profile.resources = vec![Resource::default(); owners.len()];
        return owners;
    }
    let (mut waits, mut indices, mut kept) = (HashMap::new(), HashMap::new(), Vec::new());
    for sample in &mut profile.samples {
        let Tags { labels, cause } = &tags[sample.resource as usize];
        let frames = || profile.stacks.get(sample.stack).iter().map(|&frame| &profile.frames[frame as usize]);
        let wait = cause
            .map(|cause| *waits.entry((cause, sample.stack)).or_insert_with(|| classify(cause, frames())));
        sample.resource = *indices.entry((sample.resource, wait)).or_insert_with(|| {
            let labels = labels
                .iter()
                .flat_map(|labels| labels.iter())
                .map(|(key, value)| Attribute::label(&**key, &**value));
            let attributes = wait.map(|wait| wait.attribute()).into_iter().chain(labels).collect();
            profile.resources.push(Resource { attributes, ..Resource::default() });
            kept.push(owners[sample.resource as usize].clone());
            kept.len() as u32 - 1
        });
    }
    kept
}
