// The figures and charts at the top of the page.

import { Chart, SPANS_SECONDS } from "./chart.js";
import { $, html, keyedList, setText } from "./dom.js";
import { amount, bytes, count, percent, plural } from "./format.js";

/** A rate is averaged over up to this long, or one burst would dwarf the rest. */
const RATE_SECONDS = 4.5;
/** After a longer gap, the server's own samples replace this page's. */
const GAP_SECONDS = 4;

/** From the bottom of the chart up, with the steadiest series first. */
const LEDGER = [
  { field: "other", label: "Other", color: "gray" },
  { field: "weights", label: "Weights", color: "blue" },
  { field: "plugins", label: "Plugins", color: "violet" },
  { field: "prefix_cache", label: "Prefix cache", color: "teal" },
  { field: "kv", label: "KV", color: "amber" },
];

const REQUESTS = [
  { label: "Running", color: "blue" },
  { label: "Waiting", color: "amber" },
];

const memory = new Chart($("#memory"), LEDGER, bytes);
const gpuMemory = new Chart($("#gpu-memory"), LEDGER, bytes);
const queue = new Chart($("#queue"), REQUESTS, count);
const throughput = new Chart($("#throughput"), [{ label: "Generated", color: "teal" }], count);

const showTiles = keyedList($("#tiles"), (name) => {
  const [figure, detail] = [html("dd", { class: "figure" }), html("dd", { class: "muted" })];
  const show = (tile) => {
    setText(figure, tile.figure);
    setText(detail, tile.detail);
  };
  return { node: html("div", { class: "card" }, html("dt", {}, name), figure, detail), show };
});

/** Oldest first. */
let samples = [];

const now = () => Date.now() / 1000;

export const lacksHistory = () => !samples.length || Math.abs(now() - samples.at(-1).time) > GAP_SECONDS;

export function setHistory(history) {
  const time = now();
  samples = [];
  for (const sample of history) add({ ...sample, time: time - sample.seconds_ago });
}

function add(sample) {
  const last = samples.at(-1);
  // Nothing changed during a gap, so it is drawn level.
  if (last && sample.time - last.time > GAP_SECONDS) samples.push({ ...last, time: sample.time - 1 });
  samples.push(sample);
}

export function showOverview(status) {
  const [time, { gpu_memory, requests, tokens }] = [now(), status];
  add({ time, memory: status.memory, gpu_memory, requests, tokens });
  // One sample from before the longest span stays, so that the chart reaches its left edge.
  while (samples[1]?.time < time - SPANS_SECONDS.at(-1)) samples.shift();

  const points = (values) => samples.map((sample, at) => ({ age: time - sample.time, values: values(sample, at) }));
  const ledger = (device) => points((sample) => LEDGER.map(({ field }) => sample[device]?.[field] ?? 0));
  $("#gpu-memory").hidden = !gpu_memory;
  memory.show(ledger("memory"), status.memory.budget);
  if (gpu_memory) gpuMemory.show(ledger("gpu_memory"), gpu_memory.budget);
  queue.show(points(({ requests }) => [requests.running, requests.waiting]));
  throughput.show(points((_, index) => [rate(index, "generated")]));
  setText($("#backend"), status.backend);
  showTiles(tiles(status));
}

function rate(index, kind) {
  const last = samples[index];
  let first = last;
  while (index > 0 && last.time - samples[index - 1].time < RATE_SECONDS) first = samples[--index];
  return Math.max(0, last.tokens[kind] - first.tokens[kind]) / Math.max(last.time - first.time, 1);
}

function tiles({ memory, gpu_memory, devices, requests, tokens, models, preemptions, plugin_instances }) {
  const usage = (name, { used, budget }) => ({
    name,
    figure: bytes(used),
    detail: `${percent(used, budget)} of ${bytes(budget)}`,
  });
  // The chart shows the GPUs together, and with several each has a tile of its own.
  const gpus = devices.slice(1);
  const loaded = models.filter(({ state }) => state === "loaded");
  const [latest, prompted] = [samples.length - 1, tokens.prefilled + tokens.cached];
  return [
    usage("Memory", memory),
    ...(gpu_memory ? [usage("GPU memory", gpu_memory)] : []),
    ...(gpus.length > 1 ? gpus.map((gpu) => usage(gpu.name, gpu.memory)) : []),
    {
      name: "Models loaded",
      figure: count(loaded.filter(({ shares_weights_with }) => !shares_weights_with).length),
      detail: `for ${count(loaded.length)} of ${plural(models.length, "name")}`,
    },
    {
      name: "Running",
      figure: count(requests.running),
      detail: `${count(requests.waiting)} waiting, ${plural(preemptions, "preemption")}`,
    },
    {
      name: "Generating",
      figure: `${amount(Math.round(rate(latest, "generated")))} tok/s`,
      detail: `prefilling ${count(rate(latest, "prefilled"))} tok/s`,
    },
    {
      name: "Prefix cache hits",
      figure: prompted ? percent(tokens.cached, prompted) : "–",
      detail: `of ${plural(prompted, "prompt token")}`,
    },
    { name: "Plugin instances", figure: count(plugin_instances), detail: `${bytes(memory.plugins)} with their images` },
  ];
}
