/** Messages between an exchange client and an output buffer. docs/exchange.md describes the protocol. */
import type { Frame } from '../page/frame.ts';

export interface FetchRequest {
  /** The sequence number of the first requested frame. Acknowledges all earlier frames, so a request is idempotent. */
  token: number;
  /** Decoded bytes that the client has reserved. With 0, the request is a poll. */
  allowance: number;
  /** The maximum time that a poll waits for a frame. */
  waitMs: number;
}

/** The data that an output buffer still holds for a client after a response, in decoded bytes. */
export interface Backlog {
  bytes: number;
  firstFrameBytes: number;
}

export const EMPTY_BACKLOG: Backlog = { bytes: 0, firstFrameBytes: 0 };

/** A connection from one client to one output buffer. */
export interface Connection {
  /** Whether a fetch needs one of the worker's fetch slots. */
  readonly isRemote: boolean;
  /** `onFrame` takes ownership of each frame. Any error other than a `MillraceError` is retryable. */
  requestFrames(request: FetchRequest, onFrame: (frame: Frame) => void): Promise<Backlog>;
  /** Notifies the output buffer that the client will request no more frames. */
  release(): Promise<void>;
  readonly description: string;
}

export interface ExchangeStats {
  /** Total decoded bytes received through exchanges. */
  rawBytes: number;
  /** Total bytes of HTTP response bodies. */
  wireBytes: number;
  /** The part of `rawBytes` that was delivered within a worker, bypassing HTTP. */
  bypassedBytes: number;
  responses: number;
  maxResponseBytes: number;
  peakSinkBytes: number;
  peakClientBytes: number;
  integrityRetries: number;
}

export const createExchangeStats = (): ExchangeStats => ({
  rawBytes: 0,
  wireBytes: 0,
  bypassedBytes: 0,
  responses: 0,
  maxResponseBytes: 0,
  peakSinkBytes: 0,
  peakClientBytes: 0,
  integrityRetries: 0,
});

export const PATH_PREFIX = '/v1/exchange/';
