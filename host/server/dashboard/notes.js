// The line at the foot of a section that reports what an action did.

import { NoAnswerError } from "./api.js";
import { $ } from "./dom.js";

/** For each note whose message can become untrue, the function that checks the message. */
const conditions = new Map();

/**
 * Puts a message in a section's note. The tone is "good", "bad" or none. The message is removed once
 * `holds({models, plugins})` is false of what the server reports.
 */
export function showNote(section, message, tone = "", holds = undefined) {
  const note = $(".note", section);
  note.className = `note ${tone}`;
  note.textContent = message;
  if (holds) conditions.set(note, { holds });
  else conditions.delete(note);
}

/** "The server does not answer" stops being true with the server's next answer. */
export function showError(section, prefix, error, holds = undefined) {
  showNote(section, prefix + error.message, "bad", error instanceof NoAnswerError ? () => false : holds);
}

/**
 * Call this before asking the server, and pass the answer to the function that it returns. That way a
 * message is never checked against an answer that is older than the message.
 */
export function beginNoteCheck() {
  const earlier = [...conditions];
  return (answer) => {
    for (const [note, condition] of earlier) {
      if (conditions.get(note) !== condition || condition.holds(answer)) continue;
      conditions.delete(note);
      note.textContent = "";
    }
  };
}
