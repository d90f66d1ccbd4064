fn main() -> std::process::ExitCode {
    limiter::cli::main()
}
