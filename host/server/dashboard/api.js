// Calls to the server, with this tab's key.

const STORED = "bulkhead-key";
const PATIENCE_MS = 5000;

export const key = {
  get: () => sessionStorage.getItem(STORED),
  set: (text) => sessionStorage.setItem(STORED, text),
  forget: () => sessionStorage.removeItem(STORED),
};

/** A status of 0 means that no answer came. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const get = (path) => call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

export async function call(path, options) {
  const text = await (await request(path, options)).text().catch(noAnswer);
  return text ? JSON.parse(text) : null;
}

/** Yields the chunks of one of OpenAI's streams. */
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const brokeOff = () => {
    throw new ApiError(0, "The reply broke off.");
  };
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(brokeOff);
    if (done) brokeOff();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(response.status, chunk.error.message);
      yield chunk;
    }
  }
}

async function request(path, options) {
  // A header takes bytes, each as one character.
  const spell = (text) => String.fromCharCode(...new TextEncoder().encode(text));
  const headers = key.get() ? { authorization: `Bearer ${spell(key.get())}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(noAnswer);
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const { error } = await response.json().catch(() => ({}));
  if (!error) throw new ApiError(0, `The server cannot be reached: a proxy answered ${response.status}.`);
  throw new ApiError(response.status, error.message ?? error);
}

function noAnswer() {
  throw new ApiError(0, "The server does not answer.");
}
