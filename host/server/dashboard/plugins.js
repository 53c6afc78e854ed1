// The table of plugins with what each has cost, and the form that uploads a plugin.

import { confirm, onActivate } from "./actions.js";
import { call, get } from "./api.js";
import { $, figureCell, html, keyedList, setText } from "./dom.js";
import { bytes, count, milliseconds } from "./format.js";
import { showError, showNote } from "./notes.js";

const CAUSES = {
  init: "in init",
  time: "out of time",
  memory: "out of memory",
  trap: "trapped",
  error: "gave up",
  output: "bad output",
};

const section = $("#plugins");
const { file, config, plugin, upload } = $("form", section).elements;
/** A name that was typed before any file was chosen is kept. Otherwise the name follows the file. */
let wasNamedFirst = false;

const path = (name) => `plugins/${encodeURIComponent(name)}`;
const find = (plugins, name) => plugins.find((plugin) => plugin.name === name);
const isCurrent = (name, digest) => ({ plugins }) => find(plugins, name)?.digest === digest;

const showRows = keyedList($("tbody", section), (name) => {
  const [about, failed, causes] = [html("span", { class: "muted" }), html("span", {}), html("small", {})];
  const [runs, cpu, peak] = ["Runs", "CPU a run", "Peak memory"].map((label) => figureCell(label));
  const remove = html("button", { type: "button", "aria-label": `Remove ${name}` }, "Remove");
  const rollBack = html("button", { type: "button", "aria-label": `Roll back ${name}` }, "Roll back");
  const actions = html("td", { class: "actions" }, remove);
  const title = html("th", { scope: "row" }, name, " ", about);
  const cells = [runs, cpu, peak, figureCell("Failures", failed, causes), actions];
  const node = html("tr", {}, title, ...cells);
  onActivate(remove, () => removePlugin(name));
  onActivate(rollBack, () => rollBackPlugin(name));

  function show({ kind, builtin, digest, previous, pending, totals }) {
    const failures = Object.entries(totals.failures).filter(([, times]) => times > 0);
    title.title = digest;
    remove.hidden = builtin;
    if (!previous) rollBack.remove();
    else if (!rollBack.isConnected) actions.prepend(rollBack);
    setText(about, builtin ? `built-in ${kind}` : kind + (pending ? ", with new code waiting for its config" : ""));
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

async function removePlugin(name) {
  if (!(await confirm("Remove", name, "New requests that name this plugin will fail."))) return;
  try {
    await call(path(name), { method: "DELETE" });
    showNote(section, `Removed ${name}.`, "good", ({ plugins }) => !find(plugins, name));
  } catch (error) {
    showError(section, `Cannot remove ${name}: `, error, ({ plugins }) => find(plugins, name));
  }
}

async function rollBackPlugin(name) {
  const consequence = "New requests will run the code and config that it had before its last change.";
  if (!(await confirm("Roll back", name, consequence))) return;
  try {
    const { digest } = await call(`${path(name)}/rollback`, { method: "POST" });
    showNote(section, `Rolled back ${name} to ${digest}.`, "good", isCurrent(name, digest));
  } catch (error) {
    showError(section, `Cannot roll back ${name}: `, error, ({ plugins }) => find(plugins, name));
  }
}

/** Turns a file's name such as `My filter (2).wasm` into a name that the server accepts. */
function nameFor(fileName) {
  const words = fileName.replace(/\.wasm$/i, "").match(/[\w.-]+/g) ?? [];
  return words.join("-").replace(/^[._-]+/, "").slice(0, plugin.maxLength);
}

plugin.addEventListener("input", () => (wasNamedFirst = !file.files.length && plugin.value !== ""));

file.addEventListener("change", () => {
  if (!wasNamedFirst) plugin.value = nameFor(file.files[0]?.name ?? "");
  wasNamedFirst = false;
});

onActivate(upload, async () => {
  const [name, code, body] = [plugin.value, file.files[0], new FormData()];
  body.append("code", code);
  if (config.files.length) body.append("config", config.files[0]);
  let old;
  try {
    old = find(await get("plugins"), name);
    const warning = `A ${old?.kind} of that name exists. New requests will run ${code.name} instead.`;
    if (old && !old.builtin && !(await confirm("Replace", name, warning))) return;
    showNote(section, `Uploading and compiling ${name}…`);
    const { kind, digest } = await call(path(name), { method: "PUT", body });
    showNote(section, `Uploaded the ${kind} ${name} as ${digest}.`, "good", isCurrent(name, digest));
    upload.form.reset();
  } catch (error) {
    showError(section, `Cannot upload ${name}: `, error, isCurrent(name, old?.digest));
  }
});
