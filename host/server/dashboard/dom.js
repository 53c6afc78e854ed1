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

/** A cell for a figure. On a narrow screen the table has no header, and the cell shows its own label. */
export const figureCell = (label, ...children) => html("td", { class: "number", "data-label": label }, ...children);

/**
 * Gives a function that shows a list of named items in `parent`. Rows are kept between calls, and
 * so is the focus. `makeRow(name)` gives `{node, show(item)}`.
 */
export function keyedList(parent, makeRow) {
  let rows = new Map();
  return (items) => {
    const old = rows;
    rows = new Map(items.map(({ name }) => [name, old.get(name) ?? makeRow(name)]));
    for (const [name, { node }] of old) {
      if (rows.has(name)) continue;
      // Otherwise a keyboard user would be sent back to the top of the page.
      if (node.contains(document.activeElement)) parent.closest("[tabindex]")?.focus();
      node.remove();
    }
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
