//! Watches the pods of this node. It needs `list` and `watch` on pods, and nothing else.

mod connection;
mod wire;
mod workload;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use hashbrown::HashSet;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use crate::image::Image;
use crate::registry::{Health, Registry, explain};
use crate::selection::{Pairs, Selection, bounded};

const WATCH_SECONDS: u32 = 60;
/// Bounds the memory that a list takes at any one time.
const PAGE_SIZE: u32 = 25;
/// A server that has not begun to answer by then is reported.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LAST_RETRY_DELAY: Duration = Duration::from_secs(15);

pub(crate) mod key {
    pub const INSTANCE: &str = "app.kubernetes.io/instance";
    pub const NAME: &str = "app.kubernetes.io/name";
    pub const VERSION: &str = "app.kubernetes.io/version";
    pub const SERVICE_LABELS: [&str; 3] = [INSTANCE, NAME, VERSION];

    pub const SERVICE_NAME: &str = "resource.opentelemetry.io/service.name";
    pub const SERVICE_NAMESPACE: &str = "resource.opentelemetry.io/service.namespace";
    pub const SERVICE_VERSION: &str = "resource.opentelemetry.io/service.version";
    pub const SERVICE_INSTANCE: &str = "resource.opentelemetry.io/service.instance.id";
    pub const ANNOTATIONS: [&str; 5] =
        [SERVICE_NAME, SERVICE_NAMESPACE, SERVICE_VERSION, SERVICE_INSTANCE, crate::OPT_OUT_KEY];
}

