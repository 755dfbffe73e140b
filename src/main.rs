fn main() -> std::process::ExitCode {
    optail::main()
}
