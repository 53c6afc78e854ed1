//! A published checkpoint that gives no end token's id in any file.

use bulkhead_hub::{Files, Hub};
use bulkhead_tokenizer::Manifest;

#[test]
fn phi_1_5_ends_at_the_token_that_its_tokenizer_config_names() {
    let folder = Hub::from_env().fetch("microsoft/phi-1_5", None, Files::Tokenizer, &|_| {}).unwrap();
    assert_eq!(Manifest::read(&folder).unwrap().end_tokens, [50256]);
}
