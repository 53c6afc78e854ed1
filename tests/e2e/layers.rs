//! The prefix cache, batching and preemption for the models whose sequences hold more than full KV pages.

use crate::batching::with_spare_bytes_for;
use crate::support::*;

const SLIDING: [&str; 4] = ["mistral", "gemma3", "gemma4", "gpt_oss"];
const RECURRENT: [&str; 3] = ["qwen3_5", "qwen3_5_moe", "lfm2"];
const PAGE_TOKENS: usize = 32;

fn families() -> impl Iterator<Item = &'static str> {
    SLIDING.into_iter().chain(RECURRENT).chain(["phi3-long", "granitemoe"])
}

/// A server whose replies consist of single letters, so that a reply's text tells its tokens.
struct Speller {
    server: Server,
    letters: Vec<u64>,
}

impl Speller {
    fn new(source: &str) -> Self {
        Self::on(Server::start("", &[&format!("--model=m={source}")]))
    }

    fn on(server: Server) -> Self {
        let id = |letter: char| {
            let tokens = server.post("/tokenize", &tgi(&format!("0{letter}"), 1)).ok();
            tokens.list().last().unwrap()["id"].number()
        };
        Self { letters: ('a'..='z').map(id).collect(), server }
    }

    fn complete(&self, prompt: impl Into<Value>, new_tokens: usize) -> Value {
        let bias: serde_json::Map<_, _> = self.letters.iter().map(|id| (id.to_string(), 50.into())).collect();
        let request = json!({ "prompt": prompt.into(), "max_tokens": new_tokens, "logit_bias": bias })
            .with(json!({ "temperature": 0, "logprobs": 0 }));
        self.server.post("/v1/completions", &request).ok()
    }

    fn tokens(&self, reply: &Value) -> Vec<u64> {
        reply["choices"][0]["text"]
            .text()
            .bytes()
            .map(|letter| self.letters[usize::from(letter - b'a')])
            .collect()
    }
}

fn prompt(first: usize, tokens: usize) -> Vec<u64> {
    (first..first + tokens).map(|index| 10 + index as u64 * 7 % 199).collect()
}

fn cached_tokens(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].number() as usize
}

fn scores(choice: &Value) -> &[Value] {
    choice["logprobs"]["token_logprobs"].list()
}

#[test]
fn the_next_turn_hits_the_cache_and_gives_what_a_cold_server_gives() {
    for family in families() {
        let [warm, cold] = [(); 2].map(|()| Speller::new(&tiny(family)));
        // One turn keeps the reply as it was generated. The other drops it, with the end of the prompt.
        for (first, kept_tokens, hit_tokens) in [(0, 107 + 70, 160), (1, 103, 96)] {
            let history = [prompt(first, 107), warm.tokens(&warm.complete(prompt(first, 107), 70))].concat();
            let next_turn = [&history[..kept_tokens], &prompt(50, 20)].concat();
            let [from_cache, afresh] = [&warm, &cold].map(|server| server.complete(next_turn.clone(), 10));
            assert_eq!([&from_cache, &afresh].map(cached_tokens), [hit_tokens, 0], "{family}");
            assert_eq!(from_cache["choices"], afresh["choices"], "{family}");
        }
    }
}

#[test]
fn a_chat_hits_the_cache_although_its_template_drops_the_thinking() {
    const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}\
        {% if add_generation_prompt %}assistant\n<think>\n{% endif %}";
    let copy = ModelCopy::of(tiny("qwen3_5").as_ref());
    std::fs::write(copy.make_writable("chat_template.jinja"), TEMPLATE).unwrap();
    let server = Server::start("", &[&copy.flag("m")]);
    let chat = |messages: &[Value]| {
        server.post("/v1/chat/completions", &json!({ "messages": messages, "max_tokens": 3 })).ok()
    };
    // The prompts end at every third position of a page.
    for words in (64..96).step_by(3) {
        let question = json!({ "role": "user", "content": format!("{words}{}", filler(words)) });
        let prompt_tokens = chat(std::slice::from_ref(&question))["usage"]["prompt_tokens"].number() as usize;
        let answer = json!({ "role": "assistant", "content": "Yes." });
        let second = chat(&[question, answer, json!({ "role": "user", "content": "Why?" })]);
        assert!(cached_tokens(&second) + PAGE_TOKENS + 8 > prompt_tokens, "{prompt_tokens}, {second}");
    }
}

