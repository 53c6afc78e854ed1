// Builds the page from nodes. A string only ever becomes text.

export const $ = (selector, within = document) => within.querySelector(selector);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Puts a message in a section's note. The tone is "good", "bad" or none. */
export function tell(section, message, tone = "") {
  const note = $(".note", section);
  note.className = `note ${tone}`;
  note.textContent = message;
}

/**
 * Gives a function that shows a list of named items in `parent`. Rows are kept between calls, and
 * so is the focus. `makeRow(name)` gives `{node, show(item)}`.
 */
export function keyedList(parent, makeRow) {
  let rows = new Map();
  return (items) => {
    const old = rows;
    rows = new Map(items.map(({ name }) => [name, old.get(name) ?? makeRow(name)]));
    for (const [name, { node }] of old) if (!rows.has(name)) node.remove();
    let next = parent.firstElementChild;
    for (const item of items) {
      const { node, show } = rows.get(item.name);
      show?.(item);
      if (node === next) next = node.nextElementSibling;
      else parent.insertBefore(node, next);
    }
  };
}

export const options = (parent) => keyedList(parent, (name) => ({ node: new Option(name, name) }));
