//! Gives the shared library its name, and keeps it loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The number rises with any change that breaks a program which is already built.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libtercet.so.0");
    // The threads for RDMA outlive every client, so `dlclose` must not unmap their code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
