//! SmolLM2's tokenizer, as plugins see it. The benchmark shares this file.

use std::sync::{Arc, LazyLock};

use bulkhead_sandbox::{FilterRequest, TemplateModel, Token, Tokenize, Tokenizer, Vocabulary};
use bulkhead_tokenizer::Manifest;

pub struct Model {
    pub tokenizer: Tokenizer,
    pub template_model: Arc<TemplateModel>,
    pub special: Vec<Token>,
    pub end: Token,
}

pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    // The Hub's client blocks, which it may not do on a runtime's thread.
    let download = || {
        bulkhead_hub::Hub::from_env().fetch(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            None,
            bulkhead_hub::Files::Tokenizer,
            &|_| {},
        )
    };
    let manifest = Manifest::read(&std::thread::spawn(download).join().unwrap().unwrap()).unwrap();
    let tokenizer = manifest.load_tokenizer().unwrap();
    let words = tokenizer.vocabulary().clone();
    let text = |&token| String::from_utf8_lossy(words.token_bytes(token)).into_owned();
    let (special, end) = (words.special.clone(), manifest.end_tokens.clone());
    let vocabulary =
        Vocabulary::new(words.bytes.clone(), words.offsets.clone(), special.clone(), end.clone());
    Model {
        tokenizer: Tokenizer { vocabulary: Arc::new(vocabulary), encoder: Arc::new(ModelEncoder(tokenizer)) },
        template_model: Arc::new(TemplateModel {
            chat_template: manifest.chat_templates.default.clone(),
            named_tokens: manifest.named_tokens.clone(),
            special_tokens: special.iter().map(text).collect(),
        }),
        special,
        end: end[0],
    }
});

struct ModelEncoder(bulkhead_tokenizer::Tokenizer);

impl Tokenize for ModelEncoder {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        self.0.encode_bytes(bytes)
    }
}

pub fn filter_request(params: &serde_json::Value) -> FilterRequest {
    FilterRequest {
        params_json: params.to_string(),
        prompt: Vec::new(),
        max_tokens: 100,
        seed: 0,
        team: None,
    }
}
