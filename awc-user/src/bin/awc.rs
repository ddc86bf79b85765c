//! The command-line client of `awcd`.

fn main() -> std::process::ExitCode {
    awc_user::awc_main()
}
