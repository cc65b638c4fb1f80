//! The log never holds up the profiles.
