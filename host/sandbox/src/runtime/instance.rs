//! One instance of a plugin. Its methods must be run by the [`Executor`](super::Executor).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wasmtime::component::{ComponentNamedList, Lift};
use wasmtime::{Store, Trap};

use super::guest::Guest;
use super::{Allowance, ExportIndices, Linked, Meter, wasi, wit};
use crate::error::Fault;
use crate::init::Argument;
use crate::{
    Cause, Decision, Encoder, Ending, FilterRequest, Prompt, RouterModel, RouterRequest, TemplateRequest,
    Token,
};

/// Each takes about eight of the 65,530 mappings that Linux gives a process.
const MAX_INSTANCES: usize = 4096;

pub(crate) struct Instance {
    store: Store<Guest>,
    component: wasmtime::component::Instance,
    exports: Exports,
    /// Last, so that an instance is counted until its memory is gone.
    _place: Place,
}

enum Exports {
    Filter(wit::filter::Guest),
    Template(wit::template::Guest),
    Router(wit::router::Guest),
}

impl Instance {
    pub(crate) async fn new(
        linked: &Linked,
        allowance: Allowance,
        meter: Arc<Meter>,
        encoder: Option<Arc<dyn Encoder>>,
    ) -> Result<Instance, Fault> {
        let _place = Place::take(&linked.instances)?;
        let mut store = Store::new(linked.pre.engine(), Guest { allowance, meter, encoder, wasi: None });
        store.limiter(|guest| guest);
        store.set_hostcall_fuel(allowance.value_bytes as usize);
        store.set_max_component_handles(wasi::MAX_HANDLES);
        store.epoch_deadline_async_yield_and_update(1);

        let instantiated = async {
            let component = linked.pre.instantiate_async(fresh_slice(&mut store)).await?;
            let exports = match &linked.exports {
                ExportIndices::Filter(indices) => Exports::Filter(indices.load(&mut store, &component)?),
                ExportIndices::Template(indices) => Exports::Template(indices.load(&mut store, &component)?),
                ExportIndices::Router(indices) => Exports::Router(indices.load(&mut store, &component)?),
            };
            Ok((component, exports))
        };
        match instantiated.await {
            Ok((component, exports)) => Ok(Instance { store, component, exports, _place }),
            Err(error) => {
                store.data().meter.note_cause(Cause::Trap);
                Err(Fault::Failed(format!("it cannot be instantiated: {}", cause(&error, store.data()))))
            }
        }
    }

    /// The config is the owner's, so whatever goes wrong here is not the caller's fault.
    pub(crate) async fn init(&mut self, config_json: &str, argument: &Argument) -> Result<(), Fault> {
        let store = fresh_slice(&mut self.store);
        let returned = match (&self.exports, argument) {
            (Exports::Filter(filter), Argument::Filter(vocabulary)) => {
                filter.call_init(store, config_json, &wit::vocabulary(vocabulary)).await
            }
            (Exports::Template(template), Argument::Template(model)) => {
                template.call_init(store, config_json, &wit::template_model(model)).await
            }
            (Exports::Router(router), Argument::Router) => router.call_init(store, config_json).await,
            _ => return Err(lacks("an `init` for this argument")),
        };
        if !matches!(returned, Ok(Ok(()))) {
            self.store.data().meter.note_cause(Cause::Init);
        }
        self.outcome(returned).map_err(|fault| match fault {
            Fault::Invalid(cause) | Fault::Failed(cause) => Fault::Failed(format!("in `init`: {cause}")),
            fault => fault,
        })
    }

    pub(crate) async fn start(&mut self, request: FilterRequest) -> Result<(), Fault> {
        let Exports::Filter(filter) = &self.exports else { return Err(lacks("`start`")) };
        let returned = filter.call_start(fresh_slice(&mut self.store), &wit::filter_request(request)).await;
        self.outcome(returned)
    }

    pub(crate) async fn step(&mut self, appended: &[Token]) -> Result<wit::filter::Constraint, Fault> {
        let Exports::Filter(filter) = &self.exports else { return Err(lacks("`step`")) };
        let returned = filter.call_step(fresh_slice(&mut self.store), appended).await;
        self.outcome(returned)
    }

