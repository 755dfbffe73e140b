/// It serves librdkafka too, which makes several allocations for each record and frees them on another thread.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    optail::main()
}
