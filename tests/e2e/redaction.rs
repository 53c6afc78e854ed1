//! What the `redact` example removes appears nowhere in a reply, on any route.

mod slow {
    use crate::support::*;

    const TEXT: &str = "Pay 4111 1111-1111 1111 now, é.";
    const REDACTED: &str = "Pay #### ####-#### #### now, é.";
    /// The tiny Llama's token for `~`.
    const TILDE: &str = "93";

    /// Each route's path, a request for `TEXT` with all that the route can tell of it, and where its text is.
    fn requests(stop: &[&str]) -> Vec<(&'static str, Value, &'static str)> {
        let forced = json!({ "filters": [{ "name": "grammar", "params": { "choice": [TEXT] } }] });
        let details = json!({ "parameters": { "details": true, "top_n_tokens": 5, "stop": stop } });
        let generate = tgi("Hi", 64).with(details).with(forced);
        // Forced tokens reach the parser in runs. Here each token has a rival, so they come one at a time.
        let regex: String = TEXT.chars().map(|char| format!("~?[{char}]")).collect();
        let filters = json!([{ "name": "grammar", "params": { "regex": regex } }]);
        let openai =
            json!({ "max_tokens": 64, "stop": stop, "filters": filters, "logit_bias": { TILDE: -100 } });
        let completion = json!({ "prompt": "Hi", "logprobs": 5 }).with(openai.clone());
        let messages = json!([{ "role": "user", "content": "Hi" }]);
        let chat = json!({ "messages": messages, "logprobs": true, "top_logprobs": 5 }).with(openai);
        let streamed = |request: &Value| request.clone().with(json!({ "stream": true }));
        let with_prompt = json!({ "parameters": { "decoder_input_details": true } });
        vec![
            ("/generate", generate.clone().with(with_prompt), "/generated_text"),
            ("/", generate.clone(), "/0/generated_text"),
            ("/", streamed(&generate), "/generated_text"),
            ("/generate_stream", streamed(&generate), "/token/text"),
            ("/v1/completions", streamed(&completion), "/choices/0/text"),
            ("/v1/completions", completion.clone().with(json!({ "echo": true })), "/choices/0/text"),
            ("/v1/completions", completion.with(json!({ "n": 2 })), "/choices/1/text"),
            ("/v1/chat/completions", streamed(&chat), "/choices/0/delta/content"),
            ("/v1/chat/completions", chat, "/choices/0/message/content"),
        ]
    }

    struct Auditor {
        server: Server,
        /// The tokens that spell the card.
        card_tokens: Vec<Value>,
    }

    impl Auditor {
        fn new() -> Self {
            let server = Tiny.serve(&[]);
            server.upload("redact", build_plugin("redact"));
            let guarded = json!({ "source": Tiny.source(), "parser": { "name": "redact" } });
            server.put("/models/guarded", &guarded).ok();
            let reply = server.post("/generate", &requests(&[])[0].1).ok();
            let tokens =
                reply["details"]["tokens"].list().iter().filter(|token| has_digit(token["text"].text()));
            Self { card_tokens: tokens.map(|token| token["id"].clone()).collect(), server }
        }

        /// The reply's text, and each kind of place in it that gives away a digit or an alternative.
        fn audit(&self, path: &str, request: &Value, text_at: &str) -> (String, Vec<&'static str>) {
            let parts: Vec<Value> = match request["stream"] == true {
                true => self.server.stream(path, request).collect(),
                false => vec![self.server.post(path, request).ok()],
            };
            let text: String = parts.iter().filter_map(|part| part.pointer(text_at)?.as_str()).collect();
            let mut leaks = Vec::new();
            parts.iter().for_each(|part| self.find_leaks("", part, &mut leaks));
            (text.trim_start_matches("Hi").into(), leaks)
        }

        fn find_leaks(&self, key: &str, value: &Value, leaks: &mut Vec<&'static str>) {
            let is_ranking = key.starts_with("top_");
            match value {
                // These are the server's own words.
                Value::String(_) if ["id", "digest", "system_fingerprint"].contains(&key) => {}
                Value::String(text) if has_digit(text) => leaks.push("text"),
                Value::Number(_) if key == "id" && self.card_tokens.contains(value) => leaks.push("id"),
                Value::Number(_) if key == "bytes" && (value.number() as u8).is_ascii_digit() => {
                    leaks.push("bytes")
                }
                Value::Array(items) => items.iter().for_each(|item| self.find_leaks(key, item, leaks)),
                Value::Object(fields) => {
                    // A completion maps texts to log-probabilities, and lists the chosen token there too.
                    leaks.extend((is_ranking && fields.len() > 1).then_some("alternative"));
                    leaks.extend(fields.keys().any(|name| has_digit(name)).then_some("text"));
                    fields.iter().for_each(|(key, value)| self.find_leaks(key, value, leaks));
                }
                _ => {}
            }
        }
    }