#[test]
fn prompts_that_arrive_together_prefill_what_they_share_once() {
    for family in families() {
        let [together, alone] = [(); 2].map(|()| Speller::new(&tiny(family)));
        let prompts = [1, 2, 3].map(|first| [prompt(0, 200), prompt(first, 60)].concat());
        let replies = together.complete(prompts.to_vec(), 5);
        // A request that comes too late for a copy of recurrent state makes one for the next, perhaps a page early.
        let shared_tokens = if RECURRENT.contains(&family) { 2 * 192 + 32 } else { 192 };
        let prefilled = together.server.status()["tokens"]["prefilled"].number();
        assert!(prefilled <= shared_tokens + 3 * 68, "{family} prefilled {prefilled}");
        for (prompt, choice) in prompts.into_iter().zip(replies["choices"].list()).rev() {
            assert_eq!(scores(choice), scores(&alone.complete(prompt, 5)["choices"][0]), "{family}");
        }
    }
}

#[test]
fn a_preempted_reply_is_the_same_and_all_memory_comes_back() {
    let (prompt_tokens, new_tokens) = (50, 230);
    // Mistral's sequences do not grow, so they have no reason to preempt each other.
    for family in families().filter(|&family| family != "mistral") {
        let roomy = Speller::new(&tiny(family));
        let prompts = [0, 1, 2].map(|first| prompt(first, prompt_tokens));
        let mut alone = vec![roomy.complete(prompts[0].clone(), new_tokens)];
        let cached_bytes = roomy.server.wait_until_idle()["memory"]["prefix_cache"].number();
        // The cache lacks the last page, which is not filled, and without room for it only two requests would
        // be admitted. A sliding model's cache makes up for that with the pages that left the window.
        let kv_bytes = if SLIDING.contains(&family) { cached_bytes } else { cached_bytes * 5 / 4 };
        alone.extend(prompts[1..].iter().map(|prompt| roomy.complete(prompt.clone(), new_tokens)));

        // There is room for every request's logits and output, but for the KV of only one.
        let request_bytes = (256 * new_tokens + 16 * prompt_tokens + 8 * 384) as u64;
        let flag = format!("--model=m={}", tiny(family));
        let start = |memory: &str| Server::start("", &[&flag, memory]);
        let tight = Speller::on(with_spare_bytes_for(start, 3 * request_bytes + kv_bytes));
        let loaded_bytes = tight.server.wait_until_idle()["memory"]["used"].number();
        // On a busy machine one reply may end before the next has begun, and then nothing is preempted.
        let mut rounds = (0..10).map(|_| {
            let replies = tight.complete(prompts.to_vec(), new_tokens);
            for (choice, alone) in replies["choices"].list().iter().zip(&alone) {
                assert_eq!(scores(choice), scores(&alone["choices"][0]), "{family}");
            }
            tight.server.wait_until_idle()
        });
        let status = rounds.find(|status| status["preemptions"].number() > 0).expect(family);
        assert_eq!(
            status["memory"]["used"].number() - status["memory"]["prefix_cache"].number(),
            loaded_bytes
        );

        tight.server.post("/models/unload", &json!({ "model": "m" })).ok();
        tight
            .server
            .wait_for_status(|status| ["weights", "prefix_cache"].iter().all(|it| status["memory"][it] == 0));
    }
}

