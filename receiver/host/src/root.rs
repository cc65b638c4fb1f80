//! The root folders of processes, through which their files are opened by path.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use crate::{Folder, Host, OpenFile, Result, Status};

/// Its mount, device and inode. The mount tells apart the views that two mount namespaces have of one folder.
type Identity = (u64, u64, u64);

/// Paths that are opened through it cannot lead out of it. It keeps its mount busy.
#[derive(Clone)]
pub struct Root(Arc<OpenRoot>);

/// Gives a root for as long as something else keeps that open.
#[derive(Clone, Default)]
pub struct WeakRoot(Weak<OpenRoot>);

impl WeakRoot {
    pub fn upgrade(&self) -> Option<Root> {
        self.0.upgrade().map(Root)
    }
}

struct OpenRoot {
    folder: Box<dyn Folder>,
    /// The address of its machine.
    machine: usize,
    identity: Identity,
    serial: u64,
    is_privileged: OnceLock<bool>,
}

/// So that each root takes one descriptor.
fn open_roots() -> MutexGuard<'static, BTreeMap<(usize, Identity), Weak<OpenRoot>>> {
    static ROOTS: Mutex<BTreeMap<(usize, Identity), Weak<OpenRoot>>> = Mutex::new(BTreeMap::new());
    ROOTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn identity_of(status: &Status) -> Identity {
    (status.mount, status.stamp.device, status.stamp.inode)
}

impl Root {
    /// `link` is a folder, or a link to one such as `/proc/PID/root`.
    pub fn open(host: Host, link: &str) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let (folder, machine) = (host.open_folder(link)?, std::ptr::from_ref(host).addr());
        let identity = identity_of(&folder.status());
        let mut roots = open_roots();
        if let Some(known) = roots.get(&(machine, identity)).and_then(Weak::upgrade) {
            // Closing the second handle may take long, so not under the lock.
            drop(roots);
            return Ok(Self(known));
        }
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        let root = Arc::new(OpenRoot { folder, machine, identity, serial, is_privileged: OnceLock::new() });
        roots.insert((machine, identity), Arc::downgrade(&root));
        Ok(Self(root))
    }

    /// The task's present root, or `known` if that is still it. `None` if the task is gone.
    pub fn of_task(host: Host, task: u32, known: Option<&Self>) -> Option<Self> {
        let link = format!("/proc/{task}/root");
        let identity = identity_of(&host.status(&link).ok()?);
        if let Some(known) = known.filter(|known| known.0.identity == identity) {
            return Some(known.clone());
        }
        // Most processes have a root that is open already.
        let open = open_roots().get(&(std::ptr::from_ref(host).addr(), identity)).and_then(Weak::upgrade);
        let root = open.map(Self).or_else(|| Self::open(host, &link).ok())?;
        root.0.is_privileged.get_or_init(|| {
            let namespace =
                |task: &str| Some(host.status(&format!("/proc/{task}/ns/user")).ok()?.stamp.inode);
            namespace(&task.to_string()).is_some_and(|own| Some(own) == namespace("self"))
        });
        Some(root)
    }

    pub fn downgrade(&self) -> WeakRoot {
        WeakRoot(Arc::downgrade(&self.0))
    }

    /// Another root may have the same, once this one is closed.
    pub fn identity(&self) -> (u64, u64, u64) {
        self.0.identity
    }

    /// No other root ever has the same. Never 0.
    pub fn serial(&self) -> u64 {
        self.0.serial
    }

    /// Whether the file is on the root's own mount, which cannot go while a process has this root.
    pub fn shares_mount_with(&self, file: &OpenFile) -> bool {
        file.status().mount == self.0.identity.0
    }

    /// Whether it is the root of a task in the agent's user namespace, and so was mounted by an administrator.
    pub(crate) fn is_privileged(&self) -> bool {
        self.0.is_privileged.get() == Some(&true)
    }

    /// A path may lead through a mount that hangs. Paths with the same `group` are then not tried in this root.
    pub fn open_file(&self, path: &Path, group: u64) -> Result<OpenFile> {
        let lane = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.0.serial, group)) | 1 << 63;
        OpenFile::new(self.0.folder.open_file(path, lane)?)
    }
}

impl Drop for OpenRoot {
    fn drop(&mut self) {
        let (mut roots, key) = (open_roots(), (self.machine, self.identity));
        if roots.get(&key).is_some_and(|root| root.strong_count() == 0) {
            roots.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::fs::{FileType, Mode};

    use super::*;

    #[test]
    fn only_regular_files_inside_the_root_open() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        fs::create_dir(&inner).unwrap();
        fs::write(outer.path().join("secret"), "outside").unwrap();
        fs::write(inner.join("plain"), "inside").unwrap();
        std::os::unix::fs::symlink(outer.path().join("secret"), inner.join("link")).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, inner.join("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();

        let root = Root::open(crate::live(), inner.to_str().unwrap()).unwrap();
        assert_eq!(root.open_file(Path::new("/../plain"), 0).unwrap().stamp().size, 6);
        for path in ["/link", "/../secret", "/fifo", "/"] {
            assert!(root.open_file(Path::new(path), 0).is_err(), "{path}");
        }
    }

    #[test]
    fn a_root_keeps_its_serial_only_while_it_is_open() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Root::open(crate::live(), folder.path().to_str().unwrap()).unwrap();
        let (root, serial) = (open(), open().serial());
        assert_eq!(root.serial(), serial);
        drop(root);
        assert_ne!(open().serial(), serial);
    }
}
