/// It serves librdkafka too, which makes several allocations for each record and frees them on another thread.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Replies and records are allocated on one thread and freed on another. With one arena any thread can reuse them, which
/// saves a quarter of the memory in a backlog. And a reply of 16 MB is reused like any other, where by default it would be
/// returned to the system and faulted in again, which costs large transactions a quarter of their speed.
// SAFETY: jemalloc declares this symbol as a weak pointer to a C string, for a program to define. It only reads it, once.
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 31] = b"narenas:1,oversize_threshold:0\0";

fn main() -> std::process::ExitCode {
    optail::main()
}
