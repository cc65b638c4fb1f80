//! Script frames are in their true order, or the stack is marked.
