// Asks the server what this key may see, once a second while the tab is shown.

import { get, key, NoAnswerError } from "./api.js";
import { $, setText } from "./dom.js";
import { showEvictions, showModels } from "./models.js";
import { beginNoteCheck } from "./notes.js";
import { lacksHistory, setHistory, showOverview } from "./overview.js";
import { offerModels, offerPlugins } from "./playground.js";
import { showPlugins } from "./plugins.js";
import { showUsage } from "./usage.js";

const POLL_MS = 1000;
const RETRY_MS = 3000;
const RETRYING = "Trying again; what is shown is out of date.";

/** Routes that this key may not read. Each is asked once, since a refusal is logged. */
const refused = new Set();
const keyForm = $("#key-form");

async function read(path) {
  try {
    return refused.has(path) ? undefined : await get(path);
  } catch (error) {
    if (error.status !== 403) throw error;
    refused.add(path);
  }
}

async function refresh() {
  const checkNotes = beginNoteCheck();
  const status = await read("status");
  const [history, models, plugins, usage] = await Promise.all([
    status && lacksHistory() && get("status/history"),
    status ? get("models") : get("v1/models").then(({ data }) => data.map(({ id }) => ({ name: id }))),
    read("plugins"),
    get("usage"),
  ]);
  showRole(status, plugins);
  checkNotes({ models, plugins });
  offerModels(models);
  showUsage(usage);
  if (history) setHistory(history);
  if (status) {
    showOverview(status);
    showModels(models);
    showEvictions(status.evictions);
  }
  if (plugins) {
    showPlugins(plugins);
    offerPlugins(plugins);
  }
}

function showRole(status, plugins) {
  $("main").hidden = false;
  $("#forget-key").hidden = !key.get();
  for (const section of document.querySelectorAll("[data-needs]")) section.hidden = refused.has(section.dataset.needs);
  const limits = plugins
    ? "This key may generate and manage its team's plugins. Memory, models and other teams need the admin key."
    : "This key may only generate. Memory and models need the admin key, and plugins that or a team's key.";
  $("#role").hidden = Boolean(status);
  setText($("#role"), limits);
}

function showConnection(state, tone, trouble = "") {
  setText($("#connection"), state);
  $("#connection").className = `state ${tone}`;
  setText($("#trouble"), trouble);
  $("#trouble").hidden = !trouble;
}

function askForKey() {
  setText($("#key-error"), key.get() ? "That key is not one of this server's." : "");
  key.forget();
  refused.clear();
  showConnection("Locked", "");
  for (const selector of ["main", "#role", "#forget-key"]) $(selector).hidden = true;
  keyForm.hidden = false;
  keyForm.elements.key.focus();
}

async function poll() {
  if (document.hidden) return document.addEventListener("visibilitychange", poll, { once: true });
  let failure = await refresh().catch((error) => error);
  if (failure?.status === 401) return askForKey();
  $("main").classList.toggle("stale", Boolean(failure));
  failure ??= await get("health").catch((error) => error);
  if (!failure) showConnection("Live", "good");
  else if (failure instanceof NoAnswerError) showConnection("Unreachable", "bad", `${failure.message} ${RETRYING}`);
  else showConnection("Unhealthy", "bad", `The server says: ${failure.message}`);
  setTimeout(poll, failure ? RETRY_MS : POLL_MS);
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(keyForm.elements.key.value.trim());
  keyForm.reset();
  keyForm.hidden = true;
  poll();
});

// Nothing that the old key was shown stays in the page.
$("#forget-key").addEventListener("click", () => {
  key.forget();
  location.reload();
});

poll();
