//! What a cgroup path says of its processes.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// The id of the innermost container.
    pub container_id: Option<String>,
    /// The container runtime, if the path reveals it.
    pub runtime: Option<&'static str>,
    pub pod_uid: Option<String>,
    /// The systemd unit. It is set only outside containers.
    pub unit: Option<String>,
    /// The unit's slice, unless that is `system.slice`.
    pub(crate) slice: Option<String>,
    /// The user whose service manager the process runs under, as a rootless container does.
    pub(crate) user: Option<u32>,
    /// How many containers lie one inside the other.
    nesting: usize,
    /// The container that this one lies in.
    pub(crate) outer: Option<Box<Self>>,
    /// The depth in the path at which `unit` was found.
    unit_depth: usize,
}

/// What precedes a container's id, in its cgroup's name or as its parent's name.
const RUNTIMES: [(&str, &str); 7] = [
    ("docker", "docker"),
    ("cri-containerd", "containerd"),
    ("nerdctl", "containerd"),
    ("crio", "cri-o"),
    ("cri-o", "cri-o"),
    ("libpod", "podman"),
    ("libpod-payload", "podman"),
];

impl Membership {
    pub fn of(path: &str) -> Self {
        let mut found = Self::default();
        let (mut pod_uid, mut parent) = (None, "");
        // containerd may join a slice, a prefix and an id with colons.
        let components =
            path.split('/').flat_map(|name| name.splitn(if name.contains(".slice:") { 3 } else { 1 }, ':'));
        for (name, depth) in components.filter(|name| !name.is_empty()).zip(1..) {
            if let Some((id, runtime)) = container(name, parent) {
                // The same id can appear twice, in a subgroup that the runtime makes. That is not a nested
                // container.
                if found.container_id.as_deref() != Some(&id) {
                    found = Self {
                        container_id: Some(id),
                        runtime,
                        pod_uid: pod_uid.take(),
                        unit: None,
                        slice: None,
                        user: found.user.filter(|_| found.nesting == 0),
                        unit_depth: 0,
                        nesting: found.nesting + 1,
                        outer: (found.nesting > 0).then(|| Box::new(found)),
                    };
                }
            } else if let Some(uid) = pod(name) {
                pod_uid = Some(uid);
            } else if found.container_id.is_none() {
                let user =
                    name.strip_prefix("user@").and_then(|rest| rest.strip_suffix(".service")?.parse().ok());
                // Only the first user in the path counts, since a user can choose the names of the cgroups
                // below it.
                found.user = found.user.or(user.filter(|&user| user != 0));
                let is_talos_service =
                    ["system", "podruntime"].iter().any(|top| path == format!("/{top}/{name}"));
                if name.ends_with(".service") || is_talos_service {
                    (found.unit, found.unit_depth) = (Some(unit_name(name)), depth);
                    found.slice =
                        (parent.ends_with(".slice") && parent != "system.slice").then(|| parent.into());
                } else if name.ends_with(".scope") {
                    // A login session or a desktop application is no service, whatever manages it.
                    (found.unit, found.slice, found.unit_depth) = (None, None, depth);
                }
            }
            parent = name;
        }
        // A pod's monitor process is in the pod, but in none of its containers.
        found.pod_uid = pod_uid.or(found.pod_uid);
        found
    }

    /// Adds what another cgroup hierarchy says. In some hierarchies a process is at the root, or only in an
    /// outer container.
    pub fn merge(&mut self, other: Self) {
        if other.nesting > self.nesting {
            *self = other;
        } else if other.nesting == self.nesting {
            self.runtime = self.runtime.or(other.runtime);
            self.user = self.user.or(other.user);
            self.pod_uid = self.pod_uid.take().or(other.pod_uid);
            // The hierarchy of a controller may stop short of the unit.
            if other.unit_depth > self.unit_depth {
                (self.unit, self.slice, self.unit_depth) = (other.unit, other.slice, other.unit_depth);
            }
        }
    }
}

/// A unit with an instance for each connection or crash, such as `sshd@7-10.0.0.1:22-….service`,
/// goes by its template: each instance would be a new series.
fn unit_name(name: &str) -> String {
    let is_numbered = |instance: &str| {
        instance.starts_with(|first: char| first.is_ascii_digit()) && instance.matches('-').count() >= 2
    };
    match name.split_once('@').filter(|(_, instance)| is_numbered(instance)) {
        Some((template, _)) => format!("{template}@.service"),
        None => name.into(),
    }
    .replace(r"\x2d", "-")
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(|part| if is_hex(part, part.len()) { part.len() } else { 0 }).eq([8, 4, 4, 4, 12])
}

