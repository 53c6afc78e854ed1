//! Runs a format parser and the filter that it plans, over a small vocabulary whose tokens cross the
//! borders between a reply's parts.

use std::sync::{Arc, LazyLock};

use bulkhead_sandbox::*;
use serde_json::{Value, json};

use crate::common::cache_dir;

pub static SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::new(Config { cache_dir: cache_dir(), limits: Limits::default() }).unwrap());

/// Two models, whose markers are text and control tokens.
pub static MODELS: LazyLock<[ToyModel; 2]> = LazyLock::new(|| [ToyModel::new(""), ToyModel::new(MARKERS)]);

const MARKERS: &str = "<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS] \
    [CALL_ID] [THINK] [/THINK] <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> \
    <｜tool▁sep｜> <|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|> <|tool_call> \
    <tool_call|> <|channel> <channel|> <|\"|>";
const WORDS: &str = ">{¦>{\"¦>\n¦>\n\n¦><¦>x¦>\n\n{¦\n{¦\n\n¦{\"¦ {\"¦ {}¦{}}¦{}}\n¦\":¦\": \"¦\",¦\"}¦\"}}¦\"}}\n¦}}¦}}\n¦}}]¦\
    }\n¦}<¦},¦}}x¦]}}¦]{\"¦\n</¦</¦name¦arguments¦parameter¦function¦tool¦_call¦weather¦<|\"|>,¦|>}";
pub const END: Token = 256;

pub struct ToyModel {
    tokenizer: Tokenizer,
    pub controls: Vec<String>,
}

/// Takes the longest token each time.
struct Greedy(Arc<Vocabulary>);

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, Value)>,
}

impl Tokenize for Greedy {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        longest_tokens(&self.0, bytes, |token| !self.0.special_tokens().contains(&token))
    }
}

fn longest_tokens(vocabulary: &Vocabulary, mut text: &[u8], may_use: impl Fn(Token) -> bool) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some(&byte) = text.first() {
        let fits = |&token: &Token| may_use(token) && text.starts_with(vocabulary.token_bytes(token));
        let longer = (END + 1..vocabulary.size() as Token).filter(fits);
        let token = longer.max_by_key(|&token| vocabulary.token_bytes(token).len()).unwrap_or(byte.into());
        text = &text[vocabulary.token_bytes(token).len()..];
        tokens.push(token);
    }
    tokens
}

/// A request with these functions as its tools.
pub fn with_tools(functions: &Value) -> ParserRequest {
    let tool = |function| json!({"type": "function", "function": function});
    let tools: Value = functions.as_array().unwrap().iter().map(tool).collect();
    let tools_json = (tools != json!([])).then(|| tools.to_string());
    ParserRequest { params_json: "{}".into(), tools_json, parallel_calls: true, ..ParserRequest::default() }
}

pub async fn load(name: &str, init: Init) -> (Prepared, Image) {
    let prepared = SANDBOX.prepare(SANDBOX.builtin(name).unwrap(), init).await.unwrap();
    let image = prepared.map().unwrap();
    (prepared, image)
}

impl ToyModel {
    fn new(markers: &str) -> ToyModel {
        let controls: Vec<_> =
            ["</s>"].into_iter().chain(markers.split_whitespace()).map(String::from).collect();
        let (mut bytes, mut offsets): (Vec<u8>, Vec<u32>) = ((0..=255).collect(), (0..=256).collect());
        for word in controls.iter().map(String::as_str).chain(WORDS.split('¦')) {
            bytes.extend(word.bytes());
            offsets.push(bytes.len() as u32);
        }
        let special = (END..).take(controls.len()).collect();
        let vocabulary = Arc::new(Vocabulary::new(bytes, offsets, special, vec![END]));
        ToyModel {
            tokenizer: Tokenizer { encoder: Arc::new(Greedy(vocabulary.clone())), vocabulary },
            controls,
        }
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.tokenizer.vocabulary
    }

    /// Control tokens are recognised in `markup`.
    pub fn encode(&self, markup: &str) -> Vec<Token> {
        self.merge(&self.encode_bytewise(markup))
    }

    /// Like `encode`, but with a token for each byte of text.
    pub fn encode_bytewise(&self, markup: &str) -> Vec<Token> {
        longest_tokens(self.vocabulary(), markup.as_bytes(), |token| !self.is_text(token))
    }