    /// A completion spells part of a character as `bytes:\xc3`.
    fn has_digit(text: &str) -> bool {
        !text.starts_with("bytes:") && text.contains(|char: char| char.is_ascii_digit())
    }

    #[test]
    fn the_audit_finds_the_card_where_nothing_removes_it() {
        let auditor = Auditor::new();
        for (path, request, text_at) in requests(&[]) {
            let (text, leaks) = auditor.audit(path, &request, text_at);
            assert_eq!(text, TEXT, "{path} {request}");
            let of_route = match path {
                "/v1/chat/completions" => "bytes",
                "/v1/completions" => "text",
                _ => "id",
            };
            assert!(
                ["text", "alternative", of_route].iter().all(|leak| leaks.contains(leak)),
                "{path}: {leaks:?}"
            );
        }
    }

    #[test]
    fn no_digit_of_a_card_is_in_any_reply() {
        let auditor = Auditor::new();
        // Stop strings that hold the card or its neighbours back and then do not match, and those that cut it.
        let near_misses: [&[&str]; 5] =
            [&[], &["4111 1111-1111 1111 never"], &["y 42"], &["1 1111x", "-12"], &[" now!"]];
        let cuts: [&[&str]; 4] = [&["-"], &["11 1"], &["1111 n"], &["y 4"]];
        for uses in [json!({ "parser": { "name": "redact" } }), json!({ "model": "guarded" })] {
            for stop in near_misses.iter().chain(&cuts) {
                for (path, request, text_at) in requests(stop) {
                    let request = request.with(uses.clone());
                    let (text, leaks) = auditor.audit(path, &request, text_at);
                    assert!(leaks.is_empty(), "{leaks:?} from {path} {request}");
                    let is_cut = text.len() < REDACTED.len() && text.starts_with("Pa");
                    let is_right = if cuts.contains(stop) { is_cut } else { text == REDACTED };
                    assert!(is_right, "{text:?} from {path} {request}");
                }
            }
        }
    }

    #[test]
    fn a_card_is_removed_from_reasoning_and_from_arguments() {
        let auditor = Auditor::new();
        let (path, chat, _) = requests(&[]).pop().unwrap();
        let chat = chat.with(json!({ "model": "guarded", "max_tokens": 200, "temperature": 0 }));
        let thought =
            json!([{ "name": "grammar", "params": { "choice": [format!("<think>{TEXT}</think>No")] } }]);
        let request = chat.clone().with(json!({ "filters": thought }));
        assert_eq!(
            auditor.audit(path, &request, "/choices/0/message/reasoning_content"),
            (REDACTED.into(), vec![])
        );

        let schema =
            json!({ "type": "object", "properties": { "card": { "const": TEXT } }, "required": ["card"] });
        let tool = json!({ "type": "function", "function": { "name": "pay", "parameters": schema, "strict": true } });
        let call = json!({ "filters": [], "tools": [tool], "tool_choice": "required", "stream": true });
        let (arguments, leaks) =
            auditor.audit(path, &chat.with(call), "/choices/0/delta/tool_calls/0/function/arguments");
        assert_eq!(
            (serde_json::from_str(&arguments).ok(), leaks),
            (Some(json!({ "card": REDACTED })), vec![])
        );
    }

    #[test]
    fn a_card_that_the_limit_cuts_short_is_removed_too() {
        let auditor = Auditor::new();
        for (path, request, text_at) in requests(&[]) {
            let limit = match request.get("parameters") {
                Some(_) => json!({ "parameters": { "max_new_tokens": 12 } }),
                None => json!({ "max_tokens": 12 }),
            };
            let (text, leaks) =
                auditor.audit(path, &request.with(limit).with(json!({ "model": "guarded" })), text_at);
            assert!(
                leaks.is_empty() && text.starts_with("Pay #### #") && !text.contains("now"),
                "{text:?} {leaks:?}"
            );
        }
    }

    #[test]
    fn withheld_tokens_count_as_usage_even_if_the_reply_fails() {
        let Auditor { server, .. } = Auditor::new();
        server.upload("rogue", rogue_filter());
        let usage = || server.get("/usage").ok()["without_team"]["completion_tokens"].number();
        let before = usage();
        // The parser holds these digits back, since they may yet become a card's number.
        let digits = json!({ "name": "grammar", "params": { "regex": "[0-9]{30}" } });
        let failure = json!({ "name": "rogue", "params": { "do": "panic", "after": 3 } });
        let request = tgi("Hi", 64).with(json!({ "model": "guarded", "filters": [digits, failure] }));
        server.post("/generate", &request).fails(424, &["rogue"]);
        assert_eq!(usage() - before, 3);
    }
}
