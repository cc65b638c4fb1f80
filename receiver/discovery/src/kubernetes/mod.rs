//! Watches the pods of this node. It needs `list` and `watch` on pods, and nothing else.

mod connection;
mod list;
mod wire;
mod workload;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use futures_util::{AsyncBufReadExt, Stream, StreamExt};
use hashbrown::HashSet;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Api, Client};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::list::ListReader;
use self::workload::Workload;
use crate::health::{Health, explain};
use crate::image::Image;
use crate::registry::{self, Registries, Registry};
use crate::rules::prefix;
use crate::selection::{Pairs, Selection, bounded};

const WATCH_SECONDS: u32 = 60;
/// A server that has not begun to answer within this time is reported as down.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// A large cluster is slow to filter its pods.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
const PROBE_PAUSE: Duration = Duration::from_secs(15);
const NO_REPLY: &str = "no reply in time";

const ROLE_REMEDY: &str = "let its credentials `list` and `watch` pods, as docker/kubernetes/rbac.yaml does, or set `kubernetes.enabled: false`";
const CREDENTIALS_REMEDY: &str =
    "mend the kubeconfig, or mount the pod's service account token, or set `kubernetes.enabled: false`";

type Failure = Box<dyn std::error::Error + Send + Sync>;

async fn in_time<T>(call: impl Future<Output = Result<T, impl Into<Failure>>>) -> Result<T, Failure> {
    timeout(REPLY_TIMEOUT, call).await.or(Err(NO_REPLY))?.map_err(Into::into)
}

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
    /// Used to find the node if `node_name` is not set.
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
    pub workload: Option<Workload>,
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

impl registry::Value for Pod {
    fn opts_out(&self) -> bool {
        self.annotations.opts_out()
    }
}

impl registry::Value for PodContainer {}

pub(crate) struct Kubernetes {
    /// By uid. A static pod is also under the uid that its cgroups have.
    pub pods: Registry<Pod>,
    pub containers: Registry<PodContainer>,
    pub labels: Selection,
    service_labels: Selection,
    pub annotations: Selection,
    pub health: Health,
    /// The node's name, if the agent runs in a pod.
    pub host_name: OnceLock<String>,
    /// The container runtime of this node's pods.
    pub runtime: OnceLock<Box<str>>,
    /// Without credentials, the host is assumed to have no Kubernetes.
    pub has_credentials: bool,
    is_needed: Notify,
    options: KubernetesOptions,
}

impl Kubernetes {
    /// Starts with everything that `earlier` knows. `keys` are the attributes in the target rules.
    pub fn start(
        options: &KubernetesOptions,
        keys: &[&str],
        registries: &Registries,
        earlier: Option<&Self>,
    ) -> Arc<Self> {
        let service_labels = if options.service_from_labels { &key::SERVICE_LABELS[..] } else { &[] };
        let kubernetes = Arc::new(Self {
            pods: registries.create(earlier.map(|earlier| &earlier.pods)),
            containers: registries.create(earlier.map(|earlier| &earlier.containers)),
            labels: Selection::new(prefix::POD_LABEL, &options.labels, &[], keys),
            service_labels: Selection::new("", &[], service_labels, &[]),
            annotations: Selection::new(
                prefix::POD_ANNOTATION,
                &options.annotations,
                &key::ANNOTATIONS,
                keys,
            ),
            health: Health::new("Kubernetes"),
            host_name: earlier.map(|earlier| earlier.host_name.clone()).unwrap_or_default(),
            runtime: earlier.map(|earlier| earlier.runtime.clone()).unwrap_or_default(),
            has_credentials: options.has_credentials(),
            is_needed: Notify::new(),
            options: options.clone(),
        });
        if kubernetes.has_credentials {
            tokio::spawn(Arc::clone(&kubernetes).follow());
        } else {
            kubernetes.health.down("", false);
        }
        kubernetes
    }

    /// Called when a pod is sampled that is not known.
    pub fn note_unknown_pod(&self) {
        self.is_needed.notify_one();
        static ONCE: Once = Once::new();
        if !self.has_credentials {
            ONCE.call_once(|| tracing::warn!("there are no credentials for Kubernetes, so pods have only their ids, and cannot opt out: run in a pod with a service account, or set KUBECONFIG"));
        }
    }

    async fn follow(self: Arc<Self>) {
        // Where the watch left off. Without it, the pods are listed anew.
        let mut version = None;
        loop {
            let Err(failure) = self.session(&mut version).await;
            let cause = explain(&*failure);
            match failure.downcast_ref() {
                Some(kube::Error::Api(status)) if [401, 403].contains(&status.code) => {
                    self.health.refused(&cause, ROLE_REMEDY)
                }
                _ if failure.is::<connection::Unusable>() => self.health.refused(&cause, CREDENTIALS_REMEDY),
                _ => self.health.down(&cause, true),
            }
            sleep(self.health.next_pause()).await;
        }
    }

