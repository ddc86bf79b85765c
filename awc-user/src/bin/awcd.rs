//! The AWC daemon.

fn main() -> std::process::ExitCode {
    awc_user::awcd_main()
}
