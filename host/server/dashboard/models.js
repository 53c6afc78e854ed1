// The table of models, the form that adds a model, and the list of evictions.

import { confirm, onActivate } from "./actions.js";
import { call, get } from "./api.js";
import { $, figureCell, html, keyedList, setText } from "./dom.js";
import { ago, bytes, count, plural } from "./format.js";
import { showError, showNote } from "./notes.js";

const section = $("#models");
const fields = $("form", section).elements;

const path = (name) => `models/${encodeURIComponent(name)}`;
const find = (models, name) => models.find((model) => model.name === name);

const showRows = keyedList($("tbody", section), (name) => {
  const [about, sharing, state] = [html("small", {}), html("small", { class: "sharing" }), html("span", {})];
  const toggle = html("button", { type: "button" });
  const remove = html("button", { type: "button", "aria-label": `Remove ${name}` }, "Remove");
  const figures = ["Weights", "Running", "Waiting", "Loads", "Evictions"].map((label) => figureCell(label));
  const title = html("th", { scope: "row" }, html("bdi", {}, name), about, sharing);
  const buttons = html("td", { class: "actions" }, toggle, remove);
  const node = html("tr", {}, title, html("td", { class: "status" }, state), ...figures, buttons);
  let action;
  onActivate(toggle, () => loadOrUnload(action, name));
  onActivate(remove, () => removeModel(name));

  function show({ options, sharers, ...model }) {
    const routes = Boolean(options.router);
    action = ["loading", "loaded"].includes(model.state) ? "unload" : "load";
    setText(about, describe(options, model));
    setText(sharing, describeSharing(model.shares_weights_with ? [model.shares_weights_with] : sharers));
    setText(state, routes ? "router" : model.state);
    state.className = `state ${state.textContent}`;
    const weights = model.shares_weights_with ? "shared" : bytes(model.bytes);
    const counts = [model.running, model.waiting, model.loads, model.evictions].map(count);
    const texts = routes ? [] : [model.bytes ? weights : "–", ...counts];
    figures.forEach((cell, index) => setText(cell, texts[index] ?? ""));
    toggle.hidden = routes;
    setText(toggle, action === "load" ? "Load" : "Unload");
    toggle.ariaLabel = `${toggle.textContent} ${name}`;
  }
  return { node, show };
});

export function showModels(models) {
  const sharers = Map.groupBy(models, (model) => model.shares_weights_with);
  showRows(models.map((model) => ({ ...model, sharers: sharers.get(model.name)?.map(({ name }) => name) ?? [] })));
}

function describeSharing([first, ...others]) {
  if (first === undefined) return "";
  return `shares one copy with ${first}${others.length ? ` and ${plural(others.length, "other name")}` : ""}`;
}

function describe({ router, source, adapter, device: chosenDevice, quantize, dtype, pinned, idle_timeout }, model) {
  const { device } = model;
  const parts = [
    router ? `routed by ${router.name}` : source,
    adapter && `adapter ${adapter}${model.adapter ? `, ${model.adapter.state}` : ""}`,
    quantize ?? dtype,
    (device !== "cpu" || chosenDevice) && device && `on ${device}`,
    pinned && "pinned",
    idle_timeout && `unloads after ${idle_timeout} idle`,
  ];
  return parts.filter(Boolean).join(" · ");
}

async function loadOrUnload(action, name) {
  const isInState = (state) => ({ models }) => find(models, name)?.state === state;
  showNote(section, action === "load" ? `Loading ${name}…` : `Unloading ${name} once its requests finish…`);
  try {
    await call(`models/${action}`, { method: "POST", body: JSON.stringify({ model: name }) });
    showNote(section, `${name} is ${action}ed.`, "good", isInState(`${action}ed`));
  } catch (error) {
    const isUndone = ({ models }) => ![undefined, `${action}ed`].includes(find(models, name)?.state);
    showError(section, `Cannot ${action} ${name}: `, error, isUndone);
  }
}

async function removeModel(name) {
  if (!(await confirm("Remove", name, "Its running requests finish, and its files stay on disk."))) return;
  showNote(section, `Removing ${name}…`);
  try {
    await call(path(name), { method: "DELETE" });
    showNote(section, `Removed ${name}.`, "good", ({ models }) => !find(models, name));
  } catch (error) {
    showError(section, `Cannot remove ${name}: `, error, ({ models }) => find(models, name));
  }
}

/** Like `--model`, the page names a model after its Hub id, or after the last part of its path. */
function defaultName() {
  const source = fields.source.value.trim();
  return /^[/.]/.test(source) ? (source.split("/").findLast(Boolean) ?? "") : source;
}

fields.source.addEventListener("input", () => (fields.model.placeholder = defaultName()));

onActivate(fields.add, async () => {
  const [source, name] = [fields.source.value.trim(), fields.model.value.trim() || defaultName()];
  let isReplacement;
  try {
    isReplacement = Boolean(find(await get("models"), name));
    const warning = `A model of that name exists. It will serve ${source} and lose its other options.`;
    if (isReplacement && !(await confirm("Replace", name, warning))) return;
    showNote(section, `Downloading and checking ${name}…`);
    await call(path(name), { method: "PUT", body: JSON.stringify({ source }) });
    showNote(section, `${isReplacement ? "Replaced" : "Added"} ${name}.`, "good", ({ models }) => find(models, name));
    fields.add.form.reset();
    fields.model.placeholder = "";
  } catch (error) {
    showError(section, `Cannot add ${name}: `, error, ({ models }) => isReplacement || !find(models, name));
  }
});

const showEvictionRows = keyedList($("#evictions ol"), () => {
  const [model, when, why] = [html("bdi", {}), html("span", { class: "muted" }), html("small", {})];
  const show = (eviction) => {
    setText(model, eviction.model);
    setText(when, ago(eviction.seconds_ago));
    setText(why, explain(eviction));
  };
  return { node: html("li", {}, model, when, why), show };
});

export function showEvictions(evictions) {
  $("#evictions .empty").hidden = evictions.length > 0;
  $("#evictions ol").hidden = !evictions.length;
  showEvictionRows(evictions.map((eviction, index) => ({ ...eviction, name: index })));
}

function explain({ reason, to_load }) {
  const other = to_load ?? "another model";
  const reasons = {
    memory: to_load ? `Its memory was needed to load ${other}.` : "Its memory was needed for other requests.",
    model_limit: `Loading ${other} would have passed --max-loaded-models.`,
    idle: "It was unused for its idle_timeout.",
    gpu_memory_taken: "Another process took memory on its GPU.",
  };
  return reasons[reason] ?? reason;
}
