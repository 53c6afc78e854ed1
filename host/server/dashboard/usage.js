// The table of what each team has used.

import { $, figureCell, html, keyedList, setText } from "./dom.js";
import { count } from "./format.js";

const FIGURES = { requests: "Requests", prompt_tokens: "Prompt tokens", completion_tokens: "Completion tokens" };
/** No team has an empty name. */
const NO_TEAM = "";

const section = $("#usage");

const showRows = keyedList($("tbody", section), (name) => {
  const title = html("th", { scope: "row", class: name === NO_TEAM ? "muted" : "" }, html("bdi", {}, name || "No team"));
  const cells = Object.entries(FIGURES).map(([key, label]) => [key, figureCell(label)]);
  const node = html("tr", {}, title, ...cells.map(([, cell]) => cell));
  return { node, show: (usage) => cells.forEach(([key, cell]) => setText(cell, count(usage[key]))) };
});

export function showUsage({ teams, without_team }) {
  const rows = Object.entries(teams).map(([name, usage]) => ({ ...usage, name }));
  section.hidden = !rows.length;
  showRows(without_team?.requests ? [...rows, { ...without_team, name: NO_TEAM }] : rows);
}
