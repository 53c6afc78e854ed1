//! Formats that Bulkhead does not read, recognised by their file names, each with a remedy.

use std::path::Path;

use crate::error::Error;
use crate::files::{TOKENIZER, WEIGHTS};

pub(super) const EXL2_REMEDY: &str =
    "use the checkpoint that it was made from with `quantize` set to q8, or a GPTQ or GGUF version of it";

const CTRANSLATE2: &str = "this is a CTranslate2 model, which cannot be converted back; use the checkpoint that it \
     was made from, with `quantize` set to q8 for 8-bit weights";

const PICKLE: &str = "the weights are pickled, and loading a pickle can run code; write them as safetensors with \
     python -c \"import transformers as t; t.AutoModelForCausalLM.from_pretrained('SOURCE').save_pretrained('COPY'); \
     t.AutoTokenizer.from_pretrained('SOURCE').save_pretrained('COPY')\" (AutoModelForSeq2SeqLM for T5)";

const SENTENCEPIECE: &str = "there is only a SentencePiece model; in a folder of your own with the model's files, \
     run `pip install transformers sentencepiece protobuf` and python -c \"import transformers as t; \
     t.AutoTokenizer.from_pretrained('.').save_pretrained('.')\"";

/// Explains why the file `missing` is absent, if the other files show that the model is in another format.
/// `has` says whether the folder or repository has a file.
pub fn explain(missing: &str, has: impl Fn(&str) -> bool) -> Option<String> {
    let has_any = |files: &[&str]| files.iter().any(|file| has(file));
    if ![WEIGHTS, TOKENIZER].contains(&missing) {
        None
    } else if has("model.bin") {
        Some(CTRANSLATE2.to_owned())
    } else if has_any(&["output.safetensors", "measurement.json"]) {
        Some(exl2())
    } else if missing == WEIGHTS {
        has_any(&["pytorch_model.bin", "pytorch_model.bin.index.json"]).then(|| PICKLE.to_owned())
    } else {
        has_any(&["tokenizer.model", "spiece.model"]).then(|| SENTENCEPIECE.to_owned())
    }
}

pub(super) fn exl2() -> String {
    format!("this is an EXL2 model, which is not supported; {EXL2_REMEDY}")
}

/// The error for a local folder that lacks `file`.
pub fn lacks(folder: &Path, file: &str) -> Error {
    let cause = explain(file, |other| folder.join(other).exists());
    let cause =
        cause.map_or("the file is missing".to_owned(), |cause| format!("the file is missing: {cause}"));
    Error::in_file(&folder.join(file), cause)
}
