//! The static agent that is injected into worker pods.

fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    use_built_in_name_services();
    roundel_agent::agent(std::env::args_os().collect()).into()
}

/// A static glibc would load the modules that the image's `nsswitch.conf` names, which are built
/// for another glibc. The services `files` and `dns` need no module.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "a glibc call that no crate wraps")]
fn use_built_in_name_services() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both are C strings, and no other thread exists yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
