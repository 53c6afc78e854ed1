//! The two models that most tests serve: a tiny one for the quick tests, and a real one for `slow`.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Json, ModelCopy, SMALL, Server, hub_folder, tgi, tiny};

/// The id of `</s>`, the only control token of the tiny Llama.
pub const TINY_END_TOKEN: usize = 290;
/// More tokens than any machine generates or prefills during a test. They fit in [`tiny_chat`]'s context.
pub const ENDLESS: usize = 500_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Model {
    /// [`tiny_chat`].
    Tiny,
    /// [`SMALL`], which is downloaded.
    Small,
}

impl Model {
    pub fn source(self) -> &'static str {
        match self {
            Self::Tiny => tiny_chat(),
            Self::Small => SMALL,
        }
    }

    /// Starts a server with this as its default model, named `s`. Its time limits are so long that
    /// neither a held stream nor a plugin on a slow machine reaches them.
    pub fn serve(self, flags: &[&str]) -> Server {
        self.serve_with("[limits]\nplugin_start = '1m'\nplugin_step = '1m'", flags)
    }

    /// Like [`Self::serve`], but with this configuration file and otherwise the default limits.
    pub fn serve_with(self, toml: &str, flags: &[&str]) -> Server {
        Server::start(toml, &[&[format!("--model=s={}", self.source()).as_str()], flags].concat())
    }

    pub fn copy(self) -> ModelCopy {
        match self {
            Self::Tiny => ModelCopy::of(tiny_chat().as_ref()),
            Self::Small => ModelCopy::of(&hub_folder(SMALL)),
        }
    }

    /// A prompt of five tokens, and the token that `transformers` generates after it.
    pub fn known_answer(self) -> (&'static str, &'static str) {
        match self {
            Self::Tiny => ("The café", "?"),
            Self::Small => ("The capital of France is", " Paris"),
        }
    }

    /// A body for `/generate` that asks the model called `name` for the known answer.
    pub fn question(self, name: &str) -> Value {
        tgi(self.known_answer().0, 1).with(json!({ "model": name }))
    }

    #[track_caller]
    pub fn assert_answers(self, server: &Server, name: &str) {
        assert_eq!(server.generate(&self.question(name)), self.known_answer().1);
    }

    /// The keys and values of one token, in 16 bits each.
    pub fn kv_bytes_per_token(self) -> u64 {
        let (layers, kv_heads, head_dim) = match self {
            Self::Tiny => (2, 2, 8),
            Self::Small => (30, 3, 64),
        };
        layers * kv_heads * head_dim * 2 * 2
    }
}

/// The folder of the tiny Llama, changed so that it can stand in for a chat model. It has a chat
/// template and a context of a million tokens, and greedy decoding never picks its end token.
pub fn tiny_chat() -> &'static str {
    const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}\
        {% if add_generation_prompt %}assistant\n{% endif %}";
    static FOLDER: LazyLock<String> = LazyLock::new(|| {
        let read = |file: &str| fs::read(Path::new(&tiny("llama3")).join(file)).unwrap();
        let config: Value = serde_json::from_slice(&read("config.json")).unwrap();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny-chat");
        fs::create_dir_all(&folder).unwrap();
        for (file, bytes) in [
            ("config.json", config.with(json!({ "max_position_embeddings": 1 << 20 })).to_string().into()),
            ("model.safetensors", without_end_token(read("model.safetensors"))),
            ("tokenizer.json", read("tokenizer.json")),
            ("tokenizer_config.json", json!({ "chat_template": TEMPLATE }).to_string().into()),
        ] {
            // Another test process may be serving these files.
            if fs::read(folder.join(file)).ok().as_ref() != Some(&bytes) {
                fs::write(folder.join(file), bytes).unwrap();
            }
        }
        folder.to_str().unwrap().into()
    });
    &FOLDER
}

/// Zeroes the end token's embedding, which is also its row of the output layer. Its logit is then
/// always 0, while about half of the other tokens have a positive one.
fn without_end_token(mut safetensors: Vec<u8>) -> Vec<u8> {
    let data_start = 8 + u64::from_le_bytes(safetensors[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&safetensors[8..data_start]).unwrap();
    let embeddings = &header["model.embed_tokens.weight"];
    let row_bytes = embeddings["shape"][1].number() as usize * size_of::<u16>();
    let row_start = data_start + embeddings["data_offsets"][0].number() as usize + TINY_END_TOKEN * row_bytes;
    safetensors[row_start..][..row_bytes].fill(0);
    safetensors
}
