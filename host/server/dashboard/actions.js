// Buttons and forms that change something on the server, and the dialog that asks first.

import { $ } from "./dom.js";

const dialog = $("#confirm");

// The second click of a double click would repeat or undo the first, or answer the dialog unread.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

/** Runs `action` for a button, or for the form that it submits, and ignores the button until that ends. */
export function onActivate(button, action) {
  const [target, type] = button.type === "submit" ? [button.form, "submit"] : [button, "click"];
  target.addEventListener(type, async (event) => {
    event.preventDefault();
    // With `disabled` the button would lose the focus.
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    try {
      await action();
    } finally {
      button.ariaDisabled = "false";
    }
  });
}

/** Resolves to true if the user chooses the button that is labelled `verb`. */
export function confirm(verb, name, consequence) {
  if (dialog.open) return false;
  $("h2", dialog).textContent = `${verb} ${name}?`;
  $("p", dialog).textContent = consequence;
  $(".danger", dialog).textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

for (const button of dialog.querySelectorAll("button")) {
  button.addEventListener("click", () => dialog.close(button.value));
}
