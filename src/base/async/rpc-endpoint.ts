/** Typed RPC between two processes, two threads, or two objects in one thread. */

import { type PackedError, packError, unpackError } from '../errors/errors.ts';
import { createDeferred, type Deferred } from './deferred.ts';

export type Envelope =
  | { method: string; args: unknown[]; id?: number }
  | { method?: undefined; id: number; value?: unknown; error?: PackedError };

export type SendEnvelope = (envelope: Envelope, transfer?: ArrayBuffer[]) => void;

type Args<F> = F extends (...args: infer A) => unknown ? A : never;
type Result<F> = F extends (...args: never[]) => infer R ? Awaited<R> : never;

/** Shared by all endpoints, so a late response to a previous endpoint on the same channel matches no new call. */
let nextCallId = 0;

export class RpcEndpoint<Remote> {
  private readonly pendingCalls = new Map<number, Deferred<unknown>>();
  private failure: { error: unknown } | undefined;

  /** `handlers` implements the methods that the remote endpoint calls. Messages arrive in send order. */
  constructor(
    private readonly transmit: SendEnvelope,
    private readonly handlers: object,
  ) {}

  async call<M extends keyof Remote & string>(method: M, ...args: Args<Remote[M]>): Promise<Result<Remote[M]>> {
    if (this.failure) throw this.failure.error;
    const id = nextCallId++;
    const response = createDeferred<unknown>();
    this.transmit({ method, args, id });
    this.pendingCalls.set(id, response);
    return response.promise as Promise<Result<Remote[M]>>;
  }

  /** Sends a one-way message, which has no response. */
  send<M extends keyof Remote & string>(method: M, ...args: Args<Remote[M]>): void {
    if (!this.failure) this.transmit({ method, args });
  }

  /** Like `send`, but transfers the buffer of `bytes` to the other thread instead of copying it. */
  sendWithTransfer<M extends keyof Remote & string>(bytes: Uint8Array, method: M, ...args: Args<Remote[M]>): void {
    if (!this.failure) this.transmit({ method, args }, [bytes.buffer as ArrayBuffer]);
  }

  receive(envelope: Envelope): void {
    if (this.failure) return;
    if (envelope.method === undefined) {
      const response = this.pendingCalls.get(envelope.id);
      this.pendingCalls.delete(envelope.id);
      if (envelope.error) response?.reject(unpackError(envelope.error));
      else response?.resolve(envelope.value);
      return;
    }
    const { method, args, id } = envelope;
    const invokeHandler = () => (this.handlers as Record<string, (...args: unknown[]) => unknown>)[method](...args);
    if (id === undefined) invokeHandler();
    else void this.sendResponse(id, invokeHandler);
  }

  /** Rejects all pending and future calls with `error`. Called when the remote endpoint disconnects. */
  abort(error: unknown): void {
    this.failure ??= { error };
    for (const response of this.pendingCalls.values()) response.reject(error);
    this.pendingCalls.clear();
  }

  private async sendResponse(id: number, invokeHandler: () => unknown): Promise<void> {
    try {
      this.transmit({ id, value: await invokeHandler() });
    } catch (error) {
      this.transmit({ id, error: packError(error) });
    }
  }
}
