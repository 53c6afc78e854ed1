//! The tokens of a GGUF vocabulary that have a role, above all those that end generation.
//!
//! A file gives the ids of only some of its end tokens. llama.cpp recognises the others by their text, and the
//! files rely on that, so the rules here are those of its `llama-vocab.cpp`.

use std::collections::HashMap;

use crate::gguf::vocabulary::GgufVocabulary;
use crate::segment::Token;

/// Each role's name in GGUF, and in chat templates.
const TEMPLATE_ROLES: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];

/// The roles that end generation. Where the file gives no id for a role, a token with one of these texts has it.
const END_ROLES: [(&str, &[&str]); 6] = [
    ("eos", &[]),
    ("eot", &[]),
    ("eom", &[]),
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// A token with one of these texts ends generation, whatever its type.
#[rustfmt::skip]
const END_TEXTS: &[&str] = &[
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|calls|>", "<|call|>",
    "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|eot|>", "<|flush|>",
    "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]",
    "[e~[", "_<EOT>",
];

/// The first token does not end generation in a vocabulary that has all the tokens of the list.
const EXCEPTIONS: [(&str, &[&str]); 7] = [
    // In gpt-oss and Solar Open, `<|end|>` closes one message of a reply that has several.
    ("<|end|>", &["<|call|>", "<|return|>"]),
    ("<|end|>", &["<|call|>", "<|flush|>"]),
    ("<|end|>", &["<|calls|>", "<|return|>"]),
    ("<|end|>", &["<|calls|>", "<|flush|>"]),
    // In Gemma 4, PLaMo and Beam, `</s>` is the HTML tag.
    ("</s>", &["<|tool_response>"]),
    ("</s>", &["<|plamo:eos|>"]),
    ("</s>", &["<rfl:parameter name=\""]),
];

pub(crate) struct SpecialTokens {
    /// Sorted.
    pub end_tokens: Vec<Token>,
    /// The end tokens that were recognised by their text. They are control tokens whatever type the file gives
    /// them, because a grammar could otherwise take one for text and be cut short.
    pub(super) control_tokens: Vec<Token>,
    /// Pairs such as `bos_token` and `<s>`.
    pub named_tokens: Vec<(String, String)>,
}

impl SpecialTokens {
    /// Reads the tokens one at a time, and keeps only those that the rules mention.
    pub(crate) fn read(vocabulary: &GgufVocabulary<'_>) -> Result<Self, String> {
        let role_texts = END_ROLES.iter().flat_map(|role| role.1);
        let exception_texts = EXCEPTIONS.iter().flat_map(|exception| exception.1);
        let mut ids: HashMap<&str, Option<Token>> =
            END_TEXTS.iter().chain(role_texts).chain(exception_texts).map(|&text| (text, None)).collect();
        let template_ids = TEMPLATE_ROLES.map(|(role, name)| (vocabulary.token_id(role), name));
        let mut named_tokens = Vec::new();
        for (id, text) in (0..).zip(vocabulary.texts()?) {
            let text = text?;
            if let Some(found) = ids.get_mut(text.as_str()) {
                *found = Some(id);
            }
            let names = template_ids.iter().filter(|role| role.0 == Some(id));
            named_tokens.extend(names.map(|role| (role.1.to_owned(), text.clone())));
        }

        let mut control_tokens: Vec<_> = END_TEXTS.iter().filter_map(|text| ids[text]).collect();
        let mut end_tokens = Vec::new();
        for (role, texts) in END_ROLES {
            match vocabulary.token_id(role) {
                Some(id) => end_tokens.push(id),
                None => control_tokens.extend(texts.iter().find_map(|text| ids[text])),
            }
        }
        end_tokens.extend(&control_tokens);
        for (text, others) in EXCEPTIONS {
            if others.iter().all(|other| ids[other].is_some()) {
                end_tokens.retain(|&id| Some(id) != ids[text]);
                control_tokens.retain(|&id| Some(id) != ids[text]);
            }
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self { end_tokens, control_tokens, named_tokens })
    }
}
