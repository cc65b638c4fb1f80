//! Finds the API server, and this node's name.

use std::time::Duration;

use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};

use super::{Failure, KubernetesOptions, WATCH_SECONDS, wire};

pub(super) fn is_in_cluster() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn has_kubeconfig_variable() -> bool {
    std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
}

impl KubernetesOptions {
    /// `~/.kube/config` does not count: root's may be for any cluster.
    pub(super) fn has_credentials(&self) -> bool {
        self.kubeconfig.is_some() || has_kubeconfig_variable() || is_in_cluster()
    }

    pub(super) async fn connect(&self) -> Result<(Client, String), Failure> {
        let file = match &self.kubeconfig {
            Some(path) => Some(Kubeconfig::read_from(path)?),
            None if has_kubeconfig_variable() => Kubeconfig::from_env()?,
            None => None,
        };
        let mut config = match file {
            Some(file) => Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?,
            None => Config::incluster()?,
        };
        // A healthy server ends each watch before this.
        config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 15));
        let client = Client::try_from(config)?;
        let node = match &self.node_name {
            Some(name) => name.clone(),
            None => self.own_node(&client).await?,
        };
        Ok((client, node))
    }

    /// In a pod the host name is the pod's, and the pod knows its node. Elsewhere it is the node's.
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
