//! What a program that embeds the engine sees, where that differs from what the server shows.

use bulkhead_engine::{
    Chat, Config, Device, Engine, ErrorKind, Message, ModelOptions, ModelState, ParseOptions, PluginCall,
    ReplyEvent, Request, Setting,
};
use serde_json::json;

use crate::common::repository;
use crate::fixtures::config;
use crate::{assert_error, trials};

trials! {
    quick: [
        a_reply_is_parsed_only_on_request_and_its_text_is_not,
        a_remedy_names_a_field_of_the_config,
        a_refused_setting_keeps_its_released_field_name,
        new_configured_models_leave_other_changes_standing,
    ],
}

fn tiny(name: &str) -> ModelOptions {
    ModelOptions::new(repository().join("tests/data/tiny").join(name).to_str().unwrap())
}

async fn a_reply_is_parsed_only_on_request_and_its_text_is_not() {
    let engine = Engine::new(config()).unwrap();
    engine.add_model("tiny", tiny("llama3")).await.unwrap();
    // The prompt opens the reasoning, as some chat templates do.
    let reply = r#"hm</think>{"name":"f","arguments":{}}"#;
    let mut chat = Chat::new(vec![Message::new("user", "Hi")]);
    chat.tools.push(json!({ "type": "function", "function": { "name": "f" } }));
    let mut request = Request::new(chat);
    let source = "{{ tools[0].function.name }} {{ messages[0].content }}<think>";
    request.template = Some(PluginCall::new("jinja", json!({ "source": source })));
    request.filters.push(PluginCall::new("grammar", json!({ "choice": [reply] })));
    let plain = engine.generate(request.clone()).await.unwrap().collect().await.unwrap();
    assert_eq!((plain.text().as_str(), plain.events.len()), (reply, 0));

    let mut options = ParseOptions::default();
    options.tool_names.push("g".into());
    request.parse_reply = Some(options.clone());
    assert_eq!(engine.generate(request.clone()).await.err().unwrap().field(), Some("tool_names"));

    options.tool_names = vec!["f".into()];
    request.parse_reply = Some(options);
    let parsed = engine.generate(request).await.unwrap().collect().await.unwrap();
    assert_eq!(parsed.text(), reply);
    match parsed.events.as_slice() {
        [
            ReplyEvent::Reasoning(reasoning),
            ReplyEvent::ToolCall { name, .. },
            ReplyEvent::ToolArguments(json),
        ] => {
            assert_eq!([reasoning, name, json], ["hm", "f", "{}"]);
        }
        other => panic!("{other:?}"),
    }
}

async fn a_remedy_names_a_field_of_the_config() {
    let (mut config, mut pinned) = (config(), tiny("llama3"));
    (config.max_loaded_models, pinned.pinned) = (Some(1), true);
    config.models = vec![("pinned".into(), pinned), ("other".into(), tiny("llama2"))];
    let engine = Engine::new(config).unwrap();
    engine.load("pinned").await.unwrap();

    let error = engine.load("other").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DoesNotFit);
    assert!(error.to_string().starts_with("`Config::max_loaded_models` is 1"), "{error}");
    let renamed = error.message_with(|setting| {
        assert_eq!(setting, Setting::MaxLoadedModels);
        "MAX_MODELS".into()
    });
    assert!(renamed.starts_with("MAX_MODELS is 1"), "{renamed}");
}

async fn a_refused_setting_keeps_its_released_field_name() {
    let check = |field: &str, setting: Setting, change: fn(&mut Config)| {
        let mut config = config();
        change(&mut config);
        let error = Engine::new(config).err().expect(field);
        assert_eq!((error.field(), error.setting()), (Some(field), Some(setting)));
        assert!(error.to_string().starts_with(&format!("`{}` ", setting.field())), "{error}");
    };
    check("memory", Setting::MemoryBytes, |config| config.memory_bytes = Some(8));
    check("intake", Setting::IntakeBytes, |config| config.limits.intake_bytes = Some(8));
    check("intake", Setting::IntakeBytes, |config| config.limits.intake_bytes = Some(1 << 60));
    check("gpu_memory", Setting::GpuMemoryBytes, |config| config.gpu_memory_bytes = Some(8));
    check("device", Setting::Device, |config| config.device = Device::Cuda(99));
    check("device", Setting::Devices, |config| config.devices = vec![Device::Cuda(0); 2]);
    check("threads", Setting::Threads, |config| config.threads = Some(0));
    check("max_batch_size", Setting::MaxBatchSize, |config| config.max_batch_size = 0);
    check("max_input_tokens", Setting::MaxInputTokens, |config| config.max_input_tokens = Some(0));
    check("max_total_tokens", Setting::MaxTotalTokens, |config| config.max_total_tokens = Some(0));
    check("max_loaded_models", Setting::MaxLoadedModels, |config| config.max_loaded_models = Some(0));
    check("waiting_requests", Setting::WaitingRequests, |config| config.limits.waiting_requests = 0);
}

/// The server always has a data folder, and the names are kept in another way without one.
async fn new_configured_models_leave_other_changes_standing() {
    let named = |models: &[(&str, &str)]| {
        Vec::from_iter(models.iter().map(|&(name, source)| (name.into(), tiny(source))))
    };
    let folder = tempfile::tempdir().unwrap();
    for data_dir in [None, Some(folder.path().to_owned())] {
        let mut config = config();
        let first =
            ["kept", "dropped", "removed", "restored", "replaced", "edited"].map(|name| (name, "llama3"));
        (config.models, config.data_dir) = (named(&first), data_dir);
        let engine = Engine::new(config).unwrap();
        let models = || {
            let models = engine.status().unwrap().models.into_iter();
            Vec::from_iter(models.map(|model| (model.name, (*model.options).clone())))
        };
        engine.load("kept").await.unwrap();
        for name in ["removed", "restored"] {
            engine.remove_model(name).await.unwrap();
        }
        for name in ["replaced", "edited", "added"] {
            engine.add_model(name, tiny("qwen2")).await.unwrap();
        }

        let before = models();
        let slip = engine.set_configured_models(named(&[("new", "llama3"), ("kept", "lama3")])).await;
        assert_error!(slip, Invalid, "model \"kept\"", "lama3");
        assert_eq!(models(), before);

        let [new, kept, restored, edited] =
            [("new", "qwen3"), ("kept", "llama3"), ("restored", "qwen3"), ("edited", "qwen3")];
        let second = [new, kept, ("removed", "llama3"), restored, ("replaced", "llama3"), edited];
        engine.set_configured_models(named(&second)).await.unwrap();
        assert_eq!(
            models(),
            named(&[new, kept, restored, ("replaced", "qwen2"), edited, ("added", "qwen2")])
        );
        let kept = engine.model("kept").unwrap();
        assert_eq!((kept.state, kept.loads), (ModelState::Loaded, 1));
    }
}
