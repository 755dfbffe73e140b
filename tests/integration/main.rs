//! The real binary against real servers. One test program, so that it links once and its tests share servers.

mod change_stream;
mod fixtures;
