//! Reading a checkpoint's files without trusting them.

use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::json;

/// The architecture's settings.
pub const CONFIG: &str = "config.json";
/// The end tokens and the defaults for sampling.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// A SentencePiece model, which is the tokenizer of a checkpoint that has no [`TOKENIZER`].
pub const SENTENCEPIECE: &str = "tokenizer.model";
/// T5's name for [`SENTENCEPIECE`].
pub const T5_SENTENCEPIECE: &str = "spiece.model";
/// The tokens of a byte-level BPE, in a checkpoint that has no [`TOKENIZER`].
pub const VOCAB: &str = "vocab.json";
/// The merges that go with [`VOCAB`].
pub const MERGES: &str = "merges.txt";
/// The tokens that were added to a SentencePiece model or to [`VOCAB`].
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// The tokens of a WordPiece tokenizer, one on each line, in a checkpoint that has no [`TOKENIZER`].
pub const WORD_PIECES: &str = "vocab.txt";
/// The files that may hold a folder's tokens. The first one that exists is used.
pub const VOCABULARY_FILES: [&str; 5] = [TOKENIZER, SENTENCEPIECE, T5_SENTENCEPIECE, VOCAB, WORD_PIECES];
/// The names of control tokens, and often the chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Where older checkpoints name their control tokens.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// Where newer checkpoints keep their chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where multimodal checkpoints keep their processor's chat template.
pub const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
/// Where newer checkpoints keep the chat template for requests that have tools.
pub const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// The steps by which sentence-transformers turns a text into a vector.
pub const MODULES: &str = "modules.json";
/// The settings of the first of those steps, such as the longest input.
pub const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
/// The settings of sentence-transformers that belong to no one step, such as its prompts.
pub const SENTENCE_TRANSFORMERS_CONFIG: &str = "config_sentence_transformers.json";
/// The weights, if they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// The list of shards, if the weights are in several files.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The weights as `torch.save` writes them, if they are in one file.
pub const TORCH_WEIGHTS: &str = "pytorch_model.bin";
/// The list of shards that `torch.save` wrote.
pub const TORCH_WEIGHTS_INDEX: &str = "pytorch_model.bin.index.json";
/// How the name of a list of shards ends.
pub const INDEX_SUFFIX: &str = ".index.json";
/// The files that hold or list a folder's weights. The first one that exists is used.
pub const WEIGHT_FILES: [&str; 4] = [WEIGHTS, WEIGHTS_INDEX, TORCH_WEIGHTS, TORCH_WEIGHTS_INDEX];
/// The settings of an adapter that PEFT saved.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The files that may hold an adapter's weights. The first one that exists is used.
pub const ADAPTER_WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The largest settings file that is read.
pub const SETTINGS_LIMIT_BYTES: u64 = 4 << 20;

/// Reads a settings file. `Infinity`, `-Infinity` and `NaN` are accepted, and reach `T` as strings.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let object = json::parse_object(&read(path, SETTINGS_LIMIT_BYTES)?);
    let object = object.map_err(|cause| Error::in_file(path, cause))?;
    serde_path_to_error::deserialize(object).map_err(|cause| Error::in_file(path, cause))
}

/// Reads a settings file, or returns the default if there is no such file.
pub fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T, Error> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

/// Reads a whole file, unless it is larger than the limit.
pub fn read(path: &Path, limit_bytes: u64) -> Result<Vec<u8>, Error> {
    let (file, size_bytes) = open_within(path, limit_bytes)?;
    let mut bytes = Vec::with_capacity(size_bytes as usize);
    file.take(size_bytes).read_to_end(&mut bytes).map_err(|cause| Error::in_file(path, cause))?;
    Ok(bytes)
}

/// Opens a file and returns its size. Only regular files are opened, because opening a pipe would block.
pub fn open_within(path: &Path, limit_bytes: u64) -> Result<(File, u64), Error> {
    let size_bytes = regular_file(path)?.len();
    if size_bytes > limit_bytes {
        return Err(Error::in_file(
            path,
            format!("it has {size_bytes} bytes, and the limit is {limit_bytes}"),
        ));
    }
    Ok((File::open(path).map_err(|cause| Error::in_file(path, cause))?, size_bytes))
}

fn regular_file(path: &Path) -> Result<Metadata, Error> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => Ok(metadata),
        Ok(_) => Err(Error::in_file(path, "it is not a regular file")),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::in_file(path, "the file is missing")),
        Err(cause) => Err(Error::in_file(path, cause)),
    }
}

/// A file's identity at one moment, which shows later whether the file has been replaced or written to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStamp {
    /// The file.
    pub path: PathBuf,
    size_bytes: u64,
    inode: u64,
    /// Seconds and nanoseconds. Unlike mtime, ctime cannot be set back.
    ctime: (i64, i64),
}

impl FileStamp {
    /// Takes the stamp of a regular file.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let metadata = regular_file(path)?;
        let ctime = (metadata.ctime(), metadata.ctime_nsec());
        Ok(Self { path: path.to_owned(), size_bytes: metadata.len(), inode: metadata.ino(), ctime })
    }

    /// Whether the file is still as it was when the stamp was taken.
    pub fn is_current(&self) -> bool {
        Self::of(&self.path).is_ok_and(|now| now == *self)
    }
}
