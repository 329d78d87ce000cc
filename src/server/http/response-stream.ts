/**
 * A streaming response with backpressure. On failure, the connection closes without the terminating chunk of HTTP
 * chunked encoding, so clients detect the truncation.
 */
import { once } from 'node:events';
import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { FastifyReply } from 'fastify';
import { MillraceError } from '../../base/errors/errors.ts';

export const NDJSON = 'application/x-ndjson';
export const EVENT_STREAM = 'text/event-stream';
/** Short enough to keep proxies from closing an idle stream. */
const HEARTBEAT_INTERVAL_MS = 15_000;

/** Formats a server-sent event. `json` contains no line break, so user data cannot inject an event field. */
export const formatEvent = (json: string, { name, id }: { name?: string; id?: number }): string =>
  `${name === undefined ? '' : `event: ${name}\n`}${id === undefined ? '' : `id: ${id}\n`}data: ${json}\n\n`;

export class ResponseStream {
  private readonly response: ServerResponse;
  /** Shared by concurrent `write` calls, so that they add only one `drain` listener. */
  private drainPromise: Promise<unknown> | undefined;
  private readonly closeController = new AbortController();
  /** Aborted when either the server or the client closes the response. */
  readonly signal: AbortSignal = this.closeController.signal;

  constructor(
    private readonly reply: FastifyReply,
    private readonly contentType: string,
  ) {
    if (reply.request.raw.httpVersion === '1.0') {
      throw new MillraceError('BAD_USAGE', 'HTTP/1.0 cannot distinguish a truncated stream from a complete one.', {
        hint: 'Use HTTP/1.1. In nginx, set proxy_http_version 1.1.',
      });
    }
    this.response = reply.raw;
    if (this.response.destroyed) this.closeController.abort();
    this.response.once('close', () => this.closeController.abort());
  }

  get unsentBytes(): number {
    return this.response.writableLength;
  }

  /** Sends status 200 and the headers immediately. After this, a failure cannot change the status code. */
  open(): void {
    this.writeHead();
    this.response.flushHeaders();
  }

  /** Writes `chunk` and waits for `drain` if necessary. Rejects if the client has disconnected. */
  async write(chunk: Uint8Array | string): Promise<void> {
    if (this.push(chunk)) return;
    this.drainPromise ??= once(this.response, 'drain', { signal: this.signal }).finally(
      () => (this.drainPromise = undefined),
    );
    await this.drainPromise;
  }

  /** Writes `chunk` without waiting. Returns `false` if the write buffer is full. */
  push(chunk: Uint8Array | string): boolean {
    this.writeHead();
    return this.response.write(chunk);
  }

  /** Runs `writeBody`, then ends the response. If it rejects after the headers were sent, truncates the response. */
  async runProducer(writeBody: () => Promise<unknown>): Promise<void> {
    try {
      await writeBody();
      this.writeHead();
      this.response.end();
    } catch (error) {
      if (!this.response.headersSent && !this.signal.aborted) throw error;
      this.reply.hijack();
      this.flushAndDisconnect();
    }
  }

  /** Closes the connection and discards unsent data. */
  destroy(): void {
    this.response.destroy();
  }

  /** Flushes buffered data, then closes the connection without the terminating chunk. */
  private flushAndDisconnect(): void {
    const { response } = this;
    if (this.signal.aborted) return;
    // `write` corks the response until the next tick. Corked chunks are in the response and not in its socket, so
    // they are lost if the socket closes first, as it does when the server shuts down.
    while (response.writableCorked > 0) response.uncork();
    // The callback runs after the earlier writes, including those of a pipelined response that has no socket yet.
    response.write('', () => response.socket?.destroySoon());
  }

  private writeHead(): void {
    if (this.response.headersSent) return;
    this.reply.hijack();
    const headers = this.reply.getHeaders() as OutgoingHttpHeaders;
    this.response.writeHead(200, { ...headers, 'content-type': this.contentType, 'x-accel-buffering': 'no' });
    if (this.contentType !== EVENT_STREAM || this.signal.aborted) return;
    const sendHeartbeat = () => this.unsentBytes === 0 && !this.response.writableEnded && this.push(':\n\n');
    const heartbeatTimer = setInterval(sendHeartbeat, HEARTBEAT_INTERVAL_MS);
    this.signal.addEventListener('abort', () => clearInterval(heartbeatTimer));
  }
}
