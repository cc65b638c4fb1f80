//! Names of hosts and users, in a binary that may be static.
//!
//! A static glibc would load the host's NSS modules, which belong to another glibc and can crash it.
//! So it keeps to the sources that are built in, and asks the host's own programs for other users.

use std::ffi::CString;
use std::io;
use std::process::Command;

use nix::unistd::{self, Gid, User};

const IS_STATIC: bool = cfg!(target_feature = "crt-static");

pub fn use_only_built_in_sources() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        for (database, sources) in
            [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files")]
        {
            // SAFETY: both are C strings that live for ever, and no other thread runs yet.
            unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
        }
    }
}

pub fn user_by_id(uid: u32) -> Option<User> {
    User::from_uid(uid.into()).ok().flatten().or_else(|| user_of_host(&uid.to_string()))
}

pub fn user_by_name(name: &str) -> Option<User> {
    User::from_name(name).ok().flatten().or_else(|| user_of_host(name))
}

/// `gid` and the other groups of the user.
pub fn groups(name: &str, gid: Gid) -> io::Result<Vec<Gid>> {
    let mut groups = unistd::getgrouplist(&CString::new(name)?, gid)?;
    let listed = ask_host("initgroups", name).unwrap_or_default();
    for group in listed.split_whitespace().skip(1).flat_map(str::parse).map(Gid::from_raw) {
        if !groups.contains(&group) {
            groups.push(group);
        }
    }
    Ok(groups)
}

fn user_of_host(key: &str) -> Option<User> {
    let entry = ask_host("passwd", key)?;
    let [name, _, uid, gid, _, home, shell] = entry.lines().next()?.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(User {
        name: name.into(),
        passwd: CString::default(),
        uid: uid.parse::<u32>().ok()?.into(),
        gid: gid.parse::<u32>().ok()?.into(),
        gecos: CString::default(),
        dir: home.into(),
        shell: shell.into(),
    })
}

fn ask_host(database: &str, key: &str) -> Option<String> {
    let ask = || Command::new("/usr/bin/getent").args(["--", database, key]).env_clear().output().ok();
    let answer = IS_STATIC.then(ask)?.filter(|answer| answer.status.success())?;
    String::from_utf8(answer.stdout).ok()
}