    /// The model's own tokens for the same output.
    pub fn merge(&self, tokens: &[Token]) -> Vec<Token> {
        let merge = |run: &[Token]| match run {
            &[control] if !self.is_text(control) => vec![control],
            text => self.tokenizer.encoder.encode(self.decode(text).as_bytes()),
        };
        self.runs(tokens).flat_map(merge).collect()
    }

    /// Each control token, and the text between them.
    fn runs<'a>(&self, tokens: &'a [Token]) -> impl Iterator<Item = &'a [Token]> {
        tokens.chunk_by(|&a, &b| self.is_text(a) && self.is_text(b))
    }

    fn is_text(&self, token: Token) -> bool {
        !self.vocabulary().special_tokens().contains(&token)
    }

    pub fn decode(&self, tokens: &[Token]) -> String {
        let bytes: Vec<_> =
            tokens.iter().flat_map(|&token| self.vocabulary().token_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The output as events of up to `max_chars` characters.
    pub fn events(&self, tokens: &[Token], max_chars: usize) -> Vec<Event> {
        let events = |run: &[Token]| match self.decode(run) {
            name if !self.is_text(run[0]) => vec![Event::Control(name)],
            text => Vec::from_iter(text.chars())
                .chunks(max_chars)
                .map(|part| Event::Content(part.iter().collect()))
                .collect(),
        };
        self.runs(tokens).flat_map(events).collect()
    }

    async fn plan(&self, parser: &str, request: &ParserRequest) -> (Plan, Prepared, Image) {
        let model = ParserModel { special_tokens: self.controls.clone(), response_template_json: None };
        let (prepared, image) = load(parser, Init::Parser(Arc::new(model))).await;
        (prepared.plan(&image, request.clone()).await.unwrap().0, prepared, image)
    }

    /// Starts the filter that the parser plans.
    pub async fn filter(&self, parser: &str, request: &ParserRequest) -> Result<Filter, Error> {
        let FilterUse { name, params_json, .. } = self.plan(parser, request).await.0.filters.remove(0);
        let (prepared, image) = load(&name, Init::Filter(self.tokenizer.clone())).await;
        let request =
            FilterRequest { params_json, prompt: Vec::new(), max_tokens: 1 << 16, seed: 0, team: None };
        prepared.start_filter(&image, self.tokenizer.clone(), request).await
    }

    /// The output up to and including the first token that the filter rules out, if it rules one out.
    pub async fn refused(
        &self,
        parser: &str,
        request: &ParserRequest,
        tokens: &[Token],
    ) -> Result<Option<String>, Error> {
        let (mut filter, tokens) = (self.filter(parser, request).await?, [tokens, &[END]].concat());
        for (index, &token) in tokens.iter().enumerate() {
            if !filter.step(&tokens[index.saturating_sub(1)..index]).await?.allows(token) {
                return Ok(Some(self.decode(&tokens[..=index])));
            }
        }
        filter.finish(&[END], Ending::EndToken).await.map(|()| None)
    }

    /// Parses the output within the memory that the parser plans, fed in pieces of up to `max_chars` characters.
    pub async fn parse(
        &self,
        parser: &str,
        request: &ParserRequest,
        tokens: &[Token],
        max_chars: usize,
    ) -> Reply {
        let (plan, prepared, image) = self.plan(parser, request).await;
        let prepared = prepared.limited_to(plan.memory_bytes.unwrap());
        let (mut parser, mut events) =
            (prepared.start_parser(&image, request.clone()).await.unwrap(), Vec::new());
        for event in self.events(tokens, max_chars) {
            events.extend(parser.feed(vec![event], max_chars.min(tokens.len())).await.unwrap());
        }
        events.extend(parser.finish(Ending::EndToken).await.unwrap());

        let (mut reply, mut calls) = (Reply::default(), Vec::<(String, String)>::new());
        for event in events {
            match event {
                Event::Reasoning(text) => reply.reasoning += &text,
                Event::Content(text) => reply.content += &text,
                Event::Call(call) => calls.push((call.name, String::new())),
                Event::Arguments(text) => calls.last_mut().unwrap().1 += &text,
                Event::Control(_) => {}
            }
        }
        let json = |text: &str| serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        reply.calls = calls.into_iter().map(|(name, arguments)| (name, json(&arguments))).collect();
        reply
    }
}
