//! A probe traps only its targets, corrupts no program and holds no file system.
