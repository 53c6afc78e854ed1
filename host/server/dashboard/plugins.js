// What each plugin has cost, and the upload.

import { call } from "./api.js";
import { $, html, keyedList, setText, tell } from "./dom.js";
import { bytes, count, milliseconds } from "./format.js";

const CAUSES = {
  init: "in init",
  time: "out of time",
  memory: "out of memory",
  trap: "trapped",
  error: "gave up",
  output: "bad output",
};

const section = $("#plugins");
const { file, plugin, upload } = $("form", section).elements;

const showRows = keyedList($("tbody", section), (name) => {
  const [about, failed, causes] = [html("span", { class: "muted" }), html("span", {}), html("small", {})];
  const [runs, cpu, peak] = Array.from({ length: 3 }, () => html("td", { class: "number" }));
  const title = html("th", { scope: "row" }, name, " ", about);
  const node = html("tr", {}, title, runs, cpu, peak, html("td", { class: "number" }, failed, causes));

  function show({ kind, builtin, digest, totals }) {
    const failures = Object.entries(totals.failures).filter(([, times]) => times > 0);
    title.title = digest;
    setText(about, builtin ? `built-in ${kind}` : kind);
    setText(runs, count(totals.instances));
    setText(cpu, totals.instances ? milliseconds(totals.cpu_ms / totals.instances) : "–");
    cpu.title = `${milliseconds(totals.cpu_ms)} in all`;
    setText(peak, totals.instances ? bytes(totals.peak_bytes) : "–");
    setText(failed, count(failures.reduce((all, [, times]) => all + times, 0)));
    failed.className = failures.length ? "bad" : "";
    setText(causes, failures.map(([cause, times]) => `${count(times)} ${CAUSES[cause] ?? cause}`).join(", "));
  }
  return { node, show };
});

/** Uploads come first, and then the built-ins that have run. */
export function showPlugins(plugins) {
  const rank = ({ builtin, totals }) => (builtin ? (totals.instances ? 1 : 2) : 0);
  showRows(plugins.toSorted((one, other) => rank(one) - rank(other)));
}

file.addEventListener("change", () => {
  plugin.value ||= file.files[0]?.name.replace(/\.wasm$/, "") ?? "";
});

upload.form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (upload.ariaDisabled === "true") return;
  const name = plugin.value;
  upload.ariaDisabled = "true";
  tell(section, `Uploading and compiling ${name}…`);
  try {
    const { kind, digest } = await call(`plugins/${encodeURIComponent(name)}`, { method: "PUT", body: file.files[0] });
    tell(section, `Uploaded the ${kind} ${name} as ${digest}.`, "good");
    upload.form.reset();
  } catch (error) {
    tell(section, `Cannot upload ${name}: ${error.message}`, "bad");
  }
  upload.ariaDisabled = "false";
});
