//! Finds the API server, and this node's name.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use hyper::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};

use super::{Failure, KubernetesOptions, WATCH_SECONDS, wire};
use crate::health::explain;

/// No client can be built from the credentials.
#[derive(Debug)]
pub(super) struct Unusable(String);

impl fmt::Display for Unusable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unusable {}

pub(super) fn is_in_cluster() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn has_kubeconfig_variable() -> bool {
    std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
}

fn names_proxy(file: &Kubeconfig) -> bool {
    let current = file.contexts.iter().find(|context| Some(&context.name) == file.current_context.as_ref());
    let name = current.and_then(|context| Some(&context.context.as_ref()?.cluster));
    let cluster = file.clusters.iter().find(|cluster| Some(&cluster.name) == name);
    cluster
        .and_then(|cluster| cluster.cluster.as_ref()?.proxy_url.as_ref())
        .is_some_and(|url| !url.is_empty())
}

/// kube takes `HTTPS_PROXY` for any server. As for the exporters, loopback and `NO_PROXY` are exempt.
fn proxy_for(server: &Uri, proxy: Uri) -> Option<Uri> {
    let host = server.host()?.trim_matches(['[', ']']);
    let is_loopback =
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    Matcher::from_env().intercept(server).filter(|_| !is_loopback)?;
    if proxy.scheme().is_some() { Some(proxy) } else { format!("http://{proxy}").parse().ok() }
}

impl KubernetesOptions {
    /// `~/.kube/config` does not count, since root's may be for any cluster.
    pub(super) fn has_credentials(&self) -> bool {
        self.kubeconfig.is_some() || has_kubeconfig_variable() || is_in_cluster()
    }

    pub(super) async fn connect(&self) -> Result<(Client, String), Failure> {
        let client = self.client().await.map_err(|failure| Unusable(explain(&*failure)))?;
        let node = match &self.node_name {
            Some(name) => name.clone(),
            None => self.own_node(&client).await?,
        };
        Ok((client, node))
    }

    async fn client(&self) -> Result<Client, Failure> {
        let file = match &self.kubeconfig {
            Some(path) => Some(Kubeconfig::read_from(path)?),
            None if has_kubeconfig_variable() => Kubeconfig::from_env()?,
            None => None,
        };
        let names_proxy = file.as_ref().is_some_and(names_proxy);
        let mut config = match file {
            Some(file) => Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?,
            None => Config::incluster()?,
        };
        // A healthy server ends each watch before this.
        config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 15));
        if !names_proxy {
            config.proxy_url =
                config.proxy_url.take().and_then(|proxy| proxy_for(&config.cluster_url, proxy));
        }
        // kube's own message would quote the proxy's password.
        if config
            .proxy_url
            .as_ref()
            .is_some_and(|proxy| !matches!(proxy.scheme_str(), Some("http" | "https")))
        {
            return Err("the proxy must be http:// or https://, or the server must be in NO_PROXY".into());
        }
        Ok(Client::try_from(config)?)
    }

    /// In a pod, the host name is the pod's name, so the API is asked for that pod's node. Elsewhere the host
    /// name is the node's name.
    async fn own_node(&self, client: &Client) -> Result<String, Failure> {
        let host_name = self.host_name.to_lowercase();
        if is_in_cluster() {
            let named = ListParams::default().fields(&format!("metadata.name={host_name}"));
            if let Some(own) =
                Api::<wire::Pod>::default_namespaced(client.clone()).list(&named).await?.items.pop()
            {
                return Ok(own.spec.node_name);
            }
        }
        Ok(host_name)
    }
}
