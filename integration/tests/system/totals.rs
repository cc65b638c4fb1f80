//! A profile's total is the CPU time, also when samples are lost.
