//! What one process says of its runtime names no other's frames.
