//! Threads, locks, timers and promises, in forms that still work in a forked child.

pub(crate) mod cores;
pub(crate) mod environment;
pub(crate) mod fork;
pub(crate) mod ids;
pub(crate) mod locks;
pub(crate) mod promise;
pub(crate) mod threads;
pub(crate) mod timers;
