//! SmolLM2's tokenizer and a sandbox to use it in. The benchmark shares this file.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use bulkhead_models::{Files, Manifest, fetch};
use bulkhead_sandbox::{Config, Encoder, FilterRequest, Limits, TemplateModel, Token, Tokenizer, Vocabulary};

pub struct Model {
    pub tokenizer: Tokenizer,
    pub template_model: Arc<TemplateModel>,
    pub special: Vec<Token>,
    pub end: Token,
}

pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    // The Hub's client blocks, which it may not do on a runtime's thread.
    let download = || fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, Files::Tokenizer, Arc::new(|_| {}));
    let manifest = Manifest::read(&std::thread::spawn(download).join().unwrap().unwrap()).unwrap();
    let tokenizer = manifest.load_tokenizer().unwrap();
    let words = tokenizer.vocabulary().clone();
    let spell = |&token| String::from_utf8_lossy(words.spell(token)).into_owned();
    let (special, end) = (words.special.clone(), manifest.end_tokens.clone());
    let vocabulary =
        Vocabulary::new(words.bytes.clone(), words.offsets.clone(), special.clone(), end.clone());
    Model {
        tokenizer: Tokenizer { vocabulary: Arc::new(vocabulary), encoder: Arc::new(ModelEncoder(tokenizer)) },
        template_model: Arc::new(TemplateModel {
            chat_template: manifest.chat_template.clone(),
            named_tokens: manifest.named_tokens.clone(),
            special_tokens: special.iter().map(spell).collect(),
        }),
        special,
        end: end[0],
    }
});

struct ModelEncoder(bulkhead_models::Tokenizer);

impl Encoder for ModelEncoder {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        self.0.encode_bytes(bytes)
    }
}

/// Snapshots are kept from run to run, since compiling them takes most of the time.
pub fn config() -> Config {
    let cache_dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-cache");
    Config { data_dir: None, cache_dir, limits: Limits::default() }
}

pub fn filter_request(params: &serde_json::Value) -> FilterRequest {
    FilterRequest { params_json: params.to_string(), prompt: Vec::new(), max_tokens: 100, seed: 0 }
}

/// A file of other people's data, which is not part of the repository.
pub fn read_shared(path: &str) -> String {
    let folder =
        std::env::var_os("BULKHEAD_SHARED").expect("set BULKHEAD_SHARED to the folder of shared data");
    let path = PathBuf::from(folder).join(path);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}
