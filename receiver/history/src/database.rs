//! The database's name, schema and version.

use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use crate::{Error, Result};

pub const FILE: &str = "history.db";
pub const VERSION: i32 = 1;
const APPLICATION: i32 = i32::from_be_bytes(*b"stap");

/// Times are in nanoseconds since 1970. `level` counts the merges that a chunk has been through.
const SCHEMA: &str = "
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY,
        start INTEGER NOT NULL,
        end INTEGER NOT NULL,
        level INTEGER NOT NULL,
        samples INTEGER NOT NULL,
        bytes BLOB NOT NULL
    ) STRICT;
    CREATE INDEX chunks_by_time ON chunks (start, end, level, samples);";

pub fn connect(directory: &Path, access: OpenFlags) -> Result<Connection> {
    let flags = access | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_NOFOLLOW;
    let connection = Connection::open_with_flags(directory.canonicalize()?.join(FILE), flags)?;
    // The log then stays, without which a history on a read-only disk could not be opened.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // The file may be anyone's, and these would run its code.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    connection.pragma_update(None, "cache_size", 32)?;
    Ok(connection)
}

pub fn pragma(connection: &Connection, name: &str) -> Result<i64> {
    Ok(connection.pragma_query_value(None, name, |row| row.get(0))?)
}

pub fn check(connection: &Connection) -> Result {
    let [application, version, changes] =
        ["application_id", "user_version", "schema_version"].map(|name| pragma(connection, name));
    match (application? as i32, version? as i32, changes?) {
        (APPLICATION, VERSION, _) => Ok(()),
        (APPLICATION, other, _) => Err(Error::Version(other)),
        (0, 0, 0) => Err(Error::Missing),
        _ => Err(Error::Foreign),
    }
}

pub fn create(connection: &Connection) -> Result {
    Ok(connection.execute_batch(&format!(
        "PRAGMA auto_vacuum = INCREMENTAL;
        BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}; COMMIT;"
    ))?)
}

/// SQLite's integers have a sign.
pub fn signed(number: u64) -> i64 {
    number.min(i64::MAX as u64) as i64
}
