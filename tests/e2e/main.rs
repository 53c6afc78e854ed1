//! The real binary, driven over HTTP and from the command line.
//!
//! `scripts/test --quick` skips every module named `slow`. A test belongs in one if it downloads a
//! model, needs nginx or the Wasm toolchain, or takes more than a few seconds unoptimized.
//!
//! No test may pass or fail by the machine's speed. To keep a request running, use `Server::hold`. To
//! stop the engine in the middle of a step or a load, pause the stand-in GPU.

/// Makes two tests of each function that takes a `Model`: a quick one and a slow one.
macro_rules! on_tiny_and_real_models {
    ($($test:ident,)*) => {$(
        mod $test {
            #[test]
            fn tiny_model() {
                super::$test(crate::support::Tiny);
            }

            mod slow {
                #[test]
                fn real_model() {
                    super::super::$test(crate::support::Small);
                }
            }
        }
    )*};
}

#[path = "../support/mod.rs"]
mod support;

mod access;
mod adapter_names;
mod adapters;
mod agent_apis;
mod authoring;
mod batching;
mod bench;
mod cancel;
mod chat;
mod checkpoint_files;
mod cli;
mod completions;
mod config;
mod constraints;
mod deployment;
mod doctor;
mod fair_shares;
mod families;
mod filters;
mod formats;
mod generation_config;
mod gpu;
mod layers;
mod limits;
mod messages;
mod neighbours;
mod non_finite;
mod observe;
mod ordinary_requests;
mod parsers;
mod plugin_versions;
mod reasoning;
mod redaction;
mod reference;
mod registry;
mod reload;
mod replicas;
mod residency;
mod response_template;
mod responses;
mod retrieval;
mod rogues;
mod routing;
mod samplers;
mod speculation;
mod stored_responses;
mod teams;
mod template_chains;
mod templates;
mod tgi;
mod tools;
mod weight_files;
mod wrong_values;
