// Streams one reply, through OpenAI's routes.

import { stream } from "./api.js";
import { $, options, tell } from "./dom.js";
import { amount, milliseconds, plural } from "./format.js";

const SCHEMA = `{"type": "object", "additionalProperties": false,
 "properties": {"city": {"type": "string"},
                "country": {"type": "string"}},
 "required": ["city", "country"]}`;

/** Each keeps its own text while another is chosen. */
const CONSTRAINTS = {
  none: { text: "", filters: () => [] },
  schema: { label: "Schema", text: SCHEMA, filters: (text) => grammar({ json_schema: parse(text, "schema") }) },
  regex: { label: "Pattern", text: "[A-Z][a-z]+, [A-Z][a-z]+", filters: (regex) => grammar({ regex }) },
  filter: {
    label: "Parameters",
    text: "{}",
    filters: (text) => [{ name: fields.filter.value, params: parse(text || "{}", "parameters") }],
  },
};

const section = $("#playground");
const [form, reply] = [$("form", section), $("#reply")];
const fields = form.elements;
/** Aborts the reply that is under way. */
let running;

export const offerModels = options(fields.model);
export const offerFilters = options($("#filters"));

const grammar = (params) => [{ name: "grammar", params }];
const chosen = () => CONSTRAINTS[fields.constraint.value];

function parse(text, what) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`Cannot read the ${what} as JSON: ${error.message}`);
  }
}

function showConstraint() {
  const { label, text } = chosen();
  $("#detail").hidden = !label;
  $("#detail span").textContent = label ?? "";
  fields.detail.value = text;
  fields.filter.required = chosen() === CONSTRAINTS.filter;
  $("#filter").hidden = !fields.filter.required;
}

function request() {
  const [isChat, content] = [fields.mode.value === "chat", fields.prompt.value];
  const body = {
    ...(isChat ? { messages: [{ role: "user", content }] } : { prompt: content }),
    model: fields.model.value,
    max_tokens: fields.max_tokens.valueAsNumber,
    temperature: fields.temperature.valueAsNumber,
    filters: chosen().filters(fields.detail.value),
    stream: true,
    stream_options: { include_usage: true },
  };
  return [isChat ? "v1/chat/completions" : "v1/completions", body];
}

/** Gives a summary of the reply. */
async function generate(signal) {
  const began = performance.now();
  let first, last, finish;
  let plugins = [];
  for await (const chunk of stream(...request(), signal)) {
    if (!first) tell(section, "Generating…");
    first ??= performance.now();
    for (const { text, delta, finish_reason } of chunk.choices) {
      const isAtEnd = reply.scrollTop + reply.clientHeight >= reply.scrollHeight - 4;
      reply.append(text ?? (delta.reasoning_content ?? "") + (delta.content ?? ""));
      if (isAtEnd) reply.scrollTop = reply.scrollHeight;
      finish = finish_reason ?? finish;
    }
    plugins = chunk.plugins ?? plugins;
    last = chunk;
  }
  const tokens = last.usage.completion_tokens;
  const parts = [
    `${plural(tokens, "token")} from ${last.model}`,
    finish === "length" && "cut off at the limit",
    `first in ${milliseconds(first - began)}`,
    tokens > 1 && `${amount((1000 * (tokens - 1)) / Math.max(performance.now() - first, 1))} tok/s`,
    ...plugins.map(({ name, cpu_ms }) => `${name} ${milliseconds(cpu_ms)}`),
  ];
  const logs = plugins.flatMap(({ name, log = [] }) => log.map((line) => `${name}: ${line}`));
  return [parts.filter(Boolean).join(" · "), ...logs].join("\n");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  fields.run.textContent = "Stop";
  reply.replaceChildren();
  tell(section, "Waiting for the first token…");
  try {
    tell(section, await generate(running.signal));
  } catch (error) {
    if (running.signal.aborted) tell(section, "Stopped.");
    else tell(section, error.message, "bad");
  }
  running = undefined;
  fields.run.textContent = "Run";
});

fields.run.addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});

form.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  if (key === "Escape") running?.abort();
});

fields.detail.addEventListener("input", () => (chosen().text = fields.detail.value));
fields.constraint.addEventListener("change", showConstraint);
// A browser may have restored the form.
showConstraint();
