/** The console's HTTP API client. */
import { EventSourceParserStream } from 'eventsource-parser/stream';
import { session, signOut } from './session.ts';

export class ApiError extends Error {
  constructor(
    message: string,
    readonly hint?: string,
    /** The HTTP status code, if a response was received. */
    readonly status?: number,
  ) {
    super(message);
  }
}

export async function sendRequest(route: string, init: RequestInit = {}): Promise<Response> {
  const { token } = session.value;
  const headers = { authorization: `Bearer ${token}`, ...init.headers };
  const response = await fetch(`/v1${route}`, { ...init, headers }).catch(() => {
    throw new ApiError(`The server at ${location.origin} is unreachable.`, 'Check that the server is running.');
  });
  if (response.ok) return response;
  if (response.status === 401 && session.value.token === token) signOut(true);
  // An error response from a proxy may not be JSON.
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(
    error?.message ??
      `${init.method ?? 'GET'} /v1${route.split('?')[0]} returned HTTP ${response.status}, expected 2xx.`,
    error?.hint,
    response.status,
  );
}

export const getJson = async <T>(route: string, signal?: AbortSignal): Promise<T> =>
  (await sendRequest(route, { signal })).json();

export const sendJson = async <T>(route: string, body?: object, method = 'POST'): Promise<T> =>
  (await sendRequest(route, { method, body: JSON.stringify(body) })).json();

export async function downloadFile(route: string, fileName: string): Promise<void> {
  const href = URL.createObjectURL(await (await sendRequest(route)).blob());
  Object.assign(document.createElement('a'), { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

/** Iterates `stream` through a reader, since not every browser supports async iteration of a `ReadableStream`. */
async function* readChunks<T>(stream: ReadableStream<T>): AsyncGenerator<T> {
  const reader = stream.getReader();
  try {
    for (let result = await reader.read(); !result.done; result = await reader.read()) yield result.value;
  } finally {
    await reader.cancel();
  }
}

/** Yields the body's lines, each truncated to `maxLength` so that a very long line is never fully buffered. */
export async function* readLines({ body }: Response, maxLength = Infinity): AsyncGenerator<string> {
  if (!body) return;
  let partialLine = '';
  for await (const text of readChunks(body.pipeThrough(new TextDecoderStream()))) {
    const lines = (partialLine + text).split('\n').map((line) => line.slice(0, maxLength));
    partialLine = lines.pop() ?? '';
    yield* lines;
  }
}

/** Yields server-sent events. Uses `fetch` because `EventSource` cannot send an Authorization header. */
export async function* readEvents<T>(
  route: string,
  signal: AbortSignal,
): AsyncGenerator<{ name?: string; id?: string; data: T }> {
  const { body } = await sendRequest(route, { signal, headers: { accept: 'text/event-stream' } });
  if (!body) return;
  const events = body.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream());
  for await (const { event, id, data } of readChunks(events)) yield { name: event, id, data: JSON.parse(data) };
}
