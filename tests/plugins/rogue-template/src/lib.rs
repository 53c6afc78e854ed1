//! A template that misbehaves to order: `{"do": ACT}`. Left alone, it joins the messages' contents.

use bulkhead_sdk::template::{Model, Prompt, Request, Template};
use bulkhead_sdk::{Result, export_template};
use mischief::{OVERSIZED_BYTES, Order, commit};

struct Rogue;

impl Template for Rogue {
    type Config = Order;
    type Params = Order;

    fn init(order: Order, _: Model) -> Result<Self> {
        commit(&order.act).map(|()| Rogue)
    }

    fn render(&self, request: Request<Order>) -> Result<Prompt> {
        let mut prompt = Prompt::new();
        for message in request.messages {
            prompt.text(message.content.unwrap_or_default());
        }
        match request.params.act.as_str() {
            "oversized" => _ = prompt.text("x".repeat(OVERSIZED_BYTES)),
            "stop-flood" => (0..1000).for_each(|n| _ = prompt.stop(n.to_string())),
            "empty" => _ = prompt.stop(""),
            act => commit(act)?,
        }
        Ok(prompt)
    }
}

export_template!(Rogue);
