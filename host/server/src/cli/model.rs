//! `bulkhead ps` and `bulkhead model`.

use std::io::{Write, stdout};
use std::path::Path;

use bulkhead_engine::PluginCall;
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::remote::Remote;
use super::run::parse_call;
use super::table::{self, Column, size, text};

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print the server's /status as it is
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add a model, or replace its options
    Add(Box<AddArgs>),
    /// List the models
    Ls {
        /// Print the server's /models as it is
        #[arg(long)]
        json: bool,
    },
    /// Load a model ahead of its requests
    Load { name: String },
    /// Let a model's running requests finish, then free its memory
    Unload { name: String },
    /// Remove a model
    Rm { name: String },
}

#[derive(clap::Args)]
struct AddArgs {
    /// What requests will call it
    name: String,
    /// A Hub id, ID:Q4_K_M or ID:FILE.gguf, or a checkpoint folder or GGUF file on the server's machine
    #[arg(required_unless_present = "router")]
    source: Option<String>,
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,
    /// A LoRA adapter for that model: a PEFT folder on the server's machine, or a Hub id
    #[arg(long, conflicts_with = "router")]
    adapter: Option<String>,
    /// cpu or cuda:N [default: the GPU where loading it evicts least]
    #[arg(long)]
    device: Option<String>,
    /// bf16, f16 or f32 [default: the checkpoint's]
    #[arg(long)]
    dtype: Option<String>,
    /// q8, to hold the weights in 8 bits
    #[arg(long)]
    quantize: Option<String>,
    /// auto or off [default: the server's setting]
    #[arg(long)]
    speculation: Option<String>,
    /// A shorter context than the checkpoint's
    #[arg(long, value_name = "N")]
    context_tokens: Option<usize>,
    /// Load it now and never evict it
    #[arg(long)]
    pinned: bool,
    /// Unload it after this long unused, such as 10m
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<String>,
    /// For routers to choose by
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, Value)>,
    /// Render its chats with this plugin
    #[arg(long, value_name = "NAME[=JSON]", value_parser = parse_call)]
    template: Option<PluginCall>,
    /// Forbid callers to replace its template
    #[arg(long)]
    lock_template: bool,
    /// Run this parser on every reply
    #[arg(long, value_name = "NAME[=JSON]", value_parser = parse_call)]
    parser: Vec<PluginCall>,
    /// Apply this filter to every request
    #[arg(long, value_name = "NAME[=JSON]", value_parser = parse_call)]
    filter: Vec<PluginCall>,
    /// Use this sampler for requests that name none
    #[arg(long, value_name = "NAME[=JSON]", value_parser = parse_call)]
    sampler: Option<PluginCall>,
    /// Route its requests to other models with this plugin
    #[arg(long, value_name = "NAME[=JSON]", value_parser = parse_call, conflicts_with = "source")]
    router: Option<PluginCall>,
}

const NAME: Column = ("NAME", |model| text(&model["name"]));
const STATE: Column = ("STATE", |model| text(&model["state"]));