/// Returns the container's id and runtime, if the cgroup of this name is a container.
fn container(name: &str, parent: &str) -> Option<(String, Option<&'static str>)> {
    let stem = name.strip_suffix(".scope").unwrap_or(name);
    let (prefix, last) = stem.rsplit_once('-').unwrap_or((parent, stem));
    if is_hex(last, 64) {
        let runtime = RUNTIMES.iter().find(|(known, _)| *known == prefix).map(|&(_, runtime)| runtime);
        return (!prefix.ends_with("conmon")).then(|| (last.into(), runtime));
    }
    if let Some(name) =
        name.strip_prefix("lxc.payload.").or(Some(name).filter(|_| ["lxc", "lxc.payload"].contains(&parent)))
    {
        return Some((name.into(), Some("lxc")));
    }
    // Fargate names the cgroup after a task and a number.
    if stem.contains('-') && is_hex(prefix, 32) && last.bytes().all(|digit| digit.is_ascii_digit()) {
        return Some((stem.into(), Some("ecs")));
    }
    // Nomad names the cgroup after an allocation and a task.
    stem.split_once('.')
        .filter(|(allocation, task)| is_uuid(allocation) && *task != "slice")
        .map(|_| (stem.into(), Some("nomad")))
}

/// `pod<uid>`, or `kubepods-<class>-pod<uid>.slice` with underscores for the dashes.
fn pod(name: &str) -> Option<String> {
    let uid = name
        .strip_prefix("pod")
        .or_else(|| Some(name.strip_suffix(".slice")?.rsplit_once("-pod")?.1))?
        .replace('_', "-");
    (is_uuid(&uid) || is_hex(&uid, 32)).then_some(uid)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    const UID: &str = "11111111-2222-3333-4444-555555555555";

    fn expand(template: &str) -> String {
        let outer = ID.replace('0', "f");
        let parts = [
            ("OUTER", &*outer),
            ("UID_", &UID.replace('-', "_")),
            ("UID", UID),
            ("HEX32", &ID[..32]),
            ("ID", ID),
        ];
        parts.iter().fold(template.into(), |text: String, (name, value)| text.replace(name, value))
    }

    fn summary(found: &Membership) -> String {
        let parts =
            [found.container_id.as_deref(), found.runtime, found.pod_uid.as_deref(), found.unit.as_deref()];
        parts.map(|part| part.unwrap_or("-")).join(" ")
    }

    #[test]
    fn a_unit_has_its_slice_unless_that_is_the_usual_one() {
        for (path, slice) in [
            ("/system.slice/nginx.service", None),
            (
                "/system.slice/system-shop.slice/system-shop-db.slice/redis.service/main",
                Some("system-shop-db.slice"),
            ),
            ("/runtime.slice/kubelet.service", Some("runtime.slice")),
            ("/user.slice/user-0.slice/user@0.service/app.slice/editor.scope", None),
            ("/runtime.slice/containerd.service/default/ID", None),
        ] {
            assert_eq!(Membership::of(&expand(path)).slice.as_deref(), slice, "{path}");
        }
    }

    #[test]
    fn every_known_form_is_read() {
        // The container id, the runtime, the pod uid and the unit.
        for (path, expected) in [
            ("/", "- - - -"),
            ("/docker/ID", "ID docker - -"),
            ("/system.slice/docker-ID.scope", "ID docker - -"),
            ("/system.slice/docker-ID.scope/init", "ID docker - -"),
            ("/system.slice/docker-ID.scope/system.slice/cron.service", "ID docker - -"),
            ("/user.slice/user-1000.slice/user@1000.service/user.slice/docker-ID.scope", "ID docker - -"),
            ("/any/parent/ID", "ID - - -"),
            ("/kubepods/podUID/ID", "ID - UID -"),
            ("/kubepods/burstable/podUID/ID/kube-proxy", "ID - UID -"),
            ("/kubepods/besteffort/podHEX32/ID", "ID - HEX32 -"),
            ("/kubepods.slice/kubepods-podUID_.slice/crio-ID.scope/container", "ID cri-o UID -"),
            (
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podUID_.slice/cri-containerd-ID.scope",
                "ID containerd UID -",
            ),
            ("/kubepods.slice/kubepods-podUID_.slice/docker-ID.scope", "ID docker UID -"),
            ("/kubepods/podUID/crio-ID", "ID cri-o UID -"),
            ("/kubepods.slice/kubepods-podUID_.slice/crio-conmon-ID.scope", "- - UID -"),
            (
                "/system.slice/containerd.service/kubepods-burstable-podUID_.slice:cri-containerd:ID",
                "ID containerd UID -",
            ),
            ("/system.slice/nerdctl-ID.scope", "ID containerd - -"),
            ("/default/ID", "ID - - -"),
            ("/machine.slice/libpod-ID.scope/container", "ID podman - -"),
            ("/libpod_parent/libpod-ID", "ID podman - -"),
            ("/system.slice/web.service/libpod-payload-ID", "ID podman - -"),
            ("/machine.slice/libpod-conmon-ID.scope", "- - - -"),
            (
                "/system.slice/docker-OUTER.scope/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/\
                 kubelet-kubepods-besteffort-podUID_.slice/cri-containerd-ID.scope",
                "ID containerd UID -",
            ),
            ("/docker/OUTER/kubepods/burstable/podUID/ID", "ID - UID -"),
            ("/kubepods/podUID/OUTER/docker/ID", "ID docker - -"),
            ("/../../docker-ID.scope", "ID docker - -"),
            ("/ecs/UID/ID", "ID - - -"),
            ("/ecs/HEX32/HEX32-2495160603", "HEX32-2495160603 ecs - -"),
            ("/ecstasks.slice/ecstasks-HEX32.slice/docker-ID.scope", "ID docker - -"),
            ("/nomad.slice/share.slice/UID.web.scope", "UID.web nomad - -"),
            ("/nomad/UID.web", "UID.web nomad - -"),
            ("/lxc/mail", "mail lxc - -"),
            ("/lxc.payload.mail/system.slice/postfix.service", "mail lxc - -"),
            ("/lxc.monitor.mail", "- - - -"),
            ("/system.slice/nginx.service", "- - - nginx.service"),
            ("/system.slice/system-getty.slice/getty@tty1.service", "- - - getty@tty1.service"),
            (r"/runtime.slice/my\x2dapp.service/worker", "- - - my-app.service"),
            ("/user.slice/user@1000.service/app.slice/vte-spawn-UID.scope", "- - - -"),
            ("/system.slice/sshd@7-10.0.0.1:22-10.0.0.2:4000.service", "- - - sshd@.service"),
            ("/system/apid", "- - - apid"),
            ("/podruntime/kubelet", "- - - kubelet"),
            ("/batch/HEX32/7", "- - - -"),
        ] {
            assert_eq!(summary(&Membership::of(&expand(path))), expand(expected), "{path}");
        }
    }

    #[test]
    fn the_hierarchy_that_knows_most_wins_in_any_order() {
        let paths =
            ["/", "/system.slice/docker.service", "/docker/OUTER/docker/ID", "/docker/OUTER"].map(expand);
        for first in 0..paths.len() {
            let mut found = Membership::default();
            paths
                .iter()
                .cycle()
                .skip(first)
                .take(paths.len())
                .for_each(|path| found.merge(Membership::of(path)));
            assert_eq!(summary(&found), expand("ID docker - -"));
        }
        let mut found = Membership::of("/user.slice/user@1000.service");
        found.merge(Membership::of("/user.slice/user@1000.service/app.slice/mail.service"));
        assert_eq!(summary(&found), "- - - mail.service");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_id_is_found_under_any_parent(parent in "(/[a-z.:é_@-]{0,12}){0,4}", child in "(/[a-k.:é]{0,8}){0,2}") {
            prop_assert_eq!(Membership::of(&format!("{parent}/docker-{ID}.scope{child}")).container_id, Some(ID.into()));
        }
    }

    #[test]
    fn fuzz_cgroup_paths() {
        let (id, uid) = ("0123456789abcdef".repeat(4), "12345678_1234_1234_1234_123456789abc");
        let seeds = [
            format!("/kubepods.slice/kubepods-pod{uid}.slice/cri-containerd-{id}.scope/docker/{id}"),
            format!("/system.slice/a.slice:cri-containerd:{id}\n/system.slice/sshd@7-a\\x2db-c.service"),
        ];
        stacktap_fuzz::run("cgroup_paths", &seeds, |paths| {
            let mut all = Membership::default();
            String::from_utf8_lossy(paths).lines().for_each(|path| all.merge(Membership::of(path)));
            assert_eq!(all.container_id.is_some(), all.nesting > 0);
            all.container_id.is_some()
        });
    }
}