    async fn session(&self, version: &mut Option<String>) -> Result<Infallible, Failure> {
        let (client, node) = in_time(self.options.connect()).await?;
        if connection::is_in_cluster() {
            self.host_name.get_or_init(|| node.clone());
        }
        in_time(client.apiserver_version()).await?;
        let (pods, selector) = (Api::all(client.clone()), format!("spec.nodeName={node}"));
        loop {
            let from = match version.clone() {
                Some(version) => version,
                None => {
                    let listed = timeout(LIST_TIMEOUT, self.list(&pods, &selector, &node));
                    version.insert(listed.await.or(Err(NO_REPLY))??).clone()
                }
            };
            let options = WatchParams::default().fields(&selector).timeout(WATCH_SECONDS);
            let events = in_time(pods.watch(&options, &from)).await?;
            self.health.up();
            let started = Instant::now();
            tokio::select! {
                ended = self.watch(events, version) => ended?,
                Err(failure) = self.probe_when_needed(&client) => return Err(failure),
            }
            // Without a pause, a proxy that answers with nothing would be asked without end.
            sleep(SHORTEST_WATCH.saturating_sub(started.elapsed())).await;
        }
    }

    /// Returns the version to watch from.
    async fn list(&self, pods: &Api<wire::Pod>, selector: &str, node: &str) -> Result<String, Failure> {
        // Only with version 0, and no pages, does every server answer from its cache. Otherwise it may
        // read all the cluster's pods from etcd, for each node.
        let options = ListParams::default().fields(selector).match_any();
        let request = Request::new(pods.resource_url()).list(&options)?;
        let mut reply = std::pin::pin!(pods.clone().into_client().request_stream(request).await?);
        let (mut reader, mut listed) = (ListReader::default(), HashSet::new());
        while let bytes @ [_, ..] = reply.fill_buf().await? {
            reader.read(bytes, |pod| {
                listed.extend(pod.metadata.uid.clone());
                self.add(pod, true);
            })?;
            let length = bytes.len();
            reply.consume_unpin(length);
        }
        let version = reader.finish()?;
        if listed.is_empty() {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| tracing::warn!("Kubernetes has no pods on a node named `{node}`: if this node has another name, set `kubernetes.node_name`"));
        }
        self.pods.mark_gone_if(|_, pod| !listed.contains(&*pod.uid));
        self.containers.mark_gone_if(|_, container| !listed.contains(&*container.pod_uid));
        Ok(version)
    }

    async fn watch(
        &self,
        events: impl Stream<Item = kube::Result<WatchEvent<wire::Pod>>>,
        version: &mut Option<String>,
    ) -> Result<(), Failure> {
        let mut events = std::pin::pin!(events);
        while let Some(event) = events.next().await {
            // A lost connection can be resumed; anything else calls for a new list.
            if event.as_ref().is_err_and(|error| !matches!(error, kube::Error::ReadEvents(_))) {
                *version = None;
            }
            let (pod, is_present) = match event? {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, true),
                WatchEvent::Deleted(pod) => (pod, false),
                WatchEvent::Bookmark(bookmark) => {
                    *version = Some(bookmark.metadata.resource_version);
                    continue;
                }
                WatchEvent::Error(status) => {
                    *version = None;
                    // "Gone" only says that the server has forgotten that version.
                    return if status.code == 410 { Ok(()) } else { Err(kube::Error::Api(status).into()) };
                }
            };
            version.clone_from(&pod.metadata.resource_version);
            self.add(pod, is_present);
        }
        Ok(())
    }

    /// A watch is silent both when nothing happens and when the server hangs. When an unknown pod is sampled,
    /// this makes a request to find out which.
    async fn probe_when_needed(&self, client: &Client) -> Result<Infallible, Failure> {
        loop {
            self.is_needed.notified().await;
            in_time(client.apiserver_version()).await?;
            sleep(PROBE_PAUSE).await;
        }
    }

    fn add(&self, wire::Pod { metadata, spec, status }: wire::Pod, is_present: bool) {
        let (labels, annotations) =
            (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
        let controller =
            metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let pod = Arc::new(Pod {
            uid: bounded(metadata.uid.unwrap_or_default()),
            name: bounded(metadata.name.unwrap_or_default()),
            namespace: bounded(metadata.namespace.unwrap_or_default()),
            node: bounded(&spec.node_name),
            workload: controller.and_then(|owner| Workload::of(&owner.kind, &bounded(&owner.name), &labels)),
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

        // Containers of this pod that the new status lacks have been restarted, or have ended.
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
                self.runtime.get_or_init(|| bounded(runtime));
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
