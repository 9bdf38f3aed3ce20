//! Generates the few bindings that `ibverbs-sys` lacks, over the types that it has.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "verbs")]
    generate_rdma_cm();
    #[cfg(feature = "verbs")]
    generate_extension();
}

/// The table of a provider's optional functions, which only inline functions reach in C.
#[cfg(feature = "verbs")]
fn generate_extension() {
    let output = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("extension.rs");
    bindgen::Builder::default()
        .header_contents("extension.h", "#include <infiniband/verbs.h>")
        .allowlist_type("verbs_context")
        .blocklist_type("ibv_(context|pd|td|td_init_attr|parent_domain_init_attr)")
        .opaque_type("ibv_.*")
        .layout_tests(false)
        .derive_debug(false)
        .generate()
        .expect("libibverbs-dev is needed; or build with --no-default-features")
        .write_to_file(output)
        .expect("the build directory is writable");
}

#[cfg(feature = "verbs")]
fn generate_rdma_cm() {
    let functions = "rdma_(create_event_channel|destroy_event_channel|create_id|destroy_id|\
        bind_addr|listen|resolve_addr|resolve_route|create_qp|connect|accept|reject|disconnect|\
        notify|get_cm_event|ack_cm_event|event_str|migrate_id|set_option|get_devices|free_devices)";
    let output = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("rdma_cm.rs");
    bindgen::Builder::default()
        .header_contents("rdma_cm.h", "#include <rdma/rdma_cma.h>")
        .allowlist_function(functions)
        .allowlist_type("rdma_.*|ibv_sa_path_rec")
        .allowlist_var("RDMA_OPTION_ID.*")
        .allowlist_recursively(false)
        .constified_enum_module("ibv_qp_type")
        .default_non_copy_union_style(bindgen::NonCopyUnionStyle::ManuallyDrop)
        .prepend_enum_name(false)
        .layout_tests(false)
        .derive_debug(false)
        .generate()
        .expect("librdmacm-dev is needed; or build with --no-default-features")
        .write_to_file(output)
        .expect("the build directory is writable");
    println!("cargo::rustc-link-lib=rdmacm");
}