pub fn ps(args: &PsArgs) -> anyhow::Result<()> {
    let status = args.remote.get(&["status"])?;
    if args.json {
        return Ok(table::print_json(&status)?);
    }
    let gpus = status["devices"].as_array().and_then(|devices| devices.get(1..)).unwrap_or_default();
    let mut columns = vec![
        NAME,
        STATE,
        ("WEIGHTS", |model| match &model["shares_weights_with"] {
            Value::Null => size(&model["bytes"]),
            first => format!("shared with {}", text(first)),
        }),
        ("RUNNING", |model| text(&model["running"])),
        ("WAITING", |model| text(&model["waiting"])),
        ("LOADS", |model| text(&model["loads"])),
        ("EVICTIONS", |model| text(&model["evictions"])),
    ];
    if status["models"].as_array().into_iter().flatten().any(|model| model["adapter"].is_object()) {
        columns.push(("ADAPTER", |model| match &model["adapter"] {
            adapter if adapter["state"] == "loaded" => size(&adapter["bytes"]),
            adapter => text(&adapter["state"]),
        }));
    }
    if !gpus.is_empty() {
        columns.push(("DEVICE", |model| text(&model["device"])));
    }
    table::print(&status["models"], &columns)?;
    writeln!(stdout())?;
    let mut ledgers =
        vec![("memory".to_owned(), &status["memory"]), ("GPU".to_owned(), &status["gpu_memory"])];
    if gpus.len() > 1 {
        ledgers.extend(gpus.iter().map(|gpu| (text(&gpu["name"]), &gpu["memory"])));
    }
    for (label, memory) in ledgers {
        if memory.is_null() {
            continue;
        }
        let [used, budget, weights, kv, cache, plugins, other] =
            ["used", "budget", "weights", "kv", "prefix_cache", "plugins", "other"]
                .map(|key| size(&memory[key]));
        let accounts =
            format!("weights {weights}, KV {kv}, prefix cache {cache}, plugins {plugins}, other {other}");
        writeln!(stdout(), "{label:<9} {used} of {budget} ({accounts})")?;
    }
    let (requests, instances) = (&status["requests"], &status["plugin_instances"]);
    let (running, waiting) = (&requests["running"], &requests["waiting"]);
    Ok(writeln!(stdout(), "requests  {running} running, {waiting} waiting, {instances} plugin instances")?)
}

pub fn run(Args { command, remote }: Args) -> anyhow::Result<()> {
    let post = |verb, name| remote.send_json(Method::POST, &["models", verb], &json!({ "model": name }));
    let (reply, done, name) = match &command {
        Command::Ls { json } => return list(&remote, *json),
        Command::Add(args) => {
            (remote.send_json(Method::PUT, &["models", &args.name], &args.options()?), "added", &args.name)
        }
        Command::Load { name } => (post("load", name), "loaded", name),
        Command::Unload { name } => (post("unload", name), "unloaded", name),
        Command::Rm { name } => (remote.delete(&["models", name]), "removed", name),
    };
    reply?;
    Ok(writeln!(stdout(), "{done} {name}")?)
}

fn list(remote: &Remote, json: bool) -> anyhow::Result<()> {
    let models = remote.get(&["models"])?;
    let source: Column = ("SOURCE", |model| match &model["options"]["router"]["name"] {
        Value::Null => match &model["options"]["adapter"] {
            Value::Null => text(&model["options"]["source"]),
            adapter => format!("{} with {}", text(&model["options"]["source"]), text(adapter)),
        },
        router => format!("routed by {}", text(router)),
    });
    let stays: Column = ("STAYS", |model| match &model["options"]["idle_timeout"] {
        _ if model["options"]["pinned"] == true => "pinned".into(),
        Value::Null => "-".into(),
        timeout => format!("{} idle", text(timeout)),
    });
    Ok(if json { table::print_json(&models) } else { table::print(&models, &[NAME, STATE, stays, source]) }?)
}

impl AddArgs {
    fn options(&self) -> anyhow::Result<Value> {
        let mut options = json!({
            "source": self.source.as_deref().map(absolute).transpose()?,
            "revision": self.revision,
            "adapter": self.adapter.as_deref().map(absolute).transpose()?,
            "device": self.device,
            "dtype": self.dtype,
            "quantize": self.quantize,
            "speculation": self.speculation,
            "context_tokens": self.context_tokens,
            "pinned": self.pinned,
            "idle_timeout": self.idle_timeout,
            "labels": self.label.iter().cloned().collect::<Map<_, _>>(),
            "template": self.template,
            "lock_template": self.lock_template,
            "parser": self.parser,
            "filters": self.filter,
            "sampler": self.sampler,
            "router": self.router,
        });
        // An older server refuses an option that it does not know, even as null.
        options.as_object_mut().into_iter().for_each(|options| options.retain(|_, value| !value.is_null()));
        Ok(options)
    }
}

/// The server has a working directory of its own, so a path is made absolute. A Hub id stays as it is.
fn absolute(source: &str) -> std::io::Result<String> {
    match Path::new(source).exists() {
        true => Ok(std::path::absolute(source)?.to_string_lossy().into_owned()),
        false => Ok(source.into()),
    }
}

fn parse_label(flag: &str) -> Result<(String, Value), &'static str> {
    flag.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no `=`")
}
