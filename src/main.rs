//! The `warmfs` binary.

fn main() -> std::process::ExitCode {
    warmfs::run()
}
