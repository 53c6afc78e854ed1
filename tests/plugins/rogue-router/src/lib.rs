//! A router that misbehaves to order: `{"do": ACT}`. Left alone, it offers every model.

use bulkhead_sdk::router::{Decision, Model, Request, Router};
use bulkhead_sdk::{Result, export_router};
use mischief::{OVERSIZED_BYTES, Order, commit};

struct Rogue;

impl Router for Rogue {
    type Config = Order;
    type Params = Order;

    fn init(order: Order) -> Result<Self> {
        commit(&order.act).map(|()| Rogue)
    }

    fn route(&self, request: Request<Order>, models: Vec<Model>) -> Result<Decision> {
        Ok(match request.params.act.as_str() {
            "oversized" => Decision::reject("x".repeat(OVERSIZED_BYTES)),
            "out-of-range" => Decision::serve(["no-such-model"]),
            "empty" => Decision::Serve(Vec::new()),
            "reject" => Decision::reject("on purpose"),
            act => commit(act).map(|()| Decision::serve(models.into_iter().map(|model| model.name)))?,
        })
    }
}

export_router!(Rogue);
