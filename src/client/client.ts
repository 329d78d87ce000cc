/**
 * HTTP API client that fails over between servers to find the leader. A mutating request is resent only if the server
 * rejected it as `UNAVAILABLE` or the connection was never established.
 */
import { request as httpRequest, type IncomingMessage } from 'node:http';
import { request as httpsRequest } from 'node:https';
import { text } from 'node:stream/consumers';
import { isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { parseServerUrls } from '../base/server-address.ts';
import { readEnvironmentSettings, resolveSettings, type SettingLayers } from '../base/settings/settings.ts';
import { formatDuration } from '../base/settings/units.ts';
import { readToken } from '../base/tokens.ts';

const READ_TIMEOUT_MS = 5000;
const PROBE_INTERVAL_MS = 2000;
/** Longer than `READ_TIMEOUT_MS` because the server loads the job before it responds to a deploy request. */
const WRITE_TIMEOUT_MS = 120_000;

export interface ClientOptions {
  server?: string;
  insecure?: boolean;
  /** Used to resolve `state.dir`, which contains the token file. */
  layers?: SettingLayers;
}

interface ApiRequest {
  method: string;
  path: string;
  body?: unknown;
  accept?: string;
  signal?: AbortSignal;
}

export const getJobPath = (name: string): string => `/v1/jobs/${encodeURIComponent(name)}`;
export const getRunPath = (id: string): string => `/v1/runs/${encodeURIComponent(id)}`;

const START_SERVER_HINT = 'Start a server with "millrace server", or set its URL with --server or MILLRACE_SERVER.';

const createUnavailableError = (message: string, hint = START_SERVER_HINT): MillraceError =>
  new MillraceError('UNAVAILABLE', message, { hint });

/** Converts a TLS handshake failure to an `UNAVAILABLE` error with a hint. Returns `undefined` for other errors. */
function toTlsError({ origin }: URL, { message, code = '' }: NodeJS.ErrnoException): MillraceError | undefined {
  if (/wrong version number|packet length too long/.test(message))
    return createUnavailableError(
      `${origin} does not support TLS.`,
      'Use http://, or start the server with --tls-cert and --tls-key.',
    );
  if (!/CERT|^UNABLE_TO_/.test(code)) return undefined;
  let hint = 'For a private certificate authority, set NODE_EXTRA_CA_CERTS to the path of its certificate file.';
  if (code === 'ERR_TLS_CERT_ALTNAME_INVALID') hint = 'Use a host name that the certificate lists in subjectAltName.';
  if (/EXPIRED|NOT_YET_VALID/.test(code))
    hint = "Renew the certificate and restart the server, or check this machine's clock.";
  // The hint replaces the advice that Node appends after a semicolon.
  return createUnavailableError(`The certificate of ${origin} is not trusted: ${message.split(';')[0].trim()}.`, hint);
}

/** Converts the JSON error in a server response to a `MillraceError`. */
export const toMillraceError = ({
  code,
  message,
  hint,
  place: location,
}: MillraceError & { place?: string }): MillraceError =>
  new MillraceError(code, location ? `${message}\n  at ${location}` : message, { hint });

async function readJsonBody<T>(response: IncomingMessage, url: URL): Promise<T> {
  try {
    return JSON.parse(await text(response));
  } catch {
    throw createUnavailableError(
      `${url.origin} returned HTTP ${response.statusCode}, but the response body is not valid JSON.`,
    );
  }
}

async function readErrorResponse(response: IncomingMessage, url: URL): Promise<MillraceError> {
  const { error } = await readJsonBody<{ error?: MillraceError }>(response, url);
  if (!error?.code) return createUnavailableError(`${url.origin} returned HTTP ${response.statusCode}.`);
  return toMillraceError(error);
}

export class Client {
  private readonly urls: URL[];
  private readonly token: string | undefined;
  private currentUrl: URL;

  constructor({ server, insecure, layers }: ClientOptions) {
    this.urls = parseServerUrls(server, insecure);
    this.currentUrl = this.urls[0];
    const settings = resolveSettings({ ...layers, environment: readEnvironmentSettings(process.env) }, true);
    this.token = readToken('admin', settings['state.dir']);
  }

  async requestJson<T>(method: string, path: string, body?: unknown): Promise<T> {
    return readJsonBody(await this.sendWithFailover({ method, path, body }), this.currentUrl);
  }

  /** Yields a GET response body in chunks of complete lines. Throws `UNAVAILABLE` if the body is truncated. */
  async *streamLines(path: string, options: Pick<ApiRequest, 'accept' | 'signal'> = {}): AsyncGenerator<Buffer> {
    const response = await this.sendWithFailover({ method: 'GET', path, ...options });
    const url = this.currentUrl;
    // A stream can be idle for hours, so health probes replace the socket timeout to detect an unresponsive server.
    const probeTimer = setInterval(() => this.probeServer(url).catch(() => response.destroy()), PROBE_INTERVAL_MS);
    response.socket.setTimeout(0);
    let partialLineChunks: Buffer[] = [];
    try {
      for await (const chunk of response as AsyncIterable<Buffer>) {
        const endOffset = chunk.lastIndexOf('\n') + 1;
        if (endOffset > 0) {
          yield Buffer.concat([...partialLineChunks, chunk.subarray(0, endOffset)]);
          partialLineChunks = [];
        }
        partialLineChunks.push(chunk.subarray(endOffset));
      }
    } catch {
      throw createUnavailableError(`The response stream of GET ${url.origin}${path} was truncated.`);
    } finally {
      clearInterval(probeTimer);
    }
  }

  private async sendWithFailover(request: ApiRequest): Promise<IncomingMessage> {
    const failures: MillraceError[] = [];
    for (const url of new Set([this.currentUrl, ...this.urls])) {
      try {
        // Probe first: if an unresponsive server receives a mutating request, resending it elsewhere is unsafe.
        if (request.method !== 'GET' && this.urls.length > 1) await this.probeServer(url);
        const response = await this.sendRequest(url, request);
        if ((response.statusCode ?? 0) >= 300) throw await readErrorResponse(response, url);
        this.currentUrl = url;
        return response;
      } catch (error) {
        if (!isMillraceError(error, 'UNAVAILABLE') || request.signal?.aborted) throw error;
        failures.push(error);
      }
    }
    const message = failures.map((failure) => failure.message).join('\n');
    throw new MillraceError('UNAVAILABLE', message, { hint: failures[0].hint });
  }

  private async probeServer(url: URL): Promise<void> {
    (await this.sendRequest(url, { method: 'GET', path: '/healthz' })).resume();
  }

  private sendRequest(
    url: URL,
    { method, path, body, accept = 'application/json', signal }: ApiRequest,
  ): Promise<IncomingMessage> {
    const headers = {
      accept,
      ...(this.token && { authorization: `Bearer ${this.token}` }),
      ...(body !== undefined && { 'content-type': 'application/json' }),
      // With keep-alive the server drains a body that it rejects, so a TCP reset does not discard its response.
      connection: 'keep-alive',
    };
    const timeoutMs = method === 'GET' ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS;
    const options = {
      method,
      path: url.pathname.replace(/\/$/, '') + path,
      headers,
      timeout: timeoutMs,
      signal,
      agent: false,
    };
    return new Promise((resolve, reject) => {
      const request = (url.protocol === 'https:' ? httpsRequest : httpRequest)(url, options, resolve);
      let isSent = false;
      request.on('socket', (socket) =>
        socket.once(url.protocol === 'https:' ? 'secureConnect' : 'connect', () => (isSent = true)),
      );
      request.on('timeout', () => request.destroy(new Error(`no response within ${formatDuration(timeoutMs)}`)));
      request.on('error', (error: NodeJS.ErrnoException) => {
        const tlsError = isSent ? undefined : toTlsError(url, error);
        if (tlsError) return reject(tlsError);
        const { message, code } = error;
        // A TLS server resets the connection when it receives plain HTTP.
        const hint =
          url.protocol === 'http:' && code === 'ECONNRESET' ? 'If the server uses TLS, use https://.' : undefined;
        const cause = code === 'ECONNREFUSED' ? 'connection refused' : message.trim() || code;
        if (method === 'GET' || !isSent)
          return reject(createUnavailableError(`Cannot reach the server at ${url.origin}: ${cause}.`, hint));
        reject(
          new MillraceError('NO_ANSWER', `${url.origin} received ${method} ${path} but did not respond: ${cause}.`, {
            hint: 'The request may have been applied. Check "millrace jobs" and "millrace runs" before you retry.',
          }),
        );
      });
      request.end(JSON.stringify(body));
    });
  }
}