    /// The inner result is the filter's own answer.
    pub(crate) async fn finish(
        &mut self,
        appended: &[Token],
        ending: Ending,
    ) -> Result<Result<(), Fault>, Fault> {
        let Exports::Filter(filter) = &self.exports else { return Err(lacks("`finish`")) };
        let returned = filter.call_finish(fresh_slice(&mut self.store), appended, wit::ending(ending)).await;
        if returned.is_ok() { Ok(self.outcome(returned)) } else { self.outcome(returned).map(Ok) }
    }

    pub(crate) async fn render(&mut self, request: TemplateRequest) -> Result<Prompt, Fault> {
        let Exports::Template(template) = &self.exports else { return Err(lacks("`render`")) };
        let returned =
            template.call_render(fresh_slice(&mut self.store), &wit::template_request(request)).await;
        self.outcome(returned).map(wit::prompt)
    }

    pub(crate) async fn route(
        &mut self,
        request: RouterRequest,
        models: Vec<RouterModel>,
    ) -> Result<Decision, Fault> {
        let Exports::Router(router) = &self.exports else { return Err(lacks("`route`")) };
        let models: Vec<_> = models.into_iter().map(wit::router_model).collect();
        let returned =
            router.call_route(fresh_slice(&mut self.store), &wit::router_request(request), &models).await;
        self.outcome(returned).map(wit::decision)
    }

    /// Whether it holds host resources, which a snapshot of its memory would lose.
    pub(crate) fn holds_resources(&self) -> bool {
        self.store.data().wasi.as_ref().is_some_and(|wasi| !wasi.table.is_empty())
    }

    /// Calls one of the getters that Wizer adds. They run none of the plugin's code, and may return
    /// a whole memory.
    pub(crate) async fn read_state<T>(&mut self, interface: &str, getter: &str) -> wasmtime::Result<T>
    where
        (T,): ComponentNamedList + Lift + 'static,
    {
        let Instance { store, component, .. } = self;
        store.set_hostcall_fuel(usize::MAX);
        let interface = component.get_export_index(&mut *store, None, interface);
        let Some(index) = component.get_export_index(&mut *store, interface.as_ref(), getter) else {
            wasmtime::bail!("there is no getter `{getter}`");
        };
        Ok(component.get_typed_func::<(), (T,)>(&mut *store, index)?.call_async(store, ()).await?.0)
    }

    fn outcome<T>(&self, returned: wasmtime::Result<Result<T, wit::types::Error>>) -> Result<T, Fault> {
        let failed = |cause, message| {
            self.store.data().meter.note_cause(cause);
            Err(Fault::Failed(message))
        };
        match returned {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(wit::types::Error::InvalidParams(message))) => Err(Fault::Invalid(message)),
            Ok(Err(wit::types::Error::Failed(message))) => failed(Cause::Error, message),
            Err(error) => failed(Cause::Trap, cause(&error, self.store.data())),
        }
    }
}

/// One in the count of live instances.
struct Place(Arc<AtomicUsize>);

impl Place {
    fn take(instances: &Arc<AtomicUsize>) -> Result<Place, Fault> {
        let place = Place(instances.clone());
        if instances.fetch_add(1, Ordering::Relaxed) >= MAX_INSTANCES {
            return Err(Fault::Busy(format!("{MAX_INSTANCES} instances are running; try again soon")));
        }
        Ok(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Epochs pass while an instance is idle, and must not make its next call yield at once.
fn fresh_slice(store: &mut Store<Guest>) -> &mut Store<Guest> {
    store.set_epoch_deadline(1);
    store
}

fn lacks(function: &str) -> Fault {
    Fault::Invalid(format!("it is not the kind of plugin that has {function}"))
}

/// Says why a call did not return, in words for the plugin's author.
fn cause(error: &wasmtime::Error, guest: &Guest) -> String {
    let text = format!("{error:#}");
    match error.downcast_ref::<Trap>() {
        Some(Trap::UnreachableCodeReached) => guest.meter.panic().map_or(text, |panic| format!("it {panic}")),
        Some(Trap::StackOverflow) => "it overflowed its stack".into(),
        // Wasmtime's type for this error is private.
        _ if text.contains("fuel allocated for hostcalls") => {
            format!("it gave the host a value over the limit of {} bytes", guest.allowance.value_bytes)
        }
        _ => text,
    }
}
