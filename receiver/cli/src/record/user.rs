//! The user on whose behalf `record` runs.

use std::io;

use nix::unistd::{self, Gid, Uid};
use tokio::process::Command;

use crate::config::variable;
use crate::name_service;
use crate::usage;

pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    /// `None` for a numeric id that has no account.
    account: Option<unistd::User>,
}

impl User {
    /// The named user, else the one who called sudo. `None` to stay as we are.
    pub fn choose(name: Option<&str>) -> anyhow::Result<Option<Self>> {
        let number = |name| variable(name)?.parse::<u32>().ok();
        let by_id = |uid: u32, gid: Option<u32>| {
            let account = name_service::user_by_id(uid);
            let gid =
                gid.map(Gid::from).or(account.as_ref().map(|account| account.gid)).unwrap_or(uid.into());
            Self { uid: uid.into(), gid, account }
        };
        let user = match name {
            None => number("SUDO_UID")
                .filter(|_| Uid::effective().is_root())
                .map(|uid| by_id(uid, number("SUDO_GID"))),
            Some(name) => Some(match name_service::user_by_name(name) {
                Some(account) => Self { uid: account.uid, gid: account.gid, account: Some(account) },
                None => by_id(
                    name.parse().map_err(|_| usage(format!("--user: there is no user `{name}`")))?,
                    None,
                ),
            }),
        };
        Ok(user.filter(|user| user.uid != Uid::effective()))
    }

    /// Makes the command run as this user, with that user's groups and home.
    pub fn impersonate(&self, command: &mut Command) -> io::Result<()> {
        let (uid, gid) = (self.uid, self.gid);
        let mut groups = vec![gid];
        if let Some(account) = &self.account {
            groups = name_service::groups(&account.name, gid)?;
            command.env("HOME", &account.dir).env("USER", &account.name).env("LOGNAME", &account.name);
        }
        let become_user = move || {
            Ok(unistd::setgroups(&groups)
                .and_then(|()| unistd::setgid(gid))
                .and_then(|()| unistd::setuid(uid))?)
        };
        // SAFETY: between fork and exec this only makes system calls, and allocates nothing.
        unsafe { command.pre_exec(become_user) };
        Ok(())
    }
}
