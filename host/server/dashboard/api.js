// Calls to the server, with this tab's key.

const STORAGE_KEY = "bulkhead-key";
const TIMEOUT_MS = 5000;

export const key = {
  get: () => sessionStorage.getItem(STORAGE_KEY),
  set: (text) => sessionStorage.setItem(STORAGE_KEY, text),
  forget: () => sessionStorage.removeItem(STORAGE_KEY),
};

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** No answer came from the server, though a proxy may have sent an error page. */
export class NoAnswerError extends Error {}

export const get = (path) => call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });

export async function call(path, options) {
  const text = await (await request(path, options)).text().catch(noAnswer);
  return text ? JSON.parse(text) : null;
}

/** Yields the chunks of one of OpenAI's streams. */
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const brokeOff = () => {
    throw new Error("The reply broke off.");
  };
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(brokeOff);
    if (done) brokeOff();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    // The other lines are empty, or are comments that keep a waiting stream open.
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(response.status, chunk.error.message);
      yield chunk;
    }
  }
}

async function request(path, options) {
  // A header takes bytes, each as one character.
  const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
  const headers = key.get() ? { authorization: `Bearer ${asBytes(key.get())}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(noAnswer);
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const { error } = await response.json().catch(() => ({}));
  if (!error) throw new NoAnswerError(`The server cannot be reached: a proxy answered ${response.status}.`);
  throw new ApiError(response.status, error.message ?? error);
}

function noAnswer() {
  throw new NoAnswerError("The server does not answer.");
}
