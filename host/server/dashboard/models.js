// The models, and why each was evicted.

import { call } from "./api.js";
import { $, html, keyedList, setText, tell } from "./dom.js";
import { ago, bytes, count } from "./format.js";

const section = $("#models");

export const showModels = keyedList($("tbody", section), (name) => {
  const [about, state, button] = [html("small", {}), html("span", {}), html("button", { type: "button" })];
  const figures = Array.from({ length: 5 }, () => html("td", { class: "number" }));
  const title = html("th", { scope: "row" }, html("bdi", {}, name), about);
  const node = html("tr", {}, title, html("td", {}, state), ...figures, html("td", { class: "number" }, button));
  let action;

  // A disabled button would lose the focus.
  button.addEventListener("click", async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    await change(action, name);
    button.ariaDisabled = "false";
  });

  function show({ options, ...model }) {
    const routes = Boolean(options.router);
    action = ["loading", "loaded"].includes(model.state) ? "unload" : "load";
    setText(about, describe(options, model.device));
    setText(state, routes ? "router" : model.state);
    state.className = `state ${state.textContent}`;
    const counts = [model.running, model.waiting, model.loads, model.evictions].map(count);
    const texts = routes ? [] : [model.bytes ? bytes(model.bytes) : "–", ...counts];
    figures.forEach((cell, index) => setText(cell, texts[index] ?? ""));
    button.hidden = routes;
    setText(button, action === "load" ? "Load" : "Unload");
    button.ariaLabel = `${button.textContent} ${name}`;
  }
  return { node, show };
});

function describe({ router, source, device: chosenDevice, quantize, dtype, pinned, idle_timeout }, device) {
  const parts = [
    router ? `routed by ${router.name}` : source,
    quantize ?? dtype,
    (device !== "cpu" || chosenDevice) && device && `on ${device}`,
    pinned && "pinned",
    idle_timeout && `unloads after ${idle_timeout} idle`,
  ];
  return parts.filter(Boolean).join(" · ");
}

async function change(action, model) {
  tell(section, action === "load" ? `Loading ${model}…` : `Unloading ${model} once its requests finish…`);
  try {
    await call(`models/${action}`, { method: "POST", body: JSON.stringify({ model }) });
    tell(section, `${model} is ${action}ed.`, "good");
  } catch (error) {
    tell(section, `Cannot ${action} ${model}: ${error.message}`, "bad");
  }
}

const showPlaces = keyedList($("#evictions ol"), () => {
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
  showPlaces(evictions.map((eviction, place) => ({ ...eviction, name: place })));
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
