//! Forked workers share their code, and so its names.
