// The HTTP client and the polling loop.

// The timeout for background polling.
export const POLL_TIMEOUT_MS = 3500;
// The timeout for requests that an operator starts.
export const ACTION_TIMEOUT_MS = 15_000;

let serverClockOffsetMs = 0;

// Return the time by the server's clock, to about a second. The browser's clock may be wrong.
export const getServerTimeMs = () => Date.now() + serverClockOffsetMs;

// A failed request. `message` is `reason` as a full sentence. `status` is the HTTP status code, or
// undefined if there was no response. `faults` is the response's `detail`, for invalid fields.
export class RequestError extends Error {
  constructor(reason, status, faults = []) {
    super(`${reason[0].toUpperCase()}${reason.slice(1)}.`);
    Object.assign(this, { status, faults });
  }
}

// Return the response's JSON as `data`, and its `headers`. Throw `RequestError` on failure.
export async function sendRequest(path, { method = "GET", body, headers, timeoutMs = ACTION_TIMEOUT_MS } = {}) {
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: { ...(body && { "content-type": "application/json" }), ...headers },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(timeoutMs),
    });
    text = await response.text();
  } catch (error) {
    throw new RequestError(error.name === "TypeError" ? "cannot reach the server" : "the server is not answering");
  }
  const serverTimeMs = Date.parse(response.headers.get("date"));
  if (serverTimeMs) serverClockOffsetMs = serverTimeMs - Date.now();
  const isJson = response.headers.get("content-type")?.includes("json");
  const data = isJson && text ? JSON.parse(text) : null;
  // A 503 from `readyz` has the cause in its `status` field, so it is returned as data.
  if (response.ok || data?.status) return { data, headers: response.headers };
  throw new RequestError(data?.error?.message ?? `the server answered ${response.status}`, response.status, data?.detail);
}

export const fetchJson = async (path, timeoutMs = POLL_TIMEOUT_MS) => (await sendRequest(path, { timeoutMs })).data;

export const getCameraPath = (cameraName) => `cameras/${encodeURIComponent(cameraName)}`;

// Call `callback` at most once every `intervalMs` while the page is visible. Calls never overlap,
// so a slow client drops frames and does not queue requests.
export async function startPolling(intervalMs, callback) {
  for (;;) {
    const intervalElapsed = new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (!document.hidden) await callback();
    await intervalElapsed;
  }
}

// Call `callback` once a second, also in a background tab. Calls never overlap.
export async function startBackgroundPolling(callback) {
  const timer = new Worker(new URL("timer.js", import.meta.url));
  for (;;) {
    await callback();
    await new Promise((resolve) => (timer.onmessage = resolve));
  }
}