#[derive(Clone, Debug, Default)]
pub struct KubernetesOptions {
    pub node_name: Option<String>,
    /// Stands in for `node_name`.
    pub host_name: String,
    pub kubeconfig: Option<PathBuf>,
    /// Globs for the labels and annotations to export.
    pub labels: Vec<String>,
    pub annotations: Vec<String>,
    /// Lets the `app.kubernetes.io` labels name the service and its version.
    pub service_from_labels: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Pod {
    pub uid: Box<str>,
    pub name: Box<str>,
    pub namespace: Box<str>,
    pub node: Box<str>,
    pub owners: Vec<(&'static str, Box<str>)>,
    pub labels: Pairs,
    /// The `app.kubernetes.io` labels, if they are to name the service.
    pub service_labels: Pairs,
    pub annotations: Pairs,
}

#[derive(Debug, PartialEq)]
pub(crate) struct PodContainer {
    pub pod_uid: Box<str>,
    pub name: Box<str>,
    pub image: Image,
    pub runtime: Box<str>,
}

pub(crate) struct Kubernetes {
    /// By uid. A static pod is also under the uid that its cgroups have.
    pub pods: Registry<Pod>,
    pub containers: Registry<PodContainer>,
    pub labels: Selection,
    pub service_labels: Selection,
    pub annotations: Selection,
    pub health: Health,
    /// The node's name, if the agent runs in a pod.
    pub host_name: OnceLock<String>,
    pub options: KubernetesOptions,
}

impl Kubernetes {
    pub fn start(self) -> Arc<Self> {
        let kubernetes = Arc::new(self);
        if kubernetes.options.has_credentials() {
            tokio::spawn(Arc::clone(&kubernetes).follow());
        } else {
            kubernetes.health.down("", false);
        }
        kubernetes
    }

    /// Called when a pod is sampled that is not known.
    pub fn note_unknown_pod(&self) {
        if self.health.is_down() && !self.options.has_credentials() {
            self.health.down(
                "there are no credentials: run in a pod with a service account, or set KUBECONFIG",
                true,
            );
        }
    }

    async fn follow(self: Arc<Self>) {
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            match timeout(PATIENCE, self.options.connect()).await {
                Ok(Ok((client, node))) => {
                    if connection::is_in_cluster() {
                        self.host_name.get_or_init(|| node.clone());
                    }
                    return self.watch(client, &node).await;
                }
                Ok(Err(error)) => self.fail(&explain(&*error), &mut delay).await,
                Err(_) => self.fail("no reply in time", &mut delay).await,
            }
        }
    }

    async fn fail(&self, cause: &str, delay: &mut Duration) {
        self.health.down(cause, true);
        // Every node must not come back at the same moment.
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        sleep(delay.mul_f64(0.5 + random as f64 / u64::MAX as f64)).await;
        *delay = (*delay * 2).min(LAST_RETRY_DELAY);
    }

    /// The watcher resumes where it left off, and lists again when the server has forgotten that place.
    async fn watch(&self, client: Client, node: &str) {
        let config = watcher::Config::default()
            .fields(&format!("spec.nodeName={node}"))
            .page_size(PAGE_SIZE)
            .timeout(WATCH_SECONDS);
        let mut events = std::pin::pin!(watcher(Api::<wire::Pod>::all(client), config));
        let (mut listed, mut delay) = (Some(HashSet::new()), FIRST_RETRY_DELAY);
        loop {
            let event = match listed {
                Some(_) => timeout(PATIENCE, events.next()).await,
                None => Ok(events.next().await),
            };
            match event {
                Err(_) => self.health.down("no reply in time", true),
                Ok(None) => return,
                Ok(Some(Err(watcher::Error::WatchError(status)))) if status.code == 410 => {
                    sleep(FIRST_RETRY_DELAY).await
                }
                Ok(Some(Err(error))) => self.fail(&explain(&error), &mut delay).await,
                Ok(Some(Ok(Event::Init))) => listed = Some(HashSet::new()),
                Ok(Some(Ok(event))) => {
                    self.apply(event, &mut listed, node);
                    if listed.is_none() && self.health.is_down() {
                        delay = FIRST_RETRY_DELAY;
                        self.health.up();
                    }
                }
            }
        }
    }

    fn apply(&self, event: Event<wire::Pod>, listed: &mut Option<HashSet<String>>, node: &str) {
        match event {
            Event::Init => {}
            Event::InitApply(pod) => {
                listed.get_or_insert_default().extend(pod.metadata.uid.clone());
                self.add(pod, true);
            }
            Event::InitDone => {
                let listed = listed.take().unwrap_or_default();
                if listed.is_empty() {
                    tracing::warn!(
                        "Kubernetes has no pods on a node named `{node}`: if this node has another name, set `kubernetes.node_name`"
                    );
                }
                self.pods.mark_gone_if(|_, pod| !listed.contains(&*pod.uid));
                self.containers.mark_gone_if(|_, container| !listed.contains(&*container.pod_uid));
            }
            Event::Apply(pod) => self.add(pod, true),
            Event::Delete(pod) => self.add(pod, false),
        }
    }

    fn add(&self, wire::Pod { metadata, spec, status }: wire::Pod, is_present: bool) {
        let (labels, annotations) =
            (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
        let controller =
            metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let template_hash = labels.get("pod-template-hash").map(String::as_str);
        let pod = Arc::new(Pod {
            uid: bounded(metadata.uid.unwrap_or_default()),
            name: bounded(metadata.name.unwrap_or_default()),
            namespace: bounded(metadata.namespace.unwrap_or_default()),
            node: bounded(&spec.node_name),
            owners: controller
                .map(|owner| workload::owners(&owner.kind, &bounded(&owner.name), template_hash))
                .unwrap_or_default(),
            labels: self.labels.keep(&labels),
            service_labels: self.service_labels.keep(&labels),
            annotations: self.annotations.keep(&annotations),
        });
        // Any pod may carry this annotation, but only a mirror pod is owned by its node.
        let is_mirror = controller.is_some_and(|owner| owner.kind == "Node");
        let static_uid = annotations.get("kubernetes.io/config.mirror").filter(|_| is_mirror);
        for uid in [&*pod.uid].into_iter().chain(static_uid.map(String::as_str)) {
            self.pods.insert(uid, Arc::clone(&pod), is_present);
        }

        // Those of its containers that are not in this status have been restarted, or have ended.
        self.containers.mark_gone_if(|_, container| container.pod_uid == pod.uid);
        let specs = [&spec.containers, &spec.init_containers, &spec.ephemeral_containers];
        let statuses =
            [status.container_statuses, status.init_container_statuses, status.ephemeral_container_statuses];
        for status in statuses.into_iter().flatten().flatten() {
            let image = specs
                .into_iter()
                .flatten()
                .flatten()
                .find(|spec| spec.name == status.name)
                .map(|spec| Image(bounded(&spec.image)));
            for (runtime, id) in [&status.container_id, &status.last_state.terminated.container_id]
                .into_iter()
                .filter_map(|id| id.split_once("://"))
            {
                let container = PodContainer {
                    pod_uid: pod.uid.clone(),
                    name: bounded(&status.name),
                    image: image.clone().unwrap_or_default(),
                    runtime: bounded(runtime),
                };
                self.containers.insert(id, container, is_present);
            }
        }
    }
}