#[test]
fn forced_tokens_that_cross_pages_give_the_same_in_a_batch_and_from_the_cache() {
    let server = Server::start("", &[&format!("--model=m={}", tiny("llama3"))]);
    for family in families() {
        server.put(&format!("/models/{family}"), &json!({ "source": tiny(family) })).ok();
        let reply = |index: usize| {
            let grammar =
                json!({ "name": "grammar", "params": { "regex": "[a-z]{2}(0123456789){7}[a-z]{4}" } });
            let request =
                json!({ "model": family, "prompt": prompt(index, 45 + 9 * index), "max_tokens": 90 })
                    .with(json!({ "filters": [grammar], "temperature": 0.8, "seed": index }))
                    .with(if index.is_multiple_of(2) { json!({ "logprobs": 1 }) } else { json!({}) });
            server.post("/v1/completions", &request).ok()["choices"].take()
        };
        let alone: Vec<_> = (0..4).map(reply).collect();
        assert!(alone.iter().all(|reply| reply[0]["text"].text().len() == 76), "{family}: {alone:?}");
        assert_eq!(concurrently(4, reply), alone, "{family}");
    }
}

#[test]
fn a_long_prompt_fits_where_its_sliding_pages_would_not() {
    let copy = ModelCopy::of(tiny("mistral").as_ref());
    copy.edit("config.json", |config| config["max_position_embeddings"] = (1 << 16).into());
    let start = |memory: &str| Server::start("", &[&copy.flag("m"), memory]);
    let roomy = Speller::on(start("--memory=700MiB"));
    let expected = roomy.complete(prompt(0, 4000), 5);
    let all_pages_bytes = roomy.server.wait_until_idle()["memory"]["prefix_cache"].number();

    let tight = Speller::on(with_spare_bytes_for(start, all_pages_bytes / 2));
    for hit_tokens in [0, 3968] {
        let reply = tight.complete(prompt(0, 4000), 5);
        assert_eq!((&reply["choices"], cached_tokens(&reply)), (&expected["choices"], hit_tokens));
    }

    // The length that a refusal names is one that the scheduler admits.
    let refusal = tight.server.post("/generate", &tgi("a", 60_000)).fails(422, &["--memory"]);
    let (_, limit) = refusal.body["error"].text().split_once(" hold ").unwrap();
    let limit: usize = limit.split_once(';').unwrap().0.parse().unwrap();
    assert!(limit > 1000, "{limit}");
    let prompt_tokens = tight.server.post("/tokenize", &tgi("a", 1)).ok().list().len();
    tight.server.generate(&tgi("a", limit - prompt_tokens));
}

#[test]
fn a_reply_that_outgrows_the_short_rotation_goes_on_as_a_long_prompt_would() {
    let copy = ModelCopy::of(tiny("phi3-long").as_ref());
    copy.edit("config.json", |config| config["original_max_position_embeddings"] = 80.into());
    let [crossing, cold] = [(); 2].map(|()| Speller::new(copy.path()));
    let reply = crossing.complete(prompt(0, 70), 20);
    let history = [prompt(0, 70), crossing.tokens(&reply)].concat();
    // The longest short sequence and the shortest long one start alike, and must not share pages.
    for (tokens, new_tokens) in [(80, 1), (81, 9)] {
        let afresh = cold.complete(history[..tokens].to_vec(), new_tokens);
        assert_eq!(cached_tokens(&afresh), 0);
        assert_eq!(scores(&afresh["choices"][0]), &scores(&reply["choices"][0])[tokens - 70..][..new_tokens]);
    }
}

#[test]
fn a_forced_run_that_outgrows_the_short_rotation_is_scored_as_a_sampled_one_would_be() {
    let copy = ModelCopy::of(tiny("phi3-long").as_ref());
    copy.edit("config.json", |config| config["original_max_position_embeddings"] = 80.into());
    let speller = Speller::new(copy.path());
    let complete =
        |request: Value| speller.server.post("/v1/completions", &request.with(json!({ "logprobs": 0 }))).ok();
    let grammar = json!({ "name": "grammar", "params": { "regex": "(qzx){10}" } });
    let reply = complete(json!({ "prompt": prompt(0, 70), "max_tokens": 40, "filters": [grammar] }));
    let history = [prompt(0, 70), speller.tokens(&reply)].concat();
    // The first of these prompts is short, and the second is long.
    for scored in [70..80, 81..100] {
        let echo = complete(json!({ "prompt": history[..scored.end], "max_tokens": 1, "echo": true }));
        let forced = &scores(&reply["choices"][0])[scored.start - 70..scored.end - 70];
        assert_eq!(forced, &scores(&echo["choices"][0])[scored]);
    }
}
